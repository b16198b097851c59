"""Subscribes to odometry: a topic of any stamped pose type, or one transform on TF."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped, TransformStamped
from nav_msgs.msg import Odometry
from rclpy.node import Node
from tf2_msgs.msg import TFMessage

from denseloop_ros.io.messages.poses import (
    TF_TYPE,
    FramePair,
    find_odometry_pairs,
    get_frame_pair,
    split_topic,
)
from denseloop_ros.io.messages.tf import TfOdometry
from denseloop_ros.nodes.subscription import (
    MatchedSubscription,
    get_type_name,
    make_latched_qos,
    resolve_topic,
)

_POSE_TYPES = (Odometry, PoseStamped, PoseWithCovarianceStamped, TransformStamped)
_TF_DISCOVERY_TIME_S = 1.0  # How long TF is recorded before a frame pair is selected.
_MAX_BUFFERED_TRANSFORMS = 10_000  # During that time.
_MAX_LISTED_NAMES = 12


class OdometryInput:
    """Calls `callback` with each stamped pose on `name`, a topic or `/tf:odom.base_link`."""

    def __init__(self, node: Node, name: str, callback: Callable[[Any], None]) -> None:
        self._node, self._callback = node, callback
        topic, self._frame_pair = split_topic(name)
        self.topic = resolve_topic(node, "odometry", topic)
        self.has_received = False
        self._seen_pairs: set[FramePair] = set()
        self._buffered_transforms: deque[Any] = deque(maxlen=_MAX_BUFFERED_TRANSFORMS)
        self._select_at: float | None = None
        self._tf_odometry: TfOdometry | None = None
        is_tf = self._frame_pair or self.topic.endswith("/tf")
        message_types = [TFMessage] if is_tf else [*_POSE_TYPES, TFMessage]
        self._subscription = MatchedSubscription(
            node, self.topic, message_types, self._on_message, "auto", 1000
        )
        if self._frame_pair:
            self._follow_frames(self._frame_pair)

    def refresh_subscription(self) -> None:
        self._subscription.refresh_subscription()
        self._select_frame_pair()

    @property
    def problem(self) -> str:
        """Why no odometry has arrived, with the alternatives. Empty after the first pose."""
        if self.has_received:
            return ""
        if not self._seen_pairs:
            other_topics = ", ".join(self._list_pose_topics()[:_MAX_LISTED_NAMES])
            advice = f". Set 'odometry' to one of {other_topics}" if other_topics else ""
            return f"No odometry on {self.topic}: {self._subscription.describe_silence()}{advice}"
        pairs = find_odometry_pairs(self._seen_pairs) or sorted(self._seen_pairs)
        names = ", ".join(f"{self.topic}:{pair}" for pair in pairs[:_MAX_LISTED_NAMES])
        cause = (
            f"it has no link {self._frame_pair}" if self._frame_pair else "its link is not clear"
        )
        return f"No odometry on {self.topic}: {cause}. Set 'odometry' to one of {names}"

    def _on_message(self, message: Any) -> None:
        if not isinstance(message, TFMessage):
            self._forward_pose(message)
            return
        if self._tf_odometry:
            for transform in self._tf_odometry.add_message(message):
                self._forward_pose(transform)
        if not (self._tf_odometry and self.has_received):
            self._seen_pairs.update(map(get_frame_pair, message.transforms))
        if not self._tf_odometry:
            self._buffered_transforms += message.transforms
            self._select_frame_pair()

    def _select_frame_pair(self) -> None:
        if self._frame_pair or not (candidates := find_odometry_pairs(self._seen_pairs)):
            return
        self._select_at = self._select_at or time.monotonic() + _TF_DISCOVERY_TIME_S
        if len(candidates) == 1 and time.monotonic() > self._select_at:
            self._follow_frames(candidates[0])
            while self._buffered_transforms:
                self._on_message(TFMessage(transforms=[self._buffered_transforms.popleft()]))

    def _follow_frames(self, frame_pair: FramePair) -> None:
        self._tf_odometry = tf_odometry = TfOdometry(frame_pair)
        self._frame_pair = tf_odometry.frame_pair

        def on_static(message: Any) -> None:
            tf_odometry.add_message(message, is_static=True)

        static_topic = f"{self.topic}_static"
        self._node.create_subscription(TFMessage, static_topic, on_static, make_latched_qos(100))

    def _forward_pose(self, message: Any) -> None:
        self.has_received = True
        self._callback(message)

    def _list_pose_topics(self) -> list[str]:
        pose_type_names = {TF_TYPE, *map(get_type_name, _POSE_TYPES)}
        return [
            topic
            for topic, types in self._node.get_topic_names_and_types()
            if pose_type_names & set(types)
            and not topic.endswith(
                ("/tf_static", "/map_to_odom", "/corrected_odometry", "/initialpose")
            )
            and topic != self.topic
            and self._node.count_publishers(topic)
        ]
