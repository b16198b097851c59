"""Detects extrinsics that turn the camera's direction of travel away from the odometry's."""

from collections import deque

import numpy as np

from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    invert_transform,
)
from denseloop_ros.pose_graph.chain import KeyframeObservation

_WINDOW_STEPS = 9
_MIN_STEP_M = 0.05
_LEVER_ARM_M = 0.5  # In a tighter turn, the camera's position on the base decides its direction.
_MAX_LENGTH_RATIO = 2.0  # Beyond it, the step is a slip or a kidnap.


class HeadingMonitor:
    def __init__(self) -> None:
        self._previous: KeyframeObservation | None = None
        # The camera's 4×4 step, and the base's by the odometry.
        self._steps: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_WINDOW_STEPS)

    def add_keyframe(self, keyframe: KeyframeObservation) -> None:
        previous, self._previous = self._previous, keyframe
        if keyframe is previous or not (previous and previous.odometry and keyframe.odometry):
            return
        is_continuous = (
            keyframe.origin.track == previous.origin.track
            and keyframe.odometry.discontinuity_count == previous.odometry.discontinuity_count
        )
        if not (is_continuous and keyframe.visual.pose):
            return
        camera_step = keyframe.visual.pose.transform
        base_step = compute_relative_transform(previous.odometry.pose, keyframe.odometry.pose)
        length_m, angle_rad = compute_motion_norms(base_step)
        if length_m < _MIN_STEP_M + _LEVER_ARM_M * angle_rad:
            return
        ratio = compute_motion_norms(camera_step)[0] / length_m
        if 1 / _MAX_LENGTH_RATIO < ratio < _MAX_LENGTH_RATIO:
            self._steps.append((camera_step, base_step))

    def measure_error_rad(self, T_base_camera: np.ndarray) -> float:
        """Return the median yaw between the two directions of travel, or 0 before any step."""
        if not self._steps:
            return 0.0
        camera_steps, base_steps = np.array(self._steps).swapaxes(0, 1)
        seen = (T_base_camera @ camera_steps @ invert_transform(T_base_camera))[:, :2, 3]
        turns = (seen @ (1, 1j)) * (base_steps[:, :2, 3] @ (1, -1j))
        directions = np.exp(1j * np.angle(turns))
        return abs(float(np.arctan2(np.median(directions.imag), np.median(directions.real))))
