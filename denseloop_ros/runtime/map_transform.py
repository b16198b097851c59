"""Derives the transform from the map frame to the odometry frame, as AMCL does."""

import threading
from collections import deque

import numpy as np

from denseloop_ros.metric.rigid import invert_transform
from denseloop_ros.motion.odometry_buffer import OdometryBuffer

_MAX_PENDING_POSES = 500


class MapTransform:
    """Pairs each pose in the map with the odometry of its stamp, which may arrive later.

    One thread may add or clear poses while another computes the transform.
    """

    def __init__(self) -> None:
        self._pending_poses: deque[tuple[int, np.ndarray]] = deque(maxlen=_MAX_PENDING_POSES)
        self._buffer: OdometryBuffer | None = None
        self._T_map_buffer: np.ndarray | None = None
        self._lock = threading.Lock()

    def add_pose(self, stamp_ns: int, T_map_base: np.ndarray) -> None:
        """`stamp_ns` is on the odometry's clock."""
        with self._lock:
            self._pending_poses.append((stamp_ns, T_map_base))

    def clear_poses(self) -> None:
        with self._lock:
            self._pending_poses.clear()
            self._T_map_buffer = None

    def compute_transform(self, buffer: OdometryBuffer) -> np.ndarray | None:
        """Return `T_map_odom` from the newest pose that `buffer` covers, or None without one."""
        with self._lock:
            if buffer is not self._buffer:
                self._buffer, self._T_map_buffer = buffer, None
            latest_ns, pending = buffer.latest_stamp_ns, self._pending_poses
            for index in reversed(range(len(pending))):
                stamp_ns, T_map_base = pending[index]
                if latest_ns is not None and stamp_ns <= latest_ns:
                    (T_buffer_base,) = buffer.interpolate_poses(np.array([stamp_ns]))
                    if np.isfinite(T_buffer_base).all():
                        self._T_map_buffer = T_map_base @ invert_transform(T_buffer_base)
                    for _ in range(index + 1):
                        pending.popleft()
                    break
            if self._T_map_buffer is None:
                return None
            return np.asarray(self._T_map_buffer @ buffer.T_buffer_odom)
