"""The DenseNets that can be trained from scratch, and their random initial weights."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from denseloop_ros.features.wvlad import POOL
from denseloop_ros.training.config import ArchitectureName

CENTROID_COUNT = 32


class BlockShape(NamedTuple):
    input_channels: int
    layer_count: int
    bottleneck_channels: int
    growth_rate: int


# A layer's normalization and concatenation cost as much int8 time as a narrow convolution, so
# these have fewer and wider layers than DenseNet-121.
ARCHITECTURES = {
    ArchitectureName.SLIM: (
        BlockShape(48, 3, 64, 32),
        BlockShape(128, 4, 96, 48),
        BlockShape(256, 8, 192, 96),
    ),
    ArchitectureName.MEDIUM: (
        BlockShape(64, 4, 64, 32),
        BlockShape(128, 6, 128, 64),
        BlockShape(256, 8, 288, 96),
    ),
}


def create_random_weights(architecture: ArchitectureName) -> dict[str, Tensor]:
    """Return reproducible weights that define the shapes of a `DescriptorNetwork`."""
    generator = torch.Generator().manual_seed(0)
    weights = {}

    def add_convolution(name: str, output_channels: int, input_channels: int, size: int) -> None:
        kernel = torch.empty(output_channels, input_channels, size, size)
        weights[f"features.{name}.weight"] = nn.init.kaiming_normal_(kernel, generator=generator)

    def add_norm(name: str, channels: int) -> None:
        weights[f"features.{name}.weight"] = torch.ones(channels)

    blocks = ARCHITECTURES[architecture]
    channels = blocks[0].input_channels
    add_convolution("conv0", channels, 3, 7)
    add_norm("norm0", channels)
    for block_number, block in enumerate(blocks, 1):
        if block_number > 1:
            add_convolution(f"transition{block_number - 1}.conv", block.input_channels, channels, 1)
        channels = block.input_channels
        for layer_number in range(1, block.layer_count + 1):
            layer = f"denseblock{block_number}.denselayer{layer_number}"
            add_norm(f"{layer}.norm1", channels)
            add_convolution(f"{layer}.conv1", block.bottleneck_channels, channels, 1)
            add_norm(f"{layer}.norm2", block.bottleneck_channels)
            add_convolution(f"{layer}.conv2", block.growth_rate, block.bottleneck_channels, 3)
            channels += block.growth_rate
        add_norm(f"transition{block_number}.norm", channels)
    # The first k-means update reseeds these centroids.
    return weights | {"centres": torch.zeros(CENTROID_COUNT, channels // POOL)}
