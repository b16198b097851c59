"""Renders textured panels, with one perspective warp for each and a depth buffer."""

import cv2
import numpy as np

from denseloop_ros.frame import Calibration
from denseloop_ros.metric.camera_model import unproject_pixels
from denseloop_ros.metric.rigid import transform_points
from denseloop_ros.sim.scene import Panel

NEAR_PLANE_M = 0.1


class Renderer:
    def __init__(self, panels: list[Panel], calibration: Calibration) -> None:
        self._panels = panels
        self._corners = np.array([panel.corners for panel in panels])
        self._matrix, self._size = calibration.matrix, (calibration.width, calibration.height)
        self._distortion_map = None
        if any(calibration.distortion):
            # Render a pinhole view that covers the lens, and remap it to the distorted pixels.
            pixels = np.mgrid[: calibration.width, : calibration.height].T.astype(float)
            rays = unproject_pixels(pixels.reshape(-1, 2), calibration)
            focal_px = calibration.matrix[0, 0]
            center = 1 - focal_px * rays.min(axis=0)
            self._distortion_map = (
                (focal_px * rays + center).reshape(pixels.shape).astype(np.float32)
            )
            self._matrix = np.array([[focal_px, 0, center[0]], [0, focal_px, center[1]], [0, 0, 1]])
            self._size = (self._distortion_map.max(axis=(0, 1)) + 2).astype(int).tolist()

    def render_view(self, T_world_camera: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the BGR image and the depth in meters for the 4×4 `T_world_camera`."""
        width, height = self._size
        image = np.zeros((height, width, 3), np.uint8)
        inverse_depth = np.full((height, width), 1e-3, np.float32)
        corners = transform_points(np.linalg.inv(T_world_camera), self._corners) @ self._matrix.T
        # Each maps a panel's (u, v, 1), with u and v from 0 to 1, to (x·depth, y·depth, depth).
        origin = corners[:, 0]
        to_image = np.stack([corners[:, 1] - origin, corners[:, 3] - origin, origin], axis=2)
        x, y, z = corners.transpose(2, 0, 1)
        outside = np.array([z < NEAR_PLANE_M, x < -z, y < -z, x > width * z, y > height * z])
        visible = np.flatnonzero(
            (np.linalg.det(to_image) > 1e-6) & ~outside.all(axis=2).any(axis=0)
        )
        # Nearest first, so that occluded panels are rejected early.
        for index in visible[z[visible].mean(axis=1).argsort()]:
            _draw_panel(self._panels[index], corners[index], to_image[index], image, inverse_depth)
        if self._distortion_map is not None:
            distorted = [
                cv2.remap(layer, self._distortion_map, None, cv2.INTER_LINEAR)
                for layer in (image, inverse_depth)
            ]
            return distorted[0], 1 / distorted[1]
        return image, 1 / inverse_depth


def _draw_panel(
    panel: Panel,
    corners: np.ndarray,
    to_image: np.ndarray,
    image: np.ndarray,
    inverse_depth: np.ndarray,
) -> None:
    polygon = _project_clipped_polygon(corners.tolist())
    left, top = (max(int(value), 0) for value in polygon.min(axis=0))
    right, bottom = (max(int(value) + 2, 0) for value in polygon.max(axis=0))
    buffer = inverse_depth[top:bottom, left:right]
    if not buffer.size or buffer.min() * max(corners[:, 2].min(), NEAR_PLANE_M) > 1:
        return
    rows, columns = buffer.shape
    to_panel = np.linalg.inv(to_image) @ [[1, 0, left], [0, 1, top], [0, 0, 1]]
    a, b, c = to_panel[2].tolist()
    panel_inverse_depth = (
        a * np.arange(columns, dtype="f4") + (b * np.arange(rows, dtype="f4") + c)[:, None]
    )
    mask = np.zeros(buffer.shape, np.uint8)
    cv2.fillConvexPoly(mask, ((polygon - (left, top)) * 16).astype(np.int32), 1, shift=4)
    mask &= panel_inverse_depth > buffer
    if not cv2.countNonZero(mask):
        return

    # Select the mipmap with about one texel per pixel at the center of the bounding box.
    center = to_panel @ (columns / 2, rows / 2, 1)
    jacobian = (to_panel[:2, :2] - np.outer(center[:2] / center[2], (a, b))) / center[2]
    texels_per_pixel = np.hypot(*jacobian.T) * panel.texture.shape[1::-1]
    texture = panel.get_mipmap(*np.log2(1.4 * texels_per_pixel).clip(0, 6).astype(int).tolist())
    to_texture = [[texture.shape[1], 0, -0.5], [0, texture.shape[0], -0.5], [0, 0, 1]] @ to_panel
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(
        texture, to_texture, (columns, rows), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    cv2.copyTo(warped, mask, image[top:bottom, left:right])
    cv2.copyTo(panel_inverse_depth, mask, buffer)


def _project_clipped_polygon(corners: list[list[float]]) -> np.ndarray:
    """Clip the homogeneous `corners` to the near plane, and return the polygon in pixels."""
    points = []
    for (x, y, z), (next_x, next_y, next_z) in zip(corners, corners[1:] + corners[:1], strict=True):
        if z >= NEAR_PLANE_M:
            points.append((x / z, y / z))
        if (z >= NEAR_PLANE_M) != (next_z >= NEAR_PLANE_M):
            fraction = (NEAR_PLANE_M - z) / (next_z - z)
            points.append(
                (
                    (x + fraction * (next_x - x)) / NEAR_PLANE_M,
                    (y + fraction * (next_y - y)) / NEAR_PLANE_M,
                )
            )
    return np.array(points)
