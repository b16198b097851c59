"""Retrieves candidate keyframes from the map, and selects those to verify."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from denseloop_ros.frame import Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.place_recognition.cells import CellComparison
from denseloop_ros.place_recognition.distractors import is_within_steps
from denseloop_ros.tuning import Tuning


class KeyframeDatabase(Protocol):
    """The map interface that place recognition uses, for a local map or a peer's."""

    def find_nearest(
        self, hash: np.ndarray, count: int, skip: Mapping[Track, float]
    ) -> list[tuple[int, int]]: ...

    def find_keys_in_range(self, track: Track, low: float, high: float) -> list[int]: ...

    def load_keyframe(self, key: int) -> Keyframe: ...


def retrieve_candidates(
    database: KeyframeDatabase,
    query: Keyframe,
    leading_matches: Sequence[Keyframe],
    exclusion_starts: Mapping[Track, float],
    tuning: Tuning,
) -> dict[int, Keyframe]:
    """Return, by key, the keyframes with the nearest hashes, then those near `leading_matches`.

    `exclusion_starts` gives, for each track, the travel from which keyframes are skipped.
    """
    keys = [
        key
        for key, _ in database.find_nearest(query.hash, tuning.candidate_count, exclusion_starts)
    ]
    for leading_match in leading_matches:
        track = leading_match.origin.track
        end_travel = min(
            leading_match.travel + tuning.sequence_radius_steps,
            exclusion_starts.get(track, math.inf),
        )
        nearby_keys = database.find_keys_in_range(
            track, leading_match.travel - tuning.sequence_radius_steps, end_travel
        )
        keys += nearby_keys[:: math.ceil(len(nearby_keys) / tuning.max_sequence_candidates) or 1]
    return {key: database.load_keyframe(key) for key in dict.fromkeys(keys)}


def select_for_verification(
    cells: CellComparison, leading_matches: Sequence[Keyframe], tuning: Tuning
) -> list[int]:
    """Return the indices of the most distinct candidates, and the best near each leading match."""
    distinctness, frames = cells.distinctness, cells.candidates
    ranked = sorted(range(len(frames)), key=distinctness.__getitem__, reverse=True)
    selected = {
        index
        for index in ranked[: tuning.verified_candidate_count]
        if distinctness[index] >= tuning.min_distinctness_ratio * distinctness[ranked[0]]
    }
    radius_steps = tuning.sequence_radius_steps
    for rank, leading_match in enumerate(leading_matches):
        near = [i for i in ranked if is_within_steps(frames[i], leading_match, radius_steps)]
        selected.update(near[:1])
        if near and rank == 0:
            # Before distant scenery, chance decides which view is the most distinct.
            selected.add(max(near, key=cells.similarities.__getitem__))
    return [index for index in ranked if index in selected]
