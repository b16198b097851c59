"""Decides which of a keyframe's matches are published as loops."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from denseloop_ros.common.stopwatch import Stopwatch
from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.metric.pose import estimate_relative_pose
from denseloop_ros.place_recognition.recognizer import PlaceRecognizer
from denseloop_ros.place_recognition.retrieval import KeyframeDatabase
from denseloop_ros.place_recognition.sequence import MAX_DELAY_KEYFRAMES, ScoredCandidate
from denseloop_ros.pose_graph.keyframe_gate import KeyframeGate
from denseloop_ros.pose_graph.loop_measurement import LoopMeasurement
from denseloop_ros.presets import Preset
from denseloop_ros.result import ConfirmedLoop, Loop, Result, Stage
from denseloop_ros.settings import Settings

# A view that matches as a whole reaches the default threshold with this many pose inliers.
CONFIRMING_INLIERS = 40
_GEOMETRIC_UNIQUENESS = 0.5  # Such a match may have twins that were not retrieved.
_MAX_CHECKED_CANDIDATES = 3


@dataclass(eq=False)
class _Match:
    """One candidate of one query, from its verification to its publication."""

    candidate: ScoredCandidate
    loop: Loop
    stage: Stage = "loop"  # "loop" while nothing stands against it.
    reason: str = ""
    has_pose_estimate: bool = False
    measurement: LoopMeasurement | None = None


@dataclass
class _Query:
    index: int  # Counts its camera's keyframes.
    matches: dict[Origin, _Match] = field(default_factory=dict)
    published: _Match | None = None


@dataclass
class _Camera:
    queries: dict[Origin, _Query] = field(default_factory=dict)  # The newest, oldest first.
    keyframe_count: int = 0
    silent_until: float = -math.inf  # A keyframe index.


class LoopDecider:
    """Takes keyframes in order. It reads `database`, and never writes to it.

    `gate` must have each keyframe before it is decided. Only `threshold` and `cooldown` say what is
    published: the graph and the map take every match that reaches the default threshold.
    """

    def __init__(
        self,
        database: KeyframeDatabase,
        settings: Settings,
        preset: Preset,
        gate: KeyframeGate | None = None,
    ) -> None:
        self.recognizer = PlaceRecognizer(database, preset)
        self._settings, self._tuning, self._gate = settings, preset.tuning, gate
        self._cameras: dict[Track, _Camera] = defaultdict(_Camera)

    def decide_keyframe(self, query: Keyframe) -> Result:
        camera, gate = self._start_query(query), self._gate
        self.recognizer.add_context_keyframe(query)
        expected_keys = (
            gate.find_expected_keys(query, self.recognizer.exclusion_starts) if gate else []
        )
        candidates, revised, seconds = self.recognizer.recognize_keyframe(query, expected_keys)

        stopwatch = Stopwatch()
        for candidate in revised:
            if candidate.query.origin in camera.queries:
                self._check_candidate(camera, candidate)
        own_matches = list(self._check_own_candidates(camera, candidates))
        retracted = gate.resolve_loops() if gate else []
        confirmed = self._publish_loops(camera)
        stopwatch.record_stage("pose")

        published = camera.queries[query.origin].published
        best = published or max(own_matches, key=lambda match: match.loop.score, default=None)
        is_new_view = self.recognizer.is_new_view(query, self._find_same_place(own_matches))
        return Result(
            query.origin,
            *_describe_outcome(best, published),
            query,
            best.candidate.pair.match if best else None,
            is_new_view,
            seconds=seconds | stopwatch.seconds,
            late=tuple(each for each in confirmed if each.query is not query),
            retracted=tuple(retracted),
        )

    def _start_query(self, query: Keyframe) -> _Camera:
        track = query.origin.track
        for ended_track in [other for other in self._cameras if other.session != track.session]:
            del self._cameras[ended_track]
        camera = self._cameras[track]
        camera.keyframe_count += 1
        camera.queries.pop(query.origin, None)
        camera.queries[query.origin] = _Query(camera.keyframe_count)
        if len(camera.queries) > MAX_DELAY_KEYFRAMES + 1:
            del camera.queries[next(iter(camera.queries))]
        return camera

    def _check_own_candidates(
        self, camera: _Camera, candidates: list[ScoredCandidate]
    ) -> Iterator[_Match]:
        """Check the strongest first, until the graph accepts one. Twins of it may follow."""
        is_gated = bool(candidates and self._gate and self._gate.has_node(candidates[0].query))
        if is_gated and self._gate:
            candidates = self._gate.sort_candidates(candidates)
        for candidate in candidates[: _MAX_CHECKED_CANDIDATES if is_gated else 1]:
            yield (match := self._check_candidate(camera, candidate))
            if match.measurement and match.measurement.status == "accepted":
                return

    def _check_candidate(self, camera: _Camera, candidate: ScoredCandidate) -> _Match:
        query, pair, evidence = candidate
        label = f"frame {pair.match.origin.id}"
        matches, gate = camera.queries[query.origin].matches, self._gate
        if (match := matches.get(pair.match.origin)) is None:
            loop = Loop(query.origin, pair.match.origin, 0.0, len(pair.points), points=pair.points)
            match = matches[pair.match.origin] = _Match(candidate, loop)
        is_gated = gate is not None and gate.has_node(query)
        may_pass = (
            evidence >= 1 or self._is_confident(evidence) or (is_gated and pair.is_same_scene)
        )
        is_stationary = (
            query.points is not None  # Without points, nothing measures the camera's motion.
            and query.origin.track == pair.match.origin.track
            and pair.match.travel >= query.motion.stationary_since_travel
        )
        if may_pass and not match.has_pose_estimate and not is_stationary:
            match.has_pose_estimate = True
            match.loop = replace(
                match.loop, pose=estimate_relative_pose(query.landmarks, pair.match.landmarks)
            )
        reason, pose = pair.describe_match(evidence, self._tuning), match.loop.pose
        uniqueness = 1.0 if evidence >= 1 else _GEOMETRIC_UNIQUENESS
        if (
            pose
            and is_gated
            and pair.is_same_scene
            and evidence < min(pose.inliers / CONFIRMING_INLIERS, 1)
        ):
            evidence = pose.inliers / CONFIRMING_INLIERS
            reason = f"{label} gives a pose with {pose.inliers} inliers that the pose graph allows"
        match.loop = replace(
            match.loop, score=max(convert_evidence_to_score(evidence), match.loop.score)
        )

        match.stage, match.reason = "loop", reason
        if match.loop.score < self._settings.threshold:
            match.stage, match.reason = pair.get_rejection_reason(self._tuning)
        elif is_stationary:
            match.stage = "sequence"
            match.reason = f"the camera has only stood or turned on the spot since {label}"
        if (
            gate
            and is_gated
            and not is_stationary
            and not (match.measurement and match.measurement.is_submitted)
        ):
            is_taken = any(
                each.measurement and each.measurement.status == "accepted"
                for each in matches.values()
            )
            if evidence >= 1 and not is_taken:
                match.measurement = gate.add_loop(match.loop, pair.match, uniqueness)
            elif match.stage == "loop":
                match.measurement = gate.check_loop(match.loop, pair.match)
        return match

    def _publish_loops(self, camera: _Camera) -> list[ConfirmedLoop]:
        """Return the loop of each recent query that has none yet and now passes, oldest first."""
        cooldown = max(self._settings.cooldown, self._tuning.min_cooldown_keyframes)
        confirmed = []
        for query in reversed(camera.queries.values()):
            if query.published or not query.matches:
                continue
            passing = [match for match in query.matches.values() if _passes_gate(match)]
            if not passing:
                continue
            match = max(passing, key=lambda each: each.loop.score)
            if cooldown and query.index <= camera.silent_until:
                match.stage, match.reason = (
                    "cooldown",
                    f"a loop was published within {cooldown} keyframes",
                )
                continue
            query.published, camera.silent_until = match, camera.keyframe_count + cooldown
            if match.measurement:
                match.loop = replace(match.loop, chi_squared=match.measurement.chi_squared)
                match.measurement.loop = replace(match.loop, points=match.loop.points[:0].copy())
                match.measurement.is_published = True
            confirmed.append(
                ConfirmedLoop(match.loop, match.candidate.query, match.candidate.pair.match)
            )
        return confirmed[::-1]

    def _find_same_place(self, matches: list[_Match]) -> ScoredCandidate | None:
        """Return the best candidate that the graph does not put elsewhere."""
        for match in sorted(matches, key=lambda each: -each.candidate.evidence):
            measurement, pair = match.measurement, match.candidate.pair
            if not (measurement and measurement.is_submitted):
                loop = replace(match.loop, pose=None)
                needs_check = self._gate is not None and pair.is_same_view
                measurement = (
                    self._gate.check_loop(loop, pair.match) if self._gate and needs_check else None
                )
            if measurement is None or measurement.is_allowed:
                return match.candidate
        return None

    def _is_confident(self, evidence: float) -> bool:
        return convert_evidence_to_score(evidence) >= self._settings.threshold


def _describe_outcome(
    best: _Match | None, published: _Match | None
) -> tuple[Stage, str, Loop | None]:
    if best is None:
        return "search", "the map has nothing older", None
    if best.stage == "loop" and best.measurement and not published:
        loop = replace(best.loop, chi_squared=best.measurement.chi_squared)
        return "odometry", best.measurement.reason, loop
    return best.stage, best.reason, best.loop


def _passes_gate(match: _Match) -> bool:
    return match.stage == "loop" and (match.measurement is None or match.measurement.is_allowed)


def convert_evidence_to_score(evidence: float) -> float:
    """Map `evidence` to a score from 0 to 1. An evidence of 1 gives the default threshold, 0.5."""
    return evidence / (1 + evidence)
