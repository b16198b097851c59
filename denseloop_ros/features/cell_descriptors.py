"""Cell descriptors: 256 bits for each position of the feature map, for re-ranking."""

import numpy as np

from denseloop_ros.features.densenet import BlockFeatures
from denseloop_ros.features.onnx_builder import OnnxGraphBuilder, TensorName
from denseloop_ros.features.wvlad import EPSILON

CELL_BITS = 256


def apply_root_normalization(graph: OnnxGraphBuilder, cells: TensorName) -> TensorName:
    """L1-normalize and take square roots, so that no strong channel dominates."""
    total = graph.add_op("Add", graph.add_op("ReduceSum", cells, [2]), EPSILON)
    return graph.add_op("Sqrt", graph.add_op("Div", cells, total))


def build_cell_descriptors(
    graph: OnnxGraphBuilder,
    block: BlockFeatures,
    cells: TensorName,
    axes: np.ndarray,
    thresholds: np.ndarray,
) -> TensorName:
    """One bit per axis: whether a cell's projection on `axes` exceeds `thresholds`."""
    return graph.add_op(
        "Greater",
        block.multiply_matrix(graph, apply_root_normalization(graph, cells), axes),
        thresholds,
    )


def compute_principal_axes(normalized_cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of N×C cells, and their C×`CELL_BITS` strongest axes (fewer if C is less)."""
    mean = normalized_cells.mean(axis=0)
    centered = normalized_cells - mean
    return mean, np.linalg.eigh(centered.T @ centered)[1][:, ::-1][:, :CELL_BITS]
