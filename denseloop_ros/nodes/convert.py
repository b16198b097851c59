"""Conversions between the library's types and ROS messages."""

import array

import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs import msg as geometry
from geometry_msgs.msg import (
    Point,
    Pose,
    PoseWithCovarianceStamped,
    Quaternion,
    Transform,
    TransformStamped,
    Vector3,
)
from nav_msgs.msg import Odometry
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from denseloop_ros.frame import Calibration, Origin, Track
from denseloop_ros.io.messages.fields import convert_pose_to_matrix
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.metric.rigid import compute_quaternion
from denseloop_ros.msg import LoopClosure
from denseloop_ros.result import Loop, RelativePose

# The limits of a relative pose that an optimizer can use.
_MIN_VARIANCE, _MAX_VARIANCE, _MAX_TRANSLATION_M = 1e-12, 1e6, 1e5


def make_header(stamp_ns: int, frame_id: str = "") -> Header:
    seconds, nanoseconds = divmod(int(stamp_ns), 10**9)
    return Header(stamp=Time(sec=seconds, nanosec=nanoseconds), frame_id=frame_id)


def make_point_message(transform: np.ndarray) -> Point:
    x, y, z = map(float, transform[:3, 3])
    return Point(x=x, y=y, z=z)


def make_pose_message(transform: np.ndarray) -> Pose:
    x, y, z, w = map(float, compute_quaternion(transform))
    return Pose(position=make_point_message(transform), orientation=Quaternion(x=x, y=y, z=z, w=w))


def make_transform_message(
    T_parent_child: np.ndarray, header: Header, child_frame: str
) -> TransformStamped:
    """`T_parent_child` maps points in `child_frame` to the frame of `header`."""
    x, y, z = map(float, T_parent_child[:3, 3])
    transform = Transform(
        translation=Vector3(x=x, y=y, z=z), rotation=make_pose_message(T_parent_child).orientation
    )
    return TransformStamped(header=header, child_frame_id=child_frame, transform=transform)


def make_stamped_pose_message(
    estimate: PoseWithCovariance, stamp_ns: int, frame_id: str
) -> PoseWithCovarianceStamped:
    """The message's covariance is along the axes of `frame_id`, as ROS defines it."""
    message = PoseWithCovarianceStamped(header=make_header(stamp_ns, frame_id))
    message.pose.pose = make_pose_message(estimate.pose)
    axes = np.kron(np.eye(2), estimate.pose[:3, :3])
    message.pose.covariance = (axes @ estimate.covariance @ axes.T).ravel()
    return message


def make_relative_pose_message(pose: RelativePose) -> geometry.PoseWithCovariance:
    return geometry.PoseWithCovariance(
        pose=make_pose_message(pose.transform),
        covariance=pose.covariance.astype(np.float64).ravel(),
    )


def parse_relative_pose(message: geometry.PoseWithCovariance, inliers: int) -> RelativePose | None:
    """Return None unless the pose is valid and its covariance is positive definite."""
    transform, covariance = convert_pose_to_matrix(message.pose), message.covariance.reshape(6, 6)
    if transform is None or not (abs(covariance) < _MAX_VARIANCE).all():
        return None
    covariance = (covariance + covariance.T) / 2
    smallest, *_, largest = np.linalg.eigvalsh(covariance)
    is_definite = smallest > _MIN_VARIANCE * max(largest, 1)
    is_usable = is_definite and abs(transform).max() < _MAX_TRANSLATION_M
    return RelativePose(transform, covariance, inliers) if is_usable else None


def make_loop_message(loop: Loop) -> LoopClosure:
    query, match = loop.query, loop.match
    message = LoopClosure(
        header=make_header(query.stamp_ns, query.optical_frame),
        match_header=make_header(match.stamp_ns, match.optical_frame),
        query_id=int(query.id),
        match_id=int(match.id),
        score=float(loop.score),
        query_robot=query.track.robot,
        match_robot=match.track.robot,
        query_session=int(query.track.session),
        match_session=int(match.track.session),
        query_camera=query.track.camera,
        match_camera=match.track.camera,
        inliers=int(loop.inliers),
    )
    if loop.pose is not None:
        message.has_pose, message.pose = True, make_relative_pose_message(loop.pose)
    return message


def parse_loop_message(message: LoopClosure) -> Loop:
    def parse_origin(side: str, header: Header) -> Origin:
        robot, session, camera, id = (
            getattr(message, f"{side}_{name}") for name in ("robot", "session", "camera", "id")
        )
        stamp_ns = header.stamp.sec * 10**9 + header.stamp.nanosec
        return Origin(Track(robot, session, camera), id, stamp_ns, header.frame_id)

    pose = parse_relative_pose(message.pose, message.inliers) if message.has_pose else None
    query, match = (
        parse_origin("query", message.header),
        parse_origin("match", message.match_header),
    )
    return Loop(query, match, message.score, message.inliers, pose)


def make_image_message(pixels: np.ndarray, header: Header, encoding: str = "") -> Image:
    """Wrap `pixels` in a message. By default, `encoding` is mono8, bgr8 or 32FC1, to fit them."""
    if not encoding:
        encoding = "32FC1" if pixels.dtype == np.float32 else ("mono8", "bgr8")[pixels.ndim - 2]
    height, width = pixels.shape[:2]
    message = Image(header=header, height=height, width=width, encoding=encoding)
    message.step = pixels.nbytes // height
    message.data = array.array("B", pixels.tobytes())  # rclpy checks other types byte by byte.
    return message


def make_camera_info_message(
    calibration: Calibration, header: Header, is_right: bool = False
) -> CameraInfo:
    projection = np.column_stack([calibration.matrix, np.zeros(3)])
    if is_right:
        projection[0, 3] = -calibration.matrix[0, 0] * calibration.baseline
    return CameraInfo(
        header=header,
        width=int(calibration.width),
        height=int(calibration.height),
        distortion_model=calibration.model,
        d=[float(value) for value in calibration.distortion],
        k=calibration.matrix.astype(np.float64).ravel(),
        r=np.eye(3).ravel(),
        p=projection.ravel(),
    )


def make_odometry_message(pose: np.ndarray, stamp_ns: int) -> Odometry:
    message = Odometry(header=make_header(stamp_ns, "odom"), child_frame_id="base_link")
    message.pose.pose = make_pose_message(pose)
    return message
