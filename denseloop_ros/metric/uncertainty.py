"""Adds to a pose covariance the errors of a real camera that are unobservable in the residuals.

An inexact distortion model, a rolling shutter, or a delay between image and depth shifts all points
together, which biases the pose. `bench/poses.py` measures the resulting coverage.
"""

import numpy as np

from denseloop_ros.metric.pose_refinement import compute_median
from denseloop_ros.metric.rigid import compute_motion_norms, make_skew_matrices

# Correlated errors do not average out, and grow along the least constrained directions.
_CORRELATED_SIGMA_FACTOR = 1.55
_TRANSLATION_SIGMA_M, _ROTATION_SIGMA_RAD, _TRANSLATION_SIGMA_PER_M = 0.014, 0.0012, 0.007
_ORBIT_SIGMA_M = 0.027  # Along an orbit around the scene, which leaves the image almost unchanged.
# Triangulated points also share the error of the motion that they were triangulated from.
_MONOCULAR_SIGMA_FACTOR = 1.2


def inflate_covariance(
    transform: np.ndarray, covariance: np.ndarray, query: np.ndarray, match: np.ndarray
) -> np.ndarray:
    """Return the inflated `covariance` of `transform` (T_match_query).

    `query` and `match` are paired rows of `unpack_landmarks`.
    """
    translation_sigma_m = np.hypot(
        _TRANSLATION_SIGMA_M, _TRANSLATION_SIGMA_PER_M * compute_motion_norms(transform)[0]
    )
    isotropic = np.diag(np.repeat([translation_sigma_m, _ROTATION_SIGMA_RAD], 3) ** 2)
    x, y, inverse_depth = compute_median(query[:, :3])
    orbit = _ORBIT_SIGMA_M * np.vstack(
        [make_skew_matrices(np.array([x, y, 1])), inverse_depth * np.eye(3)]
    )
    inflated = _CORRELATED_SIGMA_FACTOR**2 * covariance + isotropic + orbit @ orbit.T
    if not (query[:, 4].any() or match[:, 4].any()):
        return inflated
    # The relative sigma of the most precise points is that of the odometry's scale.
    scale_sigma = min(
        np.sort(points[:, 4] / points[:, 2])[len(points) // 10] for points in (query, match)
    )
    scale_error = scale_sigma * np.append(np.linalg.inv(transform)[:3, 3], np.zeros(3))
    return _MONOCULAR_SIGMA_FACTOR**2 * inflated + np.outer(scale_error, scale_error)
