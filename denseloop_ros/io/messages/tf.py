"""Derives odometry and camera extrinsics from `TFMessage`s, from rclpy or from a bag."""

import logging
from types import SimpleNamespace
from typing import Any

import numpy as np

from denseloop_ros.io.messages.poses import (
    BASE_FRAMES,
    FramePair,
    StaticTransformTree,
    extract_pose,
    find_odometry_pairs,
    get_frame_pair,
    is_inverted_odometry,
)
from denseloop_ros.metric.rigid import T_BODY_OPTICAL, compute_quaternion

logger = logging.getLogger(__name__)

_MIN_UPWARD_COSINE = 0.7  # A z axis within 45° of the base's is not a viewing direction.


class TfOdometry:
    """Follows the pose of `frame_pair.child` in `frame_pair.parent`, over any chain of links.

    Links may point either way. A pose is produced, and stamped, by each update of the chain's
    odometry link. The other links contribute their latest values.
    """

    def __init__(self, frame_pair: FramePair) -> None:
        if is_inverted_odometry(frame_pair):
            frame_pair = frame_pair.reversed
            logger.warning("The odometry's frames are in reverse order. Reading %s.", frame_pair)
        self.frame_pair = frame_pair
        self._tree = StaticTransformTree()
        self._is_static: dict[FramePair, bool] = {}
        self._chain: list[FramePair] = []
        self._odometry_link: FramePair | None = None

    def add_message(self, message: Any, is_static: bool = False) -> list[Any]:
        """Return the new poses, as objects with the fields of `TransformStamped`.

        `is_static` says that `message` is from `/tf_static`.
        """
        links = [(get_frame_pair(transform), transform) for transform in message.transforms]
        for link, transform in links:
            if is_static or link not in self._is_static:
                self._is_static[link] = is_static
                self._update_link(link, transform)
                self._find_chain()
            elif link != self._odometry_link and link in self._chain:
                self._update_link(link, transform)
        poses = []
        for link, transform in [] if is_static else links:
            if link == self.frame_pair:
                poses.append(transform)
            elif link == self._odometry_link and self._update_link(link, transform):
                poses += self._compose_chain(transform.header.stamp)
        return poses

    def _update_link(self, link: FramePair, transform: Any) -> bool:
        """Return False if `transform` is invalid. The link then keeps its value."""
        if (pose := extract_pose(transform)) is not None:
            self._tree.set_transform(link, pose)
        elif link not in self._chain:
            self._is_static.pop(link, None)  # So that its first valid value joins the chain.
        return pose is not None

    def _find_chain(self) -> None:
        self._chain = self._tree.find_chain(*self.frame_pair)
        dynamic = [link for link in self._chain if not self._is_static.get(link)]
        # The link from map to odom is slow and dated ahead, so it does not set the stamps.
        odometry_links = [link for link in find_odometry_pairs(dynamic) if link in dynamic]
        self._odometry_link = next(iter(odometry_links + dynamic), None)

    def _compose_chain(self, stamp: Any) -> list[Any]:
        if (pose := self._tree.lookup_transform(*self.frame_pair)) is None:
            return []
        transform = SimpleNamespace(
            translation=SimpleNamespace(**dict(zip("xyz", pose[:3, 3], strict=True))),
            rotation=SimpleNamespace(**dict(zip("xyzw", compute_quaternion(pose), strict=True))),
        )
        parent, child = self.frame_pair
        header = SimpleNamespace(stamp=stamp, frame_id=parent)
        return [SimpleNamespace(header=header, child_frame_id=child, transform=transform)]


class TfExtrinsics:
    """Finds a camera's pose from `/tf_static`, and from the links on `/tf` that never change."""

    def __init__(self) -> None:
        self.tree = StaticTransformTree()
        self._first_values: dict[FramePair, Any] = {}  # Of the links on `/tf`. None once one moves.
        self._reported_frames: set[str] = set()

    def add_message(self, message: Any, is_static: bool = False) -> None:
        """`is_static` says that `message` is from `/tf_static`."""
        if is_static:
            self.tree.add_message(message)
            return
        for transform in message.transforms:
            link = get_frame_pair(transform)
            if link not in self._first_values:
                self._first_values[link] = transform.transform
                if (pose := extract_pose(transform)) is not None:
                    self.tree.set_transform(link, pose)
            elif self._first_values[link] not in (None, transform.transform):
                self._first_values[link] = None
                self.tree.remove_transform(link)

    def lookup_extrinsics(self, camera_frame: str, base_frame: str = "") -> np.ndarray | None:
        """Return the 4×4 `T_base_camera` of the optical frame, or None if it is unknown.

        `camera_frame` is the images' `frame_id`. Simulators often name the camera's body frame
        there, which is converted. An empty `base_frame` is found by REP 105.
        """
        base_frame = base_frame or self.tree.find_base_frame(camera_frame) or ""
        pose = self.tree.lookup_transform(base_frame, camera_frame) if base_frame else None
        if pose is None or not _is_body_frame(camera_frame, base_frame, pose):
            return pose
        if camera_frame not in self._reported_frames:
            self._reported_frames.add(camera_frame)
            logger.warning(
                "The images' frame %s has z up, so it is taken as the camera's body frame "
                "(x forward), not its optical frame. If the camera faces up, set camera_pose.",
                camera_frame,
            )
        return pose @ T_BODY_OPTICAL


def _is_body_frame(camera_frame: str, base_frame: str, T_base_frame: np.ndarray) -> bool:
    """Only a standard base is known to have z up. An IMU's axes often match the optical frame's."""
    is_upright = base_frame.endswith(BASE_FRAMES) and T_base_frame[2, 2] > _MIN_UPWARD_COSINE
    return bool(is_upright and "optical" not in camera_frame.lower())
