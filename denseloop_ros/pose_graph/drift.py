"""Tests whether odometry is so good that its loops show no drift."""

from collections.abc import Mapping

import numpy as np

from denseloop_ros.keyframe import KeyframeOdometry
from denseloop_ros.metric.rigid import (
    invert_transform,
    transform_to_vector,
    vector_to_transform,
)
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store.graph_rows import EdgeKind

_MIN_LOOP_COUNT = 10
_MAX_MEAN_CHI_SQUARED = 7.5  # With 6 degrees of freedom, and the loops' covariances alone.
_MIN_SPANNED_FRACTION = 0.5  # Of the path, between the two ends of one loop.
_EXTRINSICS_SIGMA = 0.05  # Meters and radians, of extrinsics that the steps gave.


def fit_drift_free_extrinsics(
    graph: PoseGraph, odometry_by_node: Mapping[int, KeyframeOdometry], T_base_camera: np.ndarray
) -> np.ndarray | None:
    """Return extrinsics near `T_base_camera` with which the raw odometry explains every loop.

    Returns None if there are none, or if the loops are too few or too short to show drift.
    """
    edges, nodes = graph.edges.get_used_rows(), list(odometry_by_node)
    is_loop = edges["is_accepted"] & (edges["kind"] == EdgeKind.LOOP)
    loops = edges[is_loop & np.isin(edges["first"], nodes) & np.isin(edges["second"], nodes)]
    if len(loops) < _MIN_LOOP_COUNT:
        return None
    ends = [[odometry_by_node[node] for node in loops[end]] for end in ("first", "second")]
    starts_m, ends_m = (np.array([each.path_length_m for each in side]) for side in ends)
    path_length_m = np.ptp([each.path_length_m for each in odometry_by_node.values()])
    if abs(ends_m - starts_m).max() < _MIN_SPANNED_FRACTION * path_length_m:
        return None
    first_poses, second_poses = (np.array([each.pose for each in side]) for side in ends)
    base_steps = invert_transform(first_poses) @ second_poses
    whitening = np.linalg.inv(np.linalg.cholesky(loops["covariance"]))

    def get_extrinsics(change: np.ndarray) -> np.ndarray:
        return np.asarray(T_base_camera @ vector_to_transform(change[None])[0])

    def compute_residuals(change: np.ndarray) -> np.ndarray:
        extrinsics = get_extrinsics(change)
        errors = invert_transform(extrinsics @ loops["transform"]) @ base_steps @ extrinsics
        whitened = whitening @ transform_to_vector(errors)[..., None]
        return np.append(whitened, change / _EXTRINSICS_SIGMA)

    # The change is small, so one Gauss-Newton step suffices.
    residuals = compute_residuals(np.zeros(6))
    jacobian = np.transpose([compute_residuals(step) - residuals for step in 1e-4 * np.eye(6)])
    change = np.linalg.lstsq(jacobian / 1e-4, -residuals, rcond=None)[0]
    mean_chi_squared = (compute_residuals(change) ** 2).sum() / len(loops)
    return get_extrinsics(change) if mean_chi_squared < _MAX_MEAN_CHI_SQUARED else None
