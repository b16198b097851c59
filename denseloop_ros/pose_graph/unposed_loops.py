"""Guesses the relative pose of a match that has no measured one, from how its points move."""

import numpy as np

from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.metric.rigid import make_transform

_MIN_POINT_COUNT = 8
_NOMINAL_FOCAL_WIDTHS, _NOMINAL_ASPECT_RATIO = 0.8, 0.75
# The rotation's sigma has a constant part, and one in proportion to the guessed angle.
_MIN_SIGMA_RAD, _SIGMA_PER_RAD, _UNKNOWN_SIGMA_RAD = 0.15, 0.5, 0.5
# How far apart two matching views typically are, across the view and along it.
_MIN_LATERAL_SIGMA_M, _FORWARD_RATIO = 0.22, 2.4
# The errors of neighboring matches repeat, so the optimizer gives them little weight.
_MIN_EDGE_SIGMA_M, _EDGE_FORWARD_RATIO, _INDEPENDENT_SPACING_M = 1.0, 2.0, 0.7


def guess_relative_pose(
    points: np.ndarray, lateral_sigma_m: float, step_m: float, has_view_direction: bool
) -> tuple[PoseWithCovariance, np.ndarray]:
    """Return T_match_query as the gate tests it, and its covariance for the optimizer.

    `points` are those of a `Loop`, and `step_m` is the typical distance between keyframes. Unless
    `has_view_direction`, the camera may look along any horizontal axis of the graph's frames.
    """
    rotation, sigma_rad = np.zeros(3), _UNKNOWN_SIGMA_RAD
    if len(points) >= _MIN_POINT_COUNT:
        rotation = _estimate_rotation(points)
        sigma_rad = _MIN_SIGMA_RAD + _SIGMA_PER_RAD * float(np.linalg.norm(rotation[:2]))
    lateral_sigma_m = max(lateral_sigma_m, _MIN_LATERAL_SIGMA_M)
    ratios = np.array([1 if has_view_direction else _FORWARD_RATIO, 1, _FORWARD_RATIO])
    covariance = np.diag([*(lateral_sigma_m * ratios), *[sigma_rad] * 3]) ** 2
    edge_sigmas = np.repeat([max(_MIN_EDGE_SIGMA_M, step_m), sigma_rad], 3)
    edge_sigmas[2] *= _EDGE_FORWARD_RATIO if has_view_direction else 1
    edge_covariance = np.diag(edge_sigmas**2) * max(_INDEPENDENT_SPACING_M / max(step_m, 0.1), 1)
    return PoseWithCovariance(make_transform((0, 0, 0), rotation), covariance), edge_covariance


def _estimate_rotation(points: np.ndarray) -> np.ndarray:
    """Fit a similarity from the query's points to the match's, and return a rotation vector."""
    query, match = ((points - 0.5).reshape(-1, 2, 2) @ (1, 1j * _NOMINAL_ASPECT_RATIO)).T
    (factor, shift), *_ = np.linalg.lstsq(np.vander(query, 2), match, rcond=None)
    tilt = np.arctan(np.array([-shift.imag, shift.real]) / _NOMINAL_FOCAL_WIDTHS)
    return np.append(tilt, np.angle(factor))
