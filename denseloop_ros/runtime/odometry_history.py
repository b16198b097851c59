"""Buffers a live stream of odometry, across timestamp faults and restarts of its clock."""

import numpy as np

from denseloop_ros.io.messages.monotonic import MonotonicStampFilter
from denseloop_ros.motion.odometry_buffer import OdometryBuffer

MAX_SAMPLE_COUNT = 100_000  # 10 MB. At 100 Hz, at least the last 8 minutes of motion.


class OdometryHistory:
    """One thread may add poses while others read. A restart of the clock replaces `buffer`."""

    def __init__(self, max_sample_count: int | None = MAX_SAMPLE_COUNT) -> None:
        self.buffer = OdometryBuffer(max_sample_count)
        self._max_sample_count = max_sample_count
        self._stamp_filter: MonotonicStampFilter[np.ndarray] = MonotonicStampFilter()

    def add_pose(self, stamp_ns: int, T_odom_base: np.ndarray) -> bool:
        """Return False if the pose is a repeat, out of order, or held as a possible outlier."""
        released = self._stamp_filter.add_item(stamp_ns, T_odom_base)
        if self._stamp_filter.clock.restarted:
            self.buffer = OdometryBuffer(self._max_sample_count)
        for sample in released:
            self.buffer.add_pose(*sample)
        return bool(released)
