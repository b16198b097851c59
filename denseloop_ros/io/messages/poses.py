"""Poses and frame names in ROS messages, from rclpy or from a bag."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from denseloop_ros.io.messages.fields import convert_pose_to_matrix
from denseloop_ros.metric.rigid import compute_relative_transform

ODOMETRY_TYPE = "nav_msgs/msg/Odometry"
POSE_TYPES = (
    ODOMETRY_TYPE,
    "geometry_msgs/msg/PoseStamped",
    "geometry_msgs/msg/PoseWithCovarianceStamped",
    "geometry_msgs/msg/TransformStamped",
)
TF_TYPE = "tf2_msgs/msg/TFMessage"
_WORLD = re.compile(r"(^|[/_])(map|world|earth|utm|camera_init)$")
_ODOMETRY_FRAME = re.compile(r"(^|[/_])odom(etry)?(_combined|_frame)?$")
BASE_FRAMES = ("base_link", "base_footprint")


class FramePair(NamedTuple):
    """The two frames of a pose. A `PoseStamped` does not name its child."""

    parent: str
    child: str

    @property
    def reversed(self) -> "FramePair":
        return FramePair(self.child, self.parent)

    def __str__(self) -> str:
        return f"{self.parent}.{self.child}"


def split_topic(name: str) -> tuple[str, FramePair | None]:
    """`/tf:odom.base_link` names two frames on a TF topic, as it does for evo."""
    topic, _, frames = name.partition(":")
    parent, _, child = frames.partition(".")
    return topic, FramePair(parent.lstrip("/"), child.lstrip("/")) if frames else None


def get_frame_pair(message: Any) -> FramePair:
    child = getattr(message, "child_frame_id", "")
    return FramePair(message.header.frame_id.lstrip("/"), child.lstrip("/"))


def get_pose_fields(message: Any) -> Any:
    """Return the `position` and `orientation` in a message of any of `POSE_TYPES`."""
    if hasattr(message, "transform"):
        return _Pose(message.transform.translation, message.transform.rotation)
    return getattr(message.pose, "pose", message.pose)


def extract_pose(message: Any) -> np.ndarray | None:
    """Return the 4×4 pose in a message of any of `POSE_TYPES`, or None if it is invalid."""
    return convert_pose_to_matrix(get_pose_fields(message))


def find_odometry_pairs(links: Iterable[FramePair]) -> list[FramePair]:
    """Return the (odometry frame, base frame) pairs that the TF `links` may provide.

    Wheels, joints and `map` to `odom` are excluded. A link from the base to the odometry frame is
    returned reversed, for `TfOdometry` to invert. Of one robot's two base frames, one is returned.
    """
    links = sorted(set(links), reverse=True)  # So that base_link precedes base_footprint.
    forward = [link for link in links if not is_odometry_frame(link.child)]
    pairs = (
        [link for link in forward if is_odometry_frame(link.parent)]
        or [link.reversed for link in links if is_inverted_odometry(link)]
        or [
            link
            for link in forward
            if _WORLD.search(link.parent) or link.child.endswith(BASE_FRAMES)
        ]
    )
    unique: dict[FramePair, FramePair] = {}
    for pair in pairs:
        unique.setdefault(normalize_base_frame(pair), pair)
    return sorted(unique.values())


def normalize_base_frame(frame_pair: FramePair) -> FramePair:
    """Treat base_footprint as base_link, since both move with the robot."""
    return frame_pair._replace(child=frame_pair.child.replace("base_footprint", "base_link"))


def is_odometry_frame(frame: str) -> bool:
    return "odom" in frame.rpartition("/")[2].lower()


def is_inverted_odometry(link: FramePair) -> bool:
    """Whether `link` has the odometry frame as the child of the base, as Spot's driver can."""
    is_base = not (is_odometry_frame(link.parent) or _WORLD.search(link.parent))
    return is_base and bool(_ODOMETRY_FRAME.search(link.child))


class StaticTransformTree:
    """A forest of frames, with one 4×4 `T_parent_child` for each link."""

    def __init__(self) -> None:
        self._parents: dict[str, tuple[str, np.ndarray]] = {}

    def add_message(self, message: Any) -> None:
        """Set the valid transforms of a `TFMessage`."""
        for transform in message.transforms:
            if (pose := extract_pose(transform)) is not None:
                self.set_transform(get_frame_pair(transform), pose)

    def set_transform(self, frame_pair: FramePair, pose: np.ndarray) -> None:
        self._parents[frame_pair.child] = frame_pair.parent, pose

    def get_transforms(self) -> dict[FramePair, np.ndarray]:
        return {FramePair(parent, child): pose for child, (parent, pose) in self._parents.items()}

    def remove_transform(self, frame_pair: FramePair) -> None:
        if self._parents.get(frame_pair.child, ("",))[0] == frame_pair.parent:
            self._parents.pop(frame_pair.child, None)

    def lookup_transform(self, base: str, frame: str) -> np.ndarray | None:
        """Return `T_base_frame`, or None if the frames are not connected."""
        if self._find_root(base) != self._find_root(frame):
            return None
        return compute_relative_transform(
            self._compose_from_root(base), self._compose_from_root(frame)
        )

    def find_chain(self, base: str, frame: str) -> list[FramePair]:
        """Return the links from `base` to `frame`, or none if the frames are not connected."""
        if self._find_root(base) != self._find_root(frame):
            return []
        upward = list(self._collect_links_to_root(base))
        downward = list(self._collect_links_to_root(frame))[::-1]
        return [link for link in upward + downward if (link in upward) != (link in downward)]

    def find_base_frame(self, frame: str) -> str | None:
        """Return the base frame that `frame` is connected to: by REP 105, or else the root."""
        root = self._find_root(frame)
        joined = sorted(name for name in {root, *self._parents} if self._find_root(name) == root)
        standard_bases = (name for base in BASE_FRAMES for name in joined if name.endswith(base))
        return next(standard_bases, root if root != frame.lstrip("/") else None)

    def _collect_links_to_root(self, frame: str) -> dict[FramePair, np.ndarray]:
        frame, links = frame.lstrip("/"), {}
        unvisited = dict(self._parents)  # Each link is used once, in case of a cycle.
        while frame in unvisited:
            parent, pose = unvisited.pop(frame)
            links[FramePair(parent, frame)] = pose
            frame = parent
        return links

    def _find_root(self, frame: str) -> str:
        links = list(self._collect_links_to_root(frame))
        return links[-1].parent if links else frame.lstrip("/")

    def _compose_from_root(self, frame: str) -> np.ndarray:
        pose = np.eye(4)
        for T_parent_child in self._collect_links_to_root(frame).values():
            pose = T_parent_child @ pose
        return pose


class _Pose(NamedTuple):
    position: Any
    orientation: Any
