"""Computes the detector node's status for /diagnostics."""

import logging
import statistics
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace

import psutil

from denseloop_ros.detector import LoopDetector
from denseloop_ros.runtime.frame_queue import FrameQueue
from denseloop_ros.runtime.statistics import FrameCounts, FrameStatistics
from denseloop_ros.runtime.status import Level, Status
from denseloop_ros.runtime.throttle import LogThrottle
from denseloop_ros.runtime.worker import FRAME_TIMEOUT_S, DetectionWorker

logger = logging.getLogger(__name__)

OK, WARN, ERROR = Level
REPORT_WINDOW = 5  # Number of reports over which rates, latency and refusals are evaluated.
MAX_LATENCY_S = 2.0  # From an image's arrival to its decision.
QUEUE_WARNING_FRACTION = 0.1  # Of a lossless queue's limit.
MESSAGE_LOSS_REMEDY = (
    "Publish reliably with a longer queue, or a compressed topic. With Fast DDS, also give the "
    "publisher more shared memory: see 'Lost frames' in docs/node.md"
)


class HealthMonitor:
    def __init__(
        self,
        detector: LoopDetector,
        frame_queue: FrameQueue,
        worker: DetectionWorker,
        frame_statistics: FrameStatistics,
    ) -> None:
        self._detector, self._frame_queue = detector, frame_queue
        self._worker, self._statistics = worker, frame_statistics
        self._history = deque([(time.monotonic(), FrameCounts())], maxlen=REPORT_WINDOW + 1)
        self._process = psutil.Process()
        self._throttle = LogThrottle()

    def get_status(self, input_problems: list[str], lost_counts: Counter[str]) -> Status:
        """Return the status over the last `REPORT_WINDOW` calls.

        `input_problems` are reported as warnings. `lost_counts` has, for each topic, the number of
        messages that were sent but never received.
        """
        self._history.append(
            (time.monotonic(), replace(self._statistics.take_snapshot(), lost=lost_counts))
        )
        (start, previous), (end, current) = self._history[0], self._history[-1]
        latencies_s = [each for _, counts in list(self._history)[1:] for each in counts.latencies_s]
        latency_s = statistics.median(latencies_s or [0.0])
        problems = list(self._find_problems(previous, current, latency_s, input_problems))
        device, store = self._detector.device, self._detector.store
        values = {
            "device": device.name,
            "device_reason": device.reason,
            "codebook": self._detector.codebook_name,
            "input_rate_hz": f"{(current.received - previous.received) / (end - start):.1f}",
            "latency_ms": f"{latency_s * 1000:.1f}",
            "latency_max_ms": f"{max(latencies_s, default=0.0) * 1000:.1f}",
            "received": current.received,
            "lost": current.lost.total(),
            "processed": current.processed,
            "waiting": current.received - current.done,
            "queue_mb": f"{self._frame_queue.queued_bytes / 1e6:.1f}",
            "queue_limit_mb": f"{self._frame_queue.max_bytes / 1e6:.1f}",
            "dropped": current.dropped.total(),
            **{f"dropped_{cause}": count for cause, count in current.dropped.items()},
            "refused": current.refused.total(),
            **{f"refused_{cause}": count for cause, count in current.refused.items()},
            "keyframes": current.keyframes,
            "stored_keyframes": len(store),
            "mapping": self._detector.mapping and store.writable,
            "session": store.session,
            "loops": current.loops,
            "memory_mb": f"{self._process.memory_info().rss / 1e6:.1f}",
        }
        level = max((level for level, _ in problems), default=OK)
        message = "; ".join(text for _, text in problems) or "Detecting"
        return Status(level, message, values, device.name)

    def _find_problems(
        self,
        previous: FrameCounts,
        current: FrameCounts,
        latency_s: float,
        input_problems: list[str],
    ) -> Iterator[tuple[Level, str]]:
        """Yield ERROR where loops or keyframes are being lost, and WARN where they may be."""
        worker = self._worker
        if error := self._detector.store.error:
            yield ERROR, error
        if worker.failure_count:
            yield ERROR, f"Detection fails: {worker.last_failure}"
        if worker.is_stalled:
            yield ERROR, f"One frame has taken over {FRAME_TIMEOUT_S:.0f} s"
        if current.dropped["overflow"] > previous.dropped["overflow"]:
            yield ERROR, "The queue is full, and frames are lost"
        queue = self._frame_queue
        if queue.lossless and queue.queued_bytes > QUEUE_WARNING_FRACTION * queue.max_bytes:
            message = (
                f"The queue holds {queue.queued_bytes / 1e6:.0f} MB of frames, and drops new ones "
                f"above {queue.max_bytes / 1e6:.0f} MB. Publish fewer or smaller frames"
            )
            yield WARN, message
            if self._throttle.should_log("queue"):
                logger.warning("%s.", message)
        refused_count = (current.refused - previous.refused).total()
        if refused_count and not worker.failure_count:
            level = WARN if current.processed > previous.processed else ERROR
            reason = worker.last_refusal or worker.last_failure
            yield level, f"Refused {refused_count} recent frames: {reason}"
        for topic, count in (current.lost - previous.lost).items():
            message = f"{count} messages on {topic} were lost on the way. {MESSAGE_LOSS_REMEDY}"
            yield ERROR if self._frame_queue.lossless else WARN, message
            if self._throttle.should_log(topic):
                logger.warning("%s.", message)
        if (device := self._detector.device).fell_back:
            yield WARN, f"Running on the CPU, because {device.reason}"
        if self._frame_queue.paused:
            yield WARN, "Paused"
        for problem in input_problems:
            yield WARN, problem
        if latency_s > MAX_LATENCY_S:
            yield WARN, f"Decisions are {latency_s:.1f} s late"
