"""DenseNet on gray images in 8-bit integers, for CPUs.

It needs no calibration images: the batch norms record every channel's mean and standard deviation.
So each channel gets its own range, which is folded into the weights that write and read it.
"""

from typing import Any, NamedTuple

import numpy as np

from denseloop_ros.features.densenet import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    BatchNorm,
    BlockFeatures,
    DenseNet,
)
from denseloop_ros.features.onnx_builder import FLOAT, OnnxGraphBuilder, TensorName

SIGNED_RANGE_SIGMAS = 9  # The range on either side of a channel's mean.
RECTIFIED_RANGE_SIGMAS = 11
WEIGHT_LIMIT = 63  # Seven bits, because sums of full 8-bit products saturate on CPUs with no VNNI.
_ONE = np.float32(1)
_EPSILON = 1e-8


class Quantization(NamedTuple):
    """Per channel, a real value is (byte − zero) · step + offset."""

    step: np.ndarray
    offset: np.ndarray
    zero: np.uint8

    def slice_channels(self, start: int, end: int) -> "Quantization":
        return Quantization(self.step[start:end], self.offset[start:end], self.zero)


class ByteFeatures(NamedTuple):
    planes: TensorName  # N×C×H×W
    step: np.ndarray

    def flatten_cells(self, graph: OnnxGraphBuilder) -> TensorName:
        rows = graph.add_op(
            "Reshape", self._transpose_to_channels_last(graph), [0, -1, len(self.step)]
        )
        return graph.add_op("Mul", graph.add_op("Cast", rows, to=FLOAT), self.step)

    def sample_projected(
        self,
        graph: OnnxGraphBuilder,
        matrix: np.ndarray,
        cells: TensorName,
        interpolation_weights: TensorName,
    ) -> TensorName:
        weights, scale = _quantize_columns(matrix * self.step[:, None])
        rows = graph.add_op(
            "Reshape", self._transpose_to_channels_last(graph), [-1, len(self.step)]
        )
        sums = graph.add_op("Gather", graph.add_op("MatMulInteger", rows, weights), cells)
        return graph.add_op(
            "Mul",
            graph.add_op("MatMul", interpolation_weights, graph.add_op("Cast", sums, to=FLOAT)),
            scale,
        )

    def multiply_matrix(
        self, graph: OnnxGraphBuilder, rectified: TensorName, matrix: np.ndarray
    ) -> TensorName:
        op, (weights, scale) = graph.add_op, _quantize_columns(matrix)
        # Each frame has its own range, so the others in its batch have no effect.
        maximum = op("Add", op("ReduceMax", rectified, axes=[1, 2]), _EPSILON)
        rows = op("QuantizeLinear", op("Mul", rectified, op("Div", 255.0, maximum)), _ONE)
        sums = op("Cast", op("MatMulInteger", rows, weights), to=FLOAT)
        return op("Mul", sums, op("Mul", maximum, scale / 255))

    def _transpose_to_channels_last(self, graph: OnnxGraphBuilder) -> TensorName:
        """This is free, since ONNX Runtime stores them in that layout."""
        return graph.add_op("Transpose", self.planes, perm=[0, 2, 3, 1])


def build_int8_densenet(
    graph: OnnxGraphBuilder, net: DenseNet, pixels: TensorName, size: tuple[int, int]
) -> list[BlockFeatures]:
    """Like `build_float_densenet`, for N×H×W×1 gray `pixels` of `size` (width, height)."""
    x, quantization = _build_stem(graph, net, pixels, size)
    features: list[BlockFeatures] = []
    for transition, layers, last in net.blocks:
        step = np.maximum(last.sigma, _EPSILON) * SIGNED_RANGE_SIGMAS / 128
        state = Quantization(step, last.mean, np.uint8(128))
        identity_kernel = np.ones((len(quantization.step), 1, 1, 1))
        if transition is not None:
            x = _build_quantized_conv(
                graph,
                x,
                identity_kernel * np.full((2, 2), 0.25),
                0,
                quantization,
                quantization,
                strides=[2, 2],
            )
        entry = identity_kernel if transition is None else transition
        x = _build_quantized_conv(
            graph, x, entry, 0, quantization, state.slice_channels(0, len(entry))
        )
        for norm1, conv1, norm2, conv2 in layers:
            width, normed, bottleneck = (
                len(norm1.shift),
                _compute_relu_quantization(norm1),
                _compute_relu_quantization(norm2),
            )
            new = _build_quantized_conv(
                graph, x, norm1.kernel, norm1.shift, state.slice_channels(0, width), normed
            )
            new = _build_quantized_conv(
                graph, new, norm2.fold_into_kernel(conv1), norm2.shift, normed, bottleneck
            )
            grown = state.slice_channels(width, width + len(conv2))
            new = _build_quantized_conv(graph, new, conv2, 0, bottleneck, grown, pads=[1] * 4)
            x = graph.add_op("Concat", x, new, axis=1)
        quantization = _compute_relu_quantization(last)
        x = _build_quantized_conv(graph, x, last.kernel, last.shift, state, quantization)
        features.append(ByteFeatures(x, quantization.step))
    return features


