"""The trained point descriptor: the first two blocks, sampled at a point and projected."""

from collections.abc import Sequence

import numpy as np

from denseloop_ros.features.densenet import BlockFeatures, Weights
from denseloop_ros.features.onnx_builder import FLOAT, INT32, OnnxGraphBuilder, TensorName

POINT_BITS = 256
_FIRST_STRIDE = 4
_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])


def build_point_descriptors(
    graph: OnnxGraphBuilder,
    weights: Weights,
    blocks: Sequence[BlockFeatures],
    points: TensorName,
    size: tuple[int, int],
) -> TensorName:
    """N×P×256 booleans for N×P×2 `points`, in fractions of the image `size` (width, height)."""
    op, samples = graph.add_op, []
    for level, name in enumerate(("p1", "p2")):
        grid = np.array(size) // (_FIRST_STRIDE << level)
        cells, interpolation_weights = _build_bilinear_indices(graph, points, grid)
        mixed = blocks[level].sample_projected(
            graph, weights[f"{name}.weight"][..., 0, 0].T, cells, interpolation_weights
        )
        samples.append(op("Add", mixed, weights[f"{name}.bias"]))
    joined = op("Squeeze", op("Relu", op("Concat", *samples, axis=3)), [2])
    sums = blocks[-1].multiply_matrix(graph, joined, weights["p3.1.weight"].T)
    return op("Greater", sums, -weights["p3.1.bias"])


def _build_bilinear_indices(
    graph: OnnxGraphBuilder, points: TensorName, grid: np.ndarray
) -> tuple[TensorName, TensorName]:
    """The indices of the N×P×4 cells around `points`, and their N×P×1×4 bilinear weights."""
    op, last = graph.add_op, grid - 1.0
    position = op("Min", op("Relu", op("Sub", op("Mul", points, grid * 1.0), 0.5)), last)
    first = op("Min", op("Floor", position), last - 1)
    fraction = op("Unsqueeze", op("Sub", position, first), [2])
    # Along each axis, a corner's weight is 1 − fraction or fraction, and the two are multiplied.
    axis_weights = op("Add", op("Mul", fraction, 2.0 * _CORNERS - 1), 1.0 - _CORNERS)
    interpolation_weights = op(
        "Mul", op("Gather", axis_weights, 0, axis=3), op("Gather", axis_weights, 1, axis=3)
    )
    strides = np.array([1.0, grid[0]])
    cell_indices = op("Add", op("ReduceSum", op("Mul", first, strides), [2]), _CORNERS @ strides)
    frame_indices = op("Range", 0, op("Squeeze", op("Shape", points, end=1)), 1)
    frame_offsets = op(
        "Mul", op("Unsqueeze", op("Cast", frame_indices, to=FLOAT), [1, 2]), 1.0 * grid.prod()
    )
    return op("Cast", op("Add", cell_indices, frame_offsets), to=INT32), op(
        "Unsqueeze", interpolation_weights, [2]
    )
