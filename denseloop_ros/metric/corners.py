"""Subpixel corners, with descriptors from the trained network or from upright ORB."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.common.matching import find_mutual_nearest

DESCRIPTOR_BYTES = 32
SCALES = (1.0, 1.4, 1.96)  # A revisit may see the scene from half the distance.
_MAX_CORNERS_AT_UNIT_SCALE = 400
_BORDER_PX = 9
_REFINE_SCALE, _REFINE_ITERATIONS = 1.4, 2
_NEIGHBOR_OFFSETS = np.mgrid[-1:2, -1:2].reshape(2, 9).T


class Corners(NamedTuple):
    pixels: np.ndarray
    scales: np.ndarray
    responses: np.ndarray
    descriptors: np.ndarray


def find_corners(gray: np.ndarray, scales: Sequence[float] = SCALES) -> Corners:
    """Detect corners with ORB descriptors in `gray`, downscaled by each factor in `scales`."""
    return Corners(
        *map(
            np.concatenate,
            zip(*(_detect_corners_at_scale(gray, scale) for scale in scales), strict=True),
        )
    )


def refine_corners(gray: np.ndarray, image_points: np.ndarray, descriptors: np.ndarray) -> Corners:
    """Move each of `image_points` (x and y from 0 to 1) to a nearby peak of the corner response.

    Each keeps its row of `descriptors`. Points that reach the same peak are merged.
    """
    _, response = _compute_corner_response(gray, _REFINE_SCALE)
    max_pixel = np.subtract(response.shape[::-1], 2)
    if min(max_pixel) < _BORDER_PX:
        return find_corners(gray)
    integer_pixels = (image_points * response.shape[::-1]).astype(int)
    for _ in range(_REFINE_ITERATIONS):
        neighbors = (integer_pixels[:, None] + _NEIGHBOR_OFFSETS).clip(1, max_pixel)
        best_neighbors = response[neighbors[..., 1], neighbors[..., 0]].argmax(axis=1)
        integer_pixels = neighbors[np.arange(len(neighbors)), best_neighbors]
    _, unique_indices = np.unique(integer_pixels @ (1, response.shape[1]), return_index=True)
    return _interpolate_peaks(
        response, integer_pixels[unique_indices], _REFINE_SCALE, descriptors[unique_indices]
    )


def rank_within_regions(image_points: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """For each of `image_points` (x and y from 0 to 1), count the earlier ones in its region.

    `grid` is the number of regions along x and y.
    """
    x, y = (image_points * grid).astype(np.int16).T
    regions = x + grid[0] * y
    order, counts = regions.argsort(kind="stable"), np.bincount(regions)
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    return ranks


def find_mutual_matches(
    distances: np.ndarray, max_distance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of mutual nearest neighbors closer than `max_distance`."""
    nearest_columns, min_distances, is_mutual = find_mutual_nearest(distances)
    rows = np.flatnonzero(is_mutual & (min_distances < max_distance))
    return rows, nearest_columns[rows]


def _detect_corners_at_scale(gray: np.ndarray, scale: float) -> Corners:
    image, response = _compute_corner_response(gray, scale)
    is_peak = (response == cv2.dilate(response, np.ones((5, 5), np.uint8))) & (response > 1e-6)
    is_peak[:_BORDER_PX] = is_peak[-_BORDER_PX:] = is_peak[:, :_BORDER_PX] = is_peak[
        :, -_BORDER_PX:
    ] = False
    peak_indices = np.flatnonzero(is_peak)
    peak_indices = peak_indices[
        np.argsort(-response.take(peak_indices), kind="stable")[
            : int(_MAX_CORNERS_AT_UNIT_SCALE / scale)
        ]
    ]
    integer_pixels = np.column_stack(np.divmod(peak_indices, response.shape[1])[::-1])
    keypoints = [cv2.KeyPoint(x, y, 31, 0) for x, y in integer_pixels.astype(float).tolist()]
    _, descriptors = cv2.ORB.create(nlevels=1, edgeThreshold=_BORDER_PX - 1).compute(
        image, keypoints
    )
    if descriptors is None:
        descriptors = np.empty((0, DESCRIPTOR_BYTES), np.uint8)
    return _interpolate_peaks(response, integer_pixels, scale, descriptors)


def _compute_corner_response(gray: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `gray` downscaled by `scale`, and its smoothed Shi-Tomasi corner response."""
    image = cv2.resize(gray, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)
    return image, cv2.GaussianBlur(cv2.cornerMinEigenVal(image, 3), (5, 5), 1)


def _interpolate_peaks(
    response: np.ndarray, integer_pixels: np.ndarray, scale: float, descriptors: np.ndarray
) -> Corners:
    """Fit a parabola to `response` at `integer_pixels`, and undo the downscaling by `scale`.

    Without this subpixel step, the pose error would double.
    """
    x, y = integer_pixels.T
    peak_responses = response[y, x]
    before = np.stack([response[y, x - 1], response[y - 1, x]], axis=1)
    after = np.stack([response[y, x + 1], response[y + 1, x]], axis=1)
    offsets = (after - before) / (2 * (2 * peak_responses[:, None] - before - after) + 1e-12)
    pixels = (integer_pixels + offsets.clip(-1, 1) + 0.5) * scale - 0.5
    return Corners(pixels, np.full(len(peak_responses), scale), peak_responses, descriptors)
