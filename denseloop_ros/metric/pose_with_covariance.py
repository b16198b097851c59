"""A pose with its uncertainty."""

from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.metric.rigid import (
    adjoint,
    compute_relative_transform,
    invert_transform,
    invert_with_covariance,
    make_transform,
    propagate_covariance,
    transform_to_vector,
)

CHI_SQUARED_GATE = 22.5  # The 99.9% quantile with 6 degrees of freedom.


def make_isotropic_covariance(translation_sigma_m: float, rotation_sigma_rad: float) -> np.ndarray:
    return np.diag(np.repeat([translation_sigma_m, rotation_sigma_rad], 3) ** 2)


class PoseWithCovariance(NamedTuple):
    pose: np.ndarray  # 4×4.
    covariance: np.ndarray  # 6×6, of an error on the right: true = pose · exp(error).

    @property
    def max_translation_sigma_m(self) -> float:
        """The standard deviation along the least certain direction."""
        return float(np.sqrt(np.linalg.eigvalsh(self.covariance[:3, :3])[-1]))

    def compose_pose(
        self, pose: np.ndarray, covariance: np.ndarray | float = 0.0
    ) -> "PoseWithCovariance":
        """Append `pose`, whose independent error has `covariance`."""
        moved = propagate_covariance(adjoint(invert_transform(pose)), self.covariance)
        return PoseWithCovariance(self.pose @ pose, moved + covariance)

    def include_error(self, error: np.ndarray) -> "PoseWithCovariance":
        """Widen the covariance so that the 6-vector `error` lies within two sigmas."""
        return self._replace(covariance=self.covariance + np.outer(error, error) / 4)

    def invert_pose(self) -> "PoseWithCovariance":
        return PoseWithCovariance(*invert_with_covariance(*self))

    def compute_residual(self, other: "PoseWithCovariance") -> np.ndarray:
        """Return the 6-vector that takes this pose to `other`."""
        return transform_to_vector(compute_relative_transform(self.pose, other.pose))

    def compute_chi_squared(self, other: "PoseWithCovariance") -> float:
        residual = self.compute_residual(other)
        return float(residual @ np.linalg.solve(self.covariance + other.covariance, residual))

    def is_consistent_with(self, other: "PoseWithCovariance") -> bool:
        return self.compute_chi_squared(other) < CHI_SQUARED_GATE

    def fuse_measurement(self, other: "PoseWithCovariance") -> "PoseWithCovariance":
        """Return the Kalman update by `other`, an independent measurement of the same pose."""
        gain = cv2.solve(self.covariance + other.covariance, self.covariance)[1].T
        step = gain @ self.compute_residual(other)
        covariance = self.covariance - gain @ self.covariance
        pose = self.pose @ make_transform(step[:3], step[3:])
        return PoseWithCovariance(pose, (covariance + covariance.T) / 2)
