"""Reads the depth records of a map's keyframes as 3D points with a pose."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Track
from denseloop_ros.keyframe import DepthRecord
from denseloop_ros.metric.camera_model import (
    InvalidGeometryError,
    scale_intrinsics,
    unproject_pixels,
)
from denseloop_ros.metric.rigid import make_homogeneous
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.codec import MalformedKeyframeError
from denseloop_ros.store.depth_codec import decompress_depth
from denseloop_ros.store.graph_rows import MAP_COMPONENT, NO_ID

UNJOINED_MESSAGE = "{} keyframes have no pose in the map's frame, and are left out"
_RAY_CACHE_SIZE = 32


class NoDepthError(DenseLoopError):
    """No keyframe has both a depth record and a pose in the map's frame."""


class Scan(NamedTuple):
    """The depth of one keyframe."""

    track: Track
    T_map_camera: np.ndarray
    T_base_camera: np.ndarray | None
    points_m: np.ndarray  # rows×columns×3, in the optical frame. NaN where unknown.
    max_range_m: float


class ScanReader:
    """Reads one scan at a time, so that memory does not grow with the keyframe count.

    It copies the poses of `graph`. `session` selects one session, and `max_range_m` overrides the
    sensors' own ranges. The constructor raises `NoDepthError` if there is no scan.
    """

    def __init__(
        self,
        store: KeyframeStore,
        graph: PoseGraph,
        session: int | None = None,
        max_range_m: float | None = None,
    ) -> None:
        self._store, self._range_override_m = store, max_range_m
        self.max_range_m = 0.0  # The greatest of any scan.
        self._get_rays = lru_cache(_RAY_CACHE_SIZE)(self._compute_rays)
        nodes = graph.nodes.get_used_rows()
        nodes = nodes[(nodes["component"] == MAP_COMPONENT) & (nodes["key"] != NO_ID)]
        pose_by_key = dict(zip(nodes["key"].tolist(), nodes["pose"], strict=True))
        self.pose_by_key: dict[int, np.ndarray] = {}  # T_map_camera of each scan.
        self.keys_by_track: dict[Track, list[int]] = {}
        self.tracks_by_session: dict[int, set[Track]] = {}  # Also those with no scan.
        self.unjoined_count = 0  # Of keyframes with no pose in the map's frame.
        self.depthless_count = 0  # Of the other keyframes, those with no usable depth.
        for key in store.list_keys():
            track, _ = store.get_track_position(key)
            if session not in (None, track.session):
                continue
            self.tracks_by_session.setdefault(track.session, set()).add(track)
            if key not in pose_by_key:
                self.unjoined_count += 1
            elif record := self._load_usable_record(key):
                self.max_range_m = max(self.max_range_m, self._get_range(record))
                self.pose_by_key[key] = pose_by_key[key]
                self.keys_by_track.setdefault(track, []).append(key)
            else:
                self.depthless_count += 1
        if not self.pose_by_key:
            raise NoDepthError(self._explain_missing_depth(session))

    def __len__(self) -> int:
        return len(self.pose_by_key)

    def __iter__(self) -> Iterator[Scan]:
        return map(self.read_scan, self.pose_by_key)

    def read_scan(self, key: int) -> Scan:
        keyframe = self._store.load_keyframe(key)
        track, record = keyframe.origin.track, keyframe.depth
        assert record
        try:
            depth_m = decompress_depth(record)
        except MalformedKeyframeError as error:
            raise DenseLoopError(
                f"keyframe {key} of the map {self._store.path} is damaged: {error}"
            ) from error
        points_m = self._get_rays(track, record.shape) * depth_m[..., None]
        max_range_m = self._get_range(record)
        return Scan(track, self.pose_by_key[key], record.T_base_camera, points_m, max_range_m)

    def list_omissions(self) -> Iterator[str]:
        """Yield a sentence for each cause for which keyframes have no scan."""
        if self.unjoined_count:
            yield UNJOINED_MESSAGE.format(self.unjoined_count)
        if self.depthless_count:
            yield f"{self.depthless_count} keyframes hold no depth, and add no obstacles"

    def _get_range(self, record: DepthRecord) -> float:
        return self._range_override_m or record.max_range_m

    def _load_usable_record(self, key: int) -> DepthRecord | None:
        keyframe = self._store.load_keyframe(key)
        if not keyframe.depth or keyframe.origin.track not in self._store.calibrations:
            return None
        try:
            self._get_rays(keyframe.origin.track, keyframe.depth.shape)
        except InvalidGeometryError:
            return None
        return keyframe.depth

    def _compute_rays(self, track: Track, shape: tuple[int, int]) -> np.ndarray:
        """Return x/z, y/z and 1 for each sample of a record of `shape`."""
        calibration = self._store.calibrations[track]
        size = calibration.width, calibration.height
        pixels = (np.indices(shape)[::-1].reshape(2, -1).T + 0.5) / shape[::-1] * size - 0.5
        rays = unproject_pixels(pixels, scale_intrinsics(calibration, *size))
        return make_homogeneous(rays).reshape(*shape, 3)

    def _explain_missing_depth(self, session: int | None) -> str:
        subject = f"the map {self._store.path}" if self._store.path else "the map"
        if session is not None:
            subject = f"session {session} of {subject}"
        if not self.depthless_count and (session is not None or not self.unjoined_count):
            return f"{subject} has no keyframe with a pose in the map's frame"
        return (
            f"{subject} holds no depth, because it is from one plain camera or from an earlier "
            "release: make a new map with depth or stereo, and a calibration"
        )
