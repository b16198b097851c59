"""The trained weights, which ship, and ImageNet's, which are fetched once, checked and cached."""

import hashlib
import os
import tempfile
from pathlib import Path

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.presets import DATA_DIRECTORY

TRAINED_WEIGHTS_PATH = DATA_DIRECTORY / "places.safetensors"
REPOSITORY = "timm/densenet121.tv_in1k"  # torchvision's weights, as safetensors.
SHA256 = "c894c6d9caa317a8ca1942986dee7a16a86c77734a4d691d2abe05389cfef358"


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "denseloop"


def get_cached_weights_path() -> Path:
    return get_cache_directory() / "densenet121.safetensors"


def compute_file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def fetch_weights() -> Path:
    """Return the cached weights, after downloading them if they are missing or damaged."""
    path = get_cached_weights_path()
    if path.is_file() and compute_file_digest(path) == SHA256:
        return path
    from huggingface_hub import hf_hub_download

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as download_directory:
            fetched = Path(
                hf_hub_download(REPOSITORY, "model.safetensors", local_dir=download_directory)
            )
            if compute_file_digest(fetched) != SHA256:
                raise ValueError("the download has the wrong checksum")
            fetched.replace(path)
    except Exception as error:  # The hub's client raises many unrelated types.
        raise DenseLoopError(
            f"cannot fetch the weights into {path} ({str(error).splitlines()[0][:120]}): run "
            "`denseloop fetch` once with a network, or set `model` to a copy of that file"
        ) from error
    return path
