"""Negative evidence: two views must agree throughout the region in which they overlap.

A poster, a van or a lawn can match while the rest of the view conflicts. The consistent cells
predict the position of every other cell, and each is compared at that position.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.common.view import HALF_SIZE
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.place_recognition.cells import CellMatch, get_cell_grid

_KERNEL_SIGMA_CELLS = 2.0  # The range over which one cell's parallax predicts that of others.
# This fraction of the similarity of well-matched cells counts as full agreement.
_FULL_AGREEMENT_RATIO = 0.85
_MIN_FULL_AGREEMENT_SIMILARITY = 0.31  # The lower bound on the similarity for full agreement.
_CONFLICT_THRESHOLD = 0.4
_NEIGHBOR_OFFSETS = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
# Penalizes zoom and roll when few cells are consistent.
_AFFINE_REGULARIZER = np.diag([2, 2, 1e-3])
_AXIS_SUM_WEIGHTS = np.ones(2)


class _GridLayout(NamedTuple):
    design_matrix: np.ndarray  # Each cell's x and y from the center, and a 1.
    kernel_weights: np.ndarray  # Gaussian weights between all pairs of cells.
    neighbor_indices: np.ndarray  # A column for each cell: itself and its adjacent cells.
    pixel_to_cell: np.ndarray  # The cell index of each pixel at `HALF_SIZE`.


class Overlap(NamedTuple):
    # From 0 to 1: how well the textured cells match at their predicted positions.
    agreement: float = 0.0
    coverage: float = 0.0  # The fraction of those cells that are consistent matches.
    conflict_count: int = 1  # The number of those cells that clearly show something else.


def find_textured_cells(query: Keyframe) -> np.ndarray:
    """Return a mask of the cells of `query` with a keypoint. A bare wall matches any other."""
    assert query.cells is not None and query.points
    rows, columns, _ = query.cells.shape
    x, y = query.points.positions.T
    textured_mask = np.zeros(rows * columns, bool)
    textured_mask[_get_grid_layout(rows, columns).pixel_to_cell[y, x]] = True
    return textured_mask


def measure_overlap(query: Keyframe, textured_mask: np.ndarray, cells: CellMatch) -> Overlap:
    assert query.cells is not None
    rows, columns, descriptor_bytes = query.cells.shape
    layout, chance_bits = _get_grid_layout(rows, columns), 4 * descriptor_bytes
    consistent_indices = cells.consistent_mask.nonzero()[0]
    if len(consistent_indices) < 3:
        return Overlap()
    shifts = _predict_shifts(layout, consistent_indices, cells.shifts[consistent_indices])
    # Unsigned, so that negative coordinates also fail the upper bound.
    x, y = np.rint(shifts + get_cell_grid(rows, columns)).astype(np.int32).view(np.uint32).T
    overlap_indices = (textured_mask & (x < columns) & (y < rows)).nonzero()[0]
    if not len(overlap_indices):
        return Overlap()
    neighbors = layout.neighbor_indices.take((x + columns * y)[overlap_indices], axis=1)
    similarities = chance_bits - cells.distances[overlap_indices, neighbors].min(axis=0)
    sorted_distances = sorted(cells.min_distances[consistent_indices].tolist())
    full_similarity = max(
        _FULL_AGREEMENT_RATIO * (chance_bits - sorted_distances[len(sorted_distances) // 5]),
        _MIN_FULL_AGREEMENT_SIMILARITY * chance_bits,
    )
    agreements = np.minimum(np.maximum(similarities / full_similarity, 0), 1) ** 2
    return Overlap(
        float(agreements.sum()) / len(overlap_indices),
        np.count_nonzero(cells.consistent_mask[overlap_indices]) / len(overlap_indices),
        int(np.count_nonzero(agreements < _CONFLICT_THRESHOLD)),
    )


def _predict_shifts(
    layout: _GridLayout, cell_indices: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """Predict every cell's shift by an affine fit to `shifts`, plus smoothed local residuals.

    `shifts` has a row, in cells, for each of `cell_indices`.
    """
    design, shifts, weights = layout.design_matrix[cell_indices], shifts.astype(float), np.ones(1)
    for _ in range(2):  # The second iteration downweights the outliers of the first.
        weighted_design = design.T * weights
        motion = cv2.solve(
            weighted_design.dot(design) + _AFFINE_REGULARIZER, weighted_design.dot(shifts)
        )[1]
        residuals = shifts - design.dot(motion)
        weights = 1 / (1 + (residuals * residuals).dot(_AXIS_SUM_WEIGHTS))
    kernel = layout.kernel_weights[cell_indices].T
    corrections = kernel.dot(residuals * weights[:, None]) / (kernel.dot(weights) + 0.1)[:, None]
    return np.asarray(layout.design_matrix.dot(motion) + corrections)


@cache
def _get_grid_layout(rows: int, columns: int) -> _GridLayout:
    grid, max_cell = get_cell_grid(rows, columns), np.array([columns, rows]) - 1
    squared_distances = ((grid[:, None] - grid).astype(float) ** 2).sum(axis=2)
    y, x = np.indices(HALF_SIZE[::-1])
    return _GridLayout(
        design_matrix=np.column_stack([grid - max_cell / 2, np.ones(len(grid))]),
        kernel_weights=np.exp(-squared_distances / (2 * _KERNEL_SIGMA_CELLS**2)),
        neighbor_indices=(grid + _NEIGHBOR_OFFSETS[:, None]).clip(0, max_cell) @ (1, columns),
        pixel_to_cell=x * columns // HALF_SIZE[0] + columns * (y * rows // HALF_SIZE[1]),
    )
