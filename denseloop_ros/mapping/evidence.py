"""Accumulates what the scans say about each cell of a grid.

A ray that passes over a low obstacle or under a shelf says nothing about it. So a cell counts as
missed only if a scan sees through the height at which it was hit.
"""

import math

import cv2
import numpy as np

from denseloop_ros.mapping.options import MappingOptions
from denseloop_ros.mapping.projection import GroundScan

_BIN_RAD = math.radians(2)  # Of azimuth and elevation. It exceeds the spacing of the samples.
_AZIMUTH_COUNT = round(2 * math.pi / _BIN_RAD)
_BIN_AZIMUTHS_RAD = (np.arange(_AZIMUTH_COUNT) + 0.5) * _BIN_RAD - math.pi
_BIN_DIRECTIONS = np.column_stack([np.cos(_BIN_AZIMUTHS_RAD), np.sin(_BIN_AZIMUTHS_RAD)])
_HEIGHT_ERROR_PER_M = 0.015  # Of a floor point, from the error of the camera's tilt.
_MISS_MARGIN_M, _MISS_MARGIN_RATIO = 0.1, 1.05  # How far beyond a cell a ray must end.
_MAX_MISSES_PER_HIT = 2
_SUPPORT_SIDE_M, _MIN_SUPPORT_COUNT = 0.2, 3  # Fewer points of a scan in such a square are noise.
_SUBPIXEL_BITS = 4


class CellEvidence:
    """Call `add_hits` with every scan, and then `add_misses` with every scan.

    Arrays have `shape`, with rows along y. `origin_m` is the outer corner of cell (0, 0).
    """

    def __init__(
        self, origin_m: np.ndarray, shape: tuple[int, int], options: MappingOptions
    ) -> None:
        self._origin_m, self._options = origin_m, options
        self.is_observed = np.zeros(shape, np.uint8)  # 1 if a scan saw the cell free.
        # `_MAX_MISSES_PER_HIT` for each scan that hit the cell, less one for each that missed it.
        self.votes = np.zeros(shape, np.int16)
        self._heights_m = np.zeros(shape, np.float16)  # Of the latest hit.

    def add_hits(self, scan: GroundScan) -> None:
        """Count the obstacles of `scan`, and mark the floor up to the nearest as observed."""
        heights_m = scan.offsets_m[2] + scan.camera_m[2]
        tolerances_m = self._options.min_height_m + _HEIGHT_ERROR_PER_M * scan.distances_m
        is_relevant = (heights_m > -tolerances_m) & (heights_m < self._options.max_height_m)
        is_obstacle = is_relevant & (heights_m > tolerances_m)
        is_obstacle &= scan.distances_m < scan.max_range_m
        is_obstacle[is_obstacle] = _has_support(scan.offsets_m[:2, is_obstacle])
        positions_m = scan.offsets_m[:2, is_obstacle].T + scan.camera_m[:2]
        columns, rows = np.floor(self._convert_to_cells(positions_m)).astype(int).T
        max_votes = np.iinfo(self.votes.dtype).max - _MAX_MISSES_PER_HIT
        self.votes[rows, columns] = (
            self.votes[rows, columns].clip(0, max_votes) + _MAX_MISSES_PER_HIT
        )
        self._heights_m[rows, columns] = heights_m[is_obstacle]

        bins, free_ranges_m = _get_azimuth_bins(scan.azimuths_rad), np.zeros(_AZIMUTH_COUNT)
        np.maximum.at(free_ranges_m, bins[is_relevant], scan.distances_m[is_relevant])
        np.minimum.at(free_ranges_m, bins[is_obstacle], scan.distances_m[is_obstacle])
        outline_m = _BIN_DIRECTIONS * free_ranges_m.clip(max=scan.max_range_m)[:, None]
        outline = self._convert_to_pixels(outline_m + scan.camera_m[:2])
        cv2.fillPoly(self.is_observed, [outline], (1,), shift=_SUBPIXEL_BITS)

    def add_misses(self, scan: GroundScan) -> None:
        """Count the cells that were hit, but that `scan` sees through."""
        corners_m = scan.camera_m[:2] + np.array([[-scan.max_range_m], [scan.max_range_m]])
        (left, bottom), (right, top) = self._convert_to_cells(corners_m).astype(int).clip(min=0)
        rows, columns = np.nonzero(self.votes[bottom:top, left:right] > 0)
        rows, columns = rows + bottom, columns + left
        centers_m = (np.column_stack([columns, rows]) + 0.5) * self._options.resolution_m
        x, y = (centers_m + self._origin_m - scan.camera_m[:2]).T
        distances_m = np.hypot(x, y)
        elevations = _get_elevation_bins(
            self._heights_m[rows, columns].astype(float) - scan.camera_m[2], distances_m
        )
        ray_ends_m = _build_range_image(scan)[elevations, _get_azimuth_bins(np.arctan2(y, x))]
        is_missed = ray_ends_m > _MISS_MARGIN_RATIO * distances_m + _MISS_MARGIN_M
        is_missed &= distances_m < scan.max_range_m
        self.votes[rows[is_missed], columns[is_missed]] -= 1
        self.is_observed[rows[is_missed], columns[is_missed]] = 1

    def draw_steps(self, steps_m: np.ndarray, radius_m: float, clears_obstacles: bool) -> None:
        """Mark the cells within `radius_m` of the N×2×2 `steps_m` as observed, or as unoccupied."""
        thickness = max(round(2 * radius_m / self._options.resolution_m), 1)
        image, value = (self.votes, 0) if clears_obstacles else (self.is_observed, 1)
        lines = list(self._convert_to_pixels(steps_m))
        cv2.polylines(image, lines, False, (value,), thickness, shift=_SUBPIXEL_BITS)

    def _convert_to_cells(self, positions_m: np.ndarray) -> np.ndarray:
        return (positions_m - self._origin_m) / self._options.resolution_m

    def _convert_to_pixels(self, positions_m: np.ndarray) -> np.ndarray:
        """Return OpenCV's fixed-point coordinates, in which a cell's center is an integer."""
        pixels = (self._convert_to_cells(positions_m) - 0.5) * 2**_SUBPIXEL_BITS
        return pixels.round().astype(np.int32)


