"""Writes TUM trajectories and g2o graphs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from denseloop_ros.io.outputs.files import write_file_atomically
from denseloop_ros.metric.rigid import (
    adjoint,
    compute_quaternion,
    invert_transform,
    propagate_covariance,
)
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.pose_graph.optimizer import compute_chi_squared, compute_loop_weights
from denseloop_ros.store.graph_rows import EdgeKind

_CHUNK_SIZE = 1000  # Poses.


def write_tum(path: Path, poses: Iterable[tuple[int, np.ndarray]]) -> None:
    """Write pairs of a stamp in nanoseconds and a 4×4 pose."""
    _write_lines(path, _format_tum_lines(iter(poses)))


def write_g2o(path: Path, stamps_path: Path, graph: PoseGraph, T_base_camera: np.ndarray) -> None:
    """Write the graph between base poses, and each vertex's session and stamp as CSV.

    The format has no robust loss, so it gets only the accepted edges, with their final weights. The
    odometry's estimated biases are taken out of the steps.
    """
    nodes, edges = graph.nodes.get_used_rows(), graph.edges.get_used_rows()
    edges, T_camera_base = edges[edges["is_accepted"]], invert_transform(T_base_camera)
    transforms, covariances = graph.get_measurements(edges["id"])[0], edges["covariance"]
    information = np.linalg.inv(propagate_covariance(adjoint(T_base_camera), covariances))
    is_loop = edges["kind"] >= EdgeKind.LOOP
    weights = compute_loop_weights(compute_chi_squared(graph, edges["id"][is_loop]))
    information[is_loop] *= weights[:, None, None]
    vertices = zip(nodes["id"].tolist(), _format_poses(nodes["pose"] @ T_camera_base), strict=True)
    lines = [f"VERTEX_SE3:QUAT {node} {pose}" for node, pose in vertices]
    for (first, second), pose, upper_triangle in zip(
        edges[["first", "second"]].tolist(),
        _format_poses(T_base_camera @ transforms @ T_camera_base),
        information[(slice(None), *np.triu_indices(6))].tolist(),
        strict=True,
    ):
        numbers = " ".join(f"{value:.9g}" for value in upper_triangle)
        lines.append(f"EDGE_SE3:QUAT {first} {second} {pose} {numbers}")
    _write_lines(path, lines)
    rows = (",".join(map(str, row)) for row in nodes[["id", "session", "stamp_ns"]].tolist())
    _write_lines(stamps_path, ["vertex,session,stamp_ns", *rows])


def _format_tum_lines(poses: Iterator[tuple[int, np.ndarray]]) -> Iterator[str]:
    while chunk := list(islice(poses, _CHUNK_SIZE)):
        stamps_ns, transforms = zip(*chunk, strict=True)
        for stamp_ns, pose in zip(stamps_ns, _format_poses(transforms), strict=True):
            seconds, nanoseconds = divmod(abs(stamp_ns), 10**9)
            yield f"{'-' * (stamp_ns < 0)}{seconds}.{nanoseconds:09d} {pose}"


def _format_poses(transforms: Sequence[np.ndarray] | np.ndarray) -> list[str]:
    if not len(transforms):
        return []
    stack, line = np.array(transforms), " ".join(["{:.9f}"] * 7)
    rows = np.hstack([stack[:, :3, 3], compute_quaternion(stack)])
    return [line.format(*row) for row in rows.tolist()]


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    write_file_atomically(path, (f"{line}\n".encode() for line in lines))
