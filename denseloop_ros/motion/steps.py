"""Fuses the odometry's and the camera's measurements of the steps between keyframes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from denseloop_ros.metric.rigid import (
    invert_transform,
    propagate_covariance,
    transform_to_vector,
    vector_to_transform,
)
from denseloop_ros.motion.noise import OdometryCalibration, OdometryNoise, predict_camera_steps
from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.motion.visual_odometry import VisualStep

# Multiplies the camera's variance in the gain. Its errors persist from step to step, so the
# optimal gain for white noise would make good odometry worse.
_CAMERA_VARIANCE_FACTOR = 6.0
_CONTRADICTION_CHI_SQUARED = 40.0
_MIN_CONTRADICTION = 0.05, 0.03  # Meters and radians.
# Across a long step few points stay in view, and repeated structure may fit a wrong pose.
_MIN_OVERRULING_INLIERS, _MIN_LONG_STEP_INLIERS, _LONG_STEP = 25, 75, 0.5  # Meters or radians.
# The camera may be the one that is wrong, so this fraction of a contradiction stays as uncertainty.
_CONTRADICTION_SIGMA = 0.2
_MAX_TYPICAL_STEP_RATIO = 1.5
_MIN_CLIMB_M = 0.1
_MAX_TIME_OFFSET_ERROR_S = 0.3
_UNKNOWN = np.full((4, 4), np.nan)


class StepMeasurement(NamedTuple):
    """The raw measurements of the motion from one keyframe to another. It has at least one."""

    stamps_ns: tuple[int, int]
    odometry: np.ndarray | None  # The 4×4 step of the base between those stamps.
    visual: VisualStep
    time_offset_s: float = 0.0  # The estimate that was in use when `visual` was measured.
    typical_step_m: float = 0.0  # The odometry's, between the keyframes before.

    def is_visual_valid(self, time_offset_s: float) -> bool:
        """One camera triangulates with the odometry, so a wrong time offset spoils its steps."""
        is_current = abs(time_offset_s - self.time_offset_s) < _MAX_TIME_OFFSET_ERROR_S
        return self.visual.pose is not None and (self.visual.has_scale or is_current)


class FusedSteps(NamedTuple):
    """Stacks with one entry for each step."""

    transforms: np.ndarray
    covariances: np.ndarray
    bias_jacobians: np.ndarray
    # The 6-vector from the odometry's step to the camera's, where the camera overruled it.
    contradictions: np.ndarray


def get_odometry_steps(
    steps: Sequence[StepMeasurement], time_offset_s: float, buffer: OdometryBuffer
) -> np.ndarray:
    """Return the base's 4×4 step for each of `steps`, or NaN where it is unknown."""
    if not time_offset_s:
        return np.array([_UNKNOWN if step.odometry is None else step.odometry for step in steps])
    stamps_ns = np.array([step.stamps_ns for step in steps]) + round(time_offset_s * 1e9)
    starts, ends = map(buffer.interpolate_poses, stamps_ns.T)
    return np.asarray(invert_transform(starts) @ ends)


