"""Extracts the output of any layer of a network as a non-negative feature map."""

import math
from collections.abc import Sequence
from difflib import get_close_matches

import torch

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.training.networks import Network

InputSize = tuple[int, int]  # Height, width.


class LayerExtractor(torch.nn.Module):
    """Maps RGB images from 0 to 1 to one N×C×h×w map per layer. C is a multiple of 4."""

    def __init__(self, network: Network, names: Sequence[str], input_size: InputSize) -> None:
        super().__init__()
        self.network, self.input_size = network.module, input_size
        self.mean = torch.tensor(network.mean).view(1, 3, 1, 1)
        self.std = torch.tensor(network.std).view(1, 3, 1, 1)
        if set_input_size := getattr(self.network, "set_input_size", None):
            set_input_size(img_size=input_size)  # Transformers resample their position embeddings.
        layers = dict(self.network.named_modules(remove_duplicate=False))
        for name in names:
            if not name or name not in layers:
                nearest = ", ".join(get_close_matches(name.lower(), list(layers)[1:], 5, 0))
                raise DenseLoopError(f"{network.name} has no layer '{name}'; nearest: {nearest}")
        self.names, self.layers = names, [layers[name] for name in names]
        self.eval()

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        feature_maps = self.extract_feature_maps(image)
        for name in self.names:
            if name not in feature_maps:
                raise DenseLoopError(
                    f"layer '{name}' outputs no feature map; omit the layer argument to list the "
                    "layers that do"
                )
        return tuple(feature_maps[name] for name in self.names)

    def extract_feature_maps(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the feature maps by layer name. A layer that runs twice gives its last output."""
        feature_maps: dict[str, torch.Tensor] = {}
        prefix_token_count = getattr(self.network, "num_prefix_tokens", 1)

        def record_output(name: str, output: object) -> None:
            feature_map = convert_to_feature_map(output, self.input_size, prefix_token_count)
            if feature_map is not None:
                # The ReLU also copies, before a later layer can overwrite its input in place.
                feature_maps[name] = pad_channels(feature_map.relu())

        hooks = [
            layer.register_forward_hook(
                lambda _, __, output, name=name: record_output(name, output)
            )
            for name, layer in zip(self.names, self.layers, strict=True)
        ]
        try:
            self.network((image - self.mean) / self.std)
        finally:
            for hook in hooks:
                hook.remove()
        return feature_maps


def convert_to_feature_map(
    output: object, input_size: InputSize, prefix_token_count: int
) -> torch.Tensor | None:
    """Convert a channels-first, channels-last or token `output` to N×C×h×w, else return None."""
    if not isinstance(output, torch.Tensor) or output.ndim not in (3, 4):
        return None
    shape = [int(length) for length in output.shape[1:]]
    if output.ndim == 3:
        token_count, channels = shape
        for stride in range(1, min(input_size) // 2 + 1):
            rows, columns = input_size[0] // stride, input_size[1] // stride
            if token_count - rows * columns in (0, prefix_token_count):
                patches = output[:, token_count - rows * columns :]
                return patches.transpose(1, 2).reshape(-1, channels, rows, columns)
        return None

    def compute_aspect_error(rows: int, columns: int) -> float:
        return abs(math.log(rows * input_size[1] / (columns * input_size[0])))

    if min(shape) < 2:  # Pooled to a single cell.
        return None
    is_channels_last = compute_aspect_error(*shape[:2]) < compute_aspect_error(*shape[1:])
    return output.permute(0, 3, 1, 2) if is_channels_last else output


def pad_channels(feature_map: torch.Tensor) -> torch.Tensor:
    """Append zero channels up to a multiple of 4. They do not change the detector's max pooling."""
    padding_count = -int(feature_map.shape[1]) % 4
    if not padding_count:
        return feature_map
    return torch.cat(
        [feature_map, torch.zeros_like(feature_map[:, :1]).repeat(1, padding_count, 1, 1)], 1
    )
