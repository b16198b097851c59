"""Publishes the transform from the map frame to the odometry frame."""

from typing import Any

from geometry_msgs.msg import TransformStamped
from rclpy.node import Node
from tf2_msgs.msg import TFMessage

from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.nodes.convert import make_header, make_transform_message
from denseloop_ros.nodes.tf import TfListener
from denseloop_ros.pose_graph.settings import PoseSettings
from denseloop_ros.runtime.map_transform import MapTransform

_MIN_REPORTED_FAILURE_NS = 3 * 10**9
_MAX_STAMP_NS = (2**31 - 1) * 10**9  # A message has 32 bits for the seconds.


class MapTransformPublisher:
    """The transform composes with TF's own link to the base, or without one, with the odometry.

    Add the base's poses in the map to `transform`, and call `publish_transform` for each odometry
    message.
    """

    def __init__(self, node: Node, settings: PoseSettings, tf: TfListener) -> None:
        self.transform = MapTransform()
        self.odom_frame = ""
        self._node, self._settings, self._tf = node, settings, tf
        self._publisher = node.create_publisher(TransformStamped, "~/map_to_odom", 10)
        self._tf_publisher: Any = None
        self._failure_stamps_ns: tuple[int, int] | None = None  # The first and the latest.
        self._update_tf_publisher()

    @property
    def problem(self) -> str:
        """Why no transform is published although the pose is known, or ""."""
        if self.odom_frame == self._settings.map_frame:
            return f"the odometry is itself in the frame {self.odom_frame!r}; change 'map_frame'"
        first_ns, latest_ns = self._failure_stamps_ns or (0, 0)
        if latest_ns - first_ns > _MIN_REPORTED_FAILURE_NS:
            return f"TF has no pose of the base in {self.odom_frame!r} at the images' stamps"
        return ""

    def set_odometry_frame(self, frame: str) -> None:
        """`frame` is the `frame_id` of the odometry's messages."""
        self.odom_frame = self._settings.odom_frame or frame or "odom"
        self._tf.follow_odometry(self.odom_frame)
        self._update_tf_publisher()

    def publish_transform(self, stamp_ns: int, odometry: OdometryBuffer) -> None:
        settings, tf_odometry = self._settings, self._tf.odometry.buffer
        if self.odom_frame == settings.map_frame:
            return
        T_map_odom = self.transform.compute_transform(tf_odometry if len(tf_odometry) else odometry)
        if T_map_odom is None:
            self._failure_stamps_ns = (self._failure_stamps_ns or (stamp_ns,))[0], stamp_ns
            return
        self._failure_stamps_ns = None
        header = make_header(stamp_ns, settings.map_frame)
        self._publisher.publish(
            message := make_transform_message(T_map_odom, header, self.odom_frame)
        )
        if self._tf_publisher:
            valid_until_ns = min(
                stamp_ns + round(settings.transform_tolerance * 1e9), _MAX_STAMP_NS
            )
            message.header = make_header(valid_until_ns, settings.map_frame)
            self._tf_publisher.publish(TFMessage(transforms=[message]))

    def _update_tf_publisher(self) -> None:
        topic, previous = self._tf.dynamic_topic, self._tf_publisher
        if self._settings.publish_tf and not (previous and previous.topic_name == topic):
            self._tf_publisher = self._node.create_publisher(TFMessage, topic, 100)
            if previous:
                self._node.destroy_publisher(previous)
