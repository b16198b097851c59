"""DenseNet-121 as ONNX operators, straight from weights under torchvision's names."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from denseloop_ros.features.onnx_builder import FLOAT, OnnxGraphBuilder, TensorName

Weights = Mapping[str, np.ndarray]

LAYERS_PER_BLOCK = (6, 12, 24, 16)
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1)
IMAGENET_STD = np.array([0.229, 0.224, 0.225]).reshape(3, 1, 1)
NORM_EPSILON = 1e-5


class BatchNorm(NamedTuple):
    """A batch norm, scale · x + shift, and the statistics that x had in training."""

    scale: np.ndarray
    shift: np.ndarray
    mean: np.ndarray
    sigma: np.ndarray

    def fold_into_kernel(self, kernel: np.ndarray) -> np.ndarray:
        """The kernel that gives a convolution's output already scaled."""
        return kernel * self.scale.reshape(-1, 1, 1, 1)

    @property
    def kernel(self) -> np.ndarray:
        """The norm as a depthwise convolution, which fuses with its ReLU and can be quantized."""
        return self.scale.reshape(-1, 1, 1, 1)


class Layer(NamedTuple):
    norm1: BatchNorm
    conv1: np.ndarray
    norm2: BatchNorm
    conv2: np.ndarray


class Block(NamedTuple):
    transition: np.ndarray | None  # From the block before.
    layers: list[Layer]
    last: BatchNorm


class DenseNet(NamedTuple):
    stem: np.ndarray
    stem_norm: BatchNorm
    blocks: list[Block]


class BlockFeatures(Protocol):
    """A block's output, after its batch norm and ReLU."""

    def flatten_cells(self, graph: OnnxGraphBuilder) -> TensorName:
        """N×cells×C floats: one local descriptor for each position."""

    def sample_projected(
        self,
        graph: OnnxGraphBuilder,
        matrix: np.ndarray,
        cells: TensorName,
        interpolation_weights: TensorName,
    ) -> TensorName:
        """The descriptors at `cells`, summed with `interpolation_weights`, times a C×D `matrix`.

        `cells` indexes the cells of the whole batch.
        """

    def multiply_matrix(
        self, graph: OnnxGraphBuilder, rectified: TensorName, matrix: np.ndarray
    ) -> TensorName:
        """N×rows×C non-negative floats times `matrix`, at the features' own precision."""


class FloatFeatures(NamedTuple):
    planes: TensorName  # N×C×H×W
    channels: int

    def flatten_cells(self, graph: OnnxGraphBuilder) -> TensorName:
        flat = graph.add_op("Reshape", self.planes, [0, self.channels, -1])
        return graph.add_op("Transpose", flat, perm=[0, 2, 1])

    def sample_projected(
        self,
        graph: OnnxGraphBuilder,
        matrix: np.ndarray,
        cells: TensorName,
        interpolation_weights: TensorName,
    ) -> TensorName:
        rows = graph.add_op("Reshape", self.flatten_cells(graph), [-1, self.channels])
        return graph.add_op(
            "MatMul",
            interpolation_weights,
            graph.add_op("Gather", self.multiply_matrix(graph, rows, matrix), cells),
        )

    def multiply_matrix(
        self, graph: OnnxGraphBuilder, rectified: TensorName, matrix: np.ndarray
    ) -> TensorName:
        return graph.add_op("MatMul", rectified, matrix)


def read_densenet(weights: Weights, block_count: int) -> DenseNet:
    """Read `block_count` blocks. Their layer counts and widths follow from `weights`."""

    def get_kernel(name: str) -> np.ndarray:
        """In the file's own precision, which saves memory until it is used."""
        return weights[f"features.{name}.weight"]

    def read_norm(name: str) -> BatchNorm:
        bias, mean, variance = (
            weights[f"features.{name}.{part}"] for part in ("bias", "running_mean", "running_var")
        )
        scale = get_kernel(name).astype(np.float32) / np.sqrt(variance + NORM_EPSILON)
        return BatchNorm(scale, bias - mean * scale, mean, np.sqrt(variance))

    def read_layer(name: str) -> Layer:
        conv1, conv2 = get_kernel(f"{name}.conv1"), get_kernel(f"{name}.conv2")
        return Layer(read_norm(f"{name}.norm1"), conv1, read_norm(f"{name}.norm2"), conv2)

    def read_block(number: int) -> Block:
        names = (f"denseblock{number}.denselayer{n + 1}" for n in range(max(LAYERS_PER_BLOCK)))
        layers = [read_layer(name) for name in names if f"features.{name}.conv1.weight" in weights]
        last = read_norm("norm5" if number == len(LAYERS_PER_BLOCK) else f"transition{number}.norm")
        if len(last.shift) != len(layers[-1].norm1.shift) + len(layers[-1].conv2):
            raise ValueError(f"block {number} lacks a layer")
        return Block(
            get_kernel(f"transition{number - 1}.conv") if number > 1 else None, layers, last
        )

    return DenseNet(
        get_kernel("conv0"), read_norm("norm0"), [read_block(n + 1) for n in range(block_count)]
    )


def build_rgb_planes(graph: OnnxGraphBuilder, pixels: TensorName) -> TensorName:
    """Convert N×H×W×3 or gray N×H×W×1 bytes to N×3×H×W floats from 0 to 1."""
    planes = graph.add_op("Transpose", graph.add_op("Cast", pixels, to=FLOAT), perm=[0, 3, 1, 2])
    return graph.add_op("Mul", planes, np.full((3, 1, 1), 1 / 255))


def build_float_densenet(
    graph: OnnxGraphBuilder, net: DenseNet, pixels: TensorName
) -> list[BlockFeatures]:
    """The features after each block. A layer's input is all earlier outputs of its block."""
    op = graph.add_op
    x = op("Mul", op("Sub", build_rgb_planes(graph, pixels), IMAGENET_MEAN), 1 / IMAGENET_STD)
    x = _build_conv_norm_relu(graph, x, net.stem, net.stem_norm, pads=[3] * 4, strides=[2, 2])
    x = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    features: list[BlockFeatures] = []
    for transition, layers, last in net.blocks:
        if transition is not None:
            # Pooling before the 1×1 convolution gives the same result for a quarter of the work.
            x = op("Conv", op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]), transition)
        for layer in layers:
            new = _build_conv_norm_relu(
                graph, _build_norm_relu(graph, x, layer.norm1), layer.conv1, layer.norm2
            )
            x = op("Concat", x, op("Conv", new, layer.conv2, pads=[1] * 4), axis=1)
        x = _build_norm_relu(graph, x, last)
        features.append(FloatFeatures(x, len(last.shift)))
    return features


def _build_conv_norm_relu(
    graph: OnnxGraphBuilder, x: TensorName, kernel: np.ndarray, norm: BatchNorm, **layout: list
) -> TensorName:
    return graph.add_op(
        "Relu", graph.add_op("Conv", x, norm.fold_into_kernel(kernel), norm.shift, **layout)
    )


def _build_norm_relu(graph: OnnxGraphBuilder, x: TensorName, norm: BatchNorm) -> TensorName:
    return graph.add_op(
        "Relu", graph.add_op("Conv", x, norm.kernel, norm.shift, group=len(norm.shift))
    )
