"""Presents the pose graph to the loop decision in terms of keyframes and a keyframe store."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from denseloop_ros.frame import Frame, Origin, Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.metric.rigid import compute_motion_norms, compute_relative_transform, is_pose
from denseloop_ros.metric.triangulation import Triangulator
from denseloop_ros.motion.visual_odometry import VisualOdometry, VisualStep
from denseloop_ros.place_recognition.sequence import MAX_DELAY_KEYFRAMES, ScoredCandidate
from denseloop_ros.pose_graph.chain import ChainNode, KeyframeObservation
from denseloop_ros.pose_graph.estimator import PoseEstimator
from denseloop_ros.pose_graph.loop_measurement import LoopMeasurement
from denseloop_ros.result import Loop
from denseloop_ros.store import KeyframeStore

_MAX_NEARBY_DISTANCE_M = 1.0
_UNPOSED_UNIQUENESS_BY_SCORE = (0.5, 0.6), (0.25, 1.0)


class _CameraState:
    def __init__(self, uses_trained_keypoints: bool) -> None:
        self.triangulator = Triangulator(uses_trained_keypoints)
        self.visual_odometry = VisualOdometry()
        self.discontinuity_count = 0
        self.recent: dict[Origin, ChainNode] = {}  # The queries whose loops may still come.


class KeyframeGate:
    """`T_base_camera` overrides the extrinsics in the frames of the first camera."""

    def __init__(
        self,
        estimator: PoseEstimator,
        store: KeyframeStore,
        uses_trained_keypoints: bool,
        T_base_camera: np.ndarray | None = None,
    ) -> None:
        self.estimator, self._store, self._T_base_camera = estimator, store, T_base_camera
        self._cameras: dict[Track, _CameraState] = defaultdict(
            lambda: _CameraState(uses_trained_keypoints)
        )
        self._first_camera: str | None = None

    def add_keyframe(self, keyframe: Keyframe, frame: Frame, is_mapping: bool) -> Keyframe:
        """Measure the step to `keyframe` and add its node. Returns it, with its landmarks."""
        origin, motion = keyframe.origin, keyframe.motion
        for ended_track in [
            track for track in self._cameras if track.session != origin.track.session
        ]:
            del self._cameras[ended_track]
        chain, camera = self.estimator.get_chain(origin.track), self._cameras[origin.track]
        predicted_step = chain.predict_step(origin, motion.odometry)
        keyframe = camera.triangulator.add_landmarks(
            keyframe, frame, predicted_step, chain.calibration.T_base_camera
        )
        visual, scene_depth_m = VisualStep(None), None
        if keyframe.landmarks or chain.latest:
            priors = chain.list_motion_priors(origin.stamp_ns, predicted_step)
            visual = camera.visual_odometry.track_landmarks(keyframe.landmarks, priors)
        if keyframe.landmarks:
            scene_depth_m = 1 / float(
                np.median(keyframe.landmarks.inverse_depth_and_bearing_sigma[:, 0])
            )
        is_continuous = motion.discontinuity_count == camera.discontinuity_count
        camera.discontinuity_count = motion.discontinuity_count
        observation = KeyframeObservation(
            *(origin, keyframe.travel, motion.odometry, visual, is_continuous, scene_depth_m),
            *(self._get_extrinsics(frame), motion.segment),
        )
        if self.estimator.add_keyframe(observation, is_mapping) is not None and chain.latest:
            camera.recent.pop(origin, None)
            camera.recent[origin] = chain.latest
            if len(camera.recent) > MAX_DELAY_KEYFRAMES + 1:
                del camera.recent[next(iter(camera.recent))]
        return keyframe

    def set_key(self, origin: Origin, key: int | None) -> None:
        """Note that the keyframe of `origin` was stored under `key`."""
        if key is not None and (added := self._find_query(origin)):
            self.estimator.graph.set_key(added.node, key, is_saved=added.is_measured)

    def save_changes(self, is_mapping: bool) -> None:
        """Unless `is_mapping`, the changes wait until it is."""
        if is_mapping and self._store.path and self._store.writable:
            self._store.save_graph(self.estimator.graph.take_changes())

    def has_node(self, query: Keyframe) -> bool:
        return self._find_query(query.origin) is not None

    def find_expected_keys(
        self, query: Keyframe, exclusion_starts: Mapping[Track, float]
    ) -> list[int]:
        """Return the stored keyframes that `query` should show, and could measure a pose to."""
        if not (query.landmarks and self.has_node(query)):
            return []

        def is_eligible(key: int) -> bool:
            if key not in self._store:
                return False
            track, travel = self._store.get_track_position(key)
            return travel <= exclusion_starts.get(track, math.inf)

        node = self._cameras[query.origin.track].recent[query.origin].node
        return self.estimator.find_expected_keys(node, is_eligible)

    def sort_candidates(self, candidates: list[ScoredCandidate]) -> list[ScoredCandidate]:
        """Put first the usable candidates that lie where the graph expects the camera."""
        graph, query = self.estimator.graph, candidates[0].query.origin
        node = self._cameras[query.track].recent[query].node

        def get_priority(candidate: ScoredCandidate) -> tuple[bool, bool]:
            match = graph.node_by_key.get(self._store.find_key(candidate.pair.match))  # type: ignore[arg-type]
            is_near = match is not None and graph.get_component(match) == graph.get_component(node)
            if match is not None and is_near:
                offset = compute_relative_transform(graph.get_pose(match), graph.get_pose(node))
                is_near = compute_motion_norms(offset)[0] < _MAX_NEARBY_DISTANCE_M
            is_usable = candidate.evidence >= 1 or candidate.pair.is_same_scene
            return not is_usable, not (is_near and is_usable)

        return sorted(candidates, key=get_priority)

    def add_loop(self, loop: Loop, match: Keyframe, uniqueness: float) -> LoopMeasurement | None:
        """Submit `loop` to the gate. None means that the graph has no say about it."""
        estimator, query = self.estimator, self._cameras[loop.query.track].recent[loop.query]
        if (key := self._store.find_key(match)) is None:
            return None
        if loop.pose is None:
            # With no pose to mark twins by, a match that barely passes may well be a twin's.
            uniqueness *= float(np.interp(loop.score, *_UNPOSED_UNIQUENESS_BY_SCORE))
        if (node := estimator.graph.node_by_key.get(key)) is None:
            node = estimator.adopt_keyframe(key, loop, query.node)
            measurement = estimator.make_measurement(loop, query, node, uniqueness)
            estimator.gate.attach_node(measurement)
        else:
            measurement = estimator.make_measurement(loop, query, node, uniqueness)
            estimator.gate.add_measurement(measurement)
        return measurement

    def check_loop(self, loop: Loop, match: Keyframe) -> LoopMeasurement | None:
        """As `add_loop`, but the graph does not change."""
        estimator, query = self.estimator, self._find_query(loop.query)
        node = estimator.graph.node_by_key.get(self._store.find_key(match))  # type: ignore[arg-type]
        if query is None or node is None:
            return None
        measurement = estimator.make_measurement(loop, query, node, 0.0)
        estimator.gate.check_measurement(measurement)
        return measurement

    def resolve_loops(self) -> list[Loop]:
        """End the current keyframe, and return the result of `take_retractions`."""
        self.estimator.resolve_loops()
        return self.take_retractions()

    def take_retractions(self) -> list[Loop]:
        """Return the published loops that the graph has rejected since the last call."""
        changed = self.estimator.take_decisions()
        retracted = [each for each in changed if each.status == "rejected" and each.is_published]
        for each in retracted:
            each.is_published = False
        return [each.loop for each in retracted]

    def _find_query(self, origin: Origin) -> ChainNode | None:
        return self._cameras[origin.track].recent.get(origin)

    def _get_extrinsics(self, frame: Frame) -> np.ndarray | None:
        self._first_camera = frame.camera if self._first_camera is None else self._first_camera
        if self._T_base_camera is not None and frame.camera == self._first_camera:
            return self._T_base_camera
        is_valid = frame.extrinsics is not None and is_pose(frame.extrinsics)
        return np.array(frame.extrinsics, float) if is_valid else None
