"""Writes loops.csv."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from denseloop_ros.frame import Origin
from denseloop_ros.io.outputs.output_set import OutputSet
from denseloop_ros.metric.rigid import compute_quaternion
from denseloop_ros.result import Loop

COLUMNS = (
    *("query_id", "match_id", "score", "query_session", "match_session"),
    *("query_camera", "match_camera", "query_robot", "match_robot"),
    *("query_stamp_ns", "match_stamp_ns", "inliers", "x", "y", "z", "qx", "qy", "qz", "qw"),
    "covariance",
)


class LoopsWriter:
    """Writes the file `path` of `outputs`. Each row is readable as soon as it is written.

    With `has_status`, a retracted loop stays in the file as "rejected". Otherwise it is removed.
    """

    def __init__(self, outputs: OutputSet, path: Path, has_status: bool = False) -> None:
        self._columns = COLUMNS + (("status", "chi_squared") if has_status else ())
        self._csv_writer, self._has_status = outputs.open_csv(path, self._columns), has_status
        self._rows: dict[tuple[Origin, Origin], list[object]] = {}

    def write_loop(self, loop: Loop) -> None:
        query, match = loop.query.track, loop.match.track
        measurement = (loop.pose.transform, loop.pose.covariance) if loop.pose else (None, None)
        row = [
            *(loop.query_id, loop.match_id, f"{loop.score:.6f}", query.session, match.session),
            *map(escape_formula, (query.camera, match.camera, query.robot, match.robot)),
            *(loop.query.stamp_ns, loop.match.stamp_ns, loop.inliers),
            *format_pose_columns(*measurement),
        ]
        if self._has_status:
            row += ["accepted", "" if loop.chi_squared is None else f"{loop.chi_squared:.2f}"]
        self._rows[loop.query, loop.match] = row
        self._csv_writer.write_row(row)

    def retract_loops(self, loops: Sequence[Loop]) -> None:
        for loop in loops:
            if self._has_status:
                self._rows[loop.query, loop.match][-2] = "rejected"
            else:
                del self._rows[loop.query, loop.match]
        if loops:
            self._csv_writer.replace_rows([self._columns, *self._rows.values()])


def escape_formula(name: str) -> str:
    """Prefix `name` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def format_pose_columns(pose: np.ndarray | None, covariance: np.ndarray | None) -> list[str]:
    """Format the 4×4 `pose` and its 6×6 `covariance` as the columns from `x` to `covariance`."""
    if pose is None or covariance is None:
        return [""] * 8
    upper_triangle = " ".join(f"{value:.7g}" for value in covariance[np.triu_indices(6)])
    pose_values = *pose[:3, 3], *compute_quaternion(pose)
    return [*(f"{value:.6f}" for value in pose_values), upper_triangle]
