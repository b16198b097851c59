"""Writes a generated drive as a ROS 2 bag, with the topics of a real robot."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore

from denseloop_ros.frame import Calibration, Frame
from denseloop_ros.metric.rigid import compute_quaternion
from denseloop_ros.sim.drive import START_NS, T_BASE_CAMERA, Drive

ODOMETRY_KINDS = "Odometry", "PoseStamped", "PoseWithCovarianceStamped", "TF"
_TYPESTORE = get_typestore(Stores.ROS2_HUMBLE)
_OPTICAL_FRAME = "camera_optical_frame"


def write_bag(
    drive: Drive,
    path: Path,
    depth: bool = True,
    odometry: str | None = "Odometry",
    odometry_rate: float = 10.0,
) -> Path:
    """Write `drive` to the new bag directory `path`, with `T_BASE_CAMERA` on /tf_static.

    `depth` includes the depth or right images. `odometry` is one of `ODOMETRY_KINDS` or None, and
    `odometry_rate` is its rate in Hz.
    """
    odometry_drive, odometry_index = replace(drive, rate=odometry_rate), 0
    with _open_bag_writer(path) as write_message:
        for frame in drive:
            while odometry and (
                not odometry_index or odometry_drive.stamp_ns(odometry_index - 1) < frame.stamp_ns
            ):
                stamp_ns = odometry_drive.stamp_ns(odometry_index)
                topic = "/tf" if odometry == "TF" else "/odom"
                write_message(
                    topic,
                    stamp_ns,
                    _make_odometry(odometry, stamp_ns, odometry_drive.odometry(odometry_index)),
                )
                odometry_index += 1
            for topic, message in _make_camera_messages(frame, depth):
                write_message(f"/camera/{topic}", frame.stamp_ns, message)
    return path


def write_frames(frames: Iterable[Frame], path: Path, depth: bool = True) -> Path:
    """Write `frames` of a drive to the new bag `path`, with one odometry message for each."""
    with _open_bag_writer(path) as write_message:
        for frame in frames:
            assert frame.odometry is not None
            write_message(
                "/odom", frame.stamp_ns, _make_odometry("Odometry", frame.stamp_ns, frame.odometry)
            )
            for topic, message in _make_camera_messages(frame, depth):
                write_message(f"/camera/{topic}", frame.stamp_ns, message)
    return path


@contextmanager
def _open_bag_writer(path: Path) -> Iterator[Callable[[str, int, Any], None]]:
    connections = {}
    with Writer(path, version=9) as writer:

        def write_message(topic: str, stamp_ns: int, message: Any) -> None:
            message_type = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(
                    topic, message_type, typestore=_TYPESTORE
                )
            writer.write(
                connections[topic], stamp_ns, _TYPESTORE.serialize_cdr(message, message_type)
            )

        write_message(
            "/tf_static", START_NS, _make_tf(START_NS, "base_link", _OPTICAL_FRAME, T_BASE_CAMERA)
        )
        yield write_message


def _make_camera_messages(frame: Frame, include_depth: bool) -> Iterator[tuple[str, Any]]:
    assert frame.calibration
    header = _make_header(frame.stamp_ns, _OPTICAL_FRAME)
    yield "camera_info", _make_camera_info(header, frame.calibration, 0.0)
    if include_depth and frame.depth is not None:
        yield "depth", _make_image(header, frame.depth, "32FC1")
    if include_depth and frame.right is not None:
        yield (
            "right/camera_info",
            _make_camera_info(header, frame.calibration, frame.calibration.baseline),
        )
        yield "right/image_raw", _make_image(header, frame.right, "bgr8")
    yield "image_raw", _make_image(header, frame.image, "bgr8")


def _make_odometry(kind: str, stamp_ns: int, transform: np.ndarray) -> Any:
    if kind == "TF":
        return _make_tf(stamp_ns, "odom", "base_link", transform)
    header = _make_header(stamp_ns, "odom")
    orientation = _make_geometry("Quaternion", *compute_quaternion(transform))
    pose = _make_geometry("Pose", _make_geometry("Point", *transform[:3, 3]), orientation)
    pose_with_covariance = _make_geometry("PoseWithCovariance", pose, np.zeros(36))
    if kind != "Odometry":
        return _make_geometry(kind, header, pose if kind == "PoseStamped" else pose_with_covariance)
    zero_twist = _make_geometry("Twist", *[_make_geometry("Vector3", 0, 0, 0)] * 2)
    twist = _make_geometry("TwistWithCovariance", zero_twist, np.zeros(36))
    return _make_message("nav_msgs/msg/Odometry", header, "base_link", pose_with_covariance, twist)


def _make_tf(stamp_ns: int, parent: str, child: str, pose: np.ndarray) -> Any:
    components = (
        _make_geometry("Vector3", *pose[:3, 3]),
        _make_geometry("Quaternion", *compute_quaternion(pose)),
    )
    fields = _make_header(stamp_ns, parent), child, _make_geometry("Transform", *components)
    return _make_message("tf2_msgs/msg/TFMessage", [_make_geometry("TransformStamped", *fields)])


def _make_image(header: Any, pixels: np.ndarray, encoding: str) -> Any:
    data = np.frombuffer(pixels.tobytes(), np.uint8)
    layout = *pixels.shape[:2], encoding, 0, pixels[0].nbytes
    return _make_message("sensor_msgs/msg/Image", header, *layout, data)


def _make_camera_info(header: Any, calibration: Calibration, baseline_m: float) -> Any:
    projection = calibration.matrix @ np.column_stack([np.eye(3), (-baseline_m, 0, 0)])
    intrinsics = (
        calibration.model,
        np.array(calibration.distortion, float),
        calibration.matrix.ravel(),
    )
    roi = _make_message("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False)
    fields = (
        calibration.height,
        calibration.width,
        *intrinsics,
        np.eye(3).ravel(),
        projection.ravel(),
        0,
        0,
        roi,
    )
    return _make_message("sensor_msgs/msg/CameraInfo", header, *fields)


def _make_header(stamp_ns: int, frame_id: str) -> Any:
    time = _make_message("builtin_interfaces/msg/Time", *divmod(stamp_ns, 10**9))
    return _make_message("std_msgs/msg/Header", time, frame_id)


def _make_geometry(name: str, *fields: Any) -> Any:
    return _make_message(f"geometry_msgs/msg/{name}", *fields)


def _make_message(message_type: str, *fields: Any) -> Any:
    return _TYPESTORE.types[message_type](*fields)
