"""Writes an occupancy grid as Nav2's `map_server` reads it, and a point cloud as PLY."""

from pathlib import Path

import numpy as np
import yaml

from denseloop_ros.io.outputs.files import write_file_atomically
from denseloop_ros.io.outputs.ownership import OWNER_MARK
from denseloop_ros.mapping.grid import FREE, OCCUPIED, OccupancyGrid

# `map_server` reads a gray level g as the occupancy 1 − g/255. For unknown cells that is 0.1961,
# so `free_thresh` must be below it.
_OCCUPIED_GRAY, _UNKNOWN_GRAY, _FREE_GRAY = 0, 205, 254
_THRESHOLDS = {"occupied_thresh": 0.65, "free_thresh": 0.196}


def write_grid_image(path: Path, grid: OccupancyGrid) -> None:
    """Write `grid` as a binary PGM, whose first row has the greatest y."""
    cells = grid.cells[::-1]
    image = np.full(cells.shape, _UNKNOWN_GRAY, np.uint8)
    image[cells == FREE], image[cells == OCCUPIED] = _FREE_GRAY, _OCCUPIED_GRAY
    header = f"P5\n# {OWNER_MARK}\n{cells.shape[1]} {len(cells)}\n255\n"
    write_file_atomically(path, [header.encode(), image.tobytes()])


def write_grid_yaml(path: Path, grid: OccupancyGrid, image_name: str) -> None:
    """`image_name` is relative to the directory of `path`."""
    fields = {
        "image": image_name,
        "mode": "trinary",
        "resolution": grid.resolution_m,
        "origin": [*grid.origin_m, 0.0],
        "negate": 0,
        **_THRESHOLDS,
    }
    text = yaml.safe_dump(fields, default_flow_style=None, sort_keys=False, allow_unicode=True)
    write_file_atomically(path, [f"# {OWNER_MARK}\n{text}".encode()])


def write_ply(path: Path, points_m: np.ndarray) -> None:
    """Write the N×3 `points_m` as a binary PLY file."""
    header = [
        *("ply", "format binary_little_endian 1.0", f"comment {OWNER_MARK}"),
        f"element vertex {len(points_m)}",
        *(f"property float {axis}" for axis in "xyz"),
        "end_header\n",
    ]
    content = points_m.astype("<f4", copy=False).tobytes()
    write_file_atomically(path, ["\n".join(header).encode(), content])
