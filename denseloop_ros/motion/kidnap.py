"""Detects a kidnapped robot: the view changes while the odometry reports no motion."""

from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from denseloop_ros.io.text.trajectory import compute_weighted_path_length
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.metric.rigid import compute_relative_transform
from denseloop_ros.motion.view_distance import measure_view_change

_MAX_STATIONARY_SPEED_MPS = 0.1  # The mean since the previous keyframe.
# The lower and upper bounds on the odometry distance that still counts as stationary.
_ODOMETRY_JITTER_M, _MAX_STATIONARY_DISTANCE_M = 0.002, 0.5
_MIN_CREEP_M = 0.02
_MAX_SHAKE_WIDTHS, _MAX_UNCHANGED_SHIFT_WIDTHS = 0.03, 0.01  # In image widths.
_SHIFT_WIDTHS_PER_M = 4.0  # The image shift of a surface 20 cm away, per meter of odometry.
_MAX_UNCHANGED_STEPS = 0.5
_MIN_STATIC_KEYPOINTS = 8  # A passing person leaves more than this visible.


class _Reference(NamedTuple):
    keyframe: Keyframe
    segment: int


class KidnapDetector:
    """Numbers the segments of one session. Within a segment, odometry observed all motion.

    If a view returns before the robot drives on, it was only occluded, and its segment resumes.
    """

    def __init__(self) -> None:
        self._segment = 0
        # Keyed by the odometry's discontinuity count and the segment.
        self._odometry_segments: dict[tuple[int, int], int] = {}
        self._segment_ids = count(1)
        self._previous: Keyframe | None = None
        # The keyframe at which the odometry stopped, then the one after a suspected kidnap.
        self._references: list[_Reference] = []

    def assign_segment(self, keyframe: Keyframe) -> Keyframe:
        """Return `keyframe` with its segment.

        A new segment also counts as an odometry discontinuity, so odometry does not constrain loops
        between segments, as after a reset.
        """
        self._update_segment(keyframe)
        if odometry := keyframe.motion.odometry:
            odometry_segment = self._odometry_segments.setdefault(
                (odometry.discontinuity_count, self._segment), len(self._odometry_segments)
            )
            odometry = odometry._replace(discontinuity_count=odometry_segment)
        return replace(
            keyframe, motion=keyframe.motion._replace(odometry=odometry, segment=self._segment)
        )

    def _update_segment(self, keyframe: Keyframe) -> None:
        """In a multi-camera rig, only the first camera's keyframes are used."""
        previous = self._previous or keyframe
        is_usable = keyframe.points is not None and keyframe.motion.odometry is not None
        if not is_usable or keyframe.origin.track != previous.origin.track:
            return
        self._previous = keyframe
        elapsed_s = (keyframe.origin.stamp_ns - previous.origin.stamp_ns) / 1e9
        is_stationary = _compute_odometry_distance(previous, keyframe) < min(
            max(_MAX_STATIONARY_SPEED_MPS * elapsed_s, _ODOMETRY_JITTER_M),
            _MAX_STATIONARY_DISTANCE_M,
        )
        if self._references and (is_stationary or len(self._references) > 1):
            self._match_references(keyframe, is_stationary)
        if (
            not (is_stationary and self._references)
            or _compute_odometry_distance(self._references[0].keyframe, keyframe)
            > _MAX_STATIONARY_DISTANCE_M
        ):
            self._references = [_Reference(keyframe, self._segment)]

    def _match_references(self, keyframe: Keyframe, is_stationary: bool) -> None:
        for index, (reference, segment) in enumerate(self._references):
            assert reference.points and keyframe.points
            view_change = measure_view_change(reference.points, keyframe.points)
            distance_m = _compute_odometry_distance(reference, keyframe)
            shifts = abs(view_change.after - view_change.before)
            max_shift = _MAX_SHAKE_WIDTHS + _SHIFT_WIDTHS_PER_M * distance_m
            if (shifts < max_shift).sum() >= _MIN_STATIC_KEYPOINTS:
                # Renew the reference to follow lighting changes and wheel creep. Otherwise keep it,
                # so that the shifts of a slow kidnap accumulate.
                is_unchanged = (
                    view_change.steps < _MAX_UNCHANGED_STEPS
                    and np.median(shifts) < _MAX_UNCHANGED_SHIFT_WIDTHS
                )
                self._references[index:] = [
                    _Reference(
                        keyframe if is_unchanged or distance_m > _MIN_CREEP_M else reference,
                        segment,
                    )
                ]
                self._segment = segment
                return
        if is_stationary:
            self._segment = next(self._segment_ids)
            self._references[1:] = [_Reference(keyframe, self._segment)]


def _compute_odometry_distance(first: Keyframe, second: Keyframe) -> float:
    assert first.motion.odometry and second.motion.odometry
    return compute_weighted_path_length(
        compute_relative_transform(first.motion.odometry.pose, second.motion.odometry.pose)
    )
