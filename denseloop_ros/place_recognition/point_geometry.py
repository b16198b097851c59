"""Geometric measurements of keypoint matches, which are rows of x, y, x', y' from 0 to 1."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.common.view import HALF_SIZE

_TO_IMAGE_WIDTHS = np.array([1, HALF_SIZE[1] / HALF_SIZE[0]] * 2)
_MAX_HANDEDNESS_MATCHES = 64
# Two matches show the handedness if they are near each other, but not in one column.
_MAX_NEIGHBOR_DISTANCE_WIDTHS, _MIN_HORIZONTAL_OFFSET_WIDTHS = 0.3, 0.05
_OFFSET_TOLERANCE_WIDTHS, _OFFSET_TOLERANCE_RATIO = 0.02, 0.3
_MIN_FLOW_MATCHES = 4
_FUNDAMENTAL_MATRIX_DOF = 7
_EPIPOLAR_ITERATIONS = 3
_MAX_SQUARED_EPIPOLAR_ERROR_PX = 0.5


class Flow(NamedTuple):
    x_widths: float = 0.0
    y_widths: float = 0.0
    log_zoom: float = 0.0


def count_handedness_votes(pairs: np.ndarray) -> tuple[int, int]:
    """Return how many pairs of nearby matches keep their offset, and how many mirror it."""
    sample = pairs[:: math.ceil(len(pairs) / _MAX_HANDEDNESS_MATCHES) or 1]
    query, match = (sample * _TO_IMAGE_WIDTHS).astype(np.float32).view(np.complex64).T
    offsets = query[:, None] - query
    distances = abs(offsets)
    is_neighbor = (distances < _MAX_NEIGHBOR_DISTANCE_WIDTHS) & (
        offsets.real > _MIN_HORIZONTAL_OFFSET_WIDTHS
    )
    offsets, match_offsets = offsets[is_neighbor], (match[:, None] - match)[is_neighbor]
    tolerances = _OFFSET_TOLERANCE_WIDTHS + _OFFSET_TOLERANCE_RATIO * distances[is_neighbor]
    return (
        int(np.count_nonzero(abs(offsets - match_offsets) < tolerances)),
        int(np.count_nonzero(abs(offsets + match_offsets.conj()) < tolerances)),
    )


def measure_flow(pairs: np.ndarray) -> Flow:
    """Return the median shift of the matches, and the change in their spread."""
    if len(pairs) < _MIN_FLOW_MATCHES:
        return Flow()
    points = pairs * _TO_IMAGE_WIDTHS
    x, y = np.sort(points[:, 2:] - points[:, :2], axis=0)[len(points) // 2].tolist()
    sigmas = cv2.meanStdDev(points[None])[1].ravel().tolist()
    query_spread, match_spread = math.hypot(*sigmas[:2]), math.hypot(*sigmas[2:])
    return Flow(x, y, math.log((query_spread + 0.01) / (match_spread + 0.01)))


def count_epipolar_inliers(pairs: np.ndarray) -> int:
    """Return how many matches fit one fundamental matrix, beyond those that any matrix can fit.

    Most matches are already correct, so reweighted least squares replaces RANSAC.
    """
    if len(pairs) < _FUNDAMENTAL_MATRIX_DOF + 3:
        return 0
    query, match = points = np.ones((2, len(pairs), 3))
    points[..., :2] = ((pairs - 0.5) * _TO_IMAGE_WIDTHS).reshape(-1, 2, 2).swapaxes(0, 1)
    design, weights = (query[:, :, None] * match[:, None]).reshape(-1, 9), np.ones(len(pairs))
    for _ in range(_EPIPOLAR_ITERATIONS):
        fundamental = cv2.eigen((design.T * weights).dot(design))[2][-1].reshape(3, 3)
        normals = query.dot(fundamental[:, :2]) ** 2 + match.dot(fundamental[:2].T) ** 2
        squared_gradients = normals[:, 0] + normals[:, 1] + 1e-6
        sampson_errors = (HALF_SIZE[0] * design.dot(fundamental.ravel())) ** 2 / squared_gradients
        weights = 1 / ((1 + sampson_errors) ** 2 * (squared_gradients + 0.05))
    inlier_count = int(np.count_nonzero(sampson_errors < _MAX_SQUARED_EPIPOLAR_ERROR_PX))
    return max(inlier_count - _FUNDAMENTAL_MATRIX_DOF, 0)


def measure_roll_deg(pairs: np.ndarray) -> float:
    """Return the rotation that best turns the query's points into the match's."""
    query, match = ((pairs - pairs.mean(axis=0)) * _TO_IMAGE_WIDTHS).view(complex).T
    return math.degrees(np.angle(np.vdot(query, match)))
