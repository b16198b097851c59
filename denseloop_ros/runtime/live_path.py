"""The pose graph node's path: one chain of nodes, from a detector's keyframes or the odometry."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from denseloop_ros.frame import Origin, Track
from denseloop_ros.io.text.trajectory import compute_weighted_path_length
from denseloop_ros.keyframe import KeyframeOdometry
from denseloop_ros.metric.rigid import compute_relative_transform, invert_transform
from denseloop_ros.motion.noise import OdometryNoise
from denseloop_ros.motion.odometer import Odometer
from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.pose_graph.chain import ChainNode, KeyframeObservation
from denseloop_ros.pose_graph.estimator import PoseEstimator
from denseloop_ros.pose_graph.trajectory import Trajectory, interpolate_trajectory
from denseloop_ros.runtime.keyframe_motion import NO_VISUAL_STEP, KeyframeMotion
from denseloop_ros.store.graph_rows import MAP_COMPONENT

# Returns `T_base_camera` for an optical frame's name, or None if it is unknown.
ExtrinsicsLookup = Callable[[str], np.ndarray | None]

_TRACK = Track("", 0, "")  # The path continues across the detector's sessions.
_NODE_SPACING_M = 0.5  # Of weighted path length, between nodes that no keyframe gives.
_VIEW_CHANGE_PER_NODE = 0.5
_MAX_KEYFRAME_GAP_M = 3.0  # Beyond this, the first camera is taken to have failed.
_MAX_RESET_COUNT = 1 << 32


class NodeOffset(NamedTuple):
    """Where the base was at some stamp, relative to a node."""

    node: ChainNode
    base_step: np.ndarray  # 4×4, from the base at the node.


class LivePath:
    """Its nodes are the optical frame of the first camera that sends a keyframe."""

    def __init__(
        self, noise: OdometryNoise, odometry: OdometryBuffer, get_extrinsics: ExtrinsicsLookup
    ) -> None:
        self.odometry = odometry
        self.estimator = PoseEstimator(noise)
        self.estimator.dense_odometry, self.estimator.keeps_all_nodes = odometry, True
        self.chain = self.estimator.get_chain(_TRACK)
        self.nodes: list[ChainNode] = []
        self.end_stamp_ns: float = -math.inf  # No further node will be added up to this stamp.
        self.camera_frame: str | None = None
        self._get_extrinsics = get_extrinsics
        self._camera: str | None = None
        self._stamps_ns: list[int] = []
        self._previous: KeyframeMotion | None = None  # If it gave the latest node.
        self._odometer = Odometer()
        self._segment = self._odometry_segment = 0
        # Our number for each odometry segment of the detector's current session.
        self._segment_by_detector: dict[int, int] = {}
        self._segment_ids = count(1)
        self._last_keyframe: KeyframeMotion | None = None
        self._T_map_buffer: np.ndarray | None = None

    @property
    def time_offset_ns(self) -> int:
        """By how much an odometry stamp exceeds the image stamp of the same moment."""
        return round(self.chain.calibration.time_offset_s * 1e9)

    @property
    def is_connected(self) -> bool:
        """Whether the latest node is joined to the first."""
        graph = self.estimator.graph
        return not self.nodes or graph.get_component(self.nodes[-1].node) == MAP_COMPONENT

    def add_keyframe(self, motion: KeyframeMotion) -> None:
        origin = motion.origin
        if self._camera is None:
            self._camera, self.camera_frame = origin.track.camera, origin.optical_frame
        if origin.track.camera != self._camera:
            self.add_odometry_nodes(origin.stamp_ns, _MAX_KEYFRAME_GAP_M)
            return
        if self._stamps_ns and origin.stamp_ns <= self._stamps_ns[-1]:
            return
        previous = self._previous and self._previous.origin
        if not previous or (previous.track, previous.id) != (origin.track, motion.previous_id):
            # Its visual step starts at a keyframe that is not the latest node.
            self.add_odometry_nodes(origin.stamp_ns - 1)
            motion = motion._replace(visual=NO_VISUAL_STEP, is_view_continuous=False)
        self._update_segments(motion)
        T_base_camera = self._get_extrinsics(origin.optical_frame)
        if T_base_camera is not None:
            motion = motion._replace(T_base_camera=T_base_camera)
        self._add_node(motion)
        self._previous = motion
        self.end_stamp_ns = max(self.end_stamp_ns, origin.stamp_ns)

    def add_odometry_nodes(self, end_stamp_ns: int, spacing_m: float = _NODE_SPACING_M) -> None:
        """Add a node after each `spacing_m` of the odometry, up to `end_stamp_ns`."""
        if end_stamp_ns <= self.end_stamp_ns:
            return
        stamps_ns, poses = self.odometry.get_samples(self.end_stamp_ns, end_stamp_ns)
        self.end_stamp_ns = end_stamp_ns
        latest = self._interpolate_odometry(self._stamps_ns[-1]) if self.nodes else None
        for stamp_ns, pose in zip(stamps_ns.tolist(), poses, strict=True):
            if (
                latest is None
                or compute_weighted_path_length(compute_relative_transform(latest, pose))
                >= spacing_m
            ):
                origin = Origin(_TRACK, len(self.nodes), stamp_ns)
                self._add_node(KeyframeMotion(origin, view_change=_VIEW_CHANGE_PER_NODE))
                latest, self._previous = pose, None

    def find_node(self, stamp_ns: int) -> NodeOffset | None:
        """Return the last node up to an image's `stamp_ns`, or None if nothing leads from it."""
        if (index := bisect_right(self._stamps_ns, stamp_ns) - 1) < 0:
            return None
        if self._stamps_ns[index] == stamp_ns:
            return NodeOffset(self.nodes[index], np.eye(4))
        stamps_ns = np.array([self._stamps_ns[index], stamp_ns]) + self.time_offset_ns
        base_step = compute_relative_transform(*self.odometry.interpolate_poses(stamps_ns))
        return NodeOffset(self.nodes[index], base_step) if np.isfinite(base_step).all() else None

    def compute_correction(self) -> np.ndarray:
        """Return `T_map_buffer` at the latest node that the odometry covers."""
        latest_ns = (self.odometry.latest_stamp_ns or 0) - self.time_offset_ns
        if (index := bisect_right(self._stamps_ns, latest_ns) - 1) >= 0:
            T_buffer_base = self._interpolate_odometry(self._stamps_ns[index] + self.time_offset_ns)
            if T_buffer_base is not None:
                T_buffer_camera = T_buffer_base @ self.chain.calibration.T_base_camera
                T_map_camera = self.estimator.graph.get_pose(self.nodes[index].node)
                self._T_map_buffer = T_map_camera @ invert_transform(T_buffer_camera)
        return np.eye(4) if self._T_map_buffer is None else self._T_map_buffer

    def get_node_trajectory(self, max_count: int | None = None) -> Trajectory:
        """Return evenly spaced nodes' poses: the base's, or without odometry the camera's."""
        pose_count = min(len(self.nodes), max_count or len(self.nodes))
        indices = np.linspace(0, len(self.nodes) - 1, pose_count).round().astype(int).tolist()
        poses = self.estimator.graph.nodes["pose"][[self.nodes[index].node for index in indices]]
        stamps_ns = np.array([self._stamps_ns[index] for index in indices], np.int64)
        return Trajectory(stamps_ns, poses @ invert_transform(self.get_output_extrinsics()))

    def compute_dense_trajectory(self) -> Trajectory:
        """Return a corrected pose for each odometry sample, on the images' clock."""
        nodes, (stamps_ns, _) = self.get_node_trajectory(), self.odometry.get_samples()
        if not len(stamps_ns):
            return nodes
        nodes = nodes._replace(stamps_ns=nodes.stamps_ns + self.time_offset_ns)
        poses = interpolate_trajectory(nodes, self.odometry, stamps_ns)
        return Trajectory(stamps_ns - self.time_offset_ns, poses)

    def get_output_extrinsics(self) -> np.ndarray:
        """Return the optical frame's pose in the frame that the trajectories describe."""
        return self.chain.calibration.T_base_camera if len(self.odometry) else np.eye(4)

    def _update_segments(self, motion: KeyframeMotion) -> None:
        """Continue the detector's segment numbers, which start again with each of its sessions."""
        last, self._last_keyframe = self._last_keyframe, motion
        is_same_session = bool(
            last and last.origin.track == motion.origin.track and motion.previous_id is not None
        )
        if last and is_same_session:
            self._segment += motion.segment != last.segment
        if motion.odometry_segment is None:
            return
        if not (is_same_session and self._segment_by_detector):
            self._segment_by_detector = {motion.odometry_segment: self._odometry_segment}
        self._odometry_segment = self._segment_by_detector.setdefault(
            motion.odometry_segment, next(self._segment_ids)
        )

    def _add_node(self, motion: KeyframeMotion) -> None:
        origin = Origin(_TRACK, len(self.nodes), motion.origin.stamp_ns)
        travel = self.nodes[-1].observation.travel + motion.view_change if self.nodes else 0.0
        observation = KeyframeObservation(
            origin,
            travel,
            self._make_odometry(origin.stamp_ns),
            motion.visual,
            motion.is_view_continuous,
            motion.scene_depth_m,
            motion.T_base_camera,
            self._segment,
        )
        if (node := self.estimator.add_keyframe(observation)) is not None:
            self.estimator.resolve_loops()
            self.estimator.take_decisions()
            self.nodes.append(ChainNode(node, observation._replace(visual=NO_VISUAL_STEP), True))
            self._stamps_ns.append(origin.stamp_ns)

    def _make_odometry(self, stamp_ns: int) -> KeyframeOdometry | None:
        pose = self._interpolate_odometry(stamp_ns)
        if (odometry := self._odometer.add_pose(pose, stamp_ns, None)) is None:
            return None
        reset_count = bisect_right(self.odometry.reset_stamps_ns, stamp_ns)
        segment = self._odometry_segment * _MAX_RESET_COUNT + reset_count  # Unique for the pair.
        return odometry._replace(discontinuity_count=segment)

    def _interpolate_odometry(self, stamp_ns: int) -> np.ndarray | None:
        (pose,) = self.odometry.interpolate_poses(np.array([stamp_ns]))
        return pose if np.isfinite(pose).all() else None
