"""The local state of another robot: all its hashes, and the few keyframes that were fetched."""

from collections import OrderedDict

from denseloop_ros.fleet.history import TrackPosition
from denseloop_ros.fleet.messages import (
    FleetHashes,
    FleetKeyframe,
    InvalidMessageError,
    PeerTransport,
)
from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.store import codec
from denseloop_ros.store.index import HASH_BYTES, HashIndex

MAX_CACHED_KEYFRAMES = 1000  # Of all peers together: about 20 MB.

# By robot, run and key, the most recently used last.
KeyframeCache = OrderedDict[tuple[str, int, int], Keyframe]


class KeyframeCulledError(Exception):
    """The peer has culled a keyframe whose hash it announced."""


class Peer:
    def __init__(
        self,
        robot: str,
        run: int,
        transport: PeerTransport,
        cache: KeyframeCache,
        max_hash_count: int,
        cell_shape: codec.Shape | None,
    ) -> None:
        self.robot = robot
        self.run = run
        self.previous_runs: list[int] = []
        self.index = HashIndex()
        self.received_end_key = 0  # Every hash below this key has been received.
        self.announced_end_key = 0  # The peer has keyframes below this key.
        self.reachable = True
        self.last_message_time_s = 0.0
        self.last_keyframe_time_s: dict[Track, float] = {}
        self.fetched_bytes = 0
        # The local keyframes that already have a loop with this peer.
        self.loop_positions: set[TrackPosition] = set()
        self._transport = transport
        self._cache = cache
        self._max_hash_count = max_hash_count
        self._cell_shape = cell_shape

    def add_hashes(self, message: FleetHashes, now_s: float) -> list[int]:
        """Index the hashes of `message` from `received_end_key` on, and return their keys."""
        self.reachable, self.last_message_time_s = True, now_s
        self.announced_end_key = max(self.announced_end_key, message.latest)
        if message.start > self.received_end_key:
            return []  # A message was lost. The request for its hashes also returns these.
        new_keys = []
        for row, key in enumerate(message.keys):
            if key >= self.received_end_key:
                track = Track(self.robot, message.sessions[row], message.cameras[row])
                hash_bytes = message.hashes[row * HASH_BYTES : (row + 1) * HASH_BYTES]
                self.index.add_keyframes(track, [key], [message.travels[row]], hash_bytes)
                self.last_keyframe_time_s[track] = now_s
                new_keys.append(key)
        self.received_end_key = max(self.received_end_key, message.end)
        if len(self.index) > self._max_hash_count:
            for oldest_key in self.index.list_keys(0, len(self.index) - self._max_hash_count):
                self.index.remove_key(oldest_key)
        return [key for key in new_keys if key in self.index]

    def is_cached(self, key: int) -> bool:
        return (self.robot, self.run, key) in self._cache

    def fetch_keyframes(self, keys: list[int]) -> None:
        """Cache the keyframes of `keys`. Keys that the peer no longer has leave `index`."""
        missing_keys = [key for key in keys if not self.is_cached(key)]
        if not missing_keys:
            return
        response = self._transport.get_keyframes(self.robot, self.run, missing_keys)
        messages = {message.key: message for message in response}
        for key in missing_keys:
            if key not in messages:
                self.index.remove_key(key)
                continue
            self.fetched_bytes += len(messages[key].details)
            self._cache[self.robot, self.run, key] = self._decode_keyframe(messages[key])
            if len(self._cache) > MAX_CACHED_KEYFRAMES:
                self._cache.popitem(last=False)

    def load_keyframe(self, key: int) -> Keyframe:
        self.fetch_keyframes([key])
        if not self.is_cached(key):
            raise KeyframeCulledError(key)
        self._cache.move_to_end((self.robot, self.run, key))
        return self._cache[self.robot, self.run, key]

    def _decode_keyframe(self, message: FleetKeyframe) -> Keyframe:
        track, travel = self.index.get_track_position(message.key)
        origin = Origin(track, message.id, message.stamp_ns, message.optical_frame)
        hash = self.index.get_hash(message.key)
        try:
            return codec.decode_keyframe(origin, travel, hash, message.details, self._cell_shape)
        except codec.MalformedKeyframeError as error:
            self.index.remove_key(message.key)
            raise InvalidMessageError(
                "malformed", f"{self.robot} sent the malformed keyframe {message.key}: {error}"
            ) from error
