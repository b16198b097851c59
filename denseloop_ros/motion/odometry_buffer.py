"""Keeps the odometry's history, so that its pose can be looked up at any past time."""

from array import array
from bisect import bisect_right
from threading import Lock

import numpy as np

from denseloop_ros.io.text.trajectory import MAX_GAP_NS
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    invert_transform,
    transform_to_vector,
    vector_to_transform,
)
from denseloop_ros.motion.odometry_jumps import OdometryJumpDetector

_MAX_STILL_MOTION = 1e-3, 3e-4  # Meters and radians. Samples of less motion take no memory.
_MAX_STALL_NS = 5 * 10**9
_MAX_RETURN_RATIO = 0.25  # Of a jump: what remains after a second jump that undoes it.


class OdometryBuffer:
    """Its poses continue smoothly across resets. One thread may add while another reads.

    With `max_sample_count`, the oldest samples are discarded.
    """

    def __init__(self, max_sample_count: int | None = None) -> None:
        self.reset_stamps_ns: list[int] = []  # The first stamp after each reset.
        self.T_buffer_odom = np.eye(4)  # Maps the odometry's current frame to the buffer's.
        self._max_sample_count = max_sample_count
        self._jump_detector = OdometryJumpDetector()
        self._stamps_ns, self._poses = array("q"), array("d")
        self._latest_pose = self._moved_pose = np.eye(4)
        self._moved_ns = 0  # When it last moved.
        self._offset_before_jump: np.ndarray | None = None
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._stamps_ns)

    @property
    def latest_stamp_ns(self) -> int | None:
        return self._stamps_ns[-1] if self._stamps_ns else None

    def add_pose(self, stamp_ns: int, T_odom_base: np.ndarray) -> None:
        """Add a sample. One that is not newer than the last is ignored."""
        with self._lock:
            if self._stamps_ns and stamp_ns <= self._stamps_ns[-1]:
                return
            pose = self._remove_jump(stamp_ns, T_odom_base)
            motion = compute_motion_norms(compute_relative_transform(self._moved_pose, pose))
            if not self._stamps_ns or np.greater(motion, _MAX_STILL_MOTION).any():
                self._moved_pose, self._moved_ns = pose, stamp_ns
            elif self._stamps_ns[-1] != self._moved_ns:
                self._delete_samples(slice(-1, None))  # A stop needs only its two ends.
            self._stamps_ns.append(stamp_ns)
            self._poses.frombytes(pose[:3].tobytes())
            self._latest_pose = pose
            if self._max_sample_count and len(self) > self._max_sample_count:
                self._delete_samples(slice(len(self) // 2))

    def get_samples(
        self, after_ns: float = -np.inf, until_ns: float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return copies of the stamps with `after_ns` < stamp <= `until_ns`, and the 4×4 poses."""
        with self._lock:
            start, end = (bisect_right(self._stamps_ns, each) for each in (after_ns, until_ns))
            stamps_ns = np.array(self._stamps_ns[start:end], np.int64)
            return stamps_ns, self._take_poses(np.arange(start, end))

    def interpolate_poses(self, stamps_ns: np.ndarray) -> np.ndarray:
        """Return the 4×4 pose at each stamp, or NaN outside the buffer or in a gap of it."""
        with self._lock:
            if not self._stamps_ns:
                return np.full((len(stamps_ns), 4, 4), np.nan)
            after = np.searchsorted(self._stamps_ns, stamps_ns).clip(max=len(self) - 1)
            before = (after - 1).clip(0)
            start_ns, end_ns = np.take(self._stamps_ns, [before, after])
            starts, ends = self._take_poses(before), self._take_poses(after)
        steps = transform_to_vector(invert_transform(starts) @ ends)
        fractions = (stamps_ns - start_ns) / np.maximum(end_ns - start_ns, 1)
        poses = starts @ vector_to_transform(steps * fractions[:, None])
        is_gap = (end_ns - start_ns > _MAX_STALL_NS + MAX_GAP_NS) & (abs(steps) > 0.01).any(axis=1)
        is_inside = (start_ns < stamps_ns) & (stamps_ns < end_ns) & ~is_gap
        poses[~is_inside & (stamps_ns != end_ns)] = np.nan
        return poses

    def _remove_jump(self, stamp_ns: int, T_odom_base: np.ndarray) -> np.ndarray:
        """Return the pose in the buffer's frame, in which a reset is no motion."""
        pose, previous = self.T_buffer_odom @ T_odom_base, self._latest_pose
        if not self._stamps_ns:
            self._jump_detector.detect_jump(T_odom_base)
            return pose
        if np.array_equal(pose, previous):
            return pose
        # Stalled odometry repeats a pose and then catches up, so that time counts for this step.
        may_be_stall = 0 < stamp_ns - self._moved_ns < _MAX_STALL_NS
        may_be_stall &= np.array_equal(previous, self._moved_pose)
        start_ns = self._moved_ns if may_be_stall else self._stamps_ns[-1]
        # Poses from a clock that was set back come a nanosecond apart, which gives no speed.
        elapsed_s = round((stamp_ns - start_ns) / 1e9, 6)
        offset_before_jump, self._offset_before_jump = self._offset_before_jump, None
        jump_m = compute_motion_norms(compute_relative_transform(previous, pose))[0]
        if not self._jump_detector.detect_jump(T_odom_base, elapsed_s):
            step_s = (stamp_ns - self._stamps_ns[-1]) / 1e9
            if start_ns != self._stamps_ns[-1] and jump_m > 0.2 + 3 * step_s:
                self._delete_samples(slice(-1, None))
            return pose
        if offset_before_jump is not None:
            returned = offset_before_jump @ T_odom_base
            remaining_m = compute_motion_norms(compute_relative_transform(previous, returned))[0]
            if remaining_m < _MAX_RETURN_RATIO * jump_m:  # The previous pose was an outlier.
                self.T_buffer_odom = offset_before_jump
                self.reset_stamps_ns.pop()
                return returned
        self.reset_stamps_ns.append(stamp_ns)
        self._offset_before_jump = self.T_buffer_odom
        self.T_buffer_odom = previous @ invert_transform(T_odom_base)
        return previous

    def _take_poses(self, indices: np.ndarray) -> np.ndarray:
        poses = np.tile(np.eye(4), (len(indices), 1, 1))
        poses[:, :3] = np.frombuffer(self._poses).reshape(-1, 3, 4)[indices]
        return poses

    def _delete_samples(self, indices: slice) -> None:
        start, stop, _ = indices.indices(len(self))
        del self._stamps_ns[start:stop], self._poses[12 * start : 12 * stop]
