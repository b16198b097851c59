"""Finds and reads a bag's odometry."""

import logging
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.bags.reader import BagReader
from denseloop_ros.io.messages import poses
from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.poses import FramePair
from denseloop_ros.io.messages.tf import TfOdometry
from denseloop_ros.io.text.trajectory import OdometryTrajectory

logger = logging.getLogger(__name__)

_TF_SAMPLE_MESSAGES = 2000  # Odometry appears among these, and reading all of TF is slow.
_COMMAND_TOPIC = re.compile(r"goal|initial_?pose|setpoint|target|waypoint")  # Not measurements.


@dataclass(frozen=True)
class OdometryTopic:
    topic: str
    frame_pair: FramePair | None = None  # Set for a TF topic.

    def __str__(self) -> str:
        return f"{self.topic}:{self.frame_pair}" if self.frame_pair else self.topic


class PoseExtractor:
    """Turns the messages of `topics` into the stamped poses of `source`, for one pass."""

    def __init__(self, source: OdometryTopic) -> None:
        self._tf = TfOdometry(source.frame_pair) if source.frame_pair else None
        self.topics = [source.topic, f"{source.topic}_static"] if self._tf else [source.topic]

    def extract_poses(self, topic: str, message: Any) -> list[Any]:
        return self._tf.add_message(message, is_static_topic(topic)) if self._tf else [message]


def is_static_topic(topic: str) -> bool:
    return topic.endswith("_static")


def choose_odometry(
    bag: BagReader, requested: str | None
) -> tuple[OdometryTopic | None, list[str]]:
    """Return the odometry to read, or None and the candidates if the choice is ambiguous."""
    if requested is not None:
        return (None if requested.lower() == "none" else _resolve_topic(bag, requested)), []
    candidates = _list_candidates(bag)
    # By REP 105, poses in the odom frame are continuous, and those of a localizer jump.
    preferred = [
        source for source, pair in candidates.items() if poses.is_odometry_frame(pair.parent)
    ] or list(candidates)
    preferred = [
        source for source in preferred if bag.topics[source.topic].type == poses.ODOMETRY_TYPE
    ] or preferred
    if len(preferred) != 1:
        return None, list(map(str, candidates))
    if others := [str(source) for source in candidates if source != preferred[0]]:
        logger.info(
            "Using %s as odometry. --odometry also takes %s.", preferred[0], ", ".join(others)
        )
    return preferred[0], []


def read_pose_messages(bag: BagReader, source: OdometryTopic) -> Iterator[Any]:
    extractor = PoseExtractor(source)
    for topic, message in bag.read_messages(extractor.topics):
        if message is not None:
            yield from extractor.extract_poses(topic, message)


def read_odometry(bag: BagReader, source: OdometryTopic) -> OdometryTrajectory | None:
    """Return the valid poses of `source`, or None if it has none."""
    stamps_ns, numbers, frame_pair = array("q"), array("d"), FramePair("", "")
    for message in read_pose_messages(bag, source):
        if (pose := poses.extract_pose(message)) is not None:
            stamps_ns.append(get_stamp_ns(message))
            numbers.frombytes(pose.tobytes())
            frame_pair = poses.get_frame_pair(message)
    if not stamps_ns:
        return None
    matrices = np.frombuffer(numbers).reshape(-1, 4, 4)
    return OdometryTrajectory(
        np.frombuffer(stamps_ns, np.int64), matrices, frame_pair.parent or "odom", frame_pair.child
    )


def _list_candidates(bag: BagReader) -> dict[OdometryTopic, FramePair]:
    candidates = {}
    for topic in bag.find_topics(*poses.POSE_TYPES):
        if not _COMMAND_TOPIC.search(topic):
            first = bag.read_first_message(topic)
            pair = FramePair("", "") if first is None else poses.get_frame_pair(first)
            candidates[OdometryTopic(topic)] = pair
    # Most robots also publish their odometry on TF, which is not a second candidate.
    on_topics = set(map(poses.normalize_base_frame, candidates.values()))
    max_messages = _TF_SAMPLE_MESSAGES if candidates else None
    for topic in bag.find_topics(poses.TF_TYPE):
        if not is_static_topic(topic):
            for pair in poses.find_odometry_pairs(_read_frame_pairs(bag, topic, max_messages)):
                if poses.normalize_base_frame(pair) not in on_topics:
                    candidates[OdometryTopic(topic, pair)] = pair
    return candidates


def _read_frame_pairs(bag: BagReader, topic: str, max_messages: int | None) -> set[FramePair]:
    return {
        poses.get_frame_pair(transform)
        for _, message in islice(bag.read_messages([topic]), max_messages)
        for transform in (message.transforms if message else ())
    }


def _resolve_topic(bag: BagReader, requested: str) -> OdometryTopic:
    name, frame_pair = poses.split_topic(requested)
    topics = bag.find_topics(*poses.POSE_TYPES, poses.TF_TYPE)
    topic = next((topic for topic in topics if topic.strip("/") == name.strip("/")), None)
    if topic is None:
        available = ", ".join(map(str, _list_candidates(bag))) or "none"
        raise DenseLoopError(
            f"{requested} is neither a file nor a topic of poses in {bag.name}; "
            f"its odometry: {available}"
        )
    if bag.topics[topic].type != poses.TF_TYPE:
        return OdometryTopic(topic)
    if frame_pair:
        source = OdometryTopic(topic, TfOdometry(frame_pair).frame_pair)
        if next(read_pose_messages(bag, source), None) is not None:
            return source
    frame_pairs = _read_frame_pairs(bag, topic, None)
    candidates = poses.find_odometry_pairs(frame_pairs)
    if frame_pair is None and len(candidates) == 1:
        return OdometryTopic(topic, candidates[0])
    available = ", ".join(f"{topic}:{pair}" for pair in (candidates or sorted(frame_pairs))[:20])
    problem = f"has no transform {frame_pair}" if frame_pair else "has no unambiguous odometry"
    raise DenseLoopError(f"{topic} {problem}; choose with --odometry: {available}")
