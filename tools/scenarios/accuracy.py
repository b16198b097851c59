"""Compares estimated poses, and their covariances, with the ground truth."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    make_transform,
    transform_to_vector,
)
from denseloop_ros.result import RelativePose

_CHI_SQUARED_95 = 12.59  # Six degrees of freedom.


class PoseErrors(NamedTuple):
    translation_m: np.ndarray
    rotation_deg: np.ndarray
    relative_translation: np.ndarray  # `translation_m` over the true distance.
    normalized_error: np.ndarray  # The Mahalanobis distance, scaled to 1 at the 95% bound.
    pose_fraction: float  # The fraction of pairs that got a pose.

    @property
    def covered_fraction(self) -> float:
        return float(np.mean(self.normalized_error < 1))


def compute_pose_errors(pairs: Iterable[tuple[RelativePose | None, np.ndarray]]) -> PoseErrors:
    """Each of `pairs` is an estimated pose or None, and the true 4×4 transform."""
    rows, pair_count = [], 0
    for pose, truth in pairs:
        pair_count += 1
        if pose:
            residual = compute_relative_transform(pose.transform, truth)
            (translation_m, rotation_rad), error = (
                compute_motion_norms(residual),
                transform_to_vector(residual),
            )
            normalized_error = (
                error @ np.linalg.solve(pose.covariance, error) / _CHI_SQUARED_95
            ) ** 0.5
            rows.append(
                (
                    translation_m,
                    np.degrees(rotation_rad),
                    translation_m / compute_motion_norms(truth)[0],
                    normalized_error,
                )
            )
    translation_m, rotation_deg, relative_translation, normalized_errors = np.reshape(
        rows, (-1, 4)
    ).T
    return PoseErrors(
        translation_m,
        rotation_deg,
        relative_translation,
        normalized_errors,
        len(rows) / max(pair_count, 1),
    )


def simulate_odometry(true_poses: np.ndarray, drift: float = 0.02, seed: int = 0) -> np.ndarray:
    """Return the N×4×4 `true_poses` as odometry with a scale error, a bias and noise.

    Each meter turns by `drift` radians about a fixed axis of the body. As on a `Drive`, it is too
    long by the fraction 0.15 `drift`.
    """
    rng, poses = np.random.RandomState(seed), [true_poses[0]]
    axis = rng.normal(size=3)
    for step in compute_relative_transform(true_poses[:-1], true_poses[1:]):
        length_m = compute_motion_norms(step)[0]
        noise = rng.normal(0, length_m**0.5 / 2, 3), rng.normal(0, length_m**0.5 / 4, 3)
        error = 0.15 * step[:3, 3] + noise[0], length_m * axis / np.linalg.norm(axis) + noise[1]
        poses.append(poses[-1] @ step @ make_transform(drift * error[0], drift * error[1]))
    return np.array(poses)
