"""Distinguishes odometry resets and wheel slip from real motion."""

import math
from collections import deque

import numpy as np

from denseloop_ros.metric.rigid import compute_motion_norms, compute_relative_transform

_MAX_STEP_M, _MAX_STEP_RAD = 1.0, 1.0  # Allowed for any step, whatever its duration.
# Allowed in addition, in proportion to the step's duration.
_MAX_SPEED_MPS, _MAX_ANGULAR_SPEED_RADPS = 2.0, 4.0
_MAX_STEP_RATIO = 3.0  # A step may also be this multiple of the typical step.
_MIN_RESET_JUMP_M = 0.3
# Distance from a reset origin over the jump's length. Real motion during a gap in the messages
# would rarely end this close.
_MAX_ORIGIN_DISTANCE_RATIO = 0.15


class OdometryJumpDetector:
    def __init__(self) -> None:
        self._previous_pose: np.ndarray | None = None
        # Positions at which the odometry may restart: zero, and its first position.
        self._reset_origins = [np.zeros(3)]
        self._steps: deque[tuple[float, float]] = deque(maxlen=20)  # Distance (m) and duration (s).

    @property
    def typical_step_m(self) -> float:
        return _compute_upper_quartile([distance_m for distance_m, _ in self._steps])

    def detect_jump(self, pose: np.ndarray, elapsed_s: float = 0.0) -> bool:
        """Return whether `pose` (T_odom_base) is unreachable from the previous pose.

        `elapsed_s` is the time between them, or 0 if unknown.
        """
        previous_pose, self._previous_pose = self._previous_pose, pose
        if previous_pose is None:
            self._reset_origins.append(pose[:3, 3].copy())
            return False
        distance_m, angle_rad = compute_motion_norms(
            compute_relative_transform(previous_pose, pose)
        )
        typical_m = expected_m = self.typical_step_m if self._steps else math.inf
        if elapsed_s and self._steps:
            expected_m = elapsed_s * _compute_upper_quartile(
                [step_m / step_s for step_m, step_s in self._steps if step_s]
            )
        self._steps.append((distance_m, elapsed_s))
        # A reset is detected after a gap of any duration. The driver may keep its heading, and the
        # robot may move before the first message arrives.
        is_near_origin = (
            min(math.dist(pose[:3, 3], origin) for origin in self._reset_origins)
            < _MAX_ORIGIN_DISTANCE_RATIO * distance_m
        )
        is_reset = is_near_origin and distance_m > max(
            _MAX_STEP_RATIO * typical_m, _MIN_RESET_JUMP_M
        )
        is_too_far = distance_m > max(
            _MAX_STEP_M + _MAX_SPEED_MPS * elapsed_s, _MAX_STEP_RATIO * expected_m
        )
        return (
            is_reset
            or is_too_far
            or angle_rad > _MAX_STEP_RAD + _MAX_ANGULAR_SPEED_RADPS * elapsed_s
        )


def _compute_upper_quartile(values: list[float]) -> float:
    return sorted(values)[len(values) * 3 // 4] if values else 0.0
