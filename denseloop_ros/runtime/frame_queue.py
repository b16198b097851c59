"""The queue of undecoded frames between the subscription callbacks and the worker thread."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from denseloop_ros.io.messages.synchronizer import FrameSynchronizer, PendingFrame
from denseloop_ros.runtime.statistics import FrameStatistics

SYNC_TIMEOUT_S = 0.25  # How long an image waits for its depth, right image or odometry.
LOSSLESS_SYNC_TIMEOUT_S = 1.0
MAX_BYTES = 4 * 2**30  # However much memory is available. Only a lossless queue approaches it.
MAX_MEMORY_FRACTION = 0.5  # Of the memory that would be available if the queue were empty.
_OVERHEAD_BYTES = 4096
_DROP_REASONS = {
    "busy": "a newer one came while the detector was busy",
    "max_rate": "it came sooner than max_rate allows",
    "paused": "the node was paused",
    "reset": "the node was reset",
    "overflow": "the queue was full",
    "stopped": "the node was stopped",
}


@dataclass(eq=False)
class QueuedFrame:
    synchronizer: FrameSynchronizer
    pending: PendingFrame
    queued_at: float  # Seconds on the monotonic clock.
    size_bytes: int = 0  # As counted in `FrameQueue.queued_bytes`.

    def estimate_size_bytes(self) -> int:
        """Sum the images' sizes. One that is still awaited counts as large as the main image."""
        pending = self.pending
        images = [
            pending.auxiliary_messages.get(kind, pending.message)
            for kind in ("depth", "right")
            if kind in pending.awaited_kinds or kind in pending.auxiliary_messages
        ]
        return sum(len(image.data) for image in (pending.message, *images)) + _OVERHEAD_BYTES


class FrameQueue:
    """Keeps the newest complete frame of each camera, or with `lossless` every frame in order.

    `max_rate_hz` limits the frames accepted from each camera; 0 is no limit. A frame that would
    take a non-empty queue above `max_bytes` is dropped. While the queue is paused, new frames are
    dropped unless `hold_while_paused` is set.
    """

    def __init__(
        self,
        statistics: FrameStatistics,
        lossless: bool,
        max_rate_hz: float = 0.0,
        max_bytes: int = MAX_BYTES,
        hold_while_paused: bool = False,
    ) -> None:
        self.lossless = lossless
        self.paused = False
        self.on_skip: Callable[[QueuedFrame, str], None] = lambda frame, reason: None
        self._hold_while_paused = hold_while_paused
        self._statistics, self.max_bytes = statistics, max_bytes
        self._period_s = 1 / max_rate_hz if max_rate_hz else 0.0
        self._sync_timeout_s = LOSSLESS_SYNC_TIMEOUT_S if lossless else SYNC_TIMEOUT_S
        self._queue: deque[QueuedFrame] = deque()
        self.queued_bytes = 0
        self._next_accept_at: dict[str, float] = {}
        self._closed = False
        self._condition = threading.Condition()

    def put_frame(self, frame: QueuedFrame) -> None:
        self._statistics.count_received()
        frame.size_bytes = frame.estimate_size_bytes()
        with self._condition:
            if self.paused and not self._hold_while_paused:
                self.drop_frame(frame, "paused")
            elif self._exceeds_max_rate(frame):
                self.drop_frame(frame, "max_rate")
            elif self._queue and self.queued_bytes + frame.size_bytes > self.max_bytes:
                self.drop_frame(frame, "overflow")
            else:
                self._queue.append(frame)
                self.queued_bytes += frame.size_bytes
                # Drops the frames that this one supersedes, even while the worker is busy.
                self._select_ready_frames()
                self._condition.notify()

    def update_limit(self, available_bytes: int) -> None:
        """Fit `max_bytes` to the `available_bytes` of memory. Queued frames are never dropped."""
        with self._condition:
            for frame in self._queue:  # Its depth or right image may have arrived since.
                frame.size_bytes = frame.estimate_size_bytes()
            self.queued_bytes = sum(frame.size_bytes for frame in self._queue)
            budget_bytes = MAX_MEMORY_FRACTION * (available_bytes + self.queued_bytes)
            self.max_bytes = min(MAX_BYTES, int(budget_bytes))

    def notify_worker(self) -> None:
        """Wake the worker, because an auxiliary message may have completed a frame."""
        with self._condition:
            if self._queue:
                self._condition.notify()

    def set_paused(self, paused: bool) -> None:
        with self._condition:
            self.paused = paused
            self._condition.notify()

    def take_batch(self) -> list[QueuedFrame]:
        """Block until frames are ready, and return at most one of each camera.

        Returns an empty list once the queue is closed and empty.
        """
        with self._condition:
            while self._queue or not self._closed:
                if self.paused and self._hold_while_paused and not self._closed:
                    self._condition.wait()
                elif ready_frames := self._select_ready_frames():
                    for frame in ready_frames:
                        self._remove_frame(frame)
                    return ready_frames
                else:
                    deadline = (
                        self._queue[0].queued_at + self._sync_timeout_s if self._queue else None
                    )
                    self._condition.wait(deadline and deadline - time.monotonic())
            return []

    def drop_frame(self, frame: QueuedFrame, cause: str) -> None:
        """Count `frame`, which must not be in the queue, as dropped for `cause`."""
        self.on_skip(frame, f"it was dropped, because {_DROP_REASONS[cause]}")
        self._statistics.count_dropped(cause)

    def drop_all(self, cause: str) -> None:
        with self._condition:
            while self._queue:
                self._discard_frame(self._queue[0], cause)

    def close(self) -> None:
        """Mark the end of the input. Queued frames no longer wait for auxiliary messages."""
        with self._condition:
            self._closed, self._sync_timeout_s = True, 0.0
            self._condition.notify()

    def _select_ready_frames(self) -> list[QueuedFrame]:
        ready_frames: dict[str, QueuedFrame] = {}
        now = time.monotonic()
        for frame in self._queue:
            is_complete = (
                now >= frame.queued_at + self._sync_timeout_s
                or frame.synchronizer.is_ready(frame.pending)
            )
            if self.lossless and (not is_complete or frame.synchronizer.camera in ready_frames):
                break
            if is_complete:
                ready_frames[frame.synchronizer.camera] = frame
        if not self.lossless:
            for frame in list(self._queue):
                if frame.queued_at < ready_frames.get(frame.synchronizer.camera, frame).queued_at:
                    self._discard_frame(frame, "busy")
        return list(ready_frames.values())

    def _exceeds_max_rate(self, frame: QueuedFrame) -> bool:
        accept_at = self._next_accept_at.get(frame.synchronizer.camera, 0.0)
        if frame.queued_at < accept_at:
            return True
        # The schedule advances by whole periods, so that jitter does not lower the mean rate.
        self._next_accept_at[frame.synchronizer.camera] = (
            max(accept_at, frame.queued_at - self._period_s / 2) + self._period_s
        )
        return False

    def _discard_frame(self, frame: QueuedFrame, cause: str) -> None:
        self._remove_frame(frame)
        self.drop_frame(frame, cause)

    def _remove_frame(self, frame: QueuedFrame) -> None:
        self._queue.remove(frame)
        self.queued_bytes -= frame.size_bytes
