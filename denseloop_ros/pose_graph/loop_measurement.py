"""A match as the pose graph sees it, and the tests of it against one prediction."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from denseloop_ros.metric.pose_with_covariance import (
    PoseWithCovariance,
)
from denseloop_ros.metric.rigid import compute_relative_transform
from denseloop_ros.pose_graph.graph import Prediction
from denseloop_ros.result import Loop

# A match within this of a prediction this certain cannot belong to another aisle.
_MAX_TRACKING_ERROR_M, _MAX_TRACKING_SIGMA_M = 0.4, 0.35
MIN_ALIAS_DISTANCE = 0.7, 0.35  # Meters or radians between two places that look the same.
# The 95% quantiles of a match that moves the robot far: of its pose, and of its ground position.
_PLAUSIBLE_CHI_SQUARED, _PLAUSIBLE_POSITION_CHI_SQUARED = 12.6, 6.0
# The sigma of the odometry's error for each meter: of ordinary odometry, and of the worst.
_ORDINARY_DRIFT_RATIO, MAX_DRIFT_RATIO = 0.02, 0.1
# A match agrees if it lands this near to a prediction this certain.
_MAX_AGREEING_ERROR_M, _MAX_AGREEING_SIGMA_M = 0.4, 0.7


@dataclass(eq=False)
class LoopMeasurement:
    query: int  # A node.
    match: int
    estimate: PoseWithCovariance  # T_match_query, as the gate tests it.
    edge_covariance: np.ndarray  # As the optimizer weighs it.
    loop: Loop
    uniqueness: float  # From 0 to 1: how far appearance alone rules out other places.
    travel: float  # The query's.
    # "allowed" is for one that was only checked, and is not in the graph.
    status: Literal["pending", "allowed", "accepted", "rejected"] = "pending"
    reason: str = "the pose graph allows it, but not yet only this place"
    chi_squared: float | None = None
    is_plausible: bool = True  # When it was last tested.
    path_edge_count: int = 0  # Of the prediction that it was last tested against.
    is_submitted: bool = False  # To `add_measurement`.
    is_published: bool = False

    @property
    def is_allowed(self) -> bool:
        return self.status in ("allowed", "accepted")

    @property
    def has_pose(self) -> bool:
        return self.loop.pose is not None


def is_tracking(measurement: LoopMeasurement, prediction: Prediction) -> bool:
    """Whether the prediction is so certain, and so near, that no other place could fit it."""
    sigma_m = prediction.estimate.max_translation_sigma_m
    if not measurement.has_pose:
        # The edges of such matches are weaker than the matches are, so the length also counts.
        sigma_m = min(sigma_m, MAX_DRIFT_RATIO * prediction.length_m)
        covariance = measurement.estimate.covariance[:3, :3]
        offset = _compute_offset(measurement, prediction)
        chi_squared = offset @ np.linalg.solve(covariance, offset)
        is_certain = sigma_m < 1.5 * np.sqrt(covariance[1, 1])
        return bool(is_certain and chi_squared < _PLAUSIBLE_CHI_SQUARED)
    error_m = np.linalg.norm(_compute_offset(measurement, prediction))
    return bool(sigma_m < _MAX_TRACKING_SIGMA_M and error_m < _MAX_TRACKING_ERROR_M)


def is_agreeing(measurement: LoopMeasurement, prediction: Prediction | None) -> bool:
    return bool(
        prediction
        and measurement.has_pose
        and measurement.status != "rejected"
        and prediction.estimate.max_translation_sigma_m < _MAX_AGREEING_SIGMA_M
        and np.linalg.norm(_compute_offset(measurement, prediction)) < _MAX_AGREEING_ERROR_M
    )


def is_plausible(measurement: LoopMeasurement, prediction: Prediction) -> bool:
    """A twin differs in position alone, which a test of all six dimensions dilutes."""
    offset = _compute_offset(measurement, prediction)
    if np.linalg.norm(offset) < MIN_ALIAS_DISTANCE[0]:
        return True
    total = prediction.estimate.covariance + measurement.estimate.covariance
    chi_squared = offset @ np.linalg.solve(total[:3, :3], offset)
    if not measurement.has_pose:
        # A bias that nothing has measured could explain any twin. So the biases may explain only
        # the part of the offset that the heading confirms, and the rest must be ordinary drift.
        rotation = prediction.estimate.compute_residual(measurement.estimate)[3:]
        offset = offset - total[:3, 3:] @ np.linalg.solve(total[3:, 3:], rotation)
        drift = (_ORDINARY_DRIFT_RATIO * prediction.length_m) ** 2 * np.eye(3)
        covariance = measurement.estimate.covariance[:3, :3] + drift
        chi_squared = max(chi_squared, offset @ np.linalg.solve(covariance, offset))
    return bool(
        (measurement.chi_squared or 0) < _PLAUSIBLE_CHI_SQUARED
        and chi_squared < _PLAUSIBLE_POSITION_CHI_SQUARED
    )


def _compute_offset(measurement: LoopMeasurement, prediction: Prediction) -> np.ndarray:
    """Return the measured position in the predicted pose's frame."""
    return compute_relative_transform(prediction.estimate.pose, measurement.estimate.pose)[:3, 3]
