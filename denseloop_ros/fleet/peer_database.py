"""A peer's keyframes as a `KeyframeDatabase`, which a decider searches as it does a store."""

from collections.abc import Mapping

import numpy as np

from denseloop_ros.fleet.history import TrackPosition
from denseloop_ros.fleet.peer import Peer
from denseloop_ros.frame import Track
from denseloop_ros.keyframe import Keyframe

MAX_WINDOWED_CANDIDATES = 2  # Each candidate that is not cached costs one keyframe of traffic.


class PeerKeyframeDatabase:
    """Fetches only the keyframes that the decider reads.

    While `is_windowed`, it retrieves candidates only within `radius_steps` of `center`.
    """

    def __init__(
        self, peer: Peer, center: TrackPosition, radius_steps: float, is_windowed: bool
    ) -> None:
        self.is_windowed = is_windowed
        self.center = center
        self.radius_steps = radius_steps
        self._peer = peer

    def is_in_window(self, position: TrackPosition) -> bool:
        track, travel = position
        return track == self.center[0] and abs(travel - self.center[1]) <= self.radius_steps

    def find_nearest(
        self, hash: np.ndarray, count: int, skip: Mapping[Track, float] = {}
    ) -> list[tuple[int, int]]:
        if self.is_windowed:
            track, travel = self.center
            keys = self.find_keys_in_range(
                track, travel - self.radius_steps, travel + self.radius_steps
            )
            distances = self._peer.index.compute_distances(hash, keys)
            rows = distances.argsort(kind="stable")[:MAX_WINDOWED_CANDIDATES]
            nearest = [(keys[row], int(distances[row])) for row in rows]
        else:
            nearest = self._peer.index.find_nearest(hash, count)
        self._peer.fetch_keyframes([key for key, _ in nearest])
        return [(key, distance) for key, distance in nearest if key in self._peer.index]

    def find_keys_in_range(self, track: Track, min_travel: float, max_travel: float) -> list[int]:
        return self._peer.index.find_keys_in_range(track, min_travel, max_travel)

    def load_keyframe(self, key: int) -> Keyframe:
        return self._peer.load_keyframe(key)