def _build_stem(
    graph: OnnxGraphBuilder, net: DenseNet, pixels: TensorName, size: tuple[int, int]
) -> tuple[TensorName, Quantization]:
    """The first convolution, with one gray plane for all three colors.

    Each 2×2 block of pixels becomes four channels, so the 7×7 kernel of stride 2 becomes a 4×4 one
    of stride 1, which a CPU runs much faster.
    """
    op, (width, height) = graph.add_op, size
    color_kernel = net.stem_norm.fold_into_kernel(net.stem) / IMAGENET_STD
    mid_gray = np.uint8(round(255 * IMAGENET_MEAN.mean()))  # The padding value.
    bias = net.stem_norm.shift + (color_kernel * (mid_gray / 255 - IMAGENET_MEAN)).sum(
        axis=(1, 2, 3)
    )
    kernel = np.pad(color_kernel.sum(axis=1), [(0, 0), (1, 0), (1, 0)]).reshape(-1, 4, 2, 4, 2)
    kernel = kernel.transpose(0, 2, 4, 1, 3).reshape(-1, 4, 4, 4)
    blocks = op("Reshape", pixels, [0, height // 2, 2, width // 2, 2])
    blocks = op("Reshape", op("Transpose", blocks, perm=[0, 1, 3, 2, 4]), [0, 0, 0, 4])
    gray, quantization = (
        Quantization(np.full(4, 1 / 255), np.zeros(4), mid_gray),
        _compute_relu_quantization(net.stem_norm),
    )
    planes = op("Transpose", blocks, perm=[0, 3, 1, 2])
    x = _build_quantized_conv(graph, planes, kernel, bias, gray, quantization, pads=[2, 2, 1, 1])
    return op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), quantization


def _quantize_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`matrix` as int8, and the scale of each column."""
    scale = np.maximum(abs(matrix).max(axis=0) / WEIGHT_LIMIT, _EPSILON)
    return np.rint(matrix / scale).astype(np.int8), scale


def _compute_relu_quantization(norm: BatchNorm) -> Quantization:
    """For the output of `norm`. Unsigned bytes saturate at 0, which applies the ReLU."""
    mean, sigma = norm.scale * norm.mean + norm.shift, abs(norm.scale) * norm.sigma
    step = np.maximum(mean + RECTIFIED_RANGE_SIGMAS * sigma, _EPSILON) / 255
    return Quantization(step, np.zeros_like(step), np.uint8(0))


def _build_quantized_conv(
    graph: OnnxGraphBuilder,
    x: TensorName,
    kernel: np.ndarray,
    bias: np.ndarray | float,
    source: Quantization,
    target: Quantization,
    **layout: Any,
) -> TensorName:
    groups = len(source.step) // kernel.shape[1]
    per_input = (groups, -1, 1, 1)
    bias = bias + (kernel * source.offset.reshape(per_input)).sum(axis=(1, 2, 3))
    bias = (bias - target.offset) / target.step
    kernel = kernel * source.step.reshape(per_input) / target.step.reshape(-1, 1, 1, 1)
    # The second term keeps the bias of a dead channel inside 32 bits.
    scale = np.maximum(abs(kernel).max(axis=(1, 2, 3)) / WEIGHT_LIMIT, (abs(bias) + 1) / 2**24)
    return graph.add_op(
        "QLinearConv",
        *(x, _ONE, source.zero),
        *(np.rint(kernel / scale.reshape(-1, 1, 1, 1)).astype(np.int8), scale, np.int8(0)),
        *(_ONE, target.zero),
        np.rint(bias / scale).astype(np.int32),
        group=groups,
        **layout,
    )
