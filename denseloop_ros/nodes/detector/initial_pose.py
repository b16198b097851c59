"""Both directions of `initialpose`: poses from RViz, and first poses for another localizer."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.node import Node

from denseloop_ros.io.messages.poses import extract_pose, get_frame_pair
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance, make_isotropic_covariance
from denseloop_ros.metric.rigid import compute_pose_sigmas
from denseloop_ros.nodes.convert import make_stamped_pose_message
from denseloop_ros.runtime.pose_tracker import TrackedPose
from denseloop_ros.runtime.settings import NodeSettings

logger = logging.getLogger(__name__)

_MAX_SENT_SIGMA_M = 0.3
# The other localizer has a map of its own, whose frame is only nearly this one's.
_MAP_ALIGNMENT_VARIANCES = make_isotropic_covariance(0.25, 0.1).diagonal()
# RViz gives no variance for z, roll and pitch. The upper limit keeps a pose below the tracker's.
_MIN_VARIANCES = make_isotropic_covariance(0.1, 0.05).diagonal()
_MAX_VARIANCES = make_isotropic_covariance(1.0, 0.5).diagonal()


class InitialPoseTopic:
    """Calls `on_pose` with each base pose in the map that another node publishes."""

    def __init__(
        self, node: Node, settings: NodeSettings, on_pose: Callable[[PoseWithCovariance], None]
    ) -> None:
        self._map_frame, self._on_pose = settings.map_frame, on_pose
        self._sent_messages: deque[Any] = deque(maxlen=10)
        self._sent_relocation_count = 0
        # The subscriber counts, which include this node: when last sent, and a second ago.
        self._served_count = self._previous_count = 1
        node.create_subscription(PoseWithCovarianceStamped, "initialpose", self._on_message, 10)
        self._publisher = None
        if settings.initial_pose:
            self._publisher = node.create_publisher(PoseWithCovarianceStamped, "initialpose", 1)

    def send_if_relocated(self, pose: TrackedPose) -> None:
        if pose.relocation_count != self._sent_relocation_count:
            self._send_pose(pose)

    def send_to_new_subscribers(self, pose: TrackedPose | None) -> None:
        """Call it once a second. AMCL may start later, and needs that time to find this node."""
        count = self._publisher.get_subscription_count() if self._publisher else 0
        settled_count, self._previous_count = min(count, self._previous_count), count
        self._served_count = min(self._served_count, max(count, 1))
        if settled_count > self._served_count and pose:
            self._send_pose(pose)

    def _send_pose(self, pose: TrackedPose) -> None:
        if not self._publisher or compute_pose_sigmas(pose.base.covariance)[0] >= _MAX_SENT_SIGMA_M:
            return
        self._sent_relocation_count = pose.relocation_count
        self._served_count = self._publisher.get_subscription_count()
        message = make_stamped_pose_message(pose.base, pose.stamp_ns, self._map_frame)
        # Nav2's AMCL rejects a covariance with any negative entry, so only the variances are sent.
        variances = message.pose.covariance[::7] + _MAP_ALIGNMENT_VARIANCES
        message.pose.covariance = np.diag(variances).ravel()
        self._sent_messages.append(message)
        self._publisher.publish(message)

    def _on_message(self, message: Any) -> None:
        if any(
            (sent.header, sent.pose.pose) == (message.header, message.pose.pose)
            for sent in list(self._sent_messages)
        ):
            return
        frame, pose = get_frame_pair(message).parent, extract_pose(message)
        variances = np.array(message.pose.covariance[::7])
        if frame != self._map_frame:
            logger.warning(
                "Ignored a pose on initialpose: its frame is %r, expected %r. In RViz, set the "
                "fixed frame to that.",
                *(frame, self._map_frame),
            )
        elif pose is None or np.isnan(variances).any():
            logger.warning("Ignored a pose on initialpose: it has NaN or a zero quaternion.")
        else:
            axes = np.kron(np.eye(2), pose[:3, :3])
            covariance = np.diag(variances.clip(_MIN_VARIANCES, _MAX_VARIANCES))
            self._on_pose(PoseWithCovariance(pose, axes.T @ covariance @ axes))
