"""Counts every received frame as processed, dropped, refused or still queued."""

import copy
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class FrameCounts:
    received: int = 0
    processed: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # By cause. Dropped before decoding.
    # By cause. Bad frames and failed inference.
    refused: Counter[str] = field(default_factory=Counter)
    lost: Counter[str] = field(default_factory=Counter)  # By topic. Sent but never received.
    keyframes: int = 0  # Selected, whether or not the map stores them.
    loops: int = 0
    latencies_s: list[float] = field(default_factory=list)  # Since the last snapshot.

    @property
    def done(self) -> int:
        return self.processed + self.dropped.total() + self.refused.total()


class FrameStatistics:
    """Thread-safe counters. `on_done` is called with `FrameCounts.done` when it changes."""

    def __init__(self, on_done: Callable[[int], None] = lambda done: None) -> None:
        self._counts = FrameCounts()
        self._on_done = on_done
        self._lock = threading.Lock()

    def count_received(self) -> None:
        with self._lock:
            self._counts.received += 1

    def count_dropped(self, cause: str) -> None:
        with self._lock:
            self._counts.dropped[cause] += 1
            self._on_done(self._counts.done)

    def count_refused(self, cause: str) -> None:
        with self._lock:
            self._counts.refused[cause] += 1
            self._on_done(self._counts.done)

    def count_processed(self, latency_s: float, is_keyframe: bool) -> None:
        with self._lock:
            self._counts.processed += 1
            self._counts.keyframes += is_keyframe
            self._counts.latencies_s.append(latency_s)
            self._on_done(self._counts.done)

    def count_loop(self) -> None:
        with self._lock:
            self._counts.loops += 1

    def take_snapshot(self) -> FrameCounts:
        with self._lock:
            counts = copy.deepcopy(self._counts)
            self._counts.latencies_s.clear()
            return counts
