"""Refinement of a camera's pose and focal length against the landmarks of several keyframes.

A wrong focal length looks almost like a motion along the optical axis. It leaves small residuals
and a large pose error, so it is estimated with the pose.
"""

import math
from typing import NamedTuple

import numpy as np

from denseloop_ros.metric.pose_refinement import PoseFit, compute_median, estimate_covariance
from denseloop_ros.metric.rigid import compute_relative_transform, make_homogeneous, make_transform
from denseloop_ros.metric.uncertainty import inflate_covariance

_MIN_INLIERS = 8
_MAX_INLIER_CHI_SQUARED = 14.0
_INITIAL_NOISE, _MIN_NOISE = 0.8, 0.15  # Factors on the bearing sigmas.
_INVERSE_DEPTH_SIGMA, _RELATIVE_DEPTH_SIGMA = 0.004, 0.02  # Of a sensor: in 1/m, and as a ratio.
_FOCAL_PRIOR_SIGMA = 0.15  # Of the focal length's logarithm.
# Neighboring points have correlated errors, and no distortion model is exact.
_FOCAL_SIGMA_FACTOR, _MIN_FOCAL_SIGMA = 1.5, 0.01
_NEGLIGIBLE_FOCAL_ERROR = 0.07
_TRUSTED_FRACTION = 0.92  # Of the matches, without those that say most about the focal length.
_CHANCE_INLIER_WEIGHT = 30  # Matching near a prediction finds this many for any focal length.


class FocalLengthError(NamedTuple):
    log_ratio: float  # Of the focal length that fits the image to the calibration's.
    sigma: float

    @property
    def is_negligible(self) -> bool:
        return abs(self.log_ratio) + 2 * self.sigma < _NEGLIGIBLE_FOCAL_ERROR

    def describe_error(self) -> str:
        return f"the image fits {np.exp(self.log_ratio):.2f} times the calibration's focal length"


class CameraFit(NamedTuple):
    T_map_camera: np.ndarray
    log_focal_ratio: float
    is_inlier: np.ndarray
    inlier_weight: float  # The sum of the inliers' given weights.
    # Whitened and weighted. The columns are a right perturbation, then `log_focal_ratio`.
    jacobian: np.ndarray  # 3×7×n.
    residuals: np.ndarray  # 3×n.
    information: np.ndarray  # 7×7.

    @property
    def focal_length_error(self) -> FocalLengthError:
        # On a wall, a few chance matches off its plane must not seem to fix the focal length.
        gains = ((np.append(self.motion_per_log_focal, 1) @ self.jacobian) ** 2).sum(axis=0)
        information = np.sort(gains)[: int(_TRUSTED_FRACTION * len(gains))].sum()
        sigma = _FOCAL_SIGMA_FACTOR / math.sqrt(information + 1e-9)
        selection_sigma = _FOCAL_PRIOR_SIGMA * (_CHANCE_INLIER_WEIGHT / self.inlier_weight) ** 2
        sigma = math.hypot(sigma, selection_sigma, _MIN_FOCAL_SIGMA)
        return FocalLengthError(self.log_focal_ratio, min(sigma, _FOCAL_PRIOR_SIGMA))

    @property
    def motion_per_log_focal(self) -> np.ndarray:
        """The 6-vector by which the best pose moves with the focal length."""
        return -np.linalg.solve(self.information[:6, :6], self.information[:6, 6])

    def change_focal_length(self, log_focal_ratio: float) -> "CameraFit":
        """Return the best pose for `log_focal_ratio`, to first order."""
        step = (log_focal_ratio - self.log_focal_ratio) * self.motion_per_log_focal
        T_map_camera = self.T_map_camera @ make_transform(step[:3], step[3:])
        return self._replace(T_map_camera=T_map_camera, log_focal_ratio=log_focal_ratio)


