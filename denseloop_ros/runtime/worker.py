"""The thread that decodes frames and runs the detector, so that callbacks never block on it."""

import logging
import threading
import time
from collections.abc import Callable
from itertools import product

from denseloop_ros.common.threads import limit_threads
from denseloop_ros.detector import LoopDetector
from denseloop_ros.errors import BadFrame, DenseLoopError, InferenceError
from denseloop_ros.frame import Frame
from denseloop_ros.result import Result
from denseloop_ros.runtime.frame_queue import FrameQueue, QueuedFrame
from denseloop_ros.runtime.statistics import FrameStatistics
from denseloop_ros.runtime.throttle import LogThrottle

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 20  # Then the node exits, because a restart is more likely to help.
FRAME_TIMEOUT_S = 10.0  # A batch that takes longer counts as stalled.


class DetectionWorker:
    def __init__(
        self, detector: LoopDetector, frame_queue: FrameQueue, statistics: FrameStatistics
    ) -> None:
        self.frame_preparers: list[Callable[[Frame], None]] = []  # Called before the detector.
        self.listeners: list[Callable[[Result], None]] = []  # Called with `lock` held.
        self.frame_listeners: list[Callable[[Frame, Result], None]] = []  # Also with `lock` held.
        self.lock = threading.RLock()  # Hold it to use the detector from another thread.
        self.busy_since: float | None = None
        self.failure_count = 0
        self.last_failure = ""
        self.last_refusal = ""
        self._detector, self._frame_queue, self._statistics = detector, frame_queue, statistics
        self._reset_at = 0.0
        self._throttle = LogThrottle()
        self._thread = threading.Thread(target=self._process_queue, name="detector", daemon=True)

    @property
    def has_failed(self) -> bool:
        return self.failure_count >= MAX_CONSECUTIVE_FAILURES

    def start_thread(self) -> None:
        self._thread.start()

    def reset_detector(self) -> None:
        self._reset_at = time.monotonic()
        self._frame_queue.drop_all("reset")
        with self.lock:
            self._detector.reset()

    @property
    def is_stalled(self) -> bool:
        since = self.busy_since
        return since is not None and time.monotonic() - since > FRAME_TIMEOUT_S

    def stop_thread(self, should_abort: Callable[[], bool]) -> bool:
        """Process the queued frames and join the thread. Returns False if a frame stalls.

        The remaining frames are dropped as soon as `should_abort()` is true.
        """
        self._frame_queue.close()
        while self._thread.is_alive() and not self.is_stalled:
            if should_abort():
                self._frame_queue.drop_all("stopped")
            self._thread.join(0.1)
        self._frame_queue.drop_all("stopped")
        return not self._thread.is_alive()

    def _process_queue(self) -> None:
        limit_threads(self._detector.settings.threads)  # OpenMP's limit is per thread.
        while not self.has_failed and (batch := self._frame_queue.take_batch()):
            self.busy_since = time.monotonic()
            with self.lock:
                self._process_batch(batch)
            self.busy_since = None

    def _process_batch(self, batch: list[QueuedFrame]) -> None:
        decoded = {queued: frame for queued in batch if (frame := self._decode_frame(queued))}
        if not decoded:
            return
        try:
            for frame, prepare_frame in product(decoded.values(), self.frame_preparers):
                prepare_frame(frame)
            results = self._detector.process_batch(list(decoded.values()))
            for frame, result in zip(decoded.values(), results, strict=True):
                for listener in self.listeners:
                    listener(result)
                for frame_listener in self.frame_listeners:
                    frame_listener(frame, result)
        except Exception as error:  # No exception from a frame may end the thread.
            self._reject_frames(list(decoded), error)
            return
        if any(result.keyframe for result in results):  # Only a keyframe runs the network.
            self.failure_count = 0
        for queued, result in zip(decoded, results, strict=True):
            latency_s = time.monotonic() - queued.queued_at
            self._statistics.count_processed(latency_s, result.keyframe is not None)

    def _decode_frame(self, queued: QueuedFrame) -> Frame | None:
        if queued.queued_at < self._reset_at:
            self._frame_queue.drop_frame(queued, "reset")
            return None
        try:
            return queued.synchronizer.build_frame(queued.pending)
        except Exception as error:
            self._reject_frames([queued], error)
            return None

    def _reject_frames(self, batch: list[QueuedFrame], error: Exception) -> None:
        camera = batch[0].synchronizer.camera
        frame_name = f"frame {batch[0].pending.id}" + (f" of {camera}" if camera else "")
        if isinstance(error, BadFrame):
            cause, self.last_refusal = error.cause, str(error)
            if self._throttle.should_log(cause):
                logger.warning("Skipped %s: %s.", frame_name, error)
        else:
            cause = "inference" if isinstance(error, InferenceError) else "internal"
            self.last_failure = str(error) or repr(error)
            self.failure_count += 1
            if self._throttle.should_log(cause):
                is_unexpected = not isinstance(error, DenseLoopError)
                logger.error("Failed on %s: %s", frame_name, error, exc_info=is_unexpected)
        for queued in batch:
            self._frame_queue.on_skip(queued, str(error))
            self._statistics.count_refused(cause)
