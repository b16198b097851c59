"""Serves the hashes and keyframes that are stored under this robot's name to its peers."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from denseloop_ros.errors import BadFrame
from denseloop_ros.fleet.messages import (
    MAX_HASHES,
    MAX_KEYFRAMES,
    FleetHashes,
    FleetKeyframe,
    compute_model_digest,
)
from denseloop_ros.store import KeyframeStore, codec


class KeyframeProvider:
    """Reads the store while the detector adds to it, so a keyframe may be culled at any time."""

    def __init__(self, store: KeyframeStore, robot: str, share_thumbnails: bool = False) -> None:
        self.robot = robot
        self.run = secrets.randbits(64)
        self.model_digest = compute_model_digest(store.fingerprint)
        self._store = store
        self._share_thumbnails = share_thumbnails
        # A saved map's hashes are not broadcast: peers request them.
        self._broadcast_end_key = store.next_key

    def take_new_hashes(self) -> FleetHashes:
        """Return the hashes that were stored since the last call, to be broadcast."""
        message = self.get_hashes(self._broadcast_end_key)
        self._broadcast_end_key = message.end
        return message

    def get_hashes(self, start: int) -> FleetHashes:
        latest = self._store.next_key
        start = min(max(start, 0), latest)
        stored_keys = [key for key in self._store.list_keys(start, MAX_HASHES) if key < latest]
        end = stored_keys[-1] + 1 if len(stored_keys) == MAX_HASHES else latest
        rows: list[tuple] = []
        for key in stored_keys:
            with suppress(KeyError):
                track, travel = self._store.get_track_position(key)
                if track.robot == self.robot:
                    rows.append(
                        (key, track.session, track.camera, travel, self._store.get_hash(key))
                    )
        keys, sessions, cameras, travels, hashes = ([row[n] for row in rows] for n in range(5))
        sender = self.robot, self.run, self.model_digest
        return FleetHashes(
            *sender, start, end, latest, keys, sessions, cameras, travels, b"".join(hashes)
        )

    def get_keyframes(self, run: int, keys: Sequence[int]) -> list[FleetKeyframe]:
        response = []
        for key in keys[:MAX_KEYFRAMES] if run == self.run else ():
            with suppress(KeyError, BadFrame):
                keyframe = replace(self._store.load_keyframe(key), depth=None)
                origin = keyframe.origin
                if not self._share_thumbnails:
                    keyframe = replace(keyframe, thumbnail=b"")
                if origin.track.robot == self.robot:
                    frame_fields = origin.id, origin.stamp_ns, origin.optical_frame
                    response.append(
                        FleetKeyframe(key, *frame_fields, codec.encode_keyframe(keyframe))
                    )
        return response
