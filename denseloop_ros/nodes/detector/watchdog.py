"""Reports missing frames, odometry and simulated time."""

import logging
import os
import time

from rclpy.node import Node

from denseloop_ros.io.messages.transports import IMAGE_TYPES
from denseloop_ros.msg import Keyframe
from denseloop_ros.nodes.detector.camera import CameraInput, KeyframeInput
from denseloop_ros.nodes.odometry import OdometryInput
from denseloop_ros.nodes.subscription import get_type_name
from denseloop_ros.runtime.throttle import LogThrottle

logger = logging.getLogger(__name__)

INPUT_TIMEOUT_S = 2.5
_NO_TOPICS_TEXT = (
    "a discovery server hides them" if os.environ.get("ROS_DISCOVERY_SERVER") else "none"
)


class Watchdog:
    def __init__(
        self, node: Node, cameras: list[CameraInput], odometry: OdometryInput | None
    ) -> None:
        self._node, self._cameras, self._odometry = node, cameras, odometry
        self._started_at = time.monotonic()
        self._silent_cameras: list[CameraInput] = []
        self._first_frame_at = 0.0
        self._clock_checked = False
        self._throttle = LogThrottle()

    def check_inputs(self) -> list[str]:
        """Log each new problem, and return all current problems."""
        silent_cameras = [camera for camera in self._cameras if self._is_silent(camera)]
        for camera in silent_cameras:
            if camera not in self._silent_cameras and self._throttle.should_log(camera.topic):
                logger.warning(
                    "No frames on %s: %s. Image topics that exist: %s.",
                    camera.topic,
                    camera.image_subscription.describe_silence(),
                    ", ".join(self._list_image_topics()) or _NO_TOPICS_TEXT,
                )
        self._silent_cameras = silent_cameras
        if not self._clock_checked and time.monotonic() - self._started_at > INPUT_TIMEOUT_S:
            self._clock_checked = True
            if not self._node.get_clock().now().nanoseconds:
                logger.warning(
                    "use_sim_time is set, but there is no /clock yet. Detection does not need it."
                )
        problems = (
            [f"No frames on {', '.join(each.topic for each in silent_cameras)}"]
            if silent_cameras
            else []
        )
        faults = {camera.odometry_problem for camera in self._cameras} - {""}
        return problems + self._check_odometry() + [each[0].upper() + each[1:] for each in faults]

    def _check_odometry(self) -> list[str]:
        """Report missing odometry, once `INPUT_TIMEOUT_S` has passed since the first frame."""
        if not self._odometry or not any(camera.last_received_at for camera in self._cameras):
            return []
        self._first_frame_at = self._first_frame_at or time.monotonic()
        if time.monotonic() - self._first_frame_at < INPUT_TIMEOUT_S or not self._odometry.problem:
            return []
        if self._throttle.should_log("odometry"):
            logger.warning("%s.", self._odometry.problem)
        return [self._odometry.problem]

    def _is_silent(self, camera: CameraInput) -> bool:
        if isinstance(camera, KeyframeInput) and camera.last_received_at:
            # A stationary robot sends no keyframes.
            return not self._node.count_publishers(camera.topic)
        return time.monotonic() - (camera.last_received_at or self._started_at) > INPUT_TIMEOUT_S

    def _list_image_topics(self) -> list[str]:
        image_type_names = {*IMAGE_TYPES, get_type_name(Keyframe)}
        return [
            topic
            for topic, types in self._node.get_topic_names_and_types()
            if image_type_names & set(types)
            and not topic.endswith("/loop_image")  # A detector's output is not a camera.
            and self._node.count_publishers(topic)
        ]