def fuse_steps(
    steps: Sequence[StepMeasurement],
    calibration: OdometryCalibration,
    noise: OdometryNoise,
    buffer: OdometryBuffer,
) -> FusedSteps:
    odometry_steps = get_odometry_steps(steps, calibration.time_offset_s, buffer)
    has_odometry = np.isfinite(odometry_steps[:, 0, 0])
    has_visual = np.array([step.is_visual_valid(calibration.time_offset_s) for step in steps], bool)
    if not has_odometry.all():  # The buffer may not cover the shifted stamps.
        odometry_steps[~has_odometry] = get_odometry_steps(steps, 0, buffer)[~has_odometry]
        odometry_steps[np.isnan(odometry_steps[:, 0, 0])] = np.eye(4)
    transforms, covariances, jacobians = predict_camera_steps(odometry_steps, calibration, noise)
    if not calibration.has_extrinsics:  # The direction of the motion is a guess.
        magnitudes = (transform_to_vector(transforms).reshape(-1, 2, 3) ** 2).sum(axis=2)
        covariances += np.repeat(magnitudes / 4, 3, axis=1)[..., None] * np.eye(6)
    contradictions = np.zeros((len(steps), 6))
    if not has_visual.any():
        return FusedSteps(transforms, covariances, jacobians, contradictions)

    rows = np.flatnonzero(has_visual)
    poses = [pose for row in rows.tolist() if (pose := steps[row].visual.pose)]
    visual = np.array([pose.transform for pose in poses])
    visual_covariances = np.array([pose.covariance for pose in poses])
    residuals = transform_to_vector(invert_transform(transforms[rows]) @ visual)
    is_comparable = has_odometry[rows] & calibration.has_extrinsics
    innovation_covariances = covariances[rows] + visual_covariances
    innovation_covariances *= max(calibration.variance_factors.max(), 1)
    innovation_covariances += propagate_covariance(jacobians[rows], calibration.bias_covariance)
    is_contradicted = is_comparable & _find_contradictions(residuals, innovation_covariances)
    odometry_norms = np.linalg.norm(transform_to_vector(transforms[rows]).reshape(-1, 2, 3), axis=2)
    is_long = odometry_norms.max(axis=1) > _LONG_STEP
    # A step that is far longer than usual is more likely the odometry's fault, as after a stall.
    typical_m = np.array([step.typical_step_m for step in steps])[rows]
    is_long &= odometry_norms[:, 0] < _MAX_TYPICAL_STEP_RATIO * typical_m + _LONG_STEP
    min_inliers = np.where(is_long, _MIN_LONG_STEP_INLIERS, _MIN_OVERRULING_INLIERS)
    is_overruled = (
        is_contradicted
        & (np.array([pose.inliers for pose in poses]) >= min_inliers)
        & ~_find_lift_rides(odometry_steps[rows], residuals)
    )
    contradictions[rows[is_overruled]] = residuals[is_overruled]

    gains = covariances[rows] @ np.linalg.inv(
        covariances[rows] + _CAMERA_VARIANCE_FACTOR * visual_covariances
    )
    gains[is_contradicted] = 0
    gains[is_overruled | ~is_comparable] = np.eye(6)
    transforms[rows] = transforms[rows] @ vector_to_transform(
        (gains @ residuals[..., None])[..., 0]
    )
    jacobians[rows] = (np.eye(6) - gains) @ jacobians[rows]
    fused = propagate_covariance(np.eye(6) - gains, covariances[rows])
    fused += propagate_covariance(gains, visual_covariances)
    scales = np.repeat(np.sqrt(calibration.variance_factors), 3)
    fused[is_comparable & ~is_contradicted] *= np.outer(scales, scales)
    doubtful = _CONTRADICTION_SIGMA * contradictions[rows]
    covariances[rows] = fused + doubtful[:, :, None] * doubtful[:, None]
    return FusedSteps(transforms, covariances, jacobians, contradictions)


def _find_contradictions(residuals: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    weighted = np.linalg.solve(covariances, residuals[..., None])[..., 0]
    is_large = (np.linalg.norm(residuals.reshape(-1, 2, 3), axis=2) > _MIN_CONTRADICTION).any(1)
    return np.asarray(is_large & ((residuals * weighted).sum(axis=1) > _CONTRADICTION_CHI_SQUARED))


def _find_lift_rides(odometry_steps: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Mark the steps that differ by a climb, which no wheel slip causes and no cabin shows."""
    climbs_m = abs(odometry_steps[:, 2, 3])
    differences_m = np.linalg.norm(residuals[:, :3], axis=1)
    return np.asarray((climbs_m > _MIN_CLIMB_M) & (abs(differences_m - climbs_m) < 0.2 * climbs_m))
