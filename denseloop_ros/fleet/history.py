"""The local robot's keyframes, indexed so that they can be matched to a peer that joins later."""

from contextlib import suppress

from denseloop_ros.errors import BadFrame
from denseloop_ros.frame import Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.index import HashIndex

MAX_RECENT_KEYFRAMES = 1000  # Held in memory, because the store omits those that repeat a view.

TrackPosition = tuple[Track, float]  # A track, and the travel along it in steps.


class KeyframeHistory:
    """Every stored keyframe of `robot`, and the recent ones that were not stored."""

    def __init__(self, store: KeyframeStore, robot: str) -> None:
        self._store = store
        self._robot = robot
        self._recent_keyframes: dict[TrackPosition, Keyframe] = {}
        self.rebuild_index()

    @property
    def is_stale(self) -> bool:
        """Whether many of the indexed keyframes can no longer be loaded."""
        return len(self.index) > 1.25 * (len(self._store) + MAX_RECENT_KEYFRAMES)

    def add_keyframe(self, keyframe: Keyframe) -> TrackPosition:
        position = keyframe.origin.track, keyframe.travel
        self._recent_keyframes[position] = keyframe
        if len(self._recent_keyframes) > MAX_RECENT_KEYFRAMES:
            del self._recent_keyframes[next(iter(self._recent_keyframes))]
        self._index_hash(position, keyframe.hash.tobytes())
        return position

    def load_keyframe(self, position: TrackPosition) -> Keyframe | None:
        """Return the keyframe at `position`, or None if it was culled or cannot be decoded."""
        if position in self._recent_keyframes:
            return self._recent_keyframes[position]
        track, travel = position
        with suppress(LookupError, BadFrame):
            return self._store.load_keyframe(
                self._store.find_keys_in_range(track, travel, travel)[0]
            )
        return None

    def find_positions(
        self, track: Track, min_travel: float, max_travel: float
    ) -> list[TrackPosition]:
        return [
            self.index.get_track_position(key)
            for key in self.index.find_keys_in_range(track, min_travel, max_travel)
        ]

    def rebuild_index(self) -> None:
        self.index = HashIndex()
        for key in self._store.list_keys(0):
            with suppress(KeyError):
                position = self._store.get_track_position(key)
                if position[0].robot == self._robot:
                    self._index_hash(position, self._store.get_hash(key).tobytes())
        for position, keyframe in self._recent_keyframes.items():
            self._index_hash(position, keyframe.hash.tobytes())

    def _index_hash(self, position: TrackPosition, hash_bytes: bytes) -> None:
        track, travel = position
        if not self.index.find_keys_in_range(track, travel, travel):
            self.index.add_keyframes(track, [len(self.index)], [travel], hash_bytes)
