"""Keypoint verification: keypoints must match, with a flow consistent with the nearby cells."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.common.matching import match_points
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.place_recognition.cells import CellMatch, get_cell_grid
from denseloop_ros.place_recognition.point_geometry import count_handedness_votes
from denseloop_ros.tuning import Tuning

_REGION_COLUMNS, _REGION_ROWS = 12, 9
# Width, height and possible top rows, in regions, of a van, a person, a bumper and an overlay.
# No band covers the middle, because a view of a lawn and distant buildings has keypoints only
# there.
_OBJECT_SHAPES = (8, 6, range(4)), (5, 9, [0]), (12, 4, [5]), (12, 2, [0])


class PointMatch(NamedTuple):
    unfiltered_count: int  # Matches by their descriptors alone.
    handedness_votes: tuple[int, int]  # Of those, for the view and for its mirror image.
    matches: np.ndarray  # Rows of x, y, x', y': those whose flow is consistent with the cells.
    total_distance_bits: float  # The sum of the Hamming distances of `matches`.
    inliers: np.ndarray  # The rows of `matches` that no distractor explains.
    margin_bits: float  # The sum of the inliers' margins over the distractors.
    deduplicated_margin_bits: float  # The same over `CellMatch.deduplicated_distractors`.
    outside_object_count: int  # Inliers outside the object mask that covers the most.


def compare_points(query: Keyframe, cells: CellMatch, tuning: Tuning) -> PointMatch:
    assert query.points and cells.match.points and query.cells is not None
    query_indices, distances, pairs = match_points(
        query.points, cells.match.points, tuning.match_ratio
    )
    rows, columns, _ = query.cells.shape
    indices = _find_flow_consistent_pairs(pairs, cells, rows, columns, tuning)
    matches, distances = pairs.take(indices, axis=0), distances[indices]
    margins, deduplicated_margins = _compute_margins(
        query.points.descriptors.take(query_indices[indices], axis=0), distances, cells, tuning
    )
    inliers = matches[margins > 0]
    x, y = (inliers[:, :2] * (_REGION_COLUMNS, _REGION_ROWS)).astype(int).T
    counts_in_objects = np.bincount(
        x + _REGION_COLUMNS * y, minlength=_REGION_COLUMNS * _REGION_ROWS
    ).dot(_get_object_masks())
    return PointMatch(
        len(pairs),
        count_handedness_votes(pairs),
        matches,
        float(distances.sum()),
        inliers,
        float(margins.sum()),
        float(deduplicated_margins.sum()),
        len(inliers) - int(counts_in_objects.max()),
    )


def _compute_margins(
    descriptors: np.ndarray, distances: np.ndarray, cells: CellMatch, tuning: Tuning
) -> list[np.ndarray]:
    """Return by how many bits the query's `descriptors` are nearer to the match than to others.

    The first array is for all distractors, and the second for the deduplicated ones.
    """
    count = tuning.point_distractor_count
    distractors = cells.distractors[:count]
    deduplicated = cells.deduplicated_distractors[: count - 2]  # So that few others are compared.
    shared_ids = set(map(id, distractors)) & set(map(id, deduplicated))

    def find_min_distances(frames: Iterable[Keyframe]) -> np.ndarray:
        upper_bounds = distances + tuning.max_margin_bits
        others = [frame.points.descriptors for frame in frames if frame.points]
        if not (others and len(descriptors)):
            return upper_bounds
        all_distances = compute_hamming_distances(descriptors, np.concatenate(others))
        return np.asarray(np.minimum(all_distances.min(axis=1, initial=256), upper_bounds))

    shared = find_min_distances(frame for frame in distractors if id(frame) in shared_ids)
    unshared = (
        find_min_distances(frame for frame in frames if id(frame) not in shared_ids)
        for frames in (distractors, deduplicated)
    )
    return [np.maximum(np.minimum(shared, each) - distances, 0) for each in unshared]


def _find_flow_consistent_pairs(
    pairs: np.ndarray, cells: CellMatch, rows: int, columns: int, tuning: Tuning
) -> np.ndarray:
    """Return the indices of `pairs` that are near a consistent cell and have its shift."""
    pair_matrix, cell_scale, cell_offset = _get_flow_normalization(
        rows, columns, *tuning.cell_support_radius, *tuning.flow_tolerance
    )
    cell_flow = np.concatenate([get_cell_grid(rows, columns), cells.shifts], axis=1)[
        cells.consistent_mask
    ]
    point_flow = pair_matrix.dot(pairs.T).astype(np.float32)
    differences = point_flow[:, None] - (cell_flow.T * cell_scale + cell_offset)[..., None]
    return (np.abs(differences, out=differences).max(axis=0) <= 1.001).any(axis=0).nonzero()[0]


@cache
def _get_flow_normalization(rows: int, columns: int, *tolerances: float) -> tuple[np.ndarray, ...]:
    """Return the maps from a keypoint pair, or a cell and its shift, to a position and a flow.

    The results of both maps are in units of `tolerances`.
    """
    inverse_tolerances = 1 / np.array(tolerances, np.float32)[:, None]
    pair_matrix = inverse_tolerances * (np.eye(4) - np.eye(4, k=-2))
    cell_scale = inverse_tolerances / np.array([[columns], [rows]] * 2, np.float32)
    return pair_matrix, cell_scale, cell_scale * np.array([[0.5], [0.5], [0], [0]], np.float32)


@cache
def _get_object_masks() -> np.ndarray:
    """Return a row for each image region, and a column for each object placement: 1 if covered."""
    x, y = get_cell_grid(_REGION_ROWS, _REGION_COLUMNS).T
    return np.column_stack(
        [
            (left <= x) & (x < left + width) & (top <= y) & (y < top + height)
            for width, height, tops in _OBJECT_SHAPES
            for left in range(_REGION_COLUMNS - width + 1)
            for top in tops
        ]
    ).astype(float)
