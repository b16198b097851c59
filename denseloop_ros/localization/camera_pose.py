"""Decides whether one image determines its camera's pose in the map."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from denseloop_ros.keyframe import Landmarks
from denseloop_ros.localization.focal_length import is_focal_length_wrong
from denseloop_ros.localization.local_map import LocalMap, PoseHypothesis
from denseloop_ros.metric.landmarks import MIN_LANDMARKS
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance

_MAX_RANSAC_ATTEMPTS = 3
# Of the best hypothesis' inliers, if it is strong and if it is not.
_MAX_ALTERNATIVE_RATIO, _MAX_WEAK_ALTERNATIVE_RATIO = 0.6, 0.5
# A nearer alternative, as from the errors of a monocular map, only widens the covariance.
_MAX_MERGED_DISTANCE_M = 0.4
_MIN_MATCHED_FRACTION = 0.2

AMBIGUOUS_REASON = "the image fits two poses, as with identical places or objects that have moved"
ALIASED_REASON = "the map has identical places here, and the image is too weak to tell them apart"
PARTIAL_REASON = "only a small part of the image fits the map"
FOCAL_LENGTH_REASON = "the calibration is not this camera's, or the image is zoomed or on a screen"


class Reference(NamedTuple):
    """A keyframe of the map."""

    pose: PoseWithCovariance
    landmarks: Landmarks
    is_aliased: Callable[[], bool]  # Whether the map knows of identical places near it.


class CameraPoseEstimate(NamedTuple):
    reference_index: int  # The reference with the most matches.
    match_count: int  # With that reference.
    supporting_indices: list[int]  # Every reference that has enough matches for a pose.
    camera: PoseWithCovariance | None  # In the map frame.
    reason: str = ""  # Why `camera` is None.

    @property
    def is_ambiguous(self) -> bool:
        return self.reason in (AMBIGUOUS_REASON, ALIASED_REASON, PARTIAL_REASON)


def estimate_camera_pose(
    query: Landmarks, references: Sequence[Reference], min_matches: float
) -> CameraPoseEstimate | None:
    """Return None unless one of `references` has `min_matches` matches that fit one pose."""
    local_map = LocalMap(query, [(each.pose.pose, each.landmarks) for each in references])
    generator = local_map.generate_hypotheses(_MAX_RANSAC_ATTEMPTS)
    first = next(generator, None)
    if first is None or first.match_counts.max() < _MAX_ALTERNATIVE_RATIO * min_matches:
        return None
    hypotheses = [first, *generator]
    best = max(hypotheses, key=lambda each: each.inlier_count)
    if best.match_counts.max() < min_matches:
        return None
    hypotheses = [each for each in hypotheses if each is not best]
    if not (best.is_strong and best.fit.focal_length_error.is_negligible):
        best = local_map.search_focal_lengths(best)
    max_ratio = _MAX_ALTERNATIVE_RATIO if best.is_strong else _MAX_WEAK_ALTERNATIVE_RATIO

    def compute_camera_pose(hypothesis: PoseHypothesis) -> PoseWithCovariance:
        relative_pose = local_map.compute_relative_pose(hypothesis)
        return references[hypothesis.keyframe_index].pose.compose_pose(*relative_pose)

    camera, focal_error = compute_camera_pose(best), best.fit.focal_length_error
    alternatives = [
        compute_camera_pose(each)
        for each in hypotheses
        if each.inlier_count > max_ratio * best.inlier_count
    ]
    reason = ""
    # An identical place that is not in the map gives no alternative, but a weaker match.
    if not best.is_strong and references[best.keyframe_index].is_aliased():
        reason = ALIASED_REASON
    elif any(_is_elsewhere(camera, each) for each in alternatives):
        reason = AMBIGUOUS_REASON
    elif is_focal_length_wrong(focal_error, references[best.keyframe_index].landmarks):
        reason = f"{FOCAL_LENGTH_REASON}: {focal_error.describe_error()}"
    elif best.matched_fraction < _MIN_MATCHED_FRACTION:
        reason = PARTIAL_REASON
    for alternative in alternatives:
        camera = camera.include_error(camera.compute_residual(alternative))
    match_count = int(best.match_counts.max())
    supporting_indices = np.flatnonzero(best.match_counts >= MIN_LANDMARKS).tolist()
    return CameraPoseEstimate(
        best.keyframe_index, match_count, supporting_indices, None if reason else camera, reason
    )


def _is_elsewhere(camera: PoseWithCovariance, other: PoseWithCovariance) -> bool:
    is_far = np.linalg.norm(camera.compute_residual(other)[:3]) > _MAX_MERGED_DISTANCE_M
    return bool(is_far) and not camera.is_consistent_with(other)
