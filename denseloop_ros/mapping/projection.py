"""Projects scans onto the grid's plane.

*Ground coordinates* are the x and y in the map's frame at which the base would be above a point,
and the point's height above the floor. In a level map, x and y are the point's own.
"""

import math
from typing import NamedTuple

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.mapping.floor import Floor
from denseloop_ros.mapping.scans import Scan

_MAX_LEVEL_TILT_DEG = 2.0  # A smaller tilt is a slope, drift or the error of the fit.
_MAX_TILT_DEG = 60.0


class GroundScan(NamedTuple):
    """The known points of a scan, in ground coordinates relative to the camera."""

    camera_m: np.ndarray  # The camera's own ground coordinates.
    offsets_m: np.ndarray  # 3×N
    distances_m: np.ndarray  # Horizontal.
    azimuths_rad: np.ndarray
    max_range_m: float


class GroundProjection:
    """`base_positions_m` is N×3. Raises `DenseLoopError` if the map's z axis does not point up."""

    def __init__(self, floor: Floor, base_positions_m: np.ndarray) -> None:
        self._floor, up = floor, floor.map_plane[:3]
        self.tilt_deg = math.degrees(math.acos(np.clip(up[2], -1, 1)))
        if self.tilt_deg > _MAX_TILT_DEG:
            raise DenseLoopError(
                f"the map's z axis is {self.tilt_deg:.0f}° from vertical, expected at most "
                f"{_MAX_TILT_DEG:.0f}°: make the map again with --camera-pose, and with the "
                "odometry of a base whose z axis points up, or with none"
            )
        self._matrix = np.eye(2, 4)  # From the map's frame to x and y.
        if self.tilt_deg > _MAX_LEVEL_TILT_DEG:
            self._matrix -= np.outer(up[:2], np.append(up, -(base_positions_m @ up).mean()))

    def project_points(self, points_m: np.ndarray) -> np.ndarray:
        """Return the ground x and y of `points_m`, whose last axis is x, y and z in the map."""
        return points_m @ self._matrix[:, :3].T + self._matrix[:, 3]

    def project_scan(self, scan: Scan) -> GroundScan:
        matrix = np.vstack([self._matrix @ scan.T_map_camera, self._floor.get_camera_plane(scan)])
        points_m = scan.points_m.reshape(-1, 3)
        offsets_m = matrix[:, :3] @ points_m[np.isfinite(points_m[:, 0])].T
        x, y, _ = offsets_m
        return GroundScan(
            matrix[:, 3], offsets_m, np.sqrt(x * x + y * y), np.arctan2(y, x), scan.max_range_m
        )
