"""Keyframes with random descriptors, so that a test controls exactly what two of them share."""

from dataclasses import replace

import numpy as np

from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe, Keypoints

TRACK = Track("", 0, "")


def make_keyframe(seed, travel=None, track=TRACK):
    rng = np.random.default_rng(seed)
    pixel_indices = rng.choice(160 * 120, 250, replace=False)
    points = np.column_stack([pixel_indices % 160, pixel_indices // 160]).astype(np.uint8)
    return Keyframe(
        Origin(track, seed),
        10.0 * seed if travel is None else travel,
        rng.integers(0, 256, 128, np.uint8),
        cells=rng.integers(0, 256, (9, 12, 32), np.uint8),
        points=Keypoints(points, rng.integers(0, 256, (250, 32), np.uint8)),
    )


def paste_region(frame, source, rows=slice(0, 9), columns=slice(0, 12), shift_cells=0):
    """Return `frame` with `rows` and `columns` of `source` pasted `shift_cells` to the right."""
    cells = frame.cells.copy()
    target = slice(columns.start + shift_cells, columns.stop + shift_cells)
    cells[rows, target] = source.cells[rows, columns]

    def is_inside(points, column_range):
        x, y = (points.positions.astype(int) * (12, 9) // (160, 120)).T
        return (
            (column_range.start <= x)
            & (x < column_range.stop)
            & (rows.start <= y)
            & (y < rows.stop)
        )

    kept_mask, pasted_mask = ~is_inside(frame.points, target), is_inside(source.points, columns)
    shifted = source.points.positions[pasted_mask] + np.uint8([shift_cells * 13, 0])
    points = Keypoints(
        np.vstack([frame.points.positions[kept_mask], shifted]),
        np.vstack([frame.points.descriptors[kept_mask], source.points.descriptors[pasted_mask]]),
    )
    return replace(frame, cells=cells, points=points)
