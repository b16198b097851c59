"""Refinement of a relative pose from points measured in both views, and its covariance.

A point is (x/z, y/z, 1/z). Both views are noisy, and the noise is estimated from the residuals, so
a lidar, a Kinect and a stereo pair need no settings.
"""

from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.metric.rigid import make_skew_matrices, make_transform
from denseloop_ros.result import RelativePose

_DEFAULT_ITERATIONS = 4
_MIN_INLIERS = 8
_MAX_INLIER_CHI_SQUARED = 16.0  # Summed over a point's three coordinates.
# Each is a factor on the corner's bearing sigma, and the sigma of inverse depth in 1/m.
_INITIAL_NOISE, _MIN_NOISE, _MAX_NOISE = np.array([[0.6, 0.005], [0.05, 0.0003], [1.0, 0.02]])
_VARIANCE_SUM_WEIGHT = 0.75  # Two variance estimates are summed, and partly count the same noise.
# Of the depth scale and the focal length. It is unobservable in the residuals.
_RELATIVE_CALIBRATION_SIGMA = 0.01
_POINT_COLUMNS = [0, 1, 3]  # The columns of a transform that act on x/z, y/z and 1/z.
# The derivative of a rotated ray by the rotation vector, for each coordinate of the ray.
_RAY_ROTATION_JACOBIAN = -make_skew_matrices(np.eye(3))


class PoseFit(NamedTuple):
    transform: np.ndarray
    inliers: int
    jacobian: np.ndarray  # 3×6×n, whitened and weighted.
    residuals: np.ndarray  # 3×n, whitened and weighted.
    inverse_information: np.ndarray  # 6×6.


