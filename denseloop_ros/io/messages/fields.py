"""Reads stamps, poses and topic conventions from ROS messages, from rclpy or from a bag."""

import re
from types import SimpleNamespace
from typing import Any

import numpy as np

from denseloop_ros.io.messages.transports import get_base_topic
from denseloop_ros.metric.rigid import make_transform_from_quaternion


def get_header(message: Any) -> Any:
    """Foxglove's messages have a header's fields, but no header."""
    if hasattr(message, "header"):
        return message.header
    return SimpleNamespace(stamp=message.timestamp, frame_id=message.frame_id)


def get_stamp_ns(message: Any) -> int:
    stamp = get_header(message).stamp
    return int(stamp.sec) * 10**9 + int(stamp.nanosec)


def get_info_topic(image_topic: str) -> str:
    """Return the conventional `CameraInfo` topic of `image_topic`."""
    return re.sub(r"[^/]*$", "camera_info", get_base_topic(image_topic), count=1)


def is_rectified(image_topic: str) -> bool:
    """Whether `image_topic` has image_proc's name for it, such as `image_rect_color`."""
    return bool(re.search(r"(?<![a-z])rect(?:ified)?(?![a-z])", image_topic))


def convert_pose_to_matrix(pose: Any) -> np.ndarray | None:
    """Convert a `geometry_msgs/Pose` to a 4×4 matrix, or to None if it is invalid."""
    p, q = pose.position, pose.orientation
    values = np.array([p.x, p.y, p.z, q.x, q.y, q.z, q.w], float)
    if not (np.abs(values) < 1e12).all() or np.linalg.norm(values[3:]) < 1e-6:
        return None
    return make_transform_from_quaternion(values[:3], values[3:])
