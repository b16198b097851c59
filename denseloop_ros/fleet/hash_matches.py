"""Estimates from hashes alone whether a peer's keyframes are worth the traffic of fetching them.

An absolute Hamming distance says little, since it depends on the scene. So a match is scored by
its margin: how much nearer the two hashes are to each other than each is to the distractors on
its own track, averaged over three consecutive keyframes.
"""

from dataclasses import dataclass
from math import inf

import numpy as np

from denseloop_ros.fleet.history import TrackPosition
from denseloop_ros.fleet.spans import SearchSpans
from denseloop_ros.store.index import HashIndex

# Margins, in bits of 1024.
HIGH_MARGIN_BITS = 110.0  # Always verified.
MEDIUM_MARGIN_BITS = 50.0  # Verified unless such matches have recently failed.
MIN_MARGIN_BITS = 15.0  # Verified, the best first, while the byte budget lasts.
_AVERAGED_KEYFRAME_COUNT = 3
_MIN_DISTRACTOR_COUNT = 6


@dataclass(frozen=True)
class HashMatch:
    local: TrackPosition
    remote: TrackPosition
    margin_bits: float  # Infinite if a loop has already shown that the tracks overlap here.
    look_back_steps: float = 0.0  # How much earlier on the local track matching starts.


def evaluate_hash_match(
    local_index: HashIndex,
    local_key: int,
    remote_index: HashIndex,
    remote_key: int,
    distance_bits: int,
    spans: SearchSpans,
) -> HashMatch | None:
    """Score two keyframes whose hashes are `distance_bits` apart. None below `MIN_MARGIN_BITS`."""
    distractor_distances = (
        _compute_distractor_distance(local_index, local_key, spans),
        _compute_distractor_distance(remote_index, remote_key, spans),
    )
    known_distances = [distance for distance in distractor_distances if distance < inf]
    if not known_distances:
        return None
    baseline_bits = sum(known_distances) / len(known_distances)
    if baseline_bits - distance_bits < MIN_MARGIN_BITS:
        return None
    local_track, local_travel = local = local_index.get_track_position(local_key)
    remote_track, remote_travel = remote = remote_index.get_track_position(remote_key)
    local_keys = local_index.find_keys_in_range(
        local_track, local_travel - spans.overlap_steps, local_travel
    )[-_AVERAGED_KEYFRAME_COUNT:]
    remote_keys = remote_index.find_keys_in_range(
        remote_track, remote_travel - spans.overlap_steps, remote_travel + spans.overlap_steps
    )
    nearest_distances = [
        remote_index.compute_distances(local_index.get_hash(key), remote_keys).min()
        for key in local_keys
    ]
    margin_bits = float(baseline_bits - np.mean(nearest_distances))
    return HashMatch(local, remote, margin_bits) if margin_bits >= MIN_MARGIN_BITS else None


def _compute_distractor_distance(index: HashIndex, key: int, spans: SearchSpans) -> float:
    """Return the least Hamming distance from `key` to nearby keyframes that do not overlap it.

    It is infinite if the track has fewer than `_MIN_DISTRACTOR_COUNT` of them.
    """
    track, travel = index.get_track_position(key)
    near_steps, far_steps = spans.overlap_steps, spans.distractor_steps
    distractors = index.find_keys_in_range(track, travel - far_steps, travel - near_steps)
    distractors += index.find_keys_in_range(track, travel + near_steps, travel + far_steps)
    if len(distractors) < _MIN_DISTRACTOR_COUNT:
        return inf
    return float(index.compute_distances(index.get_hash(key), distractors).min())
