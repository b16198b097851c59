"""Publishes frames on ROS 2 topics, as a camera would."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import rclpy
from rclpy.duration import Duration
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.publisher import Publisher
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image
from std_msgs.msg import UInt64

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Frame
from denseloop_ros.io.source import DamagedFrame, Recording
from denseloop_ros.nodes import convert
from denseloop_ros.nodes.replay_motion import MotionReplay, sanitize_camera_name
from denseloop_ros.nodes.shared_memory import select_fastdds_profile
from denseloop_ros.nodes.subscription import make_latched_qos, resolve_topic

logger = logging.getLogger(__name__)

DETECTOR_TIMEOUT_S = 60.0  # For a detector node to appear or to finish a frame.
_MATCH_DELAY_S = 0.3  # A subscriber sees a match slightly later than its publisher.
_POSES_PER_BURST, _BURST_PAUSE_S = 20, 0.02  # A higher rate would overflow a subscriber's queue.


@contextmanager
def open_spinning_node(name: str) -> Iterator[Node]:
    """Yield a node called `name`, whose callbacks run on a background thread."""
    select_fastdds_profile()
    rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
    node, executor, closing = Node(name), SingleThreadedExecutor(), threading.Event()
    executor.add_node(node)

    def spin_executor() -> None:
        while not closing.is_set():
            executor.spin_once(timeout_sec=0.5)

    thread = threading.Thread(target=spin_executor, daemon=True)
    thread.start()
    try:
        yield node
    finally:
        closing.set()
        executor.wake()
        thread.join()
        node.destroy_node()
        rclpy.shutdown()


class DetectorProgress:
    """Tracks `frames_done` of the detector node that subscribes to `topic`."""

    def __init__(self, node: Node, topic: str) -> None:
        self._done_count: int | None = None
        self._condition = threading.Condition()
        logger.info("Waiting for a detector node on %s.", topic)
        self._node, self._counter_topic = node, ""
        self._subscribed_topics: set[str] = set()
        if not _wait_until(lambda: self._find_counter_topic(topic), DETECTOR_TIMEOUT_S):
            raise DenseLoopError(f"no detector node reads {topic}: start one, or give a rate")
        self.sent_count = self._wait_for_count(0)

    def wait_for_frames(self, max_pending: int = 0) -> None:
        """Block until at most `max_pending` of the sent frames are unfinished."""
        self._wait_for_count(self.sent_count - max_pending)

    def _wait_for_count(self, count: int) -> int:
        deadline = time.monotonic() + DETECTOR_TIMEOUT_S
        with self._condition:
            while self._done_count is None or self._done_count < count:
                if not self._condition.wait(1) and (
                    time.monotonic() > deadline or not self._is_detector_alive()
                ):
                    raise DenseLoopError("the detector node has stopped taking frames")
            return self._done_count

    def _on_count(self, counter_topic: str, message: UInt64) -> None:
        with self._condition:
            self._counter_topic = self._counter_topic or counter_topic
            if counter_topic == self._counter_topic:
                self._done_count = message.data
                self._condition.notify()

    def _is_detector_alive(self) -> bool:
        return bool(self._node.count_publishers(self._counter_topic))

    def _find_counter_topic(self, topic: str) -> bool:
        """Subscribe to `frames_done` of each node on `topic`. Returns whether one has published.

        The topic list cannot be searched instead: a discovery server reports only the topics that
        have a local endpoint.
        """
        for subscriber in self._node.get_subscriptions_info_by_topic(topic):
            counter_topic = (
                f"{subscriber.node_namespace.rstrip('/')}/{subscriber.node_name}/frames_done"
            )
            # A node's name may be discovered after its subscription.
            if counter_topic not in self._subscribed_topics and "_UNKNOWN_" not in counter_topic:
                self._subscribed_topics.add(counter_topic)
                on_count = partial(self._on_count, counter_topic)
                self._node.create_subscription(UInt64, counter_topic, on_count, make_latched_qos())
        return bool(self._counter_topic)


class Player:
    """Publishes frames under `namespace`. `node` must be spinning on another thread.

    With `recording`, the frames' source, all its odometry and static transforms are published too.
    """

    def __init__(
        self, node: Node, namespace: str = "camera", recording: Recording | None = None
    ) -> None:
        self._recording = recording
        self._motion: MotionReplay | None = None
        self._node = node
        self._namespace = resolve_topic(node, "namespace", namespace)
        self._publishers: dict[str, Publisher] = {}
        self._last_stamps_ns: dict[str, int] = {}
        self._progress: DetectorProgress | None = None

    def play_frames(self, frames: Iterable[Frame | DamagedFrame], rate_hz: float = 0.0) -> int:
        """Publish `frames` and return their count. At `rate_hz` 0, a detector node paces them."""
        count = 0
        next_publish_at: dict[str, float] = {}
        period_s = 1 / rate_hz if rate_hz else 0.1
        for count, frame in enumerate(frames, 1):  # noqa: B007
            messages = self._make_messages(frame, period_s)
            image_topic = list(messages)[-1]
            poses = self._take_poses_before(frame)
            self._advertise_topics(
                ({"odom": poses[0]} if poses else {}) | messages, image_topic, rate_hz
            )
            self._publish_poses(poses)
            if rate_hz:
                publish_at = next_publish_at.get(frame.camera, 0.0)
                time.sleep(max(0.0, publish_at - time.monotonic()))
                next_publish_at[frame.camera] = (
                    max(publish_at, time.monotonic() - period_s / 2) + period_s
                )
            elif self._progress and self._publishers[image_topic].get_subscription_count():
                self._progress.wait_for_frames(max_pending=len(self._last_stamps_ns) - 1)
                self._progress.sent_count += 1
            for topic, message in messages.items():
                self._publishers[topic].publish(message)
        if self._motion and "odom" in self._publishers:
            self._publish_poses(self._motion.take_remaining_poses())
        if self._progress and not rate_hz:
            self._progress.wait_for_frames()
        for publisher in self._publishers.values():
            publisher.wait_for_all_acked(Duration(seconds=5 if rate_hz else 0))
        return count

    def _take_poses_before(self, frame: Frame | DamagedFrame) -> list[Any]:
        if isinstance(frame, DamagedFrame):
            return []
        if not self._recording:
            if frame.odometry is None or frame.camera != next(iter(self._last_stamps_ns)):
                return []
            return [
                convert.make_odometry_message(frame.odometry, self._last_stamps_ns[frame.camera])
            ]
        if not self._motion:
            self._motion = MotionReplay(self._recording, frame)
            self._motion.publish_static_transforms(self._node)
        return list(self._motion.take_poses_until(frame))

    def _publish_poses(self, poses: Iterable[Any]) -> None:
        for count, message in enumerate(poses, 1):
            self._publishers["odom"].publish(message)
            if count % _POSES_PER_BURST == 0:
                time.sleep(_BURST_PAUSE_S)

    def _make_messages(self, frame: Frame | DamagedFrame, period_s: float) -> dict[str, Any]:
        """Return the messages by topic. The image is last, so that the others arrive first."""
        name = sanitize_camera_name(frame.camera)
        prefix = f"{self._namespace}/{name}".rstrip("/")
        if isinstance(frame, DamagedFrame):
            # The node refuses an empty image too, so the following frame ids are unchanged.
            logger.warning("Frame %d is damaged: %s", frame.id, frame.error)
            self._last_stamps_ns[frame.camera] = self._last_stamps_ns.get(frame.camera, -1) + 1
            return {
                f"{prefix}/image_raw": Image(
                    header=convert.make_header(self._last_stamps_ns[frame.camera])
                )
            }

        stamp_ns = self._last_stamps_ns[frame.camera] = frame.stamp_ns or round(
            (frame.id or 0) * period_s * 1e9
        )
        header = convert.make_header(stamp_ns, frame.optical_frame or name or "camera")
        messages: dict[str, Any] = {}
        if calibration := frame.calibration:
            messages[f"{prefix}/camera_info"] = convert.make_camera_info_message(
                calibration, header
            )
        if frame.depth is not None:
            messages[f"{prefix}/depth"] = convert.make_image_message(frame.depth, header)
        if frame.right is not None and calibration:
            right_info = convert.make_camera_info_message(calibration, header, is_right=True)
            messages[f"{prefix}/right/camera_info"] = right_info
            messages[f"{prefix}/right/image_raw"] = convert.make_image_message(frame.right, header)
        return messages | {f"{prefix}/image_raw": convert.make_image_message(frame.image, header)}

    def _advertise_topics(self, messages: dict[str, Any], image_topic: str, rate_hz: float) -> None:
        new_publishers = {
            topic: self._node.create_publisher(type(message), topic, 100)
            for topic, message in messages.items()
            if topic not in self._publishers
        }
        if not new_publishers and (rate_hz or self._progress):
            return
        is_first_call = not self._publishers
        self._publishers |= new_publishers
        logger.info(
            "Publishing %s.", ", ".join(each.topic_name for each in new_publishers.values())
        )
        if not rate_hz and not self._progress:
            self._progress = DetectorProgress(self._node, image_topic)
        # This node has just started, and has not discovered any subscriber yet.
        elif is_first_call:
            _wait_until(new_publishers[image_topic].get_subscription_count, 5.0)
        _wait_until(
            lambda: all(map(self._has_matched_all_subscribers, new_publishers.values())), 5.0
        )
        time.sleep(_MATCH_DELAY_S)

    def _has_matched_all_subscribers(self, publisher: Publisher) -> bool:
        subscriber_count = self._node.count_subscribers(publisher.topic_name)
        return publisher.get_subscription_count() >= subscriber_count


def _wait_until(condition: Callable[[], Any], timeout_s: float) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value
