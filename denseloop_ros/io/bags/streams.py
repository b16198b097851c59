"""Classifies a bag's image topics by content, and selects one transport for each."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from denseloop_ros.errors import BadFrame
from denseloop_ros.io.bags.reader import BagReader
from denseloop_ros.io.images.messages import decode_depth, decode_image, get_source_encoding
from denseloop_ros.io.messages import transports
from denseloop_ros.io.messages.fields import get_header
from denseloop_ros.io.video.decoder import is_video

_MIN_MESSAGE_FRACTION = 0.98  # Recorders subscribe to transports at different times.


@dataclass(frozen=True)
class Stream:
    topic: str
    optical_frame: str
    kind: Literal["camera", "depth", "infrared"]  # Infrared has depth's encodings.
    may_be_camera: bool  # Whether `--topic` may select it.


def find_streams(bag: BagReader) -> dict[str, Stream]:
    """Return the image streams by base topic, which has no transport suffix."""
    grouped: dict[str, dict[str, Any]] = defaultdict(dict)
    for topic in bag.find_topics(*transports.IMAGE_TYPES):
        grouped[transports.get_base_topic(topic)][topic] = bag.read_first_message(topic)
    return {
        base_topic: _classify_stream(bag, base_topic, first_messages)
        for base_topic, first_messages in grouped.items()
    }


def _classify_stream(bag: BagReader, base_topic: str, first_messages: dict[str, Any]) -> Stream:
    readable = [first for first in first_messages.values() if first is not None]
    optical_frame = next(filter(None, (get_header(first).frame_id for first in readable)), "")
    encodings, has_depth_name = (
        set(map(get_source_encoding, readable)),
        transports.is_depth_topic(base_topic),
    )
    if "32fc1" in encodings or (has_depth_name and encodings & {"16uc1", "mono16"}):
        return Stream(
            _select_depth_transport(bag, base_topic, first_messages), optical_frame, "depth", False
        )
    if "16uc1" in encodings and not transports.is_infrared_topic(base_topic):
        return Stream(
            _select_depth_transport(bag, base_topic, first_messages), optical_frame, "depth", True
        )
    topic = _select_transport(
        bag, base_topic, first_messages, transports.CAMERA_TRANSPORTS, _decode_camera
    )
    return Stream(topic, optical_frame, "infrared" if "16uc1" in encodings else "camera", True)


def _select_depth_transport(bag: BagReader, base_topic: str, first_messages: dict[str, Any]) -> str:
    return _select_transport(
        bag, base_topic, first_messages, transports.DEPTH_TRANSPORTS, decode_depth
    )


def _decode_camera(message: Any) -> None:
    if not is_video(message):  # A single packet may not decode to an image.
        decode_image(message, infrared=True)


def _select_transport(
    bag: BagReader,
    base_topic: str,
    first_messages: dict[str, Any],
    suffixes: tuple[str, ...],
    decode: Callable[[Any], Any],
) -> str:
    """Return the first topic, ordered by `suffixes`, that decodes and has nearly all frames."""
    topics = [
        base_topic + suffix for suffix in suffixes if base_topic + suffix in first_messages
    ] or list(first_messages)
    if len(topics) > 1:
        topics = [topic for topic in topics if _can_decode(first_messages[topic], decode)] or topics
    max_count = max(bag.topics[topic].count for topic in topics)
    return next(
        topic for topic in topics if bag.topics[topic].count >= _MIN_MESSAGE_FRACTION * max_count
    )


def _can_decode(message: Any, decode: Callable[[Any], Any]) -> bool:
    if message is None:
        return False
    try:
        decode(message)
    except BadFrame:
        return False
    return True
