"""Assigns a travel and a motion state to each keyframe of one camera, after feature extraction."""

from dataclasses import replace

from denseloop_ros.keyframe import Keyframe, Motion
from denseloop_ros.motion.pure_rotation import Anchor, PureRotationDetector
from denseloop_ros.motion.view_distance import ViewDistanceEstimator


class CameraMotionTracker:
    """Takes keyframes in order. Unless `measures_travel`, they keep `KeyframeSelector.travel`."""

    def __init__(self, measures_travel: bool) -> None:
        self._measures_travel = measures_travel
        self._distance_estimator = ViewDistanceEstimator()
        self._rotation_detector: PureRotationDetector | None = None

    def assign_motion(self, keyframe: Keyframe, frames_dropped: bool = False) -> Keyframe:
        """`frames_dropped`: whether a burst of frames was dropped just before `keyframe`."""
        if keyframe.points is None:
            return keyframe
        view_change = self._distance_estimator.add_keypoints(keyframe.points, frames_dropped)
        travel, odometry = keyframe.travel, keyframe.motion.odometry
        if self._measures_travel:
            travel = self._distance_estimator.steps
        anchor = Anchor(travel, keyframe.hash, keyframe.points, keyframe.landmarks, odometry)
        self._rotation_detector = self._rotation_detector or PureRotationDetector(anchor)
        if view_change:
            self._rotation_detector.add_anchor(anchor, view_change)
        motion = Motion(
            self._distance_estimator.discontinuity_count,
            self._rotation_detector.stationary_since_travel,
            odometry,
        )
        return replace(keyframe, travel=travel, motion=motion)