def transform_landmarks(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Map `points` (x/z, y/z, 1/z) into another camera by `transform`. NaN if behind it."""
    transformed = points @ transform[:3, _POINT_COLUMNS].T + transform[:3, 2]
    depth_ratio = np.where(transformed[:, 2:] > 1e-3, transformed[:, 2:], np.nan)
    return np.hstack([transformed[:, :2], points[:, 2:]]) / depth_ratio


def refine_pose(
    transform: np.ndarray,
    query: np.ndarray,
    match: np.ndarray,
    iterations: int = _DEFAULT_ITERATIONS,
) -> PoseFit | None:
    """Refine `transform` (T_match_query) by Gauss-Newton with Cauchy weights.

    `query` and `match` are paired rows of `unpack_landmarks`. Returns None if there are too few
    inliers, or the information matrix is singular.
    """
    noise, has_depth_sigma = _INITIAL_NOISE, query[:, 4].any()
    # NumPy is much faster with the points along the last axis.
    query, match = query.T.copy(), match.T.copy()
    for _ in range(iterations):
        residuals, jacobian = _compute_whitened_residuals(transform, query, match, noise)
        chi_squared = (residuals**2).sum(axis=0)
        inliers = chi_squared < _MAX_INLIER_CHI_SQUARED
        sqrt_weights = np.sqrt(inliers / (1 + chi_squared / 6))
        weighted_jacobian, weighted_residuals = jacobian * sqrt_weights, residuals * sqrt_weights
        information = (weighted_jacobian @ weighted_jacobian.transpose(0, 2, 1)).sum(axis=0)
        if (inlier_count := np.count_nonzero(inliers)) < _MIN_INLIERS:
            return None
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        if eigenvalues[0] < 1e-10 * eigenvalues[-1]:
            return None
        inverse_information = eigenvectors / eigenvalues @ eigenvectors.T
        step = inverse_information @ np.einsum("ijn,in->j", weighted_jacobian, weighted_residuals)
        transform = transform @ make_transform(step[:3], step[3:])
        remaining_residuals = abs(residuals - step @ jacobian)[:, inliers]
        # An uncertain inverse depth absorbs the residual along one image axis, so only the other
        # axis measures the bearing noise.
        bearing_residuals = (
            remaining_residuals[:2].max(axis=0)
            if has_depth_sigma
            else remaining_residuals[:2].ravel()
        )
        robust_sigmas = 1.48 * np.array(
            [compute_median(bearing_residuals), compute_median(remaining_residuals[2])]
        )
        noise = (noise * robust_sigmas).clip(_MIN_NOISE, _MAX_NOISE)
    return PoseFit(
        transform, int(inlier_count), weighted_jacobian, weighted_residuals, inverse_information
    )


def estimate_covariance(fit: PoseFit, query: np.ndarray) -> RelativePose:
    """Return the pose of `fit` with its covariance. `query` is as in `refine_pose`."""
    influences = np.einsum("ijn,in->nj", fit.jacobian, fit.residuals) @ fit.inverse_information
    covariance = _VARIANCE_SUM_WEIGHT * (
        _compute_trimmed_covariance(fit) + _compute_regional_covariance(influences, query)
    )
    covariance += _compute_calibration_covariance(fit.transform)
    return RelativePose(fit.transform, (covariance + covariance.T) / 2, fit.inliers)


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median along axis 0. On a few hundred values, `np.median` is 5 times slower."""
    sorted_values = np.sort(values, axis=0)
    return (sorted_values[len(values) // 2] + sorted_values[(len(values) - 1) // 2]) / 2


def _compute_trimmed_covariance(fit: PoseFit) -> np.ndarray:
    """Return the covariance without the two points of highest leverage.

    A single near point can bias the pose to fit itself, so it must not reduce the covariance.
    """
    leverage = (fit.jacobian * (fit.inverse_information @ fit.jacobian)).sum(axis=(0, 1))
    trimmed_jacobian = np.hstack([*fit.jacobian[..., np.argsort(leverage)[:-2]]])
    return np.linalg.inv(trimmed_jacobian @ trimmed_jacobian.T + 1e-3 * np.eye(6))


def _compute_regional_covariance(influences: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the cluster-robust covariance over 4×4 image regions.

    Errors of neighboring `points` are correlated, so their `influences` on the pose are summed by
    region.
    """
    low, high = points[:, :2].min(axis=0), points[:, :2].max(axis=0)
    regions = ((points[:, :2] - low) / (high - low + 1e-6) * 4).astype(int) @ (1, 4)
    by_region = (regions == np.arange(16)[:, None]) @ influences
    return by_region.T @ by_region


def _compute_calibration_covariance(transform: np.ndarray) -> np.ndarray:
    """A depth scale error scales the translation, and a focal length error the rotation."""
    rotation, covariance = transform[:3, :3], np.zeros((6, 6))
    translation, rotation_vector = transform[:3, 3] @ rotation, cv2.Rodrigues(rotation)[0]
    covariance[:3, :3] = np.outer(translation, translation)
    covariance[3:, 3:] = np.outer(rotation_vector, rotation_vector)
    return covariance * _RELATIVE_CALIBRATION_SIGMA**2


def _compute_whitened_residuals(
    transform: np.ndarray, query: np.ndarray, match: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return whitened residuals, and their Jacobian by a right perturbation of `transform`.

    The points run along the last axis of `query`, `match` and both results.
    """
    rotation = transform[:3, :3]
    point_jacobian = transform[:3, _POINT_COLUMNS]
    inverse_depth = query[2]
    transformed = point_jacobian @ query[:3] + transform[:3, 2:3]
    depth_ratio = np.maximum(transformed[2], 1e-3)
    predicted = np.array([transformed[0], transformed[1], inverse_depth]) / depth_ratio

    # The Jacobian of the transformed point: 6 columns for the twist, 3 for the query point.
    jacobian = np.empty((3, 9, len(depth_ratio)))
    jacobian[:, :3] = rotation[..., None] * inverse_depth
    jacobian[:, 6:] = point_jacobian[..., None]
    rotation_jacobian = (rotation @ _RAY_ROTATION_JACOBIAN).transpose(1, 2, 0)
    jacobian[:, 3:6] = rotation_jacobian[..., :2] @ query[:2] + rotation_jacobian[..., 2:]
    # The Jacobian of the prediction, by the quotient rule.
    depth_term = predicted[:, None] * jacobian[2]
    jacobian[2] = 0
    jacobian[2, 8] = 1
    jacobian = (jacobian - depth_term) / depth_ratio

    def compute_sigmas(rows: np.ndarray) -> np.ndarray:
        bearing_sigma = rows[3] * noise[0]
        return np.array([bearing_sigma, bearing_sigma, np.sqrt(noise[1] ** 2 + rows[4] ** 2)])

    query_noise_factor = jacobian[:, 6:] * compute_sigmas(query)
    covariance = np.einsum("ikn,jkn->ijn", query_noise_factor, query_noise_factor)
    covariance += np.eye(3)[..., None] * compute_sigmas(match) ** 2
    system = np.hstack([covariance, (match[:3] - predicted)[:, None], jacobian[:, :6]])
    for row in range(3):  # Cholesky elimination, vectorized over the points.
        system[row] /= np.sqrt(system[row, row])
        system[row + 1 :] -= system[row, row + 1 : 3, None] * system[row]
    return system[:, 3], system[:, 4:]
