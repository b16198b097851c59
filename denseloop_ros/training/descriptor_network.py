"""The detector's network in torch: three dense blocks, and the cell and keypoint heads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from denseloop_ros.features.densenet import IMAGENET_MEAN, IMAGENET_STD
from denseloop_ros.training.geometric import sample_at_positions

Weights = Mapping[str, Tensor]

BLOCK_COUNT = 3
DESCRIPTOR_BITS = 256
_KEYPOINT_CHANNELS = 128  # From each of the first two blocks.


class DescriptorNetwork(nn.Module):
    """The layers have the shapes of `weights`, and the names that the weights file uses."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        stem_options = dict(stride=2, padding=3)
        self.features: Any = _build_layers(weights, "features", conv0=stem_options, norm0={})
        channels = []
        for number in range(1, BLOCK_COUNT + 1):
            self.features[f"denseblock{number}"] = _build_dense_block(weights, number)
            name = f"transition{number}"
            layers: dict = dict(norm={}, conv={}) if number < BLOCK_COUNT else dict(norm={})
            self.features[name] = _build_layers(weights, f"features.{name}", **layers)
            channels.append(len(weights[f"features.{name}.norm.weight"]))
        self.head = nn.Linear(channels[2], DESCRIPTOR_BITS)
        self.p1, self.p2 = (nn.Conv2d(count, _KEYPOINT_CHANNELS, 1) for count in channels[:2])
        self.p3 = nn.Sequential(nn.ReLU(), nn.Linear(2 * _KEYPOINT_CHANNELS, DESCRIPTOR_BITS))
        self.pixel_mean, self.pixel_std = (
            nn.Buffer(torch.tensor(values).float(), persistent=False)
            for values in (IMAGENET_MEAN, IMAGENET_STD)
        )
        self.load_state_dict(weights, strict=False)  # ImageNet and random weights have no heads.

    def forward(self, views: Tensor) -> list[Tensor]:
        """Return each block's feature map for N×1×H×W grayscale `views` from 0 to 1."""
        layers, feature_maps = self.features, []
        x = (views - self.pixel_mean) / self.pixel_std
        with enable_mixed_precision(views.device):
            x = layers.conv0(x.contiguous(memory_format=torch.channels_last))
            x = functional.max_pool2d(layers.norm0(x).relu(), 3, 2, 1)
            for number in range(1, BLOCK_COUNT + 1):
                for layer in layers[f"denseblock{number}"].values():
                    bottleneck = layer.conv1(layer.norm1(x).relu())
                    x = torch.cat([x, layer.conv2(layer.norm2(bottleneck).relu())], dim=1)
                transition = layers[f"transition{number}"]
                feature_maps.append(transition.norm(x).relu())
                if number < BLOCK_COUNT:
                    x = transition.conv(functional.avg_pool2d(feature_maps[-1], 2))
        return feature_maps

    def compute_cell_logits(self, feature_maps: list[Tensor]) -> Tensor:
        """Return N×cells×bits logits, whose signs are the binary descriptors."""
        return self.head(root_normalize(feature_maps[2]))

    def compute_keypoint_logits(self, feature_maps: list[Tensor], positions: Tensor) -> Tensor:
        """Return N×keypoints×bits logits for N×keypoints×2 `positions` from −1 to 1."""
        with enable_mixed_precision(positions.device):
            maps = self.p1(feature_maps[0]), self.p2(feature_maps[1])
        samples = [sample_at_positions(each.float(), positions.mT[..., None]) for each in maps]
        return self.p3(flatten_grid(torch.cat(samples, dim=1)))


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return a bfloat16 context for a GPU. A CUDA graph cannot use autocast's weight cache."""
    return torch.autocast("cuda", torch.bfloat16, device.type == "cuda", cache_enabled=False)


def flatten_grid(feature_map: Tensor) -> Tensor:
    """Convert N×C×h×w to N×(h·w)×C in float32."""
    return feature_map.float().flatten(2).transpose(1, 2)


def root_normalize(feature_map: Tensor) -> Tensor:
    """Return N×cells×C square roots of unit length. The epsilon bounds the gradient at 0."""
    return (functional.normalize(flatten_grid(feature_map), p=1, dim=2) + 1e-8).sqrt()


def _build_dense_block(weights: Weights, block_number: int) -> nn.ModuleDict:
    block, prefix = nn.ModuleDict(), f"features.denseblock{block_number}"
    while f"{prefix}.{(name := f'denselayer{len(block) + 1}')}.conv1.weight" in weights:
        block[name] = _build_layers(
            weights, f"{prefix}.{name}", norm1={}, conv1={}, norm2={}, conv2=dict(padding=1)
        )
    return block


def _build_layers(weights: Weights, prefix: str, **layer_options: dict) -> nn.ModuleDict:
    """Build a batch norm or a convolution for each name, in the shape of its weights."""
    layers = nn.ModuleDict()
    for name, options in layer_options.items():
        output_channels, *kernel_shape = weights[f"{prefix}.{name}.weight"].shape
        if kernel_shape:
            input_channels, size, _ = kernel_shape
            layers[name] = nn.Conv2d(input_channels, output_channels, size, bias=False, **options)
        else:
            layers[name] = nn.BatchNorm2d(output_channels)
    return layers
