"""The pose graph as a ROS 2 node: odometry, keyframes and loops → a corrected path."""

import logging
from collections import Counter
from typing import Any

import numpy as np
from rclpy.clock import Clock, ClockType
from std_srvs.srv import Trigger

from denseloop_ros import msg
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.odometry_checks import OdometryMonitor
from denseloop_ros.io.messages.poses import extract_pose, get_frame_pair
from denseloop_ros.io.messages.timestamps import JUMP_NS, TimestampMonitor
from denseloop_ros.io.outputs.files import check_outputs
from denseloop_ros.metric.rigid import parse_pose_numbers
from denseloop_ros.motion.noise import OdometryNoise
from denseloop_ros.nodes.base import BaseNode
from denseloop_ros.nodes.convert import make_header, parse_loop_message
from denseloop_ros.nodes.diagnostics import DiagnosticsPublisher
from denseloop_ros.nodes.map_transform import MapTransformPublisher
from denseloop_ros.nodes.motion_message import parse_motion_message
from denseloop_ros.nodes.odometry import OdometryInput
from denseloop_ros.nodes.parameters import declare_parameters
from denseloop_ros.nodes.pose_graph.map_frame import MapFrame
from denseloop_ros.nodes.pose_graph.outputs import PathPublisher
from denseloop_ros.nodes.running import is_shutdown_forced, run_node
from denseloop_ros.nodes.subscription import resolve_topic
from denseloop_ros.nodes.tf import TfListener
from denseloop_ros.pose_graph.settings import GraphSettings
from denseloop_ros.runtime.live_graph import LiveGraph
from denseloop_ros.runtime.odometry_history import OdometryHistory
from denseloop_ros.runtime.problem_log import ProblemLog
from denseloop_ros.runtime.status import Level, Status
from denseloop_ros.runtime.throttle import LogThrottle

logger = logging.getLogger(__name__)

_HISTORY_DEPTH = 1000


