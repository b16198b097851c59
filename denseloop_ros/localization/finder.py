"""Localizes a single image in a map, without state from earlier images."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from denseloop_ros.decider import CONFIRMING_INLIERS, LoopDecider, convert_evidence_to_score
from denseloop_ros.features.extractor import FeatureExtractor
from denseloop_ros.frame import Calibration, Frame, Origin, Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.keyframe_selection.selector import KeyframeSelector
from denseloop_ros.localization.calibrations import select_calibration
from denseloop_ros.localization.camera_pose import Reference, estimate_camera_pose
from denseloop_ros.metric.landmarks import extract_bearings, select_landmarks
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.place_recognition.cells import CellComparison
from denseloop_ros.place_recognition.overlap import find_textured_cells, measure_overlap
from denseloop_ros.pose_graph.estimator import MAP_POSE_COVARIANCE, PoseEstimator
from denseloop_ros.presets import Preset
from denseloop_ros.result import Location, Loop
from denseloop_ros.settings import Settings
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.graph_rows import MAP_COMPONENT

_QUERY_TRACK = Track("", -1, "")  # No map has this session.
# A match that appearance alone does not confirm needs this overlap agreement besides its pose. A
# poster gives a pose too, but the wall around it disagrees.
_MIN_VERIFICATION_AGREEMENT = 0.75


class _FilteredDatabase:
    """A `KeyframeDatabase` whose search skips `excluded_tracks`."""

    def __init__(self, store: KeyframeStore, excluded_tracks: Collection[Track]) -> None:
        self._store, self._exclusion_starts = store, dict.fromkeys(excluded_tracks, -math.inf)
        self.find_keys_in_range, self.load_keyframe = store.find_keys_in_range, store.load_keyframe

    def find_nearest(
        self, hash: np.ndarray, count: int, skip: Mapping[Track, float]
    ) -> list[tuple[int, int]]:
        return self._store.find_nearest(hash, count, {**skip, **self._exclusion_starts})


class ImageLocalizer:
    def __init__(
        self,
        store: KeyframeStore,
        estimator: PoseEstimator,
        extractor: FeatureExtractor,
        settings: Settings,
        preset: Preset,
    ) -> None:
        self._store, self._estimator, self._extractor = store, estimator, extractor
        self._settings, self._preset = settings, preset
        self._calibrations: dict[tuple, Calibration | None] = {}

    def locate_image(self, frame: Frame, excluded_tracks: Collection[Track]) -> Location | None:
        if (query := self._build_query(frame)) is None:
            return None
        database = _FilteredDatabase(self._store, excluded_tracks)
        # Without landmarks, the decider estimates no pose of its own.
        decider = LoopDecider(database, self._settings, self._preset)
        result = decider.decide_keyframe(replace(query, landmarks=None))
        if result.best is None:
            return None
        # The store has cached the decider's search and its keyframes.
        nearest = database.find_nearest(query.hash, self._preset.tuning.candidate_count, {})
        candidates = {key: self._store.load_keyframe(key) for key, _ in nearest}
        loop = result.loop
        if location := self._locate_by_landmarks(query, loop, candidates):
            return location
        if loop is None:
            return None
        return Location(loop.match, loop.score, reason=self._explain_missing_pose(query))

    def _locate_by_landmarks(
        self, query: Keyframe, loop: Loop | None, candidates: dict[int, Keyframe]
    ) -> Location | None:
        """Add a pose to `loop`, or find a match that geometry confirms where appearance did not."""
        matches, references = self._select_references(candidates)
        if not (query.landmarks and references):
            return None
        min_matches = 0 if loop else self._get_min_confirming_matches()
        if (estimate := estimate_camera_pose(query.landmarks, references, min_matches)) is None:
            return None
        pose, covariance = estimate.camera or (None, None)
        supporting = [matches[index].origin for index in estimate.supporting_indices]
        if loop and (pose is None or loop.match in supporting):
            return Location(loop.match, loop.score, pose, covariance, estimate.reason)
        match = matches[estimate.reference_index]
        score = convert_evidence_to_score(estimate.match_count / CONFIRMING_INLIERS)
        score = max(score, loop.score if loop else 0)
        is_confirmed = score >= self._settings.threshold and not estimate.is_ambiguous
        if is_confirmed and self._agrees_as_whole(query, match, candidates):
            return Location(match.origin, score, pose, covariance, estimate.reason)
        return None

    def _build_query(self, frame: Frame) -> Keyframe | None:
        selector = KeyframeSelector()
        if selector.get_rejection_stage(frame.image):
            return None
        if frame.calibration is None:
            frame = replace(frame, calibration=self._get_map_calibration(frame))
        (features,) = self._extractor.extract_features(
            [frame], [selector.view], use_all_threads=True
        )
        landmarks = features.landmarks
        keypoints = features.points if self._preset.is_trained else None
        if landmarks is None and (bearings := extract_bearings(frame, keypoints)):
            unknown_depths = np.full(len(bearings.rays), np.nan)
            landmarks = select_landmarks(bearings, unknown_depths, unknown_depths)
        return Keyframe(
            Origin(_QUERY_TRACK, 0),
            0.0,
            features.hash,
            cells=features.cells,
            points=features.points,
            landmarks=landmarks,
            rotations=features.rotations,
        )

    def _get_map_calibration(self, frame: Frame) -> Calibration | None:
        """Cached, because a map has a calibration for each camera of each session."""
        calibrations = self._store.calibrations
        if (
            cache_key := (frame.image.shape[:2], frame.camera, len(calibrations))
        ) not in self._calibrations:
            self._calibrations[cache_key] = select_calibration(frame, calibrations)
        return self._calibrations[cache_key]

    def _select_references(
        self, candidates: dict[int, Keyframe]
    ) -> tuple[list[Keyframe], list[Reference]]:
        """Return the `candidates` that have landmarks and a pose in the map frame."""
        graph, matches, references = self._estimator.graph, [], []
        for key, match in candidates.items():
            node = graph.node_by_key.get(key)
            if node is None or match.landmarks is None:
                continue
            if graph.nodes.rows[node][["key", "component"]].item() == (key, MAP_COMPONENT):
                pose = PoseWithCovariance(graph.get_pose(node), MAP_POSE_COVARIANCE)
                is_aliased = partial(self._estimator.gate.is_near_alias, node)
                matches.append(match)
                references.append(Reference(pose, match.landmarks, is_aliased))
        return matches, references

    def _get_min_confirming_matches(self) -> float:
        """Return the match count whose score is the threshold."""
        threshold = self._settings.threshold
        return CONFIRMING_INLIERS * threshold / (1 - threshold) if threshold < 1 else math.inf

    def _agrees_as_whole(
        self, query: Keyframe, match: Keyframe, candidates: dict[int, Keyframe]
    ) -> bool:
        if query.cells is None:
            return False
        comparison = CellComparison(query, candidates, [], self._preset.tuning)
        cells = next(item for item in comparison if item.match is match)
        overlap = measure_overlap(query, find_textured_cells(query), cells)
        return overlap.agreement >= _MIN_VERIFICATION_AGREEMENT

    def _explain_missing_pose(self, query: Keyframe) -> str:
        if not self._store.has_poses:
            return "the map holds no poses. `denseloop correct --save-map` adds them"
        if not self._store.calibrations:
            return "the map was made with no calibration"
        if query.landmarks is None:
            return "no valid calibration fits the image's aspect ratio"
        return "the view is too far from the map's, or its session is not joined to the map"
