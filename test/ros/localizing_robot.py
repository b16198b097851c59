"""Drives the detector node through frames with odometry, and collects its poses in the map."""

from dataclasses import replace

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped, TransformStamped
from running_detector import RunningDetector

from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.poses import extract_pose
from denseloop_ros.metric.rigid import compute_quaternion
from denseloop_ros.nodes.replay import Player
from denseloop_ros.sim.drive import T_BASE_CAMERA

CAMERA_POSE = " ".join(map(str, [*T_BASE_CAMERA[:3, 3], *compute_quaternion(T_BASE_CAMERA)]))


class LocalizingRobot(RunningDetector):
    def __init__(self, domain, depth=True, **params):
        self.poses = domain.collect_messages(PoseWithCovarianceStamped, "denseloop/pose")
        self.corrections = domain.collect_messages(TransformStamped, "denseloop/map_to_odom")
        self._depth = depth
        params |= {"depth": "camera/depth"} if depth else {}
        super().__init__(domain, **{"odometry": "odom", "camera_pose": CAMERA_POSE} | params)

    def drive_frames(self, frames, waits_until_idle=True):
        """Each frame is decided before the next frame's odometry is sent."""
        self._player = self._player or Player(self.domain.node)
        for frame in frames:
            self._player.play_frames([frame if self._depth else replace(frame, depth=None)])
        if waits_until_idle:
            self.wait_until_idle()

    def compute_errors(self, visit, T_world_map):
        """Return each frame's position error in m: row 0 by pose, row 1 by transform, else NaN."""
        errors = np.full((2, len(visit)), np.nan)
        index_by_stamp = {visit.drive.stamp_ns(index): index for index in range(len(visit))}
        for row, messages in enumerate([self.poses, self.corrections]):
            for message in messages:
                index, pose = (
                    index_by_stamp[get_stamp_ns(message)],
                    T_world_map @ extract_pose(message),
                )
                base = pose @ visit.odometry[index] if row else pose
                truth = visit.drive.base_pose(visit.indices[index])
                errors[row, index] = np.linalg.norm((base - truth)[:3, 3])
        return errors
