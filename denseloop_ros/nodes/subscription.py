"""A subscription that adapts to its publishers' message type, transport and QoS."""

import logging
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from rclpy.exceptions import NameValidationException
from rclpy.expand_topic_name import expand_topic_name
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo

from denseloop_ros.errors import DenseLoopError

try:
    from rclpy.event_handler import SubscriptionEventCallbacks
except ImportError:  # Humble
    from rclpy.qos_event import SubscriptionEventCallbacks

logger = logging.getLogger(__name__)


def make_latched_qos(depth: int = 1) -> QoSProfile:
    """Return a transient-local profile: late subscribers get the last `depth` messages."""
    return QoSProfile(depth=depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def get_type_name(message_type: type) -> str:
    return f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"


def resolve_topic(node: Node, setting_name: str, topic: str) -> str:
    """Return the fully qualified, remapped name of `topic`. An error names `setting_name`."""
    try:
        return node.resolve_topic_name(
            expand_topic_name(topic, node.get_name(), node.get_namespace())
        )
    except (NameValidationException, ValueError, RuntimeError):
        raise DenseLoopError(f"setting {setting_name!r}: {topic!r} is not a topic name") from None


class _Endpoint(NamedTuple):
    topic: str
    message_type: type
    reliable: bool
    latched: bool = False


class MatchedSubscription:
    """Subscribes to `topic` or to one of its transports. Call `refresh_subscription` periodically.

    `message_types` are the types that `callback` accepts on `topic`. `transports` maps each topic
    suffix that may carry the same data to its types, in order of preference. `qos` is "auto",
    "reliable" or "best_effort", and `depth` is the history depth.
    """

    def __init__(
        self,
        node: Node,
        topic: str,
        message_types: Sequence[type],
        callback: Callable[[Any], None],
        qos: str,
        depth: int,
        transports: Mapping[str, Sequence[type]] | None = None,
    ) -> None:
        self._node, self._callback, self._qos, self._depth = node, callback, qos, depth
        self.topic = topic
        self.lost_count = 0  # Messages that were sent but never received.
        self._types_by_topic = {
            topic + suffix: each
            for suffix, each in {"": message_types, **(transports or {})}.items()
        }
        self._subscriptions: dict[_Endpoint, Any] = {}
        self._active_endpoint: _Endpoint | None = None
        self.refresh_subscription()

    def refresh_subscription(self) -> None:
        # Until a publisher is discovered, subscribe with the most likely type, so that the first
        # frames of a bag are not missed. A discovery server also reports only the topics that have
        # a local endpoint.
        required, active = [], None
        for topic, message_types in self._types_by_topic.items():
            if not message_types:  # The message package is not installed.
                continue
            active = self._find_endpoint(topic)
            existing = (endpoint for endpoint in self._subscriptions if endpoint.topic == topic)
            required.append(
                active
                or next(existing, _Endpoint(topic, message_types[0], self._qos != "best_effort"))
            )
            if active:
                break
        for endpoint in self._subscriptions.keys() - set(required):
            self._node.destroy_subscription(self._subscriptions.pop(endpoint))
        for endpoint in set(required) - self._subscriptions.keys():
            self._subscriptions[endpoint] = self._create_subscription(endpoint)
        if active and active != self._active_endpoint:
            self._active_endpoint, reliability = (
                active,
                "reliable" if active.reliable else "best effort",
            )
            logger.info(
                "Reading %s as %s, %s.", active.topic, active.message_type.__name__, reliability
            )

    def close(self) -> None:
        self._types_by_topic = {}
        self.refresh_subscription()

    def describe_silence(self) -> str:
        """Return the likely reason why no messages arrive."""
        publishers = [
            each
            for topic in self._types_by_topic
            for each in self._node.get_publishers_info_by_topic(topic)
        ]
        if not publishers:
            return "nobody publishes it"
        if not any(map(self._find_endpoint, self._types_by_topic)):
            message_type = publishers[0].topic_type
            package = message_type.partition("/")[0]
            return f"it is a {message_type}" + (
                "" if find_spec(package) else f", so install {package}"
            )
        if self._qos == "reliable" and not all(map(_is_reliable, publishers)):
            return "it is published best effort, but 'qos' is reliable"
        return "its publisher is idle, or its messages are lost"

    def _find_endpoint(self, topic: str) -> _Endpoint | None:
        message_types = {
            get_type_name(message_type): message_type
            for message_type in self._types_by_topic[topic]
        }
        publishers = self._node.get_publishers_info_by_topic(topic)
        if not (publishers := [each for each in publishers if each.topic_type in message_types]):
            return None
        message_type = message_types[publishers[0].topic_type]
        auto_reliable = self._qos == "auto" and all(map(_is_reliable, publishers))
        # A calibration may be published only once, whereas an old image is useless.
        latched = message_type is CameraInfo and all(map(_is_latched, publishers))
        return _Endpoint(topic, message_type, auto_reliable or self._qos == "reliable", latched)

    def _create_subscription(self, endpoint: _Endpoint) -> Any:
        def on_message(message: Any) -> None:
            if endpoint != self._active_endpoint:
                self.refresh_subscription()
            if self._active_endpoint is None or endpoint.topic == self._active_endpoint.topic:
                self._callback(message)

        def on_message_lost(event: Any) -> None:
            self.lost_count += event.total_count_change

        profile = (
            make_latched_qos(self._depth) if endpoint.latched else QoSProfile(depth=self._depth)
        )
        if not endpoint.reliable:
            profile.reliability = ReliabilityPolicy.BEST_EFFORT
        events = SubscriptionEventCallbacks(
            incompatible_qos=lambda _: self.refresh_subscription(), message_lost=on_message_lost
        )
        return self._node.create_subscription(
            endpoint.message_type, endpoint.topic, on_message, profile, event_callbacks=events
        )


def _is_reliable(publisher: Any) -> bool:
    return publisher.qos_profile.reliability == ReliabilityPolicy.RELIABLE


def _is_latched(publisher: Any) -> bool:
    return publisher.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL
