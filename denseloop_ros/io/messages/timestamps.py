"""Detects clock restarts, and assigns ids and sessions to frames."""

import logging
from collections import deque

logger = logging.getLogger(__name__)

JUMP_NS = 250_000_000  # A smaller step back is a clock's jitter.
_MAX_FAULT_NS = 10_000_000_000  # Rounding errors and clock corrections are smaller.


class TimestampMonitor:
    """Classifies each stamp of one stream as regular, a timestamp fault, or a restart."""

    def __init__(self) -> None:
        self.step_ns = 0  # Relative to the previous stamp.
        self.repeated = False  # The stamp is unset, or the same as the one before.
        self.restarted = False
        self._first_stamp_ns = 0  # Since the last restart.
        self._recent_stamps_ns: deque[int] = deque(maxlen=2)

    def add_stamp(self, stamp_ns: int) -> None:
        if not self._recent_stamps_ns:
            self._first_stamp_ns = stamp_ns
            self._recent_stamps_ns.append(stamp_ns)
            return
        self.step_ns = stamp_ns - self._recent_stamps_ns[-1]
        self.repeated = not self.step_ns or (stamp_ns == 0 and bool(self._first_stamp_ns))
        self.restarted = not self.repeated and self._is_restart(stamp_ns)
        if self.restarted:
            self._first_stamp_ns = stamp_ns
            self._recent_stamps_ns.clear()
        if not self.repeated:
            self._recent_stamps_ns.append(stamp_ns)

    @property
    def is_out_of_order(self) -> bool:
        """The stamp did not advance, so its message may be an old one."""
        return self.repeated or (self.step_ns < 0 and not self.restarted)

    def has_reached(self, stamp_ns: int) -> bool:
        return stamp_ns <= max(self._recent_stamps_ns, default=0) + JUMP_NS

    def _is_restart(self, stamp_ns: int) -> bool:
        """A looping bag returns to about its first stamp. A fault is only a short step back."""
        step_back_ns = -self.step_ns
        if step_back_ns <= JUMP_NS or (
            len(self._recent_stamps_ns) == 2 and stamp_ns > self._recent_stamps_ns[0]
        ):
            return False  # Jitter, or the previous stamp was an outlier.
        since_first_ns = stamp_ns - self._first_stamp_ns
        return since_first_ns < JUMP_NS + step_back_ns / 10 or step_back_ns > _MAX_FAULT_NS


class FrameIdAssigner:
    """Numbers one camera's frames, from 0 again whenever its clock restarts."""

    def __init__(self) -> None:
        self.session = 0
        self.id = -1
        self.repeated = False  # The last stamp did not advance, so it does not identify its frame.
        self._clock = TimestampMonitor()
        self._warned = False

    def add_frame(self, stamp_ns: int | None) -> None:
        """Assign the next id. A `stamp_ns` of None leaves the clock unchanged."""
        self.id += 1
        if stamp_ns is None:
            return
        self._clock.add_stamp(stamp_ns)
        self.repeated = self._clock.repeated
        if self.repeated and not self._warned:
            self._warned = True
            logger.warning(
                "Image stamps %s. Such frames are taken in the order they come, "
                "without depth, stereo or odometry.",
                "repeat" if stamp_ns else "are zero",
            )
        if self._clock.restarted:
            self.session, self.id = self.session + 1, 0
            seconds = -self._clock.step_ns / 1e9
            logger.warning("Time jumped back %.2f s: a new session starts.", seconds)
