"""Publishes the pose graph's path and corrected odometry."""

from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry, Path
from rclpy.node import Node
from std_msgs.msg import Header

from denseloop_ros.nodes.convert import make_header, make_pose_message
from denseloop_ros.runtime.live_path import LivePath

_MAX_PATH_POSES = 1000  # The files hold them all.


class PathPublisher:
    def __init__(self, node: Node) -> None:
        self._path_publisher = node.create_publisher(Path, "~/path", 1)
        self._odometry_publisher = node.create_publisher(Odometry, "~/corrected_odometry", 100)
        self._published_state: object = None

    def publish_path(self, path: LivePath, frame: str, graph_state: object) -> None:
        """Publish `path`, if `graph_state` or the subscribers have changed since the last call."""
        subscriber_count = self._path_publisher.get_subscription_count()
        previous_state = self._published_state
        self._published_state = subscriber_count, frame, path, graph_state
        if not (subscriber_count and path.nodes) or self._published_state == previous_state:
            return
        stamps_ns, transforms = path.get_node_trajectory(_MAX_PATH_POSES)
        poses = [
            PoseStamped(header=make_header(stamp_ns, frame), pose=make_pose_message(transform))
            for stamp_ns, transform in zip(stamps_ns.tolist(), transforms, strict=True)
        ]
        # RViz looks the frame up at this stamp, and TF keeps only the last seconds.
        header = make_header(path.odometry.latest_stamp_ns or stamps_ns[-1], frame)
        self._path_publisher.publish(Path(header=header, poses=poses))

    def publish_odometry(
        self, header: Header, child_frame: str, pose: np.ndarray, source: Any = None
    ) -> None:
        """If `source` is an `Odometry`, its twist and covariance are passed on."""
        if not self._odometry_publisher.get_subscription_count():
            return
        message = Odometry(header=header, child_frame_id=child_frame)
        message.pose.pose = make_pose_message(pose)
        if isinstance(source, Odometry):
            message.twist, message.pose.covariance = source.twist, source.pose.covariance
        self._odometry_publisher.publish(message)