class PoseGraphNode(BaseNode):
    def __init__(self) -> None:
        super().__init__("pose_graph")
        self.settings = settings = declare_parameters(self, GraphSettings)
        self._output_directory = directory = settings.output and settings.output.expanduser()
        check_outputs({"'output'": directory and directory / "optimized.tum"}, [])
        loops_topic = resolve_topic(self, "loops", settings.loops)
        self._motion_topic = f"{loops_topic}/motion"
        self._tf = TfListener(self, settings.base_frame, follows_odometry=True)
        self._map_frame = MapFrame(self, loops_topic)
        self._received_counts: Counter[str] = Counter(odometry=0, keyframes=0, loops=0)
        self._history, self._odometry_monitor = OdometryHistory(None), OdometryMonitor()
        self._keyframe_clock = TimestampMonitor()
        self._camera_pose_frame: str | None = None
        self._expects_keyframes = True
        self._has_odometry_restarted = False  # While the detector may still be in the last run.
        self._throttle = LogThrottle()
        self._problem_log = ProblemLog()
        self._start_graph()

        self._path_publisher = PathPublisher(self)
        self._transform_publisher = MapTransformPublisher(self, settings, self._tf)
        self._diagnostics = DiagnosticsPublisher(self)
        self.create_service(Trigger, "~/save", self._on_save)
        for message_type, topic, callback in (
            (msg.KeyframeMotion, self._motion_topic, self._on_keyframe),
            (msg.LoopClosure, loops_topic, self._on_loop),
            (msg.LoopClosure, f"{loops_topic}/retracted", self._on_retraction),
        ):
            self.create_subscription(message_type, topic, callback, _HISTORY_DEPTH)
        self._odometry = OdometryInput(self, settings.odometry or "odom", self._on_odometry)
        self.create_timer(1.0, self._on_timer, clock=Clock(clock_type=ClockType.STEADY_TIME))
        logger.info("Correcting %s with the loops on %s.", self._odometry.topic, settings.loops)

    def close(self) -> None:
        logger.info(self._finish_graph())

    def _start_graph(self) -> None:
        noise = OdometryNoise(self.settings.translation_noise, self.settings.rotation_noise)
        self.graph = LiveGraph(noise, self._history.buffer, self._get_extrinsics)
        self.graph.path.estimator.graph.should_stop = is_shutdown_forced
        self._T_map_buffer = np.eye(4)

    def _finish_graph(self) -> str:
        self._update_graph(is_final=True)
        return self._save_graph()

    def _restart_graph(self) -> None:
        try:
            outcome = self._finish_graph()
        except DenseLoopError as error:
            outcome = f"The last one is lost: {error}"
        logger.warning("Time jumped back, so a new graph starts. %s", outcome)
        self._start_graph()

    def _update_graph(self, is_final: bool = False) -> None:
        try:
            self.graph.process_inputs(self._expects_keyframes and not is_final)
            self._T_map_buffer = self.graph.path.compute_correction()
        except Exception:  # The input that raised it has left the queue.
            if self._throttle.should_log("graph"):
                logger.exception("Failed on a keyframe or a loop, which is skipped")

    def _get_extrinsics(self, camera_frame: str) -> np.ndarray | None:
        if self._camera_pose_frame is None:
            self._camera_pose_frame = camera_frame  # `camera_pose` describes the first camera.
        if self.settings.camera_pose and camera_frame == self._camera_pose_frame:
            return parse_pose_numbers(self.settings.camera_pose)
        return self._tf.get_extrinsics(camera_frame)

    def _on_keyframe(self, message: Any) -> None:
        self._received_counts["keyframes"] += 1
        motion, self._expects_keyframes = parse_motion_message(message), True
        self._keyframe_clock.add_stamp(motion.origin.stamp_ns)
        if self._keyframe_clock.restarted and len(self._history.buffer):
            self.graph.drop_waiting_inputs()  # The odometry's clock restarts the graph.
        elif self._keyframe_clock.restarted:
            self._restart_graph()
        lead_ns = motion.origin.stamp_ns - (self._history.buffer.latest_stamp_ns or 0)
        self._has_odometry_restarted &= lead_ns > JUMP_NS
        if self._has_odometry_restarted:
            return
        self.graph.add_keyframe(motion)
        self._update_graph()
        path = self.graph.path
        if path.nodes and not len(path.odometry) and not self._describe_conflict():
            latest = path.nodes[-1]
            header = make_header(latest.observation.origin.stamp_ns, self.settings.map_frame)
            pose = path.estimator.graph.get_pose(latest.node)
            self._path_publisher.publish_odometry(header, path.camera_frame or "", pose)

    def _on_loop(self, message: Any) -> None:
        self._received_counts["loops"] += 1
        self.graph.add_loop(parse_loop_message(message))
        self._update_graph()

    def _on_retraction(self, message: Any) -> None:
        self.graph.loops.retract_loop(parse_loop_message(message))
        self._update_graph()

    def _on_odometry(self, message: Any) -> None:
        self._received_counts["odometry"] += 1
        self._odometry_monitor.add_odometry(message)
        stamp_ns, pose = get_stamp_ns(message), extract_pose(message)
        if pose is None or not self._history.add_pose(stamp_ns, pose):
            return
        if (buffer := self._history.buffer) is not self.graph.path.odometry:
            self._restart_graph()
            self._has_odometry_restarted = True
        frames, publisher = get_frame_pair(message), self._transform_publisher
        self._tf.base_frame = self.settings.base_frame or frames.child
        publisher.set_odometry_frame(frames.parent)
        if self.graph.has_waiting_inputs:
            self._update_graph()
        if self._describe_conflict():
            publisher.transform.clear_poses()
            return
        T_map_base = self._T_map_buffer @ buffer.T_buffer_odom @ pose
        header = make_header(stamp_ns, self.settings.map_frame)
        self._path_publisher.publish_odometry(
            header, self._tf.base_frame or "base_link", T_map_base, message
        )
        publisher.transform.add_pose(buffer.latest_stamp_ns or stamp_ns, T_map_base)
        publisher.publish_transform(stamp_ns, buffer)

    def _describe_conflict(self) -> str:
        """Return why the robot's pose in the graph is not its pose in the map frame, or ""."""
        if not self.graph.path.is_connected:
            return "the robot was carried or lost track, and no loop has joined its path since"
        return self._map_frame.describe_conflict(bool(self.graph.loops.measurements))

    def _on_timer(self) -> None:
        self._odometry.refresh_subscription()
        self._tf.refresh_subscriptions()
        self._expects_keyframes = bool(self.count_publishers(self._motion_topic))
        self._update_graph()
        graph, counts = self.graph, self.graph.get_counts()
        # The path starts at the odometry's origin, which need not be the map's.
        is_in_map = not self._map_frame.describe_conflict(bool(graph.loops.measurements))
        odom_frame = self._transform_publisher.odom_frame or self.settings.odom_frame or "odom"
        frame = self.settings.map_frame if is_in_map else odom_frame
        self._path_publisher.publish_path(graph.path, frame, counts)

        problems = self._list_problems()
        if self._received_counts["loops"] or graph.path.camera_frame is not None:
            self._problem_log.set_problems(problems)
        message = "; ".join(filter(None, [*problems, self._odometry_monitor.problem]))
        status = Status(
            Level.WARN if message else Level.OK,
            message or "Optimising",
            {**self._received_counts, **counts},
        )
        self._diagnostics.publish_statuses({"graph": status})

    def _list_problems(self) -> list[str]:
        # A camera with depth gives a path by itself.
        needs_odometry = not self.graph.path.nodes or self.graph.has_waiting_inputs
        if self._odometry.problem and needs_odometry:
            return [self._odometry.problem]
        reason = self._describe_conflict() or self._transform_publisher.problem
        is_missed = reason and not self._map_frame.is_owned_by_detector
        withheld = [f"No correction is published: {reason}"] if is_missed else []
        return [*withheld, *self.graph.list_problems()]

    def _save_graph(self) -> str:
        if not self._output_directory or self.graph.is_empty:
            return "Nothing was saved: there is no 'output' directory, or no path yet."
        return f"Saved {self.graph.save_files(self._output_directory)} and its .g2o."

    def _on_save(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        self._update_graph()
        try:
            response.message = self._save_graph()
            response.success = bool(self._output_directory) and not self.graph.is_empty
        except DenseLoopError as error:
            response.message = str(error)
        return response


def main() -> None:
    run_node(PoseGraphNode)
