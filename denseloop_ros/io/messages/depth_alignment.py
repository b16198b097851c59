"""Resamples a depth image that has its own `CameraInfo` (REP 118) to the camera's pixels."""

import logging
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from denseloop_ros.errors import BadFrame
from denseloop_ros.frame import Calibration
from denseloop_ros.metric.camera_model import (
    InvalidGeometryError,
    scale_intrinsics,
    unproject_pixels,
)
from denseloop_ros.metric.rigid import make_homogeneous

logger = logging.getLogger(__name__)

_MAX_ALIGNED_SHIFT_PX = 0.5
_GRID_SIZE = 65  # The mapping is smooth, so it is computed on a grid and interpolated.
_MIN_OUTPUT_HEIGHT = 120  # Rounding a smaller size would change the aspect ratio.


class DepthAligner:
    """The two cameras must share an optical frame. Several threads may call `align_depth`."""

    def __init__(self) -> None:
        self._cache: tuple[Any, np.ndarray | None] = (None, None)  # The last key, and its map.

    def align_depth(
        self, depth: np.ndarray, depth_camera: Calibration, camera: Calibration
    ) -> np.ndarray:
        """Return `depth` as `camera` sees it, with 0 outside its view. Raises `BadFrame`."""
        key = depth.shape, _make_key(depth_camera), _make_key(camera)
        cached_key, pixel_map = self._cache
        if key != cached_key:
            try:
                depth_camera = scale_intrinsics(depth_camera, depth.shape[1], depth.shape[0])
                pixel_map = _compute_pixel_map(depth_camera, camera)
            except InvalidGeometryError as error:
                raise BadFrame("depth", f"it cannot be aligned, since {error}") from None
            if pixel_map is not None and cached_key is None:
                logger.info("The depth has its own intrinsics, and is resampled to the image's.")
            self._cache = key, pixel_map
        if pixel_map is None:
            return depth
        # Interpolation would invent surfaces between a near and a far object.
        return cv2.remap(depth, pixel_map[..., 0], pixel_map[..., 1], cv2.INTER_NEAREST)


def _make_key(camera: Calibration) -> Calibration:
    return replace(camera, matrix=camera.matrix.tobytes())  # type: ignore[arg-type]


def _compute_pixel_map(depth_camera: Calibration, camera: Calibration) -> np.ndarray | None:
    """Return the depth pixel for each output pixel as H×W×2, or None if the views coincide."""
    depth_size = np.array([depth_camera.width, depth_camera.height])
    size = np.array([camera.width, camera.height]) if camera.width else depth_size
    camera = scale_intrinsics(camera, *size.tolist())
    fractions = np.dstack(np.meshgrid(*[np.linspace(0, 1, _GRID_SIZE)] * 2)).reshape(-1, 2)
    grid = _project_rays(unproject_pixels(fractions * size - 0.5, camera), depth_camera)
    if not (np.abs(grid - (fractions * depth_size - 0.5)) > _MAX_ALIGNED_SHIFT_PX).any():
        return None
    # Keep the depth's angular resolution, since enlarged pixels would look like steps.
    scale = max(depth_camera.matrix[0, 0] / camera.matrix[0, 0], _MIN_OUTPUT_HEIGHT / size[1])
    counts = np.rint(size * min(scale, 1)).astype(int)
    pixel_map = grid.reshape(_GRID_SIZE, _GRID_SIZE, 2)
    for axis, count in enumerate(counts[::-1]):
        lower, weights = np.divmod((np.arange(count) + 0.5) / count * (_GRID_SIZE - 1), 1)
        before, after = (pixel_map.take(lower.astype(int) + step, axis) for step in (0, 1))
        pixel_map = before + (after - before) * weights.reshape(-1, *[1] * (2 - axis))
    return np.nan_to_num(pixel_map, nan=-1).clip(-1, 2**15 - 1).astype(np.float32)


def _project_rays(rays: np.ndarray, camera: Calibration) -> np.ndarray:
    is_fisheye = camera.model in ("equidistant", "fisheye")
    count = 4 if is_fisheye else 14
    distortion = np.array([*camera.distortion, *[0.0] * count][:count])
    project = cv2.fisheye.projectPoints if is_fisheye else cv2.projectPoints
    points, zero = make_homogeneous(rays)[None], np.zeros(3)
    return project(points, zero, zero, camera.matrix, distortion)[0].reshape(-1, 2)
