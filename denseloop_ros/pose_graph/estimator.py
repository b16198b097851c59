"""Feeds keyframes and loops to the pose graph, and reads each camera's pose from it."""

from collections.abc import Callable, Iterator

import numpy as np

from denseloop_ros.frame import Track
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance, make_isotropic_covariance
from denseloop_ros.metric.rigid import compute_relative_transform
from denseloop_ros.motion.noise import OdometryNoise, predict_camera_steps
from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.pose_graph.chain import ChainNode, KeyframeChain, KeyframeObservation
from denseloop_ros.pose_graph.compaction import remove_redundant_nodes
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.pose_graph.loop_gate import LoopGate
from denseloop_ros.pose_graph.loop_measurement import LoopMeasurement
from denseloop_ros.pose_graph.unposed_loops import guess_relative_pose
from denseloop_ros.result import Loop
from denseloop_ros.store.graph_rows import MAP_COMPONENT, NO_ID, EdgeKind, GraphRows

MAP_POSE_COVARIANCE = make_isotropic_covariance(0.015, 0.003)  # Of a keyframe among its neighbors.
_RIG_COVARIANCE = make_isotropic_covariance(0.01, 0.005)  # Of two cameras' given extrinsics.
_MAX_BUFFERED_POSES = 20_000
_MAX_TRANSIENT_NODES = 20_000  # Nodes of keyframes that are not stored.
# A keyframe is expected in view within this distance and angle, and surely within half of them.
_EXPECTED_DISTANCE_M, _EXPECTED_ANGLE_RAD = 1.5, 0.6
_MAX_EXPECTED_KEYFRAMES = 3
_CELL_SIZE_M, _CELL_CACHE_KEYFRAMES = 30.0, 20
# The lateral sigma of a match without a pose: by the scene's depth and the keyframes' spacing, or
# with no calibration, by the distance in which the view changes by one step.
_SIGMA_PER_DEPTH, _SIGMA_PER_STEP, _SIGMA_PER_TRAVEL = 0.03, 0.5, 0.7
_MAX_IDLE_EXTENT_M = 1.0
_MAX_REFERENCE_AGE = 200  # Keyframes, which bounds the cost of a pose's covariance.
_MAX_LOCALIZING_MISSES, _MIN_CONTRADICTING_SUPPORT = 4.0, 2.0


