"""Draws a path from above, before and after its correction."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from denseloop_ros.correction import Correction
from denseloop_ros.evaluate.report import Report
from denseloop_ros.io.outputs.top_view import Layer, compute_z_up_rotation, draw_top_view

_ODOMETRY_COLOR, _OPTIMIZED_COLOR, _LOOP_COLOR = (
    (70, 110, 225),
    (170, 100, 20),
    (90, 170, 40),
)  # BGR


def draw_paths(path: Path, correction: Correction) -> None:
    paths = correction.paths
    layers = [
        Layer("odometry", [each.aligned_odometry[:, :3, 3] for each in paths], _ODOMETRY_COLOR),
        Layer("loops", list(_list_loop_lines(correction)), _LOOP_COLOR),
        Layer("corrected", [each.optimized[:, :3, 3] for each in paths], _OPTIMIZED_COLOR, 2),
    ]
    draw_top_view(path, layers, _compute_view_rotation(correction))


def add_paths_to_report(report: Report, correction: Correction) -> None:
    rotation, rows = _compute_view_rotation(correction).T, []
    for each in correction.paths:
        positions = (
            poses[:, :3, 3] @ rotation for poses in (each.aligned_odometry, each.optimized)
        )
        gap = np.array([each.stamps_ns[-1], *[np.nan] * 6])
        rows += [np.column_stack([each.stamps_ns, *positions]), gap]
    table = np.vstack(rows[:-1])
    report.set_paths(table[:, 0], table[:, 1:4], table[:, 4:])


def _compute_view_rotation(correction: Correction) -> np.ndarray:
    return compute_z_up_rotation(np.vstack([each.aligned_odometry for each in correction.paths]))


def _list_loop_lines(correction: Correction) -> Iterator[np.ndarray]:
    """Yield the ends of each accepted loop within one session, if there is only one path."""
    (stamps_ns, _, poses, _), *others = correction.paths
    for loop, is_accepted in [] if others else correction.loops:
        if is_accepted and loop.query.track.session == loop.match.track.session:
            rows = np.searchsorted(stamps_ns, [loop.query.stamp_ns, loop.match.stamp_ns])
            yield poses[rows.clip(max=len(poses) - 1), :3, 3]
