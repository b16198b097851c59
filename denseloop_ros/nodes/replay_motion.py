"""The odometry and static transforms that `replay` publishes beside a recording's frames."""

import re
from collections.abc import Iterator

from nav_msgs.msg import Odometry
from rclpy.node import Node
from tf2_msgs.msg import TFMessage

from denseloop_ros.frame import Frame
from denseloop_ros.io.messages.monotonic import split_monotonic_segments
from denseloop_ros.io.messages.poses import FramePair
from denseloop_ros.io.recording import Recording
from denseloop_ros.nodes import convert
from denseloop_ros.nodes.subscription import make_latched_qos

# How long frames may continue after the last pose of their session.
_MAX_FRAME_LAG_NS = 2_000_000_000


def sanitize_camera_name(camera: str) -> str:
    """Return `camera` as a valid ROS topic token. It is also the fallback frame id."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", camera).strip("_")
    return f"camera_{name}" if name[:1].isdigit() else name


class MotionReplay:
    def __init__(self, recording: Recording, first_frame: Frame) -> None:
        self._odometry = recording.read_odometry()
        self._tree = recording.read_static_tree()
        odometry_base_frame = self._odometry.base_frame if self._odometry else ""
        self._base_frame = (
            odometry_base_frame
            or self._tree.find_base_frame(first_frame.optical_frame)
            or "base_link"
        )
        if not first_frame.optical_frame:  # A dataset, whose extrinsics are in its calibration.
            for camera, pose in recording.read_extrinsics().items():
                self._tree.set_transform(
                    FramePair(self._base_frame, sanitize_camera_name(camera) or "camera"), pose
                )
        self._stamps_ns: list[int] = self._odometry.stamps_ns.tolist() if self._odometry else []
        segments = split_monotonic_segments(self._stamps_ns)
        self._restart_rows = {min(rows) for rows in segments[1:]}
        # A pose with an outlier stamp is due together with the previous pose.
        monotonic_stamps = {row: stamp for rows in segments for row, stamp in rows.items()}
        self._due_stamps_ns: list[int] = []
        for row in range(len(self._stamps_ns)):
            self._due_stamps_ns.append(
                monotonic_stamps[row] if row in monotonic_stamps else self._due_stamps_ns[-1]
            )
        self._next_row = 0
        self._first_frame = first_frame

    def publish_static_transforms(self, node: Node) -> None:
        if not (static_transforms := self._tree.get_transforms()):
            return
        transforms = [
            convert.make_transform_message(
                pose, convert.make_header(self._first_frame.stamp_ns, pair.parent), pair.child
            )
            for pair, pose in static_transforms.items()
        ]
        node.create_publisher(TFMessage, "/tf_static", make_latched_qos()).publish(
            TFMessage(transforms=transforms)
        )

    def take_poses_until(self, frame: Frame) -> Iterator[Odometry]:
        """Yield the unsent poses, up to the first one that is no older than `frame`."""
        due_stamps_ns = self._due_stamps_ns
        if frame.starts_session and frame.camera == self._first_frame.camera:
            # If the odometry's clock also jumped back, first send every pose before that jump.
            restart_row = min(
                (row for row in self._restart_rows if row >= self._next_row), default=-1
            )
            while self._next_row <= restart_row:
                yield self._take_pose()
        while self._next_row < len(due_stamps_ns):
            if self._next_row and due_stamps_ns[self._next_row - 1] >= frame.stamp_ns:
                return
            if (
                self._next_row in self._restart_rows
                and due_stamps_ns[self._next_row - 1] > frame.stamp_ns - _MAX_FRAME_LAG_NS
            ):
                return  # This pose belongs to the frames' next session.
            yield self._take_pose()

    def take_remaining_poses(self) -> Iterator[Odometry]:
        while self._next_row < len(self._stamps_ns):
            yield self._take_pose()

    def _take_pose(self) -> Odometry:
        assert self._odometry
        index, self._next_row = self._next_row, self._next_row + 1
        message = convert.make_odometry_message(self._odometry.poses[index], self._stamps_ns[index])
        message.header.frame_id, message.child_frame_id = self._odometry.frame, self._base_frame
        return message
