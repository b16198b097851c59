"""Detects bursts of dropped frames from the gaps in one camera's frame ids."""

from collections import deque
from statistics import median

_MAX_GAP_RATIO = 3  # Relative to the median gap, so that regular subsampling is not a drop.


class FrameDropDetector:
    def __init__(self) -> None:
        self._gaps: deque[int] = deque([1], maxlen=9)
        self._previous_id: int | None = None
        self._has_drop = False

    def add_frame_id(self, frame_id: int) -> None:
        if self._previous_id is not None:
            gap = abs(frame_id - self._previous_id)
            self._has_drop |= gap > _MAX_GAP_RATIO * median(self._gaps)
            self._gaps.append(gap)
        self._previous_id = frame_id

    def pop_drop_flag(self) -> bool:
        """Return whether frames were dropped since the previous call."""
        has_drop, self._has_drop = self._has_drop, False
        return has_drop
