"""Selects a bag's cameras, and finds the auxiliary topics of each."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.bags.reader import BagReader
from denseloop_ros.io.bags.streams import Stream, find_streams
from denseloop_ros.io.messages.camera_info import get_array_field, parse_camera_info
from denseloop_ros.io.messages.fields import get_info_topic, is_rectified
from denseloop_ros.io.messages.transports import (
    IMAGE_TYPES,
    get_base_topic,
    is_depth_topic,
    may_hold_depth,
)

logger = logging.getLogger(__name__)

_CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"


@dataclass(frozen=True)
class CameraTopics:
    image: str
    optical_frame: str
    auxiliary_topics: dict[str, str]  # By the message kinds of `FrameSynchronizer`.


def select_camera_topics(
    bag: BagReader, requested: Sequence[str], overrides: Mapping[str, str], calibrated: bool
) -> list[CameraTopics]:
    """Select the `requested` cameras, or the only one, each with its auxiliary topics.

    `overrides` maps a message kind to a topic or "none". Other kinds are detected if they are
    unambiguous. `calibrated` says that the calibration comes from a file.
    """
    streams = find_streams(bag)
    depths = [stream for stream in streams.values() if stream.kind == "depth"]
    cameras = [stream.topic for stream in streams.values() if stream.kind == "camera"]
    selected = list(
        dict.fromkeys(_find_camera(bag, topic, streams, cameras) for topic in requested)
    )
    infrared = [stream.topic for stream in streams.values() if stream.kind == "infrared"]
    selected = selected or [_require_single_camera(bag, cameras or infrared)]
    named = {kind: topic for kind, topic in overrides.items() if topic.lower() != "none"}
    if len(selected) > 1 and named:
        raise DenseLoopError("with several cameras, their depth and calibration cannot be named")

    result = []
    for image in selected:
        frame = streams[get_base_topic(image)].optical_frame
        found = {
            "info": _find_info_topic(bag, image)
            or _get_single_topic(bag.find_topics(_CAMERA_INFO_TYPE) if len(cameras) <= 1 else []),
            "depth": _find_depth_topic(bag, [d for d in depths if d.topic != image], frame),
            "right": _find_right_topic(bag, image, cameras),
        }
        auxiliary_topics = {
            kind: topic for kind, topic in found.items() if topic and kind not in overrides
        }
        for kind, topic in named.items():
            auxiliary_topics[kind] = _resolve_topic(bag, topic, None if kind == "info" else streams)
        result.append(
            CameraTopics(image, frame, _finalize_topics(bag, auxiliary_topics, named, calibrated))
        )
        others = [stream for stream in depths if stream.topic != image]
        if others and not {"depth", "right"} & (auxiliary_topics.keys() | overrides.keys()):
            names = ", ".join(stream.topic for stream in others)
            logger.info(
                "None of %s is clearly depth that is registered to %s. Choose with --depth-topic.",
                names,
                image,
            )
    return result


def _finalize_topics(
    bag: BagReader,
    auxiliary_topics: dict[str, str],
    named: Mapping[str, str],
    calibrated: bool,
) -> dict[str, str]:
    """Add the auxiliary images' `CameraInfo`, and drop the topics that would never be used."""
    if "depth" in auxiliary_topics and "right" in auxiliary_topics:
        del auxiliary_topics["depth" if "right" in named and "depth" not in named else "right"]
    if "right" in auxiliary_topics:
        if not (right_info := _find_info_topic(bag, auxiliary_topics["right"])):
            raise DenseLoopError(
                f"{bag.name} has no camera_info topic beside {auxiliary_topics['right']}"
            )
        auxiliary_topics["right_info"] = right_info
    if "depth" in auxiliary_topics:
        info = auxiliary_topics.get("info")
        if depth_info := _find_depth_info_topic(bag, auxiliary_topics["depth"], info):
            auxiliary_topics["depth_info"] = depth_info
    if calibrated:
        auxiliary_topics.pop("info", None)
    elif "info" not in auxiliary_topics and auxiliary_topics:
        logger.warning(
            "Loops get no pose without a calibration. Give --info-topic or --calibration."
        )
        return {}
    return auxiliary_topics


