"""Publishes each loop's image pair and RViz marker, only while they have a subscriber."""

import itertools

import cv2
import numpy as np
from rclpy.node import Node
from sensor_msgs.msg import Image
from std_msgs.msg import ColorRGBA
from visualization_msgs.msg import Marker, MarkerArray

from denseloop_ros.frame import Origin
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.nodes.convert import make_header, make_image_message, make_point_message
from denseloop_ros.result import ConfirmedLoop, Loop

IMAGE_HEIGHT_PX = 360
MAX_LINES = 40
MAX_MARKERS = 10_000  # Older markers are then replaced, so that RViz stays responsive.
GREEN = (80, 220, 80)


class LiveViews:
    def __init__(self, node: Node) -> None:
        self.odometry_frame = "odom"
        self._image_publisher = node.create_publisher(Image, "~/loop_image", 5)
        self._marker_publisher = node.create_publisher(MarkerArray, "~/markers", 100)
        self._marker_ids = itertools.cycle(range(MAX_MARKERS))
        self._loop_by_marker_id: dict[int, tuple[Origin, Origin]] = {}

    def publish_loop(self, confirmed: ConfirmedLoop) -> None:
        loop, query, match = confirmed
        if self._image_publisher.get_subscription_count():
            header = make_header(loop.query.stamp_ns, loop.query.optical_frame)
            self._image_publisher.publish(
                make_image_message(draw_image_pair(loop, query, match), header)
            )
        if self._marker_publisher.get_subscription_count() and _has_shared_odometry_frame(
            query, match
        ):
            self._marker_publisher.publish(MarkerArray(markers=[self._make_marker(query, match)]))

    def delete_marker(self, loop: Loop) -> None:
        header = make_header(0, self.odometry_frame)
        markers = [
            Marker(header=header, ns="loops", id=marker_id, action=Marker.DELETE)
            for marker_id, origins in list(self._loop_by_marker_id.items())
            if origins == (loop.query, loop.match)
        ]
        if markers:
            self._marker_publisher.publish(MarkerArray(markers=markers))

    def _make_marker(self, query: Keyframe, match: Keyframe) -> Marker:
        line = Marker(
            # With a zero stamp, RViz uses the latest transform.
            header=make_header(0, self.odometry_frame),
            ns="loops",
            id=next(self._marker_ids),
            type=Marker.LINE_LIST,
            color=ColorRGBA(r=0.3, g=0.9, b=0.3, a=1.0),
            points=[
                make_point_message(odometry.pose)
                for keyframe in (query, match)
                if (odometry := keyframe.motion.odometry)
            ],
        )
        line.scale.x = 0.03
        self._loop_by_marker_id[line.id] = query.origin, match.origin
        return line


def draw_image_pair(loop: Loop, query: Keyframe, match: Keyframe) -> np.ndarray:
    """Draw `query` on the left, `match` on the right, and lines between `loop`'s matched points."""
    left, right = _decode_thumbnail(query), _decode_thumbnail(match)
    canvas = np.hstack([left, right])
    left_width = left.shape[1]
    points = loop.points * (left_width, IMAGE_HEIGHT_PX, right.shape[1], IMAGE_HEIGHT_PX) + (
        0,
        0,
        left_width,
        0,
    )
    for x1, y1, x2, y2 in points[:: len(points) // MAX_LINES + 1].astype(int).tolist():
        cv2.line(canvas, (x1, y1), (x2, y2), GREEN, 1, cv2.LINE_AA)
    canvas[:24] //= 3
    captions = {
        0: f"frame {loop.query_id}, score {loop.score:.2f}",
        left_width: f"frame {loop.match_id}",
    }
    for x, text in captions.items():
        font = cv2.FONT_HERSHEY_SIMPLEX
        cv2.putText(canvas, text, (x + 6, 17), font, 0.55, (255, 255, 255), 1, cv2.LINE_AA)
    return canvas


def _decode_thumbnail(keyframe: Keyframe) -> np.ndarray:
    thumbnail = np.frombuffer(keyframe.thumbnail, np.uint8)
    image = cv2.imdecode(thumbnail, cv2.IMREAD_COLOR) if thumbnail.size else None
    if image is None:
        return np.full((IMAGE_HEIGHT_PX, IMAGE_HEIGHT_PX * 4 // 3, 3), 64, np.uint8)
    width = max(1, round(IMAGE_HEIGHT_PX * image.shape[1] / image.shape[0]))
    return cv2.resize(image, (width, IMAGE_HEIGHT_PX))


def _has_shared_odometry_frame(query: Keyframe, match: Keyframe) -> bool:
    """Return whether both have odometry with one origin: that of one robot and session."""
    query_track, match_track = query.origin.track, match.origin.track
    is_same_session = (query_track.robot, query_track.session) == (
        match_track.robot,
        match_track.session,
    )
    return is_same_session and bool(query.motion.odometry and match.motion.odometry)
