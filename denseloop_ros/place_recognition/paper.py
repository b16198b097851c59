"""The paper's matching, which uses only the Hamming distance between hashes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from denseloop_ros.common.hamming import estimate_cosine
from denseloop_ros.decision_model import MatchFeatures
from denseloop_ros.frame import Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.place_recognition.retrieval import KeyframeDatabase
from denseloop_ros.place_recognition.sequence import ScoredCandidate
from denseloop_ros.place_recognition.verification import VerifiedPair
from denseloop_ros.result import Stage
from denseloop_ros.tuning import Tuning


@dataclass(frozen=True)
class _HashPair(VerifiedPair):
    cosine: float = 0.0

    def describe_match(self, evidence: float, tuning: Tuning) -> str:
        return f"the nearest hash gives a cosine of {self.cosine:.2f}"

    def get_rejection_reason(self, tuning: Tuning) -> tuple[Stage, str]:
        return "search", self.describe_match(self.pair_score, tuning)


def match_nearest_hash(
    database: KeyframeDatabase,
    query: Keyframe,
    exclusion_starts: Mapping[Track, float],
    tuning: Tuning,
) -> list[ScoredCandidate]:
    """Return the keyframe with the nearest hash, if there is one, scored by the hashes' cosine."""
    candidates = []
    for key, _ in database.find_nearest(query.hash, 1, exclusion_starts):
        match = database.load_keyframe(key)
        cosine = max(estimate_cosine(query.hash, match.hash), 0)
        pair = _HashPair(
            match, MatchFeatures(), 0.0, 0.0, np.empty((0, 4)), False, False, cosine=cosine
        )
        candidates.append(ScoredCandidate(query, pair, cosine / tuning.paper_cosine))
    return candidates
