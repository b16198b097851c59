"""The relative pose of two keyframes, from their landmarks."""

from dataclasses import replace

import numpy as np

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.keyframe import Landmarks
from denseloop_ros.metric.corners import find_mutual_matches
from denseloop_ros.metric.landmarks import MIN_LANDMARKS, unpack_landmarks
from denseloop_ros.metric.pose_hypotheses import generate_initial_poses, has_reliable_depth
from denseloop_ros.metric.pose_refinement import (
    estimate_covariance,
    refine_pose,
    transform_landmarks,
)
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_pose_sigmas,
    invert_with_covariance,
)
from denseloop_ros.metric.uncertainty import inflate_covariance
from denseloop_ros.result import RelativePose

MAX_DISTANCE_BITS, _MAX_GUIDED_DISTANCE_BITS = 72, 88  # Between two descriptors.
SEARCH_RADIUS_SIGMAS = 2.5  # Around a predicted corner, in bearing sigmas.
_SUFFICIENT_INLIERS = 50  # With fewer, the next initial pose is tried too.
_MIN_INLIER_FRACTION = 0.12  # Of the landmarks predicted to be visible in the other image.
_MAX_TRANSLATION_SIGMA_M, _MAX_ROTATION_SIGMA_RAD = 0.09, np.radians(1.5)
_TRANSLATION_SIGMA_PER_M = 0.05  # Added to the translation limit, per meter of translation.


def estimate_relative_pose(query: Landmarks | None, match: Landmarks | None) -> RelativePose | None:
    """Return T_match_query with its covariance, or None unless it is well constrained.

    That is the pose of the `query` camera in the optical frame of the `match` camera.
    """
    if query is None or match is None:
        return None
    if (
        has_reliable_depth(unpack_landmarks(query)).mean()
        >= has_reliable_depth(unpack_landmarks(match)).mean()
    ):
        return _estimate_directed_pose(query, match)
    if (pose := _estimate_directed_pose(match, query)) is None:
        return None
    return RelativePose(*invert_with_covariance(pose.transform, pose.covariance), pose.inliers)


def match_near_prediction(
    predicted: np.ndarray,
    target: np.ndarray,
    descriptor_distances: np.ndarray,
    radius: np.ndarray | float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of mutual matches between `predicted` and `target` points.

    Each row starts with x/z and y/z. Only points within `radius` of each other can match, which
    leaves few candidates per corner, so many more corners match than without a prediction.
    """
    x, y = predicted[:, :2].T.astype(np.float32)[..., None]
    target_x, target_y = target[:, :2].T.astype(np.float32)
    is_near = (x - target_x) ** 2 + (y - target_y) ** 2 < np.float32(radius) ** 2
    return find_mutual_matches(
        np.where(is_near, descriptor_distances, _MAX_GUIDED_DISTANCE_BITS),
        _MAX_GUIDED_DISTANCE_BITS,
    )


def count_visible_points(predicted: np.ndarray, target: np.ndarray) -> int:
    """Return how many `predicted` points lie within the extent of the `target` view's points."""
    low, high = target[:, :2].min(axis=0), target[:, :2].max(axis=0)
    return int(((predicted[:, :2] >= low) & (predicted[:, :2] <= high)).all(axis=1).sum())


def _estimate_directed_pose(query: Landmarks, match: Landmarks) -> RelativePose | None:
    """Estimate T_match_query by projecting `query`, which should have the better depths."""
    query_points, match_points = unpack_landmarks(query), unpack_landmarks(match)
    distances = compute_hamming_distances(query.descriptors, match.descriptors)
    rows, columns = find_mutual_matches(distances, MAX_DISTANCE_BITS)
    if len(rows) < MIN_LANDMARKS:
        return None
    initial_poses = generate_initial_poses(
        query_points[rows], match_points[columns], distances[rows, columns]
    )
    best = None
    for initial in initial_poses:
        pose = _complete_pose(initial, query_points, match_points, distances)
        if pose and (best is None or pose.inliers > best.inliers):
            best = pose
        if best and best.inliers >= _SUFFICIENT_INLIERS:
            break
    return best


def _complete_pose(
    initial: np.ndarray, query_points: np.ndarray, match_points: np.ndarray, distances: np.ndarray
) -> RelativePose | None:
    """Match all points near where `initial` predicts them, and refine it on those matches."""
    # Only a mirror image fits a surface from behind.
    if initial[2, 2] < 0:
        return None
    predicted = transform_landmarks(initial, query_points[:, :3])
    radius = SEARCH_RADIUS_SIGMAS * match_points[:, 3]
    rows, columns = match_near_prediction(predicted, match_points, distances, radius)
    if (fit := refine_pose(initial, query_points[rows], match_points[columns])) is None:
        return None
    pose = estimate_covariance(fit, query_points[rows])

    visible_count = count_visible_points(predicted, match_points)
    translation_sigma_m, rotation_sigma_rad = compute_pose_sigmas(pose.covariance)
    has_enough_inliers = pose.inliers >= max(MIN_LANDMARKS, _MIN_INLIER_FRACTION * visible_count)
    max_sigma_m = (
        _MAX_TRANSLATION_SIGMA_M
        + _TRANSLATION_SIGMA_PER_M * compute_motion_norms(pose.transform)[0]
    )
    if not (
        has_enough_inliers
        and translation_sigma_m < max_sigma_m
        and rotation_sigma_rad < _MAX_ROTATION_SIGMA_RAD
    ):
        return None
    covariance = inflate_covariance(
        pose.transform, pose.covariance, query_points[rows], match_points[columns]
    )
    return replace(pose, covariance=covariance)
