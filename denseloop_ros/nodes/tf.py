"""Listens to TF for the cameras' extrinsics and for TF's own odometry."""

import threading
from functools import partial
from typing import Any

import numpy as np
from geometry_msgs.msg import TransformStamped
from rclpy.node import Node
from tf2_msgs.msg import TFMessage

from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.poses import (
    FramePair,
    StaticTransformTree,
    extract_pose,
    get_frame_pair,
)
from denseloop_ros.io.messages.tf import TfExtrinsics, TfOdometry
from denseloop_ros.nodes.subscription import MatchedSubscription, make_latched_qos
from denseloop_ros.runtime.odometry_history import OdometryHistory

_HISTORY_DEPTH = 1000


class TfListener:
    """In a namespace, `tf` and `tf_static` each replace the global topic once they have a message.

    Any thread may call `get_extrinsics`. Call `refresh_subscriptions` periodically.
    """

    def __init__(self, node: Node, base_frame: str = "", follows_odometry: bool = False) -> None:
        self.base_frame = base_frame  # Empty until the odometry names it.
        self.odometry = OdometryHistory()  # TF's own, once `follow_odometry` has named its frames.
        self._node, self._follows_odometry = node, follows_odometry
        self._lock = threading.Lock()
        self._static_transforms: dict[str, TransformStamped] = {}  # By child frame.
        self._frame_pair: FramePair | None = None
        self._camera_frames: set[str] = set()
        self._rebuild_trees()
        self.dynamic_topic = node.resolve_topic_name("tf")  # The one that the robot uses.
        # By topic, with the namespace's first.
        self._static_subscriptions = {
            topic: node.create_subscription(
                TFMessage, topic, partial(self._on_static, topic), make_latched_qos(100)
            )
            for topic in self._list_topics("tf_static")
        }
        self._dynamic_subscriptions = {
            topic: MatchedSubscription(
                node, topic, [TFMessage], partial(self._on_dynamic, topic), "auto", _HISTORY_DEPTH
            )
            for topic in self._list_topics("tf")
        }

    def get_extrinsics(self, camera_frame: str) -> np.ndarray | None:
        """Return `T_base_camera` for the images' `camera_frame`, or None if it is unknown."""
        with self._lock:
            self._camera_frames.add(camera_frame)
            return self._extrinsics.lookup_extrinsics(camera_frame, self.base_frame)

    def follow_odometry(self, odom_frame: str) -> None:
        """Collect the poses of the base frame in `odom_frame`."""
        if (pair := FramePair(odom_frame, self.base_frame or "base_link")) != self._frame_pair:
            self._frame_pair = pair
            self._restart_odometry()

    def refresh_subscriptions(self, camera_count: int = 1) -> None:
        """Leave `tf`, whose rate is costly in Python, once `tf_static` has all that is needed."""
        with self._lock:
            frames = list(self._camera_frames)
        tree = self._static_tree
        is_complete = len(frames) >= camera_count and all(
            (base := self.base_frame or tree.find_base_frame(frame)) is not None
            and tree.lookup_transform(base, frame) is not None
            for frame in frames
        )
        if is_complete and not self._follows_odometry:
            while self._dynamic_subscriptions:
                self._dynamic_subscriptions.popitem()[1].close()
        for subscription in self._dynamic_subscriptions.values():
            subscription.refresh_subscription()

    def _list_topics(self, name: str) -> list[str]:
        return list(dict.fromkeys(map(self._node.resolve_topic_name, (name, f"/{name}"))))

    def _on_static(self, topic: str, message: Any) -> None:
        topics = list(self._static_subscriptions)
        if topic not in topics:
            return
        if topic != topics[-1]:
            self._node.destroy_subscription(self._static_subscriptions.pop(topics[-1]))
            self._static_transforms.clear()
            self._rebuild_trees()
        self._static_transforms |= {get_frame_pair(each).child: each for each in message.transforms}
        self._static_tree.add_message(message)
        with self._lock:
            self._extrinsics.add_message(message, is_static=True)
        if self._tf_odometry:
            self._tf_odometry.add_message(message, is_static=True)

    def _on_dynamic(self, topic: str, message: Any) -> None:
        topics = list(self._dynamic_subscriptions)
        if topic not in topics:
            return
        if topic != topics[-1]:
            if all(self._is_map_transform(each) for each in message.transforms):
                return  # It may be this node's own, which does not show what the robot uses.
            self._dynamic_subscriptions.pop(topics[-1]).close()
            self._rebuild_trees()
        self.dynamic_topic = topic
        with self._lock:
            self._extrinsics.add_message(message)
        for transform in self._tf_odometry.add_message(message) if self._tf_odometry else ():
            if (pose := extract_pose(transform)) is not None:
                self.odometry.add_pose(get_stamp_ns(transform), pose)

    def _is_map_transform(self, transform: Any) -> bool:
        return bool(self._frame_pair and get_frame_pair(transform).child == self._frame_pair.parent)

    def _rebuild_trees(self) -> None:
        """Discard all but the static transforms."""
        static = TFMessage(transforms=list(self._static_transforms.values()))
        self._static_tree = StaticTransformTree()
        self._static_tree.add_message(static)
        with self._lock:
            self._extrinsics = TfExtrinsics()
            self._extrinsics.add_message(static, is_static=True)
        self._restart_odometry()

    def _restart_odometry(self) -> None:
        self.odometry = OdometryHistory()
        self._tf_odometry = TfOdometry(self._frame_pair) if self._frame_pair else None
        if self._tf_odometry:
            static = TFMessage(transforms=list(self._static_transforms.values()))
            self._tf_odometry.add_message(static, is_static=True)