def _resolve_topic(bag: BagReader, requested: str, streams: Mapping[str, Stream] | None) -> str:
    """Resolve `requested` to an image topic in `streams`, or without them to a `CameraInfo` topic.

    A base topic resolves to its preferred transport.
    """
    topics = (
        bag.find_topics(_CAMERA_INFO_TYPE) if streams is None else bag.find_topics(*IMAGE_TYPES)
    )
    known = {topic: topic for topic in topics}
    known |= {base: stream.topic for base, stream in (streams or {}).items()}
    for name, topic in known.items():
        if name.strip("/") == requested.strip("/"):
            return topic
    kind = "CameraInfo" if streams is None else "Image"
    raise DenseLoopError(
        f"{bag.name} has no {kind} messages on {requested}; "
        f"its {kind} topics are: {', '.join(topics) or 'none'}"
    )


def _find_camera(
    bag: BagReader, requested: str, streams: Mapping[str, Stream], cameras: list[str]
) -> str:
    topic = _resolve_topic(bag, requested, streams)
    if not streams[get_base_topic(topic)].may_be_camera:
        others = ", ".join(cameras) or "none"
        raise DenseLoopError(f"{topic} holds depth, not a camera's images; cameras: {others}")
    return topic


def _require_single_camera(bag: BagReader, cameras: list[str]) -> str:
    if not cameras:
        topics = ", ".join(sorted(bag.topics)[:20]) or "none"
        raise DenseLoopError(
            f"{bag.truncation_reason or bag.name}: no camera images; topics: {topics}"
        )
    if len(cameras) > 1:
        raise DenseLoopError(
            f"{bag.name} has several cameras; choose with --topic: {', '.join(cameras)}"
        )
    return cameras[0]


def _get_single_topic(topics: list[str]) -> str | None:
    return topics[0] if len(topics) == 1 else None


def _find_info_topic(bag: BagReader, image: str) -> str | None:
    sibling = get_info_topic(image)
    return next(
        (t for t in bag.find_topics(_CAMERA_INFO_TYPE) if t.lstrip("/") == sibling.lstrip("/")),
        None,
    )


def _find_depth_topic(bag: BagReader, depths: list[Stream], optical_frame: str) -> str | None:
    """Return the depth that is registered to `optical_frame`. Of several, the most complete."""
    topics = [depth.topic for depth in depths if depth.optical_frame == optical_frame]
    topics = [topic for topic in topics if may_hold_depth(topic)]
    topics = [topic for topic in topics if is_depth_topic(topic)] or topics
    return max(topics, key=lambda topic: bag.topics[topic].count, default=None)


def _find_depth_info_topic(bag: BagReader, depth: str, info: str | None) -> str | None:
    """Return the depth's `CameraInfo` topic, if its matrix differs from the one on `info`.

    Equal matrices mean aligned pixels, even if a calibration file then corrects the camera's.
    """
    topics = _find_info_topic(bag, depth), info
    infos = [topic and bag.read_first_message(topic) for topic in topics]
    if not all(infos):
        return None
    depth_matrix, camera_matrix = (get_array_field(message, "k") for message in infos)
    return None if np.array_equal(depth_matrix, camera_matrix) else topics[0]


def _find_right_topic(bag: BagReader, image: str, cameras: list[str]) -> str | None:
    """Return the right image's topic, if its name and calibration indicate a rectified pair."""
    right = image.replace("left", "right").replace("infra1", "infra2")
    infos = [
        topic and bag.read_first_message(topic)
        for topic in (_find_info_topic(bag, image), _find_info_topic(bag, right))
    ]
    if right == image or right not in cameras or not all(infos):
        return None
    raw = parse_camera_info(infos[0])
    if raw and (is_rectified(image) or not any(raw.distortion)):
        return right  # The synchronizer checks the baseline, and reports a fault in it.
    logger.info("%s is not used, since stereo needs a calibrated and rectified pair.", right)
    return None
