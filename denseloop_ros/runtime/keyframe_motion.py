"""What a detector tells the pose graph node about each keyframe."""

from typing import NamedTuple

import numpy as np

from denseloop_ros.frame import Origin
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.motion.visual_odometry import VisualStep
from denseloop_ros.pose_graph.estimator import PoseEstimator

NO_VISUAL_STEP = VisualStep(None)


class KeyframeMotion(NamedTuple):
    """The fields are those of `KeyframeMotion.msg`, with None for an absent value."""

    origin: Origin
    previous_id: int | None = None
    view_change: float = 0.0
    visual: VisualStep = NO_VISUAL_STEP
    is_view_continuous: bool = True
    scene_depth_m: float | None = None
    segment: int = 0
    odometry_segment: int | None = None
    T_base_camera: np.ndarray | None = None


class MotionExtractor:
    """Takes each keyframe of a detector, before the same camera's next one is processed."""

    def __init__(self) -> None:
        self._previous_by_camera: dict[str, Keyframe] = {}

    def extract_motion(self, keyframe: Keyframe, estimator: PoseEstimator) -> KeyframeMotion:
        origin, odometry = keyframe.origin, keyframe.motion.odometry
        motion = KeyframeMotion(
            origin,
            segment=keyframe.motion.segment,
            odometry_segment=odometry.discontinuity_count if odometry else None,
        )
        previous = self._previous_by_camera.get(origin.track.camera)
        self._previous_by_camera[origin.track.camera] = keyframe
        if previous and previous.origin.track == origin.track:
            motion = motion._replace(
                previous_id=previous.origin.id, view_change=keyframe.travel - previous.travel
            )
        chain = estimator.chains.get(origin.track)
        if not (chain and chain.latest):  # Nothing has measured this camera's motion.
            return motion
        observation = chain.latest.observation
        return motion._replace(
            visual=observation.visual,
            is_view_continuous=observation.is_view_continuous,
            scene_depth_m=observation.scene_depth_m,
            T_base_camera=observation.T_base_camera,
        )
