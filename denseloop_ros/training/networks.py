"""Builds a torchvision or timm network, and loads its weights from safetensors files only."""

from collections import Counter
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, resolve_model_data_config

from denseloop_ros.errors import DenseLoopError

TORCHVISION_PREFIX = "torchvision/"
SAVE_COMMAND = "safetensors.torch.save_model(model, 'weights.safetensors')"


@dataclass
class Network:
    name: str
    module: torch.nn.Module
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    missing_keys: list[str] = field(default_factory=list)  # Tensors that the checkpoint lacks.


def build_network(name: str) -> Network:
    """Build `name` with random weights: `torchvision/NAME`, `timm/NAME`, or a bare timm name."""
    name = name.strip().removeprefix("timm/")
    known_names = [
        TORCHVISION_PREFIX + model for model in torchvision.models.list_models(torchvision.models)
    ]
    known_names += timm.list_models() + timm.list_pretrained()
    if name not in known_names:
        nearest = ", ".join(get_close_matches(name, known_names, 4)) or "none"
        raise DenseLoopError(
            f"network {name} is in neither torchvision nor timm; nearest: {nearest}"
        )
    if not name.startswith(TORCHVISION_PREFIX):
        module = timm.create_model(name).eval()
        config = resolve_model_data_config(module)
        return Network(name, module, config["mean"], config["std"])
    model_name = name.removeprefix(TORCHVISION_PREFIX)
    # torchvision sets these two options only when it loads its own pickled weights.
    inception_options = {"transform_input": True, "init_weights": False}
    options = inception_options if model_name in ("googlenet", "inception_v3") else {}
    return Network(name, torchvision.models.get_model(model_name, **options).eval())


def load_network(name: str, checkpoint: Path | None = None) -> Network:
    """Build `name` with the weights in `checkpoint`, or else with its published weights."""
    network = build_network(name)
    if checkpoint or network.name.startswith(TORCHVISION_PREFIX):
        load_checkpoint(network, checkpoint or fetch_torchvision_weights(network.name))
    else:
        # By default, timm falls back to a pickle where there is no safetensors file.
        config_overlay = {"file": str(fetch_timm_weights(network.name)), "custom_load": False}
        network.module = timm.create_model(
            network.name, pretrained=True, pretrained_cfg_overlay=config_overlay
        ).eval()
    return network


def fetch_timm_weights(name: str) -> Path:
    config = timm.models.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise DenseLoopError(f"{name} has no weights on the Hugging Face Hub; pass --checkpoint")
    try:
        return Path(hf_hub_download(config.hf_hub_id, "model.safetensors"))
    except OSError as error:
        raise DenseLoopError(
            f"cannot fetch model.safetensors of {config.hf_hub_id} ({type(error).__name__}); "
            "check the connection, or pass a copy with --checkpoint"
        ) from error


def fetch_torchvision_weights(name: str) -> Path:
    """torchvision publishes pickles, but timm republishes many of them as safetensors."""
    model_name = name.removeprefix(TORCHVISION_PREFIX)
    if f"{model_name}.tv_in1k" not in timm.list_pretrained():
        raise DenseLoopError(
            f"the weights of {name} are published only as a pickle, which is never loaded here; "
            f"run model = torchvision.models.{model_name}(weights='DEFAULT'); {SAVE_COMMAND} "
            "and pass that file with --checkpoint"
        )
    return fetch_timm_weights(f"{model_name}.tv_in1k")


def load_checkpoint(network: Network, path: Path) -> None:
    """Load the tensors of `path` that match by name and shape, and fill the others with NaN.

    A missing tensor is then an error only for the layers that depend on it.
    """
    checkpoint = read_checkpoint(path)
    expected_tensors = network.module.state_dict()
    # Training wrappers add a prefix, such as `module.` or `backbone.`, to every key.
    prefixes = Counter(
        key[:start]
        for key in checkpoint
        for start in range(len(key))
        if (start == 0 or key[start - 1] == ".") and key[start:] in expected_tensors
    ).most_common(2)
    if len(prefixes) == 2 and prefixes[0][1] == prefixes[1][1]:
        raise DenseLoopError(
            f"{path} holds two networks, under '{prefixes[0][0]}' and '{prefixes[1][0]}'; "
            "expected one network per file"
        )
    prefix = prefixes[0][0] if prefixes else ""
    for key, tensor in expected_tensors.items():
        loaded = checkpoint.get(prefix + key)
        if loaded is not None and loaded.shape == tensor.shape:
            tensor.copy_(loaded)
        elif tensor.is_floating_point():
            tensor.fill_(torch.nan)
            network.missing_keys.append(key)


def read_checkpoint(path: Path) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise DenseLoopError(f"the checkpoint {path} is not a file")
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise DenseLoopError(
            f"{path} is not a valid safetensors file. A .pth or .ckpt is a pickle, which can run "
            "code and is never loaded here; load your model as you do in training, "
            f"then run {SAVE_COMMAND}"
        ) from error
