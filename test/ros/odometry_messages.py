"""Wraps one pose in each message type that can carry odometry."""

from geometry_msgs import msg as geometry
from nav_msgs.msg import Odometry
from tf2_msgs.msg import TFMessage

from denseloop_ros.nodes.convert import make_header, make_pose_message


def get_message_type(type_name):
    if type_name == "TF":
        return TFMessage
    return Odometry if type_name == "Odometry" else getattr(geometry, type_name)


def make_odometry_of_type(type_name, matrix, stamp_ns, parent="odom", child="base_link"):
    header, pose = make_header(stamp_ns, parent), make_pose_message(matrix)
    if type_name == "TF":
        transform = geometry.TransformStamped(header=header, child_frame_id=child)
        position = pose.position
        transform.transform.translation = geometry.Vector3(x=position.x, y=position.y, z=position.z)
        transform.transform.rotation = pose.orientation
        return get_message_type(type_name)(transforms=[transform])
    if type_name == "PoseStamped":
        return geometry.PoseStamped(header=header, pose=pose)
    child_field = {"child_frame_id": child} if type_name == "Odometry" else {}
    return get_message_type(type_name)(
        header=header, pose=geometry.PoseWithCovariance(pose=pose), **child_field
    )