def make_map_points(T_map_keyframe: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Convert rows of `unpack_landmarks` to a 9×n array of map points.

    A column has the ray and the keyframe's position in the map frame, then the landmark's inverse
    depth and two sigmas. Unlike a position, this form keeps the direction of the depth's error.
    """
    rays = T_map_keyframe[:3, :3] @ make_homogeneous(landmarks[:, :2]).T
    return np.vstack([rays, np.broadcast_to(T_map_keyframe[:3, 3:], rays.shape), landmarks.T[2:]])


def project_map_points(T_map_camera: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return x/z, y/z and 1/z of `points` in the camera, as a 3×n array."""
    return _project_points(T_map_camera, points)[0]


def refine_camera(
    T_map_camera: np.ndarray,
    log_focal_ratio: float,
    points: np.ndarray,
    observations: np.ndarray,
    weights: np.ndarray,
    iterations: int,
) -> CameraFit | None:
    """Refine the pose and the focal length by Gauss-Newton with Cauchy weights.

    `observations` has a row of `unpack_landmarks`, and `weights` a value, for each column of the
    map `points`. Returns None if there are too few inliers, or the problem is singular.
    """
    noise, observations = _INITIAL_NOISE, observations.T.copy()
    for _ in range(iterations):
        residuals, jacobian = _compute_whitened_residuals(
            T_map_camera, log_focal_ratio, points, observations, noise
        )
        chi_squared = (residuals**2).sum(axis=0)
        if np.count_nonzero(is_inlier := chi_squared < _MAX_INLIER_CHI_SQUARED) < _MIN_INLIERS:
            return None
        sqrt_weights = np.sqrt(weights * is_inlier / (1 + chi_squared / 6))
        weighted_jacobian, weighted_residuals = jacobian * sqrt_weights, residuals * sqrt_weights
        information = (weighted_jacobian @ weighted_jacobian.transpose(0, 2, 1)).sum(axis=0)
        gradient = np.einsum("ijn,in->j", weighted_jacobian, weighted_residuals)
        information[6, 6] += _FOCAL_PRIOR_SIGMA**-2
        gradient[6] -= log_focal_ratio * _FOCAL_PRIOR_SIGMA**-2
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        if eigenvalues[0] < 1e-10 * eigenvalues[-1]:
            return None
        step = eigenvectors @ (gradient @ eigenvectors / eigenvalues)
        T_map_camera = T_map_camera @ make_transform(step[:3], step[3:6])
        log_focal_ratio += float(step[6])
        # An uncertain depth absorbs the residual along one image axis, so take the larger one.
        remaining = abs(residuals[:2] - step @ jacobian[:2]).max(axis=0)[is_inlier]
        noise = min(max(noise * 1.2 * float(compute_median(remaining)), _MIN_NOISE), 1.0)
    return CameraFit(
        *(T_map_camera, log_focal_ratio, is_inlier, float(weights @ is_inlier)),
        *(weighted_jacobian, weighted_residuals, information),
    )


def compute_calibrated_pose(
    fit: CameraFit, T_map_keyframe: np.ndarray, points: np.ndarray, observations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return T_keyframe_camera at the calibration's focal length, and its covariance.

    The covariance allows for every focal length that `fit` does not rule out. `points` and
    `observations` are those of `fit`.
    """
    pose_covariance = np.linalg.inv(fit.information[:6, :6])
    T_map_camera = fit.change_focal_length(0.0).T_map_camera
    transform = compute_relative_transform(T_map_keyframe, T_map_camera)
    pose_fit = PoseFit(transform, 0, fit.jacobian[:, :6], fit.residuals, pose_covariance)
    seen = np.column_stack([project_map_points(T_map_camera, points).T, points[7:].T])
    seen[:, 4] *= seen[:, 2] / points[6]  # The depth keeps its relative sigma.
    inliers = seen[fit.is_inlier]
    covariance = estimate_covariance(pose_fit, observations).covariance
    covariance = inflate_covariance(transform, covariance, inliers, inliers)
    focal_variance = fit.focal_length_error.sigma**2 + fit.log_focal_ratio**2 / 2
    return transform, covariance + focal_variance * np.outer(*[fit.motion_per_log_focal] * 2)


def _project_points(
    T_map_camera: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the projections, the keyframes' positions in the camera, and the depth ratios."""
    rotation = T_map_camera[:3, :3].T
    baselines = rotation @ (points[3:6] - T_map_camera[:3, 3:])
    projected = rotation @ points[:3] + baselines * points[6]
    depth_ratio = np.maximum(projected[2], 1e-3)
    projected[2] = points[6]
    return projected / depth_ratio, baselines, depth_ratio


def _compute_whitened_residuals(
    T_map_camera: np.ndarray,
    log_focal_ratio: float,
    points: np.ndarray,
    observations: np.ndarray,
    noise: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the 3×n residuals and their 3×7×n Jacobian. `observations` is 5×n."""
    projected, baselines, depth_ratio = _project_points(T_map_camera, points)
    (x, y, w), zero = projected, np.zeros(len(depth_ratio))
    residuals = observations[:3] - projected
    residuals[:2] = observations[:2] * np.exp(-log_focal_ratio) - projected[:2]
    system = np.array(
        [
            [residuals[0], -w, zero, w * x, x * y, -1 - x * x, y, x],
            [residuals[1], zero, -w, w * y, 1 + y * y, -x * y, -x, y],
            [residuals[2], zero, zero, w * w, w * y, -w * x, zero, zero],
        ]
    )
    # A bearing's covariance is isotropic, plus the depth's error along the epipolar line.
    depth_sigma = np.hypot(_INVERSE_DEPTH_SIGMA, points[8]) / depth_ratio
    epipolar = (baselines[:2] - projected[:2] * baselines[2]) * depth_sigma
    sigma = noise * np.hypot(observations[3], points[7] / np.maximum(depth_ratio, 0.5))
    major_sigma = np.sqrt(sigma**2 + (epipolar**2).sum(axis=0))
    along = (epipolar[:, None] * system[:2]).sum(axis=0) / (major_sigma * (major_sigma + sigma))
    system[:2] = (system[:2] - epipolar[:, None] * along) / sigma
    system[2] /= _RELATIVE_DEPTH_SIGMA * w + 2 * depth_sigma + observations[4]
    return system[:, 0], system[:, 1:]
