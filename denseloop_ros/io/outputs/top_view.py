"""Draws trajectories from above, with a legend and a scale bar.

It uses OpenCV, because importing Matplotlib takes longer than correcting a short recording.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.io.outputs.files import write_file_atomically
from denseloop_ros.io.outputs.ownership import mark_png

_WIDTH_PX, _HEIGHT_PX, _MARGIN_PX = 1000, 800, 70
_LEGEND_COLUMN_COUNT, _MAX_LEGEND_ENTRIES = 4, 12
_TEXT_COLOR = 50, 50, 50
_SUBPIXEL_BITS = 4


class Layer(NamedTuple):
    name: str
    polylines: list[np.ndarray]  # Each is N×3, in meters. A single point is drawn as a dot.
    color: tuple[int, ...]  # BGR
    width_px: int = 1


def compute_z_up_rotation(poses: np.ndarray) -> np.ndarray:
    """Return the 3×3 rotation that makes z point up for the N×4×4 `poses`.

    The odometry of an optical frame has y down, and moves in x and z.
    """
    _, y_extent, z_extent = np.ptp(poses[:, :3, 3], axis=0)
    is_optical = z_extent > y_extent and abs(poses[0, 1, 1]) > abs(poses[0, 2, 1])
    return np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]) if is_optical else np.eye(3)


def draw_top_view(path: Path, layers: Sequence[Layer], z_up_rotation: np.ndarray) -> None:
    """Write `layers` to the PNG file `path`, rotated by `z_up_rotation` and projected along z."""
    projection = z_up_rotation[:2].T
    points_m = np.vstack([line for layer in layers for line in layer.polylines]) @ projection
    min_m, max_m = points_m.min(axis=0), points_m.max(axis=0)
    plot_size_px = np.array([_WIDTH_PX, _HEIGHT_PX]) - 2 * _MARGIN_PX
    pixels_per_m = (plot_size_px / np.maximum(max_m - min_m, 0.1)).min()

    def project_polyline(line: np.ndarray) -> np.ndarray:
        centered_m = (line if len(line) > 1 else line[[0, 0]]) @ projection - (min_m + max_m) / 2
        pixels = centered_m * (pixels_per_m, -pixels_per_m) + (_WIDTH_PX / 2, _HEIGHT_PX / 2)
        return (pixels * 2**_SUBPIXEL_BITS).round().astype(np.int32)

    image = np.full((_HEIGHT_PX, _WIDTH_PX, 3), 255, np.uint8)
    for index, (name, polylines, color, width_px) in enumerate(layers):
        projected = list(map(project_polyline, polylines))
        cv2.polylines(image, projected, False, color, width_px, cv2.LINE_AA, _SUBPIXEL_BITS)
        if index < _MAX_LEGEND_ENTRIES:
            row, column = divmod(index, _LEGEND_COLUMN_COUNT)
            _draw_labeled_line(image, (_MARGIN_PX + 220 * column, 16 + 20 * row), 30, color, name)
    bar_m = 10.0 ** math.floor(math.log10(plot_size_px[0] / 2 / pixels_per_m))
    bar_start = _MARGIN_PX, _HEIGHT_PX - _MARGIN_PX // 2
    _draw_labeled_line(image, bar_start, round(bar_m * pixels_per_m), _TEXT_COLOR, f"{bar_m:g} m")
    write_file_atomically(path, [mark_png(cv2.imencode(".png", image)[1].tobytes())])


def _draw_labeled_line(
    image: np.ndarray, start: tuple[int, int], length_px: int, color: Sequence[int], label: str
) -> None:
    x, y = start
    cv2.line(image, start, (x + length_px, y), color, 2)
    origin = x + length_px + 10, y + 6
    cv2.putText(image, label, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.55, _TEXT_COLOR, 1, cv2.LINE_AA)
