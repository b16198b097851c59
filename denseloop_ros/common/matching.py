"""Matches the binary descriptors of two frames."""

import numpy as np

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.common.view import HALF_SIZE
from denseloop_ros.keyframe import Keypoints

_PIXEL_TO_FRACTION = 1 / np.array([*HALF_SIZE, *HALF_SIZE])


def find_mutual_nearest(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row: its nearest column, the distance, and whether no other row is nearer to it."""
    nearest = distances.argmin(axis=1)
    nearest_distance = distances[np.arange(len(distances)), nearest]
    return nearest, nearest_distance, distances.min(axis=0)[nearest] == nearest_distance


def match_points(
    query: Keypoints, match: Keypoints, ratio: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mutual nearest neighbors that pass the `ratio` test.

    Returns their indices in `query`, their Hamming distances, and rows of x, y in `query` and x, y
    in `match`, as fractions of the image size.
    """
    distances = compute_hamming_distances(query.descriptors, match.descriptors)
    if min(distances.shape) < 2:
        return np.empty(0, int), np.empty(0), np.empty((0, 4))
    nearest, nearest_distance, is_mutual = find_mutual_nearest(distances)
    kept = is_mutual.nonzero()[0]
    distances[kept, nearest[kept]] = 8 * query.descriptors.shape[1]
    kept = kept[nearest_distance[kept] < ratio * distances.take(kept, axis=0).min(axis=1)]
    pairs = query.positions.take(kept, axis=0), match.positions.take(nearest[kept], axis=0)
    return kept, nearest_distance[kept], (np.concatenate(pairs, axis=1) + 0.5) * _PIXEL_TO_FRACTION
