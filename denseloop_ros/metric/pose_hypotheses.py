"""Finds a rough relative pose from point matches of which most may be wrong."""

from collections.abc import Iterator

import cv2
import numpy as np

from denseloop_ros.metric.landmarks import MIN_LANDMARKS
from denseloop_ros.metric.pose_refinement import refine_pose
from denseloop_ros.metric.ransac import make_ransac_parameters
from denseloop_ros.metric.rigid import make_homogeneous, make_transform

_MAX_RELATIVE_DEPTH_SIGMA = 0.4  # Sigma over inverse depth, for a point to count as a 3D point.
_INVERSE_DEPTH_SIGMA = 0.002  # In 1/m, of a depth sensor.
_SEED_COUNT = 12
_MIN_RIGID_MATCHES = 6
_REFINE_ITERATIONS = 2  # The rough pose only guides the search for more matches.
_UNRELATED_DISTANCE_BITS = 100  # A match with this descriptor distance supports no pose.


def has_reliable_depth(points: np.ndarray) -> np.ndarray:
    """Return a mask over rows of `unpack_landmarks`."""
    return points[:, 4] < _MAX_RELATIVE_DEPTH_SIGMA * points[:, 2]


def find_initial_pose(
    source: np.ndarray,
    target: np.ndarray,
    distances_bits: np.ndarray,
    prior: np.ndarray | None = None,
) -> np.ndarray | None:
    """Return the T_target_source that explains the most matches, or None if there is none.

    `source` and `target` are paired rows of `unpack_landmarks`, and `distances_bits` are their
    descriptor distances. `prior` competes with the hypotheses that the matches give.
    """
    solve = _align_rigid_clusters if _has_sensor_depth(source, target) else _fit_bearings
    hypotheses = solve(source, target)
    hypotheses += [] if prior is None else [prior]
    if not hypotheses:
        return None
    return hypotheses[_score_poses(np.array(hypotheses), source, target, distances_bits).argmax()]


def generate_initial_poses(
    source: np.ndarray, target: np.ndarray, distances_bits: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the result of `find_initial_pose`, and then a fallback that ignores `target`'s depth.

    A sensor's depth of far points can be too biased for an alignment in 3D.
    """
    if (pose := find_initial_pose(source, target, distances_bits)) is not None:
        yield pose
    if _has_sensor_depth(source, target):
        yield from _fit_bearings(source, target)


def solve_pnp_ransac(
    source: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return T_target_source and its inliers' rows, from `source` points and `target` bearings."""
    success, _, rotation, translation, inlier_indices = cv2.solvePnPRansac(
        make_homogeneous(source[:, :2]) / source[:, 2:3],
        target[:, :2].copy(),
        np.eye(3),
        np.zeros(4),
        params=make_ransac_parameters(3 * target[:, 3]),
    )
    if not success or not np.isfinite([rotation, translation]).all():
        return None
    return make_transform(translation, rotation), inlier_indices.ravel().astype(int)


def _has_sensor_depth(source: np.ndarray, target: np.ndarray) -> bool:
    return not (source[:, 4].any() or target[:, 4].any())


def _align_rigid_clusters(source: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
    """Fit a transform to each cluster of matches whose 3D distances agree in both views.

    Unlike random sampling, this succeeds on a plain wall, where one match in ten may be right.
    """
    if len(source) < _MIN_RIGID_MATCHES:
        return []
    source_xyz, target_xyz = (
        make_homogeneous(points[:, :2]) / points[:, 2:3] for points in (source, target)
    )
    depth_m = target_xyz[:, 2]
    tolerance_m = depth_m * (target[:, 3] + _INVERSE_DEPTH_SIGMA * depth_m)
    difference_m = abs(_compute_distances(source_xyz) - _compute_distances(target_xyz))
    is_compatible = (difference_m < tolerance_m[:, None] + tolerance_m).astype(np.float32)
    # Two right matches are compatible with the same other matches, which two wrong ones are not.
    shared_counts = is_compatible * (is_compatible @ is_compatible)
    weights = shared_counts[np.argsort(-shared_counts.sum(axis=1))[: 2 * _SEED_COUNT : 2]]
    weights = (weights / weights.max(axis=1, keepdims=True)) ** 4 / tolerance_m**2
    weights /= weights.sum(axis=1, keepdims=True)
    source_means, target_means = weights @ source_xyz, weights @ target_xyz
    correlations = (weights[:, None] * target_xyz.T) @ source_xyz
    left, _, right = np.linalg.svd(correlations - target_means[..., None] * source_means[:, None])
    left[..., 2] *= np.linalg.det(left @ right)[:, None]
    transforms = np.tile(np.eye(4), (len(weights), 1, 1))
    transforms[:, :3, :3] = rotations = left @ right
    transforms[:, :3, 3:] = target_means[..., None] - rotations @ source_means[..., None]
    return list(transforms)


def _compute_distances(points: np.ndarray) -> np.ndarray:
    squares = (points * points).sum(axis=1)
    return np.sqrt(abs(squares[:, None] + squares - 2 * points @ points.T))


def _fit_bearings(source: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
    has_depth = has_reliable_depth(source)
    source, target = source[has_depth], target[has_depth]
    if len(source) < MIN_LANDMARKS or (solution := solve_pnp_ransac(source, target)) is None:
        return []
    initial, rows = solution
    fit = refine_pose(initial, source[rows], target[rows], _REFINE_ITERATIONS)
    return [fit.transform] if fit else []


def _score_poses(
    transforms: np.ndarray, source: np.ndarray, target: np.ndarray, distances_bits: np.ndarray
) -> np.ndarray:
    """Return a soft inlier count for each of `transforms`."""
    moved = transforms[:, :3, [0, 1, 3]] @ source[:, :3].T + transforms[:, :3, 2:3]
    depth_ratio = np.maximum(moved[:, 2], 1e-3)
    bearing_errors = moved[:, :2] / depth_ratio[:, None] - target[:, :2].T
    depth_sigma = 0.02 * target[:, 2] + 0.005 + source[:, 4] + target[:, 4]
    squares = (bearing_errors**2).sum(axis=1) / target[:, 3] ** 2
    squares += ((source[:, 2] / depth_ratio - target[:, 2]) / depth_sigma) ** 2
    return np.exp(-squares / 2) @ (1 - distances_bits / _UNRELATED_DISTANCE_BITS)
