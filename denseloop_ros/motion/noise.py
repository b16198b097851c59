"""The odometry's error model, from which the loop gate and every covariance follow.

The odometry has white noise and three biases: the relative error of its distances, the relative
error of its turns, and a heading error in radians per meter.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from denseloop_ros.io.text.trajectory import METERS_PER_RADIAN
from denseloop_ros.metric.rigid import (
    T_BODY_OPTICAL,
    adjoint,
    invert_transform,
    transform_to_vector,
    vector_to_transform,
)

# The standard deviations of the biases of odometry that no camera has checked.
BIAS_SIGMAS = np.array([0.04, 0.12, 0.005])
_MIN_PATH_LENGTH_M = 1e-3
_SUM_BY_KIND = np.repeat(np.eye(2), 3, axis=0)  # Sums a twist's translation, and its rotation.
_METERS_PER_UNIT = np.array([1, METERS_PER_RADIAN])
# Odometry that reports no height, roll or pitch assumes level ground, which is seldom far off.
_PLANAR_SIGMA_FACTORS = np.array([1, 1, 0.3, 0.3, 0.3, 1])


@dataclass(frozen=True)
class OdometryNoise:
    """Standard deviations after one meter. They grow with the square root of the distance."""

    translation_sigma_m: float
    rotation_sigma_rad: float


@dataclass(frozen=True)
class OdometryCalibration:
    """How the odometry's motion relates to one camera's."""

    T_base_camera: np.ndarray = field(default_factory=T_BODY_OPTICAL.copy)
    has_extrinsics: bool = False  # Otherwise `T_base_camera` is a guess.
    bias: np.ndarray = field(default_factory=lambda: np.zeros(3))
    bias_covariance: np.ndarray = field(default_factory=lambda: np.diag(BIAS_SIGMAS**2))
    time_offset_s: float = 0.0  # What an odometry stamp exceeds the camera's by, at one moment.
    # The measured translation and rotation variance, relative to the model's.
    variance_factors: np.ndarray = field(default_factory=lambda: np.ones(2))

    @cached_property
    def inverse_and_adjoint(self) -> tuple[np.ndarray, np.ndarray]:
        """T_camera_base, and its adjoint."""
        T_camera_base = invert_transform(self.T_base_camera)
        return T_camera_base, adjoint(T_camera_base)


class PredictedSteps(NamedTuple):
    """Stacks that describe a camera's steps, as the odometry measured them."""

    transforms: np.ndarray  # T_previous_current.
    covariances: np.ndarray  # Of the white noise.
    bias_jacobians: np.ndarray  # 6×3: the error on the right, by the change of the biases.


def correct_steps(base_steps: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return the 4×4 steps of the base, given as 6-vectors, without `bias`."""
    extra_yaw_rad = bias[1] * base_steps[:, 5] + bias[2] * base_steps[:, 0]
    corrected = base_steps.copy()
    corrected[:, :3] *= 1 + bias[0]
    corrected[:, 5] += extra_yaw_rad
    # The chord of an arc turns by half the arc's angle.
    chords = (corrected[:, 0] + 1j * corrected[:, 1]) * np.exp(0.5j * extra_yaw_rad)
    corrected[:, 0], corrected[:, 1] = chords.real, chords.imag
    return vector_to_transform(corrected)


def predict_camera_steps(
    odometry_steps: np.ndarray, calibration: OdometryCalibration, noise: OdometryNoise
) -> PredictedSteps:
    """Convert the base's raw 4×4 `odometry_steps` to steps of the camera."""
    vectors = transform_to_vector(odometry_steps)
    corrected = correct_steps(vectors, calibration.bias)
    lengths_m = np.sqrt(vectors**2 @ _SUM_BY_KIND) @ _METERS_PER_UNIT
    is_planar = abs(vectors[:, 2:5]).max(axis=1, keepdims=True) < 1e-6
    sigmas = _SUM_BY_KIND @ (noise.translation_sigma_m, noise.rotation_sigma_rad)
    sigmas = np.where(is_planar, sigmas * _PLANAR_SIGMA_FACTORS, sigmas)
    variances = sigmas**2 * (lengths_m[:, None] + _MIN_PATH_LENGTH_M)

    jacobians = np.zeros((len(vectors), 6, 3))
    jacobians[:, :3, 0] = (vectors[:, None, :3] @ odometry_steps[:, :3, :3])[:, 0]
    jacobians[:, 5, 1:] = vectors[:, [5, 0]]
    T_camera_base, to_camera = calibration.inverse_and_adjoint
    return PredictedSteps(
        T_camera_base @ corrected @ calibration.T_base_camera,
        (to_camera * variances[:, None]) @ to_camera.T,
        to_camera @ jacobians,
    )