def _has_support(offsets_m: np.ndarray) -> np.ndarray:
    """Mark those of the 2×N `offsets_m` that share their square with enough others."""
    x, y = ((offsets_m - offsets_m.min(initial=0)) / _SUPPORT_SIDE_M).astype(int)
    squares = x + y * (x.max(initial=0) + 1)
    return np.bincount(squares)[squares] >= _MIN_SUPPORT_COUNT


def _build_range_image(scan: GroundScan) -> np.ndarray:
    """Return the least distance in and around each bin of elevation and azimuth, or 0 if empty."""
    ranges_m = np.full((_AZIMUTH_COUNT // 2 + 1, _AZIMUTH_COUNT), np.inf)
    elevations = _get_elevation_bins(scan.offsets_m[2], scan.distances_m)
    indices = elevations * _AZIMUTH_COUNT + _get_azimuth_bins(scan.azimuths_rad)
    np.minimum.at(ranges_m.reshape(-1), indices, scan.distances_m)
    return np.where(np.isfinite(ranges_m), cv2.erode(ranges_m, np.ones((3, 3))), 0)


def _get_azimuth_bins(azimuths_rad: np.ndarray) -> np.ndarray:
    return ((azimuths_rad + math.pi) / _BIN_RAD).astype(int) % _AZIMUTH_COUNT


def _get_elevation_bins(rises_m: np.ndarray, distances_m: np.ndarray) -> np.ndarray:
    return ((np.arctan2(rises_m, distances_m) + math.pi / 2) / _BIN_RAD).astype(int)