class PoseEstimator:
    """Takes the keyframes of all cameras in order, each followed by its loops.

    `dense_odometry` may hold more of the odometry than the keyframes do. Only with it can stamps
    that run ahead of the images' be corrected.
    """

    def __init__(self, noise: OdometryNoise, rows: GraphRows | None = None) -> None:
        self.graph = PoseGraph(rows)
        self.gate = LoopGate(self.graph)
        self.chains: dict[Track, KeyframeChain] = {}
        self.dense_odometry: OdometryBuffer | None = None
        self.keeps_all_nodes = False  # Otherwise memory grows with the map, and not with time.
        self._noise = noise
        self._buffer = OdometryBuffer(_MAX_BUFFERED_POSES)
        self._session_nodes: list[int] = []
        self._reference: tuple[int, np.ndarray] | None = None  # A node, and its pose's covariance.
        self._reference_age = 0
        self._travel_step = 0.0
        self._is_optimized = True
        self._missed_node: int | None = None
        self._nodes_by_cell: dict[tuple, np.ndarray] = {}  # A cache of the stored nodes nearby.

    def get_chain(self, track: Track) -> KeyframeChain:
        if track not in self.chains:
            if any(other.session != track.session for other in self.chains):
                self.optimize_session()
                self.finish_session()
            buffer = self._buffer if self.dense_odometry is None else self.dense_odometry
            self.chains[track] = KeyframeChain(self.gate, self._noise, buffer)
        return self.chains[track]

    def add_keyframe(self, observation: KeyframeObservation, is_mapping: bool = True) -> int | None:
        """Return the keyframe's node, or None while nothing has measured this camera's motion.

        Unless `is_mapping`, the poses of earlier sessions stay fixed.
        """
        origin, odometry = observation.origin, observation.odometry
        chain = self.get_chain(origin.track)
        if not (chain.latest or odometry or observation.scene_depth_m):
            return None
        self.graph.first_free_session = 0 if is_mapping else origin.track.session
        if odometry and observation.scene_depth_m and self.dense_odometry is None:
            self._buffer.add_pose(origin.stamp_ns, odometry.pose)
        previous, break_count = chain.latest, chain.break_count
        if previous and not is_mapping and self._is_lost(chain):
            chain.cut_chain()
            self.gate.clear_hypotheses()
        node = chain.add_keyframe(observation)
        self._session_nodes.append(node)
        self._is_optimized = False
        self._travel_step = observation.travel - previous.observation.travel if previous else 1.0
        self._reference_age += 1
        if len(self._session_nodes) % _CELL_CACHE_KEYFRAMES == 1:
            self._nodes_by_cell.clear()
        self._link_to_rig(chain)
        if chain.break_count > break_count:
            self.gate.clear_hypotheses()
            self._hand_over_map_frame(node)
        return node

    def find_expected_keys(self, node: int, is_eligible: Callable[[int], bool]) -> list[int]:
        """Return the stored keyframe nearest to `node`, and to where each hypothesis puts it."""
        graph, pose = self.graph, self.graph.get_pose(node)
        predictions = [(graph.get_component(node), pose)]
        for each in self.gate.list_pending_measurements()[: _MAX_EXPECTED_KEYFRAMES - 1]:
            since = compute_relative_transform(graph.get_pose(each.query), pose)
            measured = graph.get_pose(each.match) @ each.estimate.pose
            predictions.append((graph.get_component(each.match), measured @ since))
        nearest = [self._find_nearest_keyframe(*each, is_eligible) for each in predictions]
        self._missed_node = node if nearest[0][1] < 0.5 else None
        return list(dict.fromkeys(key for key, _ in nearest if key != NO_ID))

    def make_measurement(
        self, loop: Loop, query: ChainNode, match: int, uniqueness: float
    ) -> LoopMeasurement:
        """Convert `loop`, from the keyframe `query` to the node `match`, for the gate."""
        observation = query.observation
        if loop.pose:
            estimate = PoseWithCovariance(loop.pose.transform, loop.pose.covariance)
            edge_covariance = loop.pose.covariance
        else:
            step_m = observation.odometry.typical_step_m if observation.odometry else 0.0
            if depth_m := observation.scene_depth_m:
                sigma_m = max(_SIGMA_PER_DEPTH * depth_m, _SIGMA_PER_STEP * step_m)
            else:
                path_length_m = observation.odometry.path_length_m if observation.odometry else 0
                sigma_m = _SIGMA_PER_TRAVEL * path_length_m / max(observation.travel, 1)
            has_view_direction = bool(depth_m) or observation.T_base_camera is not None
            estimate, edge_covariance = guess_relative_pose(
                loop.points, sigma_m, step_m, has_view_direction
            )
        return LoopMeasurement(
            query.node, match, estimate, edge_covariance, loop, uniqueness, observation.travel
        )

    def adopt_keyframe(self, key: int, loop: Loop, query: int) -> int:
        """Add a node for a stored keyframe that has none, in a component of its own."""
        graph, track = self.graph, loop.query.track
        node = graph.add_node(track.session, loop.query.stamp_ns, graph.get_pose(query), None)
        graph.set_key(node, key, is_saved=loop.pose is not None)
        return node

    def resolve_loops(self) -> None:
        """End the current keyframe, after all of its loops have been added to the gate."""
        gate, missed_node, self._missed_node = self.gate, self._missed_node, None
        is_matched = any(each.query == missed_node for each in gate.changed)
        gate.resolve_hypotheses(self._travel_step, missed_node is not None and not is_matched)
        if not self.keeps_all_nodes and len(self._session_nodes) > 2 * _MAX_TRANSIENT_NODES:
            self._compact_graph()

    def take_decisions(self) -> list[LoopMeasurement]:
        """Return the loops that were accepted or retracted since the last call."""
        changed, self.gate.changed = list(dict.fromkeys(self.gate.changed)), []
        if accepted := [each for each in changed if each.status == "accepted"]:
            best = max(accepted, key=lambda each: (each.has_pose, each.travel))
            self._reference, self._reference_age = (best.match, MAP_POSE_COVARIANCE), 0
        return changed

    def get_map_pose(self, track: Track) -> PoseWithCovariance | None:
        """Return the latest keyframe's optical frame in the map, or None if it is not joined.

        The covariance is relative to the map's keyframes nearby.
        """
        graph, chain = self.graph, self.chains.get(track)
        if (
            not (chain and chain.latest)
            or graph.get_component(node := chain.latest.node) != MAP_COMPONENT
        ):
            return None
        reference, covariance = self._reference or (node, MAP_POSE_COVARIANCE)
        if prediction := graph.predict_pose(reference, node):
            start = PoseWithCovariance(graph.get_pose(reference), covariance)
            covariance = start.compose_pose(*prediction.estimate).covariance
        if not (prediction and self._reference) or self._reference_age > _MAX_REFERENCE_AGE:
            self._reference, self._reference_age = (node, covariance), 0
        return PoseWithCovariance(graph.get_pose(node), covariance)

    def discard_map_pose(self) -> None:
        """Separate each camera's latest keyframe from the map, so that it may be found anywhere."""
        for chain in self.chains.values():
            if chain.latest:
                chain.cut_chain()
        self.gate.clear_hypotheses()
        self._reference = None

    def set_map_pose(self, track: Track, camera: PoseWithCovariance) -> None:
        """Put the latest keyframe of `track` at `camera` in the map. Loops can overrule it."""
        self.discard_map_pose()
        graph, latest = self.graph, self.chains[track].latest
        members = graph.list_members(MAP_COMPONENT)
        if not (latest and len(members)) or latest.node in members:
            return
        offsets = graph.nodes["pose"][members, :3, 3] - camera.pose[:3, 3]
        is_unsaved = graph.nodes["key"][members] == NO_ID
        nearest = int(members[np.lexsort([np.linalg.norm(offsets, axis=1), is_unsaved])[0]])
        relative = camera._replace(
            pose=compute_relative_transform(graph.get_pose(nearest), camera.pose)
        )
        edge = graph.add_edge(nearest, latest.node, EdgeKind.LOOP_WITHOUT_POSE, relative)
        graph.edges.update_rows(edge, cluster=edge)
        self._reference, self._reference_age = (nearest, MAP_POSE_COVARIANCE), 0

    def list_problems(self) -> Iterator[str]:
        """Yield a sentence for each fault of the odometry or the extrinsics."""
        for track, chain in self.chains.items():
            for problem in chain.list_problems():
                yield f"{problem} ({track.camera})" if len(self.chains) > 1 else problem

    def optimize_session(self) -> None:
        """Calibrate on all that has come, and optimize all of this session's nodes together."""
        if self._is_optimized or self.graph.should_stop():
            return
        self._is_optimized = True
        for chain in self.chains.values():
            chain.calibrate_steps()
            chain.weigh_odometry()
        if self._session_nodes and self.gate.measurement_by_edge:
            self.gate.optimize_around(self._session_nodes)

    def finish_session(self) -> None:
        self.gate.expire_hypotheses()
        self.chains, self._session_nodes, self._reference = {}, [], None
        self._buffer = OdometryBuffer(_MAX_BUFFERED_POSES)

    def _is_lost(self, chain: KeyframeChain) -> bool:
        """Whether the pose in the map is so doubtful that it must not reject any loop."""
        return self.gate.contradicting_support >= _MIN_CONTRADICTING_SUPPORT and (
            self.gate.miss_count > _MAX_LOCALIZING_MISSES or chain.is_kidnap_suspected
        )

    def _find_nearest_keyframe(
        self, component: int, pose: np.ndarray, is_eligible: Callable[[int], bool]
    ) -> tuple[int, float]:
        """Return a key or NO_ID, and its distance from `pose` as a fraction of the limit."""
        nodes = self.graph.nodes
        cell = component, *(pose[:3, 3] / _CELL_SIZE_M).round().tolist()
        if cell not in self._nodes_by_cell:
            center, reach_m = np.multiply(cell[1:], _CELL_SIZE_M), 0.6 * _CELL_SIZE_M
            near = np.flatnonzero(abs(nodes["pose"][:, 0, 3] - center[0]) < reach_m)
            is_near = abs(nodes["pose"][near, :3, 3] - center).max(axis=1) < reach_m
            self._nodes_by_cell[cell] = near[is_near & (nodes["key"][near] != NO_ID)]
        if not len(near := self._nodes_by_cell[cell]):
            return NO_ID, np.inf
        rows = nodes.rows[near[nodes["component"][near] == component]]
        distances = np.linalg.norm(rows["pose"][:, :3, 3] - pose[:3, 3], axis=1)
        cosines = ((rows["pose"][:, :3, :3] * pose[:3, :3]).sum(axis=(1, 2)) - 1) / 2
        scores = np.hypot(
            distances / _EXPECTED_DISTANCE_M, np.arccos(cosines.clip(-1, 1)) / _EXPECTED_ANGLE_RAD
        )
        for index in np.argsort(scores)[: np.count_nonzero(scores < 1)].tolist():
            if is_eligible(key := int(rows["key"][index])):
                return key, float(scores[index])
        return NO_ID, np.inf

    def _link_to_rig(self, chain: KeyframeChain) -> None:
        """Join a further camera's keyframe to the first camera's, if both extrinsics are given."""
        primary = next(iter(self.chains.values()))
        if primary is chain or not (primary.latest and chain.latest):
            return
        first, second = primary.latest.observation, chain.latest.observation
        if first.T_base_camera is None or second.T_base_camera is None:
            return
        if first.odometry and second.odometry:
            if first.odometry.discontinuity_count != second.odometry.discontinuity_count:
                return
            base_step = compute_relative_transform(first.odometry.pose, second.odometry.pose)
        elif first.origin.stamp_ns == second.origin.stamp_ns:
            base_step = np.eye(4)
        else:
            return
        (step,), (covariance,), _ = predict_camera_steps(
            base_step[None], chain.calibration, self._noise
        )
        T_first_second = compute_relative_transform(
            primary.calibration.T_base_camera, chain.calibration.T_base_camera
        )
        measurement = PoseWithCovariance(T_first_second @ step, covariance + _RIG_COVARIANCE)
        self.graph.add_edge(primary.latest.node, chain.latest.node, EdgeKind.STEP, measurement)

    def _hand_over_map_frame(self, node: int) -> None:
        """A robot that is switched on and then carried starts its map where it is put down."""
        graph = self.graph
        members, component = graph.list_members(MAP_COMPONENT), graph.get_component(node)
        is_own = (graph.nodes["session"][members] == graph.nodes["session"][node]).all()
        if not (len(members) and is_own) or component == MAP_COMPONENT:
            return
        if np.ptp(graph.nodes["pose"][members, :3, 3], axis=0).max() < _MAX_IDLE_EXTENT_M:
            graph.nodes.update_rows(graph.list_members(component), component=MAP_COMPONENT)
            graph.nodes.update_rows(members, component=component)

    def _compact_graph(self) -> None:
        old, self._session_nodes = (
            self._session_nodes[:_MAX_TRANSIENT_NODES],
            self._session_nodes[_MAX_TRANSIENT_NODES:],
        )
        in_use = self.gate.list_nodes_in_use().union(
            *(chain.list_nodes_in_use() for chain in self.chains.values()),
            self._reference[:1] if self._reference else (),
        )
        for edge in remove_redundant_nodes(
            self.graph, [node for node in old if node not in in_use]
        ):
            self.gate.forget_edge(edge)
