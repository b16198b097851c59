"""Builds a map's occupancy grid from its keyframes' depth and optimized poses."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.mapping.evidence import CellEvidence
from denseloop_ros.mapping.floor import Floor, find_floor
from denseloop_ros.mapping.options import MappingOptions
from denseloop_ros.mapping.path import extract_base_paths
from denseloop_ros.mapping.projection import GroundProjection
from denseloop_ros.mapping.scans import ScanReader
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store import KeyframeStore

UNKNOWN, FREE, OCCUPIED = -1, 0, 100
MAX_CELL_COUNT = 25_000_000  # A square of 250 m at 5 cm.
# Around the base's path: unknown cells become free, and nearer still, so do occupied ones.
_OBSERVED_RADIUS_M, _CLEARED_RADIUS_M = 0.25, 0.1
_MAX_UNREPORTED_TILT_DEG, _MAX_UNREPORTED_CLIMB_M = 5.0, 2.0


@dataclass(frozen=True)
class OccupancyGrid:
    """The contents of a `nav_msgs/OccupancyGrid`, whose axes are the map frame's."""

    resolution_m: float
    origin_m: tuple[float, float]  # The x and y of the outer corner of cell (0, 0).
    cells: np.ndarray  # int8[height, width], with rows along +y. `cells.ravel()` is `data`.
    warnings: tuple[str, ...] = ()  # Sentences on what was left out or assumed.


def build_occupancy_grid(
    store: KeyframeStore, graph: PoseGraph, options: MappingOptions | None = None
) -> OccupancyGrid:
    """Return the grid of the keyframes of `store` that `graph` has joined to the map's frame.

    `graph` must not change meanwhile. Raises `NoDepthError`, or another `DenseLoopError` if there
    is no floor or the grid would exceed `MAX_CELL_COUNT`.
    """
    options = options or MappingOptions()
    reader = ScanReader(store, graph, options.session, options.max_range_m)
    floor, paths = find_floor(reader), extract_base_paths(reader, graph)
    base_positions_m = np.vstack([path.positions_m for path in paths.values()])
    projection = GroundProjection(floor, base_positions_m)
    camera_positions_m = [pose[:3, 3] for pose in reader.pose_by_key.values()]
    origin_m, shape = _compute_bounds(
        projection.project_points(np.vstack([base_positions_m, camera_positions_m])),
        max(reader.max_range_m, _OBSERVED_RADIUS_M),
        options.resolution_m,
    )

    evidence = CellEvidence(origin_m, shape, options)
    for scan in reader:
        evidence.add_hits(projection.project_scan(scan))
    for scan in reader:
        evidence.add_misses(projection.project_scan(scan))
    for track, path in paths.items():
        stops_m = np.stack([path.positions_m] * 2, axis=1)
        steps_m = projection.project_points(np.vstack([path.steps_m, stops_m]))
        evidence.draw_steps(steps_m, _OBSERVED_RADIUS_M, clears_obstacles=False)
        if track in floor.camera_planes:  # A hand-held camera may pass above a table.
            evidence.draw_steps(steps_m, _CLEARED_RADIUS_M, clears_obstacles=True)

    cells, first_cell = _classify_cells(evidence)
    x_m, y_m = (origin_m + first_cell * options.resolution_m).round(6).tolist()
    warnings = *reader.list_omissions(), *_list_warnings(floor, projection, base_positions_m)
    return OccupancyGrid(options.resolution_m, (x_m, y_m), cells, warnings)


def _compute_bounds(
    positions_m: np.ndarray, margin_m: float, resolution_m: float
) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the origin and the shape of a grid that covers `margin_m` around `positions_m`."""
    first_cell = np.floor((positions_m.min(axis=0) - margin_m) / resolution_m) - 1
    width, height = np.ceil((positions_m.max(axis=0) + margin_m) / resolution_m) + 1 - first_cell
    if not width * height <= MAX_CELL_COUNT:
        raise DenseLoopError(
            f"the grid would have {width:.0f}×{height:.0f} cells of {resolution_m:g} m, expected "
            f"at most {MAX_CELL_COUNT:,} cells: choose larger cells with --resolution"
        )
    return first_cell * resolution_m, (int(height), int(width))


def _classify_cells(evidence: CellEvidence) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells without their unknown margin, and the column and row of the first."""
    # Closing fills the slivers between the outlines of neighboring scans.
    is_free = cv2.morphologyEx(evidence.is_observed, cv2.MORPH_CLOSE, np.ones((3, 3))).view(bool)
    cells = np.where(is_free, np.int8(FREE), np.int8(UNKNOWN))
    cells[evidence.votes > 0] = OCCUPIED
    columns, rows = (np.flatnonzero(cells.max(axis=axis) != UNKNOWN) for axis in (0, 1))
    cropped = cells[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return np.ascontiguousarray(cropped), np.array([columns[0], rows[0]])


def _list_warnings(
    floor: Floor, projection: GroundProjection, base_positions_m: np.ndarray
) -> Iterator[str]:
    if not floor.is_observed:
        yield "The depth shows no floor, so the grid assumes that the base frame lies on it"
    if projection.tilt_deg > _MAX_UNREPORTED_TILT_DEG:
        yield (
            f"The map's frame is tilted by {projection.tilt_deg:.0f}° against the floor, so the "
            "grid is foreshortened. For a level frame, make the map with --camera-pose"
        )
    if (climb_m := np.ptp(base_positions_m @ floor.map_plane[:3])) > _MAX_UNREPORTED_CLIMB_M:
        yield f"The path's height varies by {climb_m:.1f} m, and one grid overlays all its levels"
