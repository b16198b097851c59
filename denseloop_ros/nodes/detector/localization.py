"""Publishes the robot's pose in the map, and the transform from the map to the odometry frame."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.node import Node
from std_srvs.srv import Trigger

from denseloop_ros.detector import LoopDetector
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Frame
from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.poses import get_frame_pair
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.nodes.convert import make_stamped_pose_message
from denseloop_ros.nodes.detector.initial_pose import InitialPoseTopic
from denseloop_ros.nodes.detector.motion import MotionInputs
from denseloop_ros.nodes.map_transform import MapTransformPublisher
from denseloop_ros.nodes.subscription import make_latched_qos
from denseloop_ros.result import Result
from denseloop_ros.runtime.pose_tracker import MAX_UNSEEN_DISTANCE_M, PoseTracker, TrackingState
from denseloop_ros.runtime.settings import NodeSettings
from denseloop_ros.runtime.status import Level, Status
from denseloop_ros.runtime.worker import DetectionWorker
from denseloop_ros.store.graph_rows import MAP_COMPONENT

logger = logging.getLogger(__name__)

_MAPPING_REFUSAL = "the node is mapping. Turn that off with ~/mapping first"


class _FrameOdometry(NamedTuple):
    """The odometry of the latest frame that gave a pose."""

    buffer: OdometryBuffer
    stamp_ns: int
    T_odom_base: np.ndarray


def can_localize(detector: LoopDetector, settings: NodeSettings) -> bool:
    """If it cannot, the log says why. It is an error if a setting relies on it."""
    store, reason = detector.store, ""
    makes_poses = store.writable and (settings.odometry or any([*settings.depth, *settings.right]))
    if store.path is None:
        reason = "there is no 'map' or 'save_map'"
    elif not (makes_poses or len(detector.pose_estimator.graph.list_members(MAP_COMPONENT))):
        reason = f"{store.path} holds no poses; save a map with 'odometry', 'depth' or 'right'"
    if reason and settings.initial_pose:
        raise DenseLoopError(f"setting 'initial_pose' cannot work: {reason}")
    if reason and store.path:
        level = logging.WARNING if settings.publish_tf or settings.odometry else logging.INFO
        logger.log(level, "The robot's pose in the map will not be known: %s.", reason)
    if not reason and settings.publish_tf and not settings.odometry:
        raise DenseLoopError("setting 'publish_tf' needs 'odometry', which it corrects")
    return not reason


class Localization:
    """`add_frame` runs on the worker's thread, and the rest on the executor's."""

    def __init__(
        self,
        node: Node,
        detector: LoopDetector,
        settings: NodeSettings,
        worker: DetectionWorker,
        motion: MotionInputs,
    ) -> None:
        self._detector, self._settings, self._motion = detector, settings, motion
        self._detector_lock = worker.lock
        self._tracker = PoseTracker(detector, bool(settings.odometry))
        self._frame_odometry: _FrameOdometry | None = None
        self._pose_publisher = node.create_publisher(
            PoseWithCovarianceStamped, "~/pose", make_latched_qos()
        )
        assert motion.tf
        self._transform_publisher = MapTransformPublisher(node, settings, motion.tf)
        self._initial_pose = InitialPoseTopic(node, settings, self._set_initial_pose)
        node.create_service(Trigger, "~/relocalize", self._on_relocalize)

    @property
    def state(self) -> TrackingState:
        """The tracker's state, or what the odometry has shown since the latest frame."""
        state, seen = self._tracker.state, self._frame_odometry
        buffer, T_odom_base = self._motion.history.buffer, self._motion.T_odom_base
        if state is not TrackingState.TRACKING or seen is None or T_odom_base is None:
            return state
        if buffer is not seen.buffer or buffer.reset_stamps_ns[-1:] > [seen.stamp_ns]:
            return TrackingState.ODOMETRY_RESTARTED
        distance_m = math.dist(T_odom_base[:3, 3], seen.T_odom_base[:3, 3])
        return TrackingState.UNSEEN if distance_m > MAX_UNSEEN_DISTANCE_M else state

    def add_frame(self, frame: Frame, result: Result) -> None:
        if frame.camera != self._motion.first_camera and frame.extrinsics is None:
            return
        transform = self._transform_publisher.transform
        if (pose := self._tracker.add_frame(frame, result)) is None:
            if self._tracker.pose is None:
                transform.clear_poses()
            return
        if frame.odometry is not None:
            chain = self._detector.pose_estimator.chains.get(result.origin.track)
            offset_ns = round(chain.calibration.time_offset_s * 1e9) if chain else 0
            transform.add_pose(pose.stamp_ns + offset_ns, pose.base.pose)
            buffer = self._motion.history.buffer
            self._frame_odometry = _FrameOdometry(buffer, pose.stamp_ns, frame.odometry)
        self._pose_publisher.publish(
            make_stamped_pose_message(pose.base, pose.stamp_ns, self._settings.map_frame)
        )
        self._initial_pose.send_if_relocated(pose)

    def add_odometry(self, message: Any) -> None:
        """Call it with each message that `motion` has accepted."""
        publisher = self._transform_publisher
        publisher.set_odometry_frame(get_frame_pair(message).parent)
        if self.state is TrackingState.TRACKING:
            publisher.publish_transform(get_stamp_ns(message), self._motion.history.buffer)

    def discard_pose(self) -> None:
        with self._detector_lock:
            self._tracker.relocalize()
            self._transform_publisher.transform.clear_poses()

    def extend_status(self, status: Status) -> Status:
        """Add the localization's health to the detector's. Call it once a second."""
        lost_reason = self.state.value
        self._initial_pose.send_to_new_subscribers(None if lost_reason else self._tracker.pose)
        message = f"Lost: {lost_reason}" if lost_reason else "Localised"
        if problem := self._transform_publisher.problem:
            message += f"; no transform, as {problem}"
        return status._replace(
            level=max(status.level, Level.WARN if lost_reason or problem else Level.OK),
            message=f"{status.message}; {message}",
            values={**status.values, "localisation": "lost" if lost_reason else "localised"},
        )

    def _is_mapping(self) -> bool:
        """A cut in the path, or a guessed pose, would then be saved in the map."""
        return self._detector.mapping and self._detector.store.writable

    def _set_initial_pose(self, base: PoseWithCovariance) -> None:
        if self._is_mapping():
            logger.warning("Ignored a pose on initialpose: %s.", _MAPPING_REFUSAL)
            return
        with self._detector_lock:
            self._tracker.set_initial_pose(base, self._motion.T_odom_base)
            self._transform_publisher.transform.clear_poses()
        logger.info("Starting from x %.2f, y %.2f, as given on initialpose.", *base.pose[:2, 3])

    def _on_relocalize(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        response.success = not self._is_mapping()
        if response.success:
            self.discard_pose()
            response.message = "Searching the whole map."
        else:
            response.message = f"Cannot relocalize: {_MAPPING_REFUSAL}."
        logger.info(response.message)
        return response
