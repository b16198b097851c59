"""Converts between `KeyframeMotion` and its message."""

import math
from typing import Any

from denseloop_ros import msg
from denseloop_ros.frame import Origin, Track
from denseloop_ros.io.messages.fields import convert_pose_to_matrix, get_stamp_ns
from denseloop_ros.motion.visual_odometry import VisualStep
from denseloop_ros.nodes.convert import (
    make_header,
    make_pose_message,
    make_relative_pose_message,
    parse_relative_pose,
)
from denseloop_ros.runtime.keyframe_motion import KeyframeMotion

_MAX_VIEW_CHANGE, _MAX_SCENE_DEPTH_M = 1000.0, 1000.0


def make_motion_message(motion: KeyframeMotion) -> Any:
    origin, visual = motion.origin, motion.visual
    message = msg.KeyframeMotion(
        header=make_header(origin.stamp_ns, origin.optical_frame),
        id=int(origin.id),
        robot=origin.track.robot,
        session=int(origin.track.session),
        camera=origin.track.camera,
        view_change=float(motion.view_change),
        has_scale=bool(visual.has_scale),
        visible_fraction=float(visual.visible_fraction),
        skips_previous=bool(visual.skips_previous),
        is_view_continuous=bool(motion.is_view_continuous),
        scene_depth=float(motion.scene_depth_m or 0),
        segment=int(motion.segment),
    )
    if motion.previous_id is not None:
        message.has_previous, message.previous_id = True, int(motion.previous_id)
    if visual.pose:
        message.has_step, message.step = True, make_relative_pose_message(visual.pose)
        message.inliers = int(visual.pose.inliers)
    if visual.assumed_step is not None:
        message.has_assumed_step = True
        message.assumed_step = make_pose_message(visual.assumed_step)
    if motion.odometry_segment is not None:
        message.has_odometry, message.odometry_segment = True, int(motion.odometry_segment)
    if motion.T_base_camera is not None:
        message.has_extrinsics, message.extrinsics = True, make_pose_message(motion.T_base_camera)
    return message


def parse_motion_message(message: Any) -> KeyframeMotion:
    """An invalid value counts as absent."""
    track = Track(message.robot, message.session, message.camera)
    step = parse_relative_pose(message.step, message.inliers) if message.has_step else None
    visible_fraction = message.visible_fraction if math.isfinite(message.visible_fraction) else 0.0
    assumed = convert_pose_to_matrix(message.assumed_step) if message.has_assumed_step else None
    return KeyframeMotion(
        Origin(track, message.id, get_stamp_ns(message), message.header.frame_id),
        message.previous_id if message.has_previous else None,
        message.view_change if 0 <= message.view_change < _MAX_VIEW_CHANGE else 0.0,
        VisualStep(step, message.has_scale, visible_fraction, message.skips_previous, assumed),
        message.is_view_continuous,
        message.scene_depth if 0 < message.scene_depth < _MAX_SCENE_DEPTH_M else None,
        message.segment,
        message.odometry_segment if message.has_odometry else None,
        convert_pose_to_matrix(message.extrinsics) if message.has_extrinsics else None,
    )
