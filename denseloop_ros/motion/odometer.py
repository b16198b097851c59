"""Assigns each keyframe its odometry, with a count of the discontinuities before it."""

import math

import numpy as np

from denseloop_ros.keyframe import KeyframeOdometry
from denseloop_ros.metric.rigid import is_pose
from denseloop_ros.motion.odometry_jumps import OdometryJumpDetector

# Wheels that move this far horizontally under an unchanged view are spinning.
_MIN_SPIN_DISTANCE_M, _MIN_SPIN_STEPS = 2.0, 5.0


class Odometer:
    """Takes every frame of one session. The cameras of a rig share one instance."""

    def __init__(self) -> None:
        self._jump_detector = OdometryJumpDetector()
        self._stamp_ns = 0
        self._latest: KeyframeOdometry | None = None
        self._at_keyframe: KeyframeOdometry | None = None

    def measure_keyframe_distance(self, odometry: np.ndarray | None) -> float | None:
        """Return the meters from the last keyframe to `odometry`, or None if either is unknown."""
        if self._at_keyframe is None or odometry is None or not is_pose(odometry):
            return None
        return math.dist(odometry[:3, 3], self._at_keyframe.pose[:3, 3])

    def add_pose(
        self, odometry: np.ndarray | None, stamp_ns: int, rejection_stage: str | None
    ) -> KeyframeOdometry | None:
        """Add a frame's `odometry` (4×4 T_odom_base). Returns None if it is invalid.

        `rejection_stage` is why the frame is not a keyframe, or None if it is one.
        """
        if odometry is None or not is_pose(odometry):
            return None
        pose = np.array(odometry, float)
        previous = self._latest or KeyframeOdometry(pose, 0, 0.0, 0.0)
        _, count, path_length_m, typical_step_m = previous
        if self._latest is None or not np.array_equal(pose, previous.pose):
            elapsed_s = max(stamp_ns - self._stamp_ns, 0) / 1e9 if self._latest else 0.0
            count += self._jump_detector.detect_jump(pose, elapsed_s)
            # A repeated pose may be a stall, so its time counts towards the next step.
            self._stamp_ns = stamp_ns
        path_length_m += math.dist(pose[:3, 3], previous.pose[:3, 3])
        if (last := self._at_keyframe) and count == last.discontinuity_count:
            distance_m = math.dist(pose[:2, 3], last.pose[:2, 3])
            if rejection_stage == "unchanged":
                count += distance_m > max(_MIN_SPIN_DISTANCE_M, _MIN_SPIN_STEPS * typical_step_m)
            elif rejection_stage is None:
                typical_step_m += (0.1 if typical_step_m else 1) * (distance_m - typical_step_m)
        self._latest = KeyframeOdometry(pose, count, path_length_m, typical_step_m)
        if rejection_stage is None:
            self._at_keyframe = self._latest
        return self._latest
