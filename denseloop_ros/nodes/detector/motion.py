"""Gives the detector's pose graph its odometry and extrinsics, and publishes what it measures."""

import time
from typing import Any

import numpy as np
from rclpy.node import Node

from denseloop_ros import msg
from denseloop_ros.detector import LoopDetector
from denseloop_ros.frame import Frame
from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.poses import extract_pose, get_frame_pair
from denseloop_ros.metric.rigid import parse_pose_numbers
from denseloop_ros.nodes.motion_message import make_motion_message
from denseloop_ros.nodes.tf import TfListener
from denseloop_ros.result import Result
from denseloop_ros.runtime.keyframe_motion import MotionExtractor
from denseloop_ros.runtime.odometry_history import OdometryHistory
from denseloop_ros.runtime.problem_log import ProblemLog
from denseloop_ros.runtime.settings import NodeSettings

_PROBLEM_PERIOD_S = 1.0


class MotionInputs:
    """`prepare_frame` needs the detector's lock."""

    def __init__(
        self, node: Node, detector: LoopDetector, settings: NodeSettings, localizes: bool
    ) -> None:
        self.history = OdometryHistory()
        self.T_odom_base: np.ndarray | None = None  # The latest.
        self.first_camera: str | None = None
        self._detector, self._settings = detector, settings
        has_scale = settings.odometry or settings.keyframes or settings.depth or settings.right
        lacks_extrinsics = not settings.camera_pose or len(settings.image) > 1
        self.tf: TfListener | None = None
        if localizes or (has_scale and lacks_extrinsics):
            follows_odometry = localizes and bool(settings.odometry)
            self.tf = TfListener(node, settings.base_frame, follows_odometry)

    def add_odometry(self, message: Any) -> bool:
        """Return whether `message` has a valid pose that is newer than the others."""
        pose = extract_pose(message)
        if pose is None or not self.history.add_pose(get_stamp_ns(message), pose):
            return False
        self.T_odom_base = pose
        if self.tf:
            self.tf.base_frame = self._settings.base_frame or get_frame_pair(message).child
        return True

    def prepare_frame(self, frame: Frame) -> None:
        self.first_camera = frame.camera if self.first_camera is None else self.first_camera
        if self._settings.odometry:  # A reset replaces the estimator, and a restart the buffer.
            self._detector.pose_estimator.dense_odometry = self.history.buffer
        if self._settings.camera_pose and frame.camera == self.first_camera:
            frame.extrinsics = parse_pose_numbers(self._settings.camera_pose)
        elif self.tf:
            frame.extrinsics = self.tf.get_extrinsics(frame.optical_frame)


class MotionOutputs:
    """Its methods need the detector's lock."""

    def __init__(self, node: Node, detector: LoopDetector, loops_topic: str) -> None:
        self.problem_log = ProblemLog()
        self._detector, self._extractor = detector, MotionExtractor()
        self._publisher = node.create_publisher(msg.KeyframeMotion, f"{loops_topic}/motion", 1000)
        self._checked_at = 0.0

    def publish_motion(self, result: Result) -> None:
        if result.keyframe:
            motion = self._extractor.extract_motion(result.keyframe, self._detector.pose_estimator)
            self._publisher.publish(make_motion_message(motion))
        if time.monotonic() - self._checked_at > _PROBLEM_PERIOD_S:
            self.update_problems()

    def update_problems(self) -> None:
        self._checked_at = time.monotonic()
        self.problem_log.set_problems(self._detector.pose_estimator.list_problems())
