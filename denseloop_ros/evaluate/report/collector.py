"""Collects the parts of each result that the report shows."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from denseloop_ros.evaluate.report.frame_log import FrameLog
from denseloop_ros.evaluate.report.page import write_page
from denseloop_ros.evaluate.report.paths import Correction
from denseloop_ros.evaluate.report.records import (
    RETRACTED,
    ImageRecord,
    KeyframeRecord,
    PairRecord,
)
from denseloop_ros.evaluate.report.samples import BudgetedHeap, EvenSample
from denseloop_ros.frame import Origin, Track
from denseloop_ros.io.outputs.files import check_outputs
from denseloop_ros.place_recognition.sequence import MAX_DELAY_KEYFRAMES
from denseloop_ros.result import ConfirmedLoop, Loop, Result

# Together these keep the file under 20 MB.
MAX_KEYFRAMES = 20_000
MAX_LOOPS = 20_000
MAX_RETRACTED_LOOPS = 2000
MAX_IMAGE_BYTES = 6_000_000
MAX_NEAR_MISS_BYTES_PER_STAGE = 250_000
MAX_FRAME_LOG_BYTES = 2_500_000


@dataclass
class Report:
    """Collects every `Result` of a run in order, in bounded memory, and writes the page."""

    title: str
    threshold: float | None = None
    stage_counts: Counter[str] = field(default_factory=Counter, init=False)
    # By stage: the call count, and the total and maximum duration in seconds.
    timings: dict[str, list[float]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._track_indices: dict[Track, int] = {}
        self._frame_log = FrameLog(MAX_FRAME_LOG_BYTES)
        self._keyframes: EvenSample[KeyframeRecord] = EvenSample(MAX_KEYFRAMES)
        self._loops: EvenSample[PairRecord] = EvenSample(MAX_LOOPS)
        self._retracted_loops: EvenSample[PairRecord] = EvenSample(MAX_RETRACTED_LOOPS)
        # By query and match: the loops that any sample still holds.
        self._sampled_loops: WeakValueDictionary[tuple[Origin, Origin], PairRecord] = (
            WeakValueDictionary()
        )
        self._loop_scores: Counter[float] = Counter()
        # The keyframes whose loops may still be confirmed.
        self._recent_stages: dict[Track, deque[tuple[Origin, str]]] = defaultdict(
            lambda: deque(maxlen=MAX_DELAY_KEYFRAMES + 1)
        )
        self._image_samples: BudgetedHeap[tuple[PairRecord | None, ImageRecord]] = BudgetedHeap(
            MAX_IMAGE_BYTES
        )
        self._near_misses: dict[str, BudgetedHeap[tuple[PairRecord | None, ImageRecord]]] = (
            defaultdict(lambda: BudgetedHeap(MAX_NEAR_MISS_BYTES_PER_STAGE))
        )
        self._correction: Correction | None = None
        self._random = random.Random(0)

    def add(self, result: Result) -> None:
        self.stage_counts[result.stage] += 1
        for stage, duration_s in result.seconds.items():
            call_count, total_s, max_s = self.timings.get(stage, (0, 0.0, 0.0))
            self.timings[stage] = [call_count + 1, total_s + duration_s, max(max_s, duration_s)]
        pair = PairRecord.from_loop(result.best, result.stage) if result.best else None
        self._log_frame(result.origin, result.stage, result.reason, pair)
        for confirmed in result.late:
            self._add_late_loop(confirmed, result.origin)
        if result.keyframe is not None:
            self._keyframes.add_item(
                result.origin.track, KeyframeRecord.from_result(result, result.keyframe)
            )
            self._recent_stages[result.origin.track].append((result.origin, result.stage))
        if pair and result.best:
            images = ImageRecord.from_loop(result.best, result.keyframe, result.matched)
            self._sample_pair(pair, images)
        elif result.keyframe is not None:
            images = ImageRecord.from_keyframe(result.keyframe)
            self._image_samples.add_item((None, images), 0.0, images.size_bytes)
        self.retract_loops(result.retracted, f"at frame {result.origin.id}")

    def retract_loops(self, loops: Iterable[Loop], when: str = "in the last optimization") -> None:
        """Mark the published `loops` as retracted. `add` does so for those of a result."""
        for loop in loops:
            pair = self._sampled_loops.get((loop.query, loop.match))
            pair = pair or PairRecord.from_loop(loop, RETRACTED)
            pair.stage = RETRACTED
            self._retracted_loops.add_item(None, pair)
            self._loop_scores -= Counter([pair.score])
            self.stage_counts -= Counter(["loop"])
            self.stage_counts[RETRACTED] += 1
            reason = f"it was published, but the pose graph rejected it {when}"
            self._log_frame(loop.query, RETRACTED, reason, pair)

    def add_skipped_frame(self, camera: str, id: int, reason: str) -> None:
        """Record why frame `id` of `camera` never reached the detector. It is thread-safe."""
        self._frame_log.add_row(f"camera {camera}", id, "skipped", reason)

    def set_paths(self, stamps_ns: ArrayLike, before: ArrayLike, after: ArrayLike) -> None:
        """Show the N×3 positions `before` and `after` correction, in meters with z up.

        A row of NaN breaks the line.
        """
        positions = (np.asarray(each, float).reshape(-1, 3) for each in (before, after))
        self._correction = Correction(np.asarray(stamps_ns, float), *positions)

    def write(self, path: Path | str, is_partial: bool = False) -> None:
        """Write the page to `path` atomically. With `is_partial`, its title says so."""
        check_outputs({"the report": Path(path)}, [])
        samples = [
            *self._image_samples,
            *(sample for each in self._near_misses.values() for sample in each),
        ]
        summary = {
            "title": f"{self.title} (partial)" if is_partial else self.title,
            "threshold": self.threshold,
            "stages": self.stage_counts,
            "timings": self.timings,
            "stride": self._keyframes.stride,
            "loopScores": sorted(self._loop_scores.items()),
        }
        pairs = [*self._loops, *self._retracted_loops, *(pair for pair, _ in samples if pair)]
        # A late loop supersedes the near miss of its frame.
        pairs.sort(key=lambda pair: pair.stage in ("loop", RETRACTED))
        write_page(
            Path(path),
            summary,
            self._track_indices,
            self._frame_log,
            list(self._keyframes),
            list({pair.query: pair for pair in pairs}.values()),
            [images for _, images in samples],
            self._correction,
        )

    def _get_track_index(self, track: Track) -> int:
        return self._track_indices.setdefault(track, len(self._track_indices))

    def _log_frame(
        self, origin: Origin, stage: str, reason: str, pair: PairRecord | None = None
    ) -> None:
        """A later row of the same frame supersedes this one."""
        series, candidate = f"track {self._get_track_index(origin.track)}", []
        if pair:
            match = [self._get_track_index(pair.match.track), int(pair.match.id)]
            candidate = [match, pair.score, pair.inliers, pair.chi_squared]
        self._frame_log.add_row(series, origin.id, stage, reason, *candidate)

    def _add_late_loop(self, confirmed: ConfirmedLoop, confirming_origin: Origin) -> None:
        pair = PairRecord.from_loop(confirmed.loop, "loop")
        if first_stage := dict(self._recent_stages[pair.query.track]).get(pair.query):
            self.stage_counts[first_stage] -= 1
        self.stage_counts["loop"] += 1
        reason = f"it was confirmed later, at frame {confirming_origin.id}"
        self._log_frame(pair.query, "loop", reason, pair)
        self._sample_pair(pair, ImageRecord.from_loop(*confirmed))

    def _sample_pair(self, pair: PairRecord, images: ImageRecord) -> None:
        priority = pair.score
        if pair.stage == "loop":
            self._loops.add_item(pair.query.track, pair)
            self._sampled_loops[pair.query, pair.match] = pair
            self._loop_scores[pair.score] += 1
            # Loops outrank near misses. The random sample covers the run, and favors low scores.
            priority = 1 + self._random.random() ** (1 / (1.2 - pair.score))
        elif pair.stage != "cooldown":
            self._near_misses[pair.stage].add_item((pair, images), pair.score, images.size_bytes)
        self._image_samples.add_item((pair, images), priority, images.size_bytes)
