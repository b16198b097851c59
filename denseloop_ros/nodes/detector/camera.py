"""Subscribes to one camera's topics.

The callbacks count, synchronize and enqueue frames, and the worker decodes them. Video is decoded
in the callback, because each of its frames depends on the previous ones.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.node import Node
from sensor_msgs.msg import CameraInfo

from denseloop_ros.io.messages.camera_info import parse_camera_info
from denseloop_ros.io.messages.fields import get_info_topic, is_rectified
from denseloop_ros.io.messages.synchronizer import FrameSynchronizer, PendingFrame
from denseloop_ros.io.messages.transports import is_depth_topic
from denseloop_ros.io.video.decoder import VideoDecoder
from denseloop_ros.msg import Keyframe
from denseloop_ros.nodes.detector.transports import MessageTypes, list_message_types
from denseloop_ros.nodes.subscription import MatchedSubscription, resolve_topic
from denseloop_ros.runtime.frame_queue import FrameQueue, QueuedFrame
from denseloop_ros.runtime.settings import NodeSettings


class CameraInput:
    def __init__(
        self,
        node: Node,
        settings: NodeSettings,
        index: int,
        frame_queue: FrameQueue,
        logged_odometry_causes: set[str],
    ) -> None:
        """The cameras share `logged_odometry_causes`, so that each fault is logged once."""
        self._logged_odometry_causes = logged_odometry_causes
        self._settings, self._frame_queue = settings, frame_queue
        self.topic = self._resolve_image_topic(node, index)
        self.name = self.topic if len(settings.image) > 1 else ""
        self.last_received_at: float | None = None
        self._infos: dict[str, CameraInfo] = {}
        self._auxiliary_topics = self._resolve_auxiliary_topics(node, index)
        self._video_decoders = {"image": VideoDecoder(), "right": VideoDecoder()}
        self.restart_session()

        def create_subscription(kind: str, topic: str, callback: Callable) -> MatchedSubscription:
            message_types, transports = self._list_message_types(kind, topic)
            # The history only has to cover a short stall of the executor.
            history_depth = 200 if frame_queue.lossless else 10
            return MatchedSubscription(
                node, topic, message_types, callback, settings.qos, history_depth, transports
            )

        auxiliary_subscriptions = {
            kind: create_subscription(kind, topic, partial(self.add_auxiliary_message, kind))
            for kind, topic in self._auxiliary_topics.items()
        }
        self.image_subscription = create_subscription("image", self.topic, self._on_message)
        self.subscriptions = [*auxiliary_subscriptions.values(), self.image_subscription]
        self.pixel_subscriptions = [
            self.image_subscription,
            *(auxiliary_subscriptions[k] for k in auxiliary_subscriptions if "info" not in k),
        ]

    @property
    def odometry_problem(self) -> str:
        return self._synchronizer.odometry_monitor.problem

    def restart_session(self) -> None:
        """Restart the frame ids at 0."""
        kinds = [*self._auxiliary_topics, *(["odometry"] if self._settings.odometry else [])]
        if "depth_info" in kinds:  # Registered depth often has none, so frames do not wait for it.
            kinds.remove("depth_info")
        if set(kinds) - {"odometry"} == {"info"} and not self._settings.camera_info:
            # A monocular camera often has no CameraInfo, so frames do not wait for it.
            kinds.remove("info")
        tolerance_s = self._settings.sync_tolerance
        self._synchronizer = FrameSynchronizer(
            self.name, tolerance_s, kinds, is_rectified(self.topic), not is_depth_topic(self.topic)
        )
        self._synchronizer.odometry_monitor.logged_causes = self._logged_odometry_causes
        for kind, info in self._infos.items():
            self._synchronizer.add_auxiliary_message(kind, info)

    def add_auxiliary_message(self, kind: str, message: Any) -> None:
        if "info" in kind:
            self._infos[kind] = message
        for each in (
            self._video_decoders[kind].decode_message(message) if kind == "right" else [message]
        ):
            self._synchronizer.add_auxiliary_message(kind, each)
        self._frame_queue.notify_worker()

    def flush_decoders(self) -> None:
        """Enqueue the frames that the video decoders still buffer."""
        for image in self._video_decoders["right"].flush_frames():
            self._synchronizer.add_auxiliary_message("right", image)
        self._enqueue_images(self._video_decoders["image"].flush_frames())

    def _resolve_image_topic(self, node: Node, index: int) -> str:
        return resolve_topic(node, "image", self._settings.image[index])

    def _list_message_types(
        self, kind: str, topic: str
    ) -> tuple[MessageTypes, dict[str, MessageTypes]]:
        if "info" in kind:
            return (CameraInfo,), {}
        return list_message_types(topic, is_depth=kind == "depth")

    def _resolve_auxiliary_topics(self, node: Node, index: int) -> dict[str, str]:
        def resolve_setting(setting: str) -> str:
            topics = getattr(self._settings, setting)
            return resolve_topic(node, setting, topics[index]) if topics and topics[index] else ""

        depth, right = resolve_setting("depth"), resolve_setting("right")
        needs_pose = self._settings.odometry or self._settings.map
        needs_calibration = depth or right or (needs_pose and not self._settings.keyframes)
        topics = {
            "depth": depth,
            "right": right,
            "info": resolve_setting("camera_info")
            or (needs_calibration and get_info_topic(self.topic)),
            "right_info": right and (resolve_setting("right_camera_info") or get_info_topic(right)),
        }
        if depth and get_info_topic(depth) not in (topics["info"], get_info_topic(self.topic)):
            topics["depth_info"] = get_info_topic(depth)
        return {kind: topic for kind, topic in topics.items() if topic}

    def _receive_frame(self, message: Any) -> PendingFrame:
        return self._synchronizer.receive_image(message)

    def _on_message(self, message: Any) -> None:
        self.last_received_at = time.monotonic()
        self._enqueue_images(self._video_decoders["image"].decode_message(message))

    def _enqueue_images(self, images: list[Any]) -> None:
        for image in images:
            self._frame_queue.put_frame(
                QueuedFrame(self._synchronizer, self._receive_frame(image), time.monotonic())
            )


class KeyframeInput(CameraInput):
    """A SLAM system's `Keyframe` messages, which carry their own ids, depth and calibration."""

    def restart_session(self) -> None:
        super().restart_session()
        self._last_id: int | None = None
        self._restart_count = 0

    def _resolve_image_topic(self, node: Node, index: int) -> str:
        return resolve_topic(node, "keyframes", self._settings.keyframes)

    def _list_message_types(
        self, kind: str, topic: str
    ) -> tuple[MessageTypes, dict[str, MessageTypes]]:
        return (Keyframe,), {}

    def _receive_frame(self, message: Keyframe) -> PendingFrame:
        pending = self._synchronizer.receive_image(message.image)
        if self._last_id is not None and message.id < self._last_id:
            self._restart_count += 1  # The sender reuses its ids, so they need a new session.
        pending.id = self._last_id = message.id
        pending.session += self._restart_count
        for kind in ("depth", "right"):
            if (auxiliary_image := getattr(message, kind)).width:
                pending.auxiliary_messages[kind] = auxiliary_image
        right_info = message.right_camera_info if message.right.width else None
        pending.calibration = parse_camera_info(message.camera_info, right_info)
        return pending
