"""Makes a stream's stamps strictly increasing despite timestamp faults."""

from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

from denseloop_ros.io.messages.timestamps import JUMP_NS, TimestampMonitor

Item = TypeVar("Item")

# A driver that rounds its seconds jumps ahead by 1 s, and returns within 0.5 s.
_MIN_FORWARD_JUMP_NS, _JUMP_CONFIRMATION_NS = 900_000_000, 500_000_000


class MonotonicStampFilter(Generic[Item]):
    """Releases items with strictly increasing stamps, until the clock restarts.

    A forward jump is held until later stamps confirm it, since one outlier would block all that
    follow. While a clock that was set back catches up, items are restamped 1 ns apart.
    """

    def __init__(self) -> None:
        self.clock = TimestampMonitor()
        self.held_items: list[tuple[int, Item]] = []
        self._released_stamps: deque[int] = deque(maxlen=2)

    def add_item(self, stamp_ns: int, item: Item) -> list[tuple[int, Item]]:
        """Add `item`, and return the (stamp_ns, item) pairs that are released by it."""
        self.clock.add_stamp(stamp_ns)
        if self.clock.repeated:
            return []
        if self.clock.restarted or not self._released_stamps:
            self._released_stamps.clear()
            return self._release_items([(stamp_ns, item)])
        previous_ns, latest_ns = self._released_stamps[0], self._released_stamps[-1]
        if stamp_ns <= latest_ns:
            was_set_back = stamp_ns < latest_ns - JUMP_NS and not (
                self.clock.is_out_of_order or self.held_items
            )
            return self._release_items([(latest_ns + 1, item)]) if was_set_back else []
        self.held_items = [
            *(entry for entry in self.held_items if entry[0] < stamp_ns),
            (stamp_ns, item),
        ]
        held_since_ns = self.held_items[0][0]
        has_jumped = held_since_ns - latest_ns > latest_ns - previous_ns + _MIN_FORWARD_JUMP_NS
        return (
            []
            if has_jumped and stamp_ns - held_since_ns < _JUMP_CONFIRMATION_NS
            else self._release_items(self.held_items)
        )

    def _release_items(self, items: list[tuple[int, Item]]) -> list[tuple[int, Item]]:
        self.held_items = []
        self._released_stamps.extend(stamp for stamp, _ in items)
        return items


def split_monotonic_segments(stamps_ns: Iterable[int]) -> list[dict[int, int]]:
    """Split `stamps_ns` at clock restarts. Each segment maps row indices to increasing stamps."""
    stamp_filter: MonotonicStampFilter[int] = MonotonicStampFilter()
    segments: list[list[tuple[int, int]]] = [[]]
    for row, stamp in enumerate(stamps_ns):
        held, released = stamp_filter.held_items, stamp_filter.add_item(stamp, row)
        if stamp_filter.clock.restarted:
            segments[-1] += held
            segments.append([])
        segments[-1] += released
    segments[-1] += stamp_filter.held_items
    return [{row: stamp for stamp, row in segment} for segment in segments]
