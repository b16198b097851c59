"""Selects each candidate's distractors: keyframes of other locations, which it must outscore."""

from collections.abc import Mapping, Sequence

import numpy as np

from denseloop_ros.keyframe import Keyframe
from denseloop_ros.tuning import Tuning


def find_distractors(
    candidates: Mapping[int, Keyframe], recent_distractors: Sequence[Keyframe], tuning: Tuning
) -> np.ndarray:
    """Return a mask with a row for each candidate, true in the columns of its distractors.

    The columns are `candidates`, then `recent_distractors`. A camera does not store a view that it
    recognizes, so its sessions show different locations, except where one continues the previous.
    Two cameras or robots may have stored the same location.
    """
    candidate_count, frames = len(candidates), [*candidates.values(), *recent_distractors]
    tracks = [frame.origin.track for frame in frames]

    def compute_differences(values: Sequence[float]) -> np.ndarray:
        return abs(np.subtract.outer(values[:candidate_count], values))

    min_separation_steps = [tuning.distractor_separation_steps] * candidate_count + [
        tuning.distractor_separation_steps / 2
    ] * len(recent_distractors)
    along_track = compute_differences([frame.travel for frame in frames]) > min_separation_steps
    if tracks.count(tracks[0]) == len(tracks):
        return along_track
    cameras = [(track.robot, track.camera) for track in tracks[:candidate_count]]
    same_camera = compute_differences([cameras.index(camera) for camera in cameras]) == 0
    across_tracks = np.ones_like(along_track)
    # Travel restarts with each session, but successive keys are about one step apart.
    across_tracks[:, :candidate_count] = same_camera & (
        compute_differences([*candidates]) > tuning.distractor_separation_steps
    )
    same_track = compute_differences([tracks.index(track) for track in tracks]) == 0
    return np.where(same_track, along_track, across_tracks)


def is_within_steps(first: Keyframe, second: Keyframe, max_steps: float) -> bool:
    """Return whether two keyframes are on one track, and at most `max_steps` apart."""
    is_near = abs(first.travel - second.travel) <= max_steps
    return is_near and first.origin.track == second.origin.track
