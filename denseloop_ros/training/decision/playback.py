"""Rearranges a stream's keyframes as a robot with faults, or with restarts, would see them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from denseloop_ros.frame import Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.keyframe_selection.frame_drops import FrameDropDetector
from denseloop_ros.motion.camera_tracker import CameraMotionTracker


def list_undropped_ids(frame_count: int, seed: int) -> set[int]:
    """Return runs of 6 to 19 frame ids, with 3 to 9 dropped between them."""
    lengths = np.random.default_rng(seed).integers((6, 3), (20, 10), (frame_count, 2))
    return set(np.flatnonzero(np.repeat([1, 0] * frame_count, lengths.ravel())).tolist())


def split_into_sessions(keyframes: list[Keyframe], session_frames: int) -> list[Keyframe]:
    """Start a new session, after session 0, at every multiple of `session_frames` in the ids."""
    split = []
    for keyframe in keyframes:
        track = Track("", 1 + keyframe.origin.id // session_frames, "")
        split.append(replace(keyframe, origin=replace(keyframe.origin, track=track)))
    return split


def make_cold_starts(
    keyframes: list[Keyframe], revisit_ids: Collection[int], session_frames: int
) -> list[Keyframe]:
    """Return the first visits, then the revisits as sessions of `session_frames` frames."""
    revisits = [keyframe for keyframe in keyframes if keyframe.origin.id in revisit_ids]
    first_visits = [keyframe for keyframe in keyframes if keyframe.origin.id not in revisit_ids]
    return first_visits + split_into_sessions(revisits, session_frames)


def replace_keyframes(keyframes: list[Keyframe], replacements: list[Keyframe]) -> list[Keyframe]:
    """Return `keyframes` with the features of those `replacements` that have their ids."""
    by_id = {keyframe.origin.id: keyframe for keyframe in replacements}
    return [
        replace(by_id.get(keyframe.origin.id, keyframe), travel=keyframe.travel)
        for keyframe in keyframes
    ]


def assign_motion(
    keyframes: list[Keyframe], measures_travel: bool, ids_show_drops: bool
) -> list[Keyframe]:
    """Return `keyframes` with the camera motion that these frames alone give.

    A gap in the ids counts as dropped frames only if `ids_show_drops`.
    """
    cameras: dict[Track, tuple[CameraMotionTracker, FrameDropDetector]] = defaultdict(
        lambda: (CameraMotionTracker(measures_travel), FrameDropDetector())
    )
    tracked = []
    for keyframe in keyframes:
        tracker, drop_detector = cameras[keyframe.origin.track]
        drop_detector.add_frame_id(keyframe.origin.id)
        has_drop = drop_detector.pop_drop_flag() and ids_show_drops
        tracked.append(tracker.assign_motion(keyframe, has_drop))
    return tracked
