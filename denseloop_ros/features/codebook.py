"""A codebook: the fitted and random parameters of the encoding, for one backbone."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.features.backbone import Backbone
from denseloop_ros.features.lsh import draw_random_signs
from denseloop_ros.io.outputs.files import write_file_atomically
from denseloop_ros.presets import DATA_DIRECTORY

FORMAT = "denseloop codebook 1"
_MAX_FILE_BYTES = 256 << 20  # Limits how much of a wrong file is read.
# The name of each array in the file, and its field.
FIELD_BY_ARRAY_NAME = {
    "centres": "centers",
    "signs": "signs",
    "cell_mean": "cell_mean",
    "cell_axes": "cell_axes",
}


@dataclass(frozen=True)
class Codebook:
    backbone_identity: dict[str, str]
    centers: np.ndarray  # K×D, for VLAD.
    signs: np.ndarray  # K·D, for LSH.
    cell_mean: np.ndarray  # These two are empty unless the preset takes cell descriptors from them.
    cell_axes: np.ndarray
    source: str = ""  # Where it was loaded from, for the log.

    @property
    def digest(self) -> str:
        content = b"".join(getattr(self, field).tobytes() for field in FIELD_BY_ARRAY_NAME.values())
        return hashlib.sha256(content).hexdigest()[:12]

    def save_file(self, path: Path) -> None:
        write_file_atomically(path, [self.encode_file()])

    def encode_file(self) -> bytes:
        arrays = {
            name: np.ascontiguousarray(getattr(self, field))
            for name, field in FIELD_BY_ARRAY_NAME.items()
        }
        metadata = {"format": FORMAT, "made_for": self.backbone_identity, "digest": self.digest}
        return save(arrays, {"about": json.dumps(metadata)})


def load_codebook(backbone: Backbone, custom: Codebook | None = None) -> Codebook:
    """By default the network's or the preset's own. One made for another backbone is refused."""
    if backbone.heads and not custom:
        centers, empty = backbone.heads["centres"], np.empty(0, np.float32)
        signs = draw_random_signs(centers.size, np.random.RandomState(0))  # Its sequence is stable.
        return Codebook(
            backbone.identity, centers, signs, empty, empty, f"built into {backbone.path.name}"
        )
    codebook = custom or read_codebook(DATA_DIRECTORY / f"{backbone.preset.name}.codebook")
    for name, expected in backbone.identity.items():
        if (actual := codebook.backbone_identity.get(name)) != expected:
            raise DenseLoopError(
                f"codebook: {codebook.source} was made for {name} {actual}, not {expected}; "
                "fit one with `denseloop codebook`"
            )
    return codebook


def read_codebook(path: Path) -> Codebook:
    path = path.expanduser()
    try:
        with path.open("rb") as file:
            return decode_codebook(file.read(_MAX_FILE_BYTES), str(path))
    except OSError as error:
        raise DenseLoopError(f"codebook: cannot read {path} as a codebook ({error})") from error


def decode_codebook(content: bytes, source: str) -> Codebook:
    """The inverse of `Codebook.encode_file`. `source` names `content` in messages."""
    try:
        tensors = load(content)
        # safetensors reads metadata only from a path. The JSON header follows its 8-byte length.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        metadata = json.loads(header["__metadata__"]["about"])
        if metadata["format"] != FORMAT:
            raise ValueError(f"its format is {metadata['format']!r}, expected {FORMAT!r}")
        arrays = {field: tensors[name] for name, field in FIELD_BY_ARRAY_NAME.items()}
        codebook = Codebook(dict(metadata["made_for"]), source=source, **arrays)
        if codebook.digest != metadata["digest"]:
            raise ValueError("it is damaged")
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise DenseLoopError(f"codebook: cannot read {source} as a codebook ({error})") from error
    return codebook


def fit_kmeans(points: np.ndarray, cluster_count: int) -> np.ndarray:
    import faiss

    clusters = faiss.Kmeans(points.shape[1], cluster_count, seed=1, min_points_per_centroid=1)
    clusters.train(np.ascontiguousarray(points, np.float32))
    return np.asarray(clusters.centroids)
