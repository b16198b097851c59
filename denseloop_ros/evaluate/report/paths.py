"""The path from above, before and after correction, and each keyframe's position on it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from denseloop_ros.evaluate.report.records import KeyframeRecord
from denseloop_ros.io.outputs.top_view import compute_z_up_rotation

MAX_POLYLINE_POINTS = 5000


@dataclass(frozen=True)
class Correction:
    stamps_ns: np.ndarray
    before: np.ndarray  # N×3, in meters. A row of NaN breaks the line.
    after: np.ndarray


def build_corrected_paths(
    keyframes: list[KeyframeRecord], correction: Correction
) -> list[dict[str, Any]]:
    stamps_ns = correction.stamps_ns
    keyframe_stamps_ns = [keyframe.origin.stamp_ns for keyframe in keyframes]
    paths = []
    for name, positions in (("before", correction.before), ("after", correction.after)):
        known = np.isfinite(positions).all(axis=1)
        if not known.any():
            continue
        order = np.flatnonzero(known)[np.argsort(stamps_ns[known], kind="stable")]
        keyframe_positions = [
            np.interp(keyframe_stamps_ns, stamps_ns[order], positions[order, axis], np.nan, np.nan)
            for axis in (0, 1)
        ]
        is_drawn = ~known
        is_drawn[:: len(is_drawn) // MAX_POLYLINE_POINTS + 1] = is_drawn[-1] = True
        polyline = _serialize_positions(positions[is_drawn, :2])
        paths.append(
            {
                "name": name,
                "polyline": polyline,
                "positions": _serialize_positions(np.column_stack(keyframe_positions)),
            }
        )
    return paths


def build_odometry_paths(keyframes: list[KeyframeRecord]) -> list[dict[str, Any]]:
    """Build the path from the odometry positions of `keyframes`, for a run with no correction."""
    known = [index for index, keyframe in enumerate(keyframes) if keyframe.pose is not None]
    if not known:
        return []
    poses, keyframe_positions = (
        np.array([keyframes[index].pose for index in known]),
        np.full((len(keyframes), 2), np.nan),
    )
    keyframe_positions[known] = poses[:, :3, 3] @ compute_z_up_rotation(poses)[:2].T
    return [{"name": "odometry", "positions": _serialize_positions(keyframe_positions)}]


def _serialize_positions(positions: np.ndarray) -> list[list[float] | None]:
    rounded = positions.round(3)
    known = np.isfinite(rounded).all(axis=1)
    return [
        point if is_known else None for point, is_known in zip(rounded.tolist(), known, strict=True)
    ]
