"""Place recognition from images alone: retrieval, verification and sequence matching."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from denseloop_ros.common.stopwatch import Stopwatch
from denseloop_ros.frame import Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.place_recognition.cells import CellComparison
from denseloop_ros.place_recognition.orientation import OrientationSearch
from denseloop_ros.place_recognition.overlap import find_textured_cells
from denseloop_ros.place_recognition.paper import match_nearest_hash
from denseloop_ros.place_recognition.recent import RecentKeyframes
from denseloop_ros.place_recognition.retrieval import (
    KeyframeDatabase,
    retrieve_candidates,
    select_for_verification,
)
from denseloop_ros.place_recognition.sequence import ScoredCandidate, SequenceMatcher
from denseloop_ros.place_recognition.verification import VerifiedPair, verify_candidate
from denseloop_ros.presets import Preset
from denseloop_ros.tuning import Tuning


class Recognition(NamedTuple):
    candidates: list[ScoredCandidate]  # Each verified match of the query, strongest first.
    revised: list[ScoredCandidate]  # The best match of each earlier query whose evidence has risen.
    seconds: dict[str, float]


class _CameraState:
    def __init__(self, tuning: Tuning) -> None:
        self.recent, self.sequence_matcher = RecentKeyframes(tuning), SequenceMatcher(tuning)
        self.orientation = OrientationSearch()
        self.last_new_view_travel = -math.inf


class PlaceRecognizer:
    """Takes keyframes in order. It reads `database`, and never writes to it."""

    def __init__(self, database: KeyframeDatabase, preset: Preset) -> None:
        self._database, self._preset, self._tuning = database, preset, preset.tuning
        self._cameras: dict[Track, _CameraState] = defaultdict(lambda: _CameraState(preset.tuning))

    @property
    def exclusion_starts(self) -> dict[Track, float]:
        """For each active track, the travel from which keyframes are too recent to close a loop."""
        return {track: camera.recent.oldest_travel for track, camera in self._cameras.items()}

    def add_context_keyframe(self, keyframe: Keyframe) -> None:
        """Add `keyframe` as context for later queries. `recognize_keyframe` needs this first."""
        track = keyframe.origin.track
        # The end of an earlier session is not part of the recent trajectory.
        for ended_track in [other for other in self._cameras if other.session != track.session]:
            del self._cameras[ended_track]
        self._cameras[track].recent.add_keyframe(keyframe)

    def recognize_keyframe(self, query: Keyframe, expected_keys: Sequence[int] = ()) -> Recognition:
        """Score the matches of `query`. The keyframes of `expected_keys` are always verified."""
        stopwatch, tuning, camera = Stopwatch(), self._tuning, self._cameras[query.origin.track]
        if not self._preset.verifies_candidates:
            nearest = match_nearest_hash(self._database, query, self.exclusion_starts, tuning)
            stopwatch.record_stage("search")
            return Recognition(nearest, [], stopwatch.seconds)
        pairs, cells = self._find_matches(query, expected_keys, stopwatch)

        def find_rotated_pairs(rotated: Keyframe) -> list[VerifiedPair]:
            stopwatch.record_stage("network")
            return self._find_matches(rotated, expected_keys, stopwatch)[0]

        if cells.candidates:
            camera.orientation.add_row_slope(cells.measure_row_slope())
            query, pairs = camera.orientation.find_best_matches(query, pairs, find_rotated_pairs)
        query.rotations.clear()
        candidates, revised = camera.sequence_matcher.add_matches(query, pairs)
        stopwatch.record_stage("sequence")
        return Recognition(candidates, revised, stopwatch.seconds)

    def is_new_view(self, query: Keyframe, best: ScoredCandidate | None) -> bool:
        """Return whether to store `query`. `best` is its best match that may be the same place."""
        camera = self._cameras[query.origin.track]
        if not self._preset.verifies_candidates:
            return True
        if best and best.pair.is_same_view:
            camera.recent.assign_identity(best.pair.match)
            return False
        if query.travel < camera.last_new_view_travel + self._tuning.min_storage_spacing_steps:
            return False
        camera.last_new_view_travel = query.travel
        return True

    def _find_matches(
        self, query: Keyframe, expected_keys: Sequence[int], stopwatch: Stopwatch
    ) -> tuple[list[VerifiedPair], CellComparison]:
        tuning, camera = self._tuning, self._cameras[query.origin.track]
        leading_matches = camera.sequence_matcher.get_leading_matches()
        candidates = retrieve_candidates(
            self._database, query, leading_matches, self.exclusion_starts, tuning
        )
        candidates |= {key: self._database.load_keyframe(key) for key in expected_keys}
        stopwatch.record_stage("search")
        cells = CellComparison(query, candidates, camera.recent.get_distractors(), tuning)
        stopwatch.record_stage("rerank")
        selected = select_for_verification(cells, leading_matches, tuning)
        textured_mask = find_textured_cells(query)
        pairs = [
            verify_candidate(query, textured_mask, cells.get_match(index), tuning)
            for index in selected
        ]
        # The pose graph's predictions always form a sequence, so theirs would prove nothing.
        pairs += [
            replace(
                verify_candidate(query, textured_mask, cells.get_match(index), tuning),
                is_linkable=False,
            )
            for index, key in enumerate(candidates)
            if key in expected_keys and index not in selected
        ]
        stopwatch.record_stage("geometry")
        return pairs, cells
