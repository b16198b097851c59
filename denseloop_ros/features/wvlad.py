"""The paper's encoding of a feature map: 4-max-pooling, the FW and CW weights, and VLAD."""

import numpy as np

from denseloop_ros.features.onnx_builder import FLOAT, OnnxGraphBuilder, TensorName

POOL = 4
EPSILON = 1e-12  # Keeps an empty feature map from dividing by zero.


def max_pool_channels(graph: OnnxGraphBuilder, cells: TensorName) -> TensorName:
    """Keep the greatest of each four neighboring channels."""
    return graph.add_op("MaxPool", cells, kernel_shape=[POOL], strides=[POOL])


def build_cell_weighting(graph: OnnxGraphBuilder, cells: TensorName) -> TensorName:
    """Equations 1 to 7: favor the cells that respond strongly and the channels that seldom do."""
    op = graph.add_op
    response = op("ReduceSum", cells, [2])
    length = op("Add", op("ReduceL2", response, axes=[1]), EPSILON)
    cell_weight = op("Sqrt", op("Div", response, length))

    active_fraction = op("ReduceMean", op("Cast", op("Greater", cells, 0.0), to=FLOAT), axes=[1])
    # A channel that never fires is all zeros, so any finite weight gives equation 5's result.
    rarity = op(
        "Div",
        op("Add", op("ReduceSum", active_fraction, [2]), EPSILON),
        op("Add", active_fraction, EPSILON),
    )
    return op("Mul", op("Mul", cells, cell_weight), op("Log", rarity))


def build_vlad(graph: OnnxGraphBuilder, cells: TensorName, centers: np.ndarray) -> TensorName:
    """Equation 8, then power and L2 normalization. Returns N×(K·D)."""
    op = graph.add_op
    similarity = op("Sub", op("MatMul", cells, centers.T), (centers**2).sum(axis=1) / 2)
    nearest = op("GreaterOrEqual", similarity, op("ReduceMax", similarity, axes=[2]))
    members = op("Transpose", op("Cast", nearest, to=FLOAT), perm=[0, 2, 1])
    counts = op("ReduceSum", members, [2])
    residuals = op("Flatten", op("Sub", op("MatMul", members, cells), op("Mul", counts, centers)))
    power_normalized = op("Div", residuals, op("Sqrt", op("Add", op("Abs", residuals), EPSILON)))
    return op(
        "Div", power_normalized, op("Add", op("ReduceL2", power_normalized, axes=[1]), EPSILON)
    )
