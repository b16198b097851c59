"""Inverse depth (1/m) at image points, from a depth image or a stereo pair. NaN where unknown.

Both sensor types have uniform noise in inverse depth, and it is linear across a plane. Image points
are x and y as fractions of the image size.
"""

from typing import Any

import cv2
import numpy as np

_MAX_PLANE_RESIDUAL_RATIO = 0.04  # Of the mean inverse depth. More indicates a depth edge.
_COARSE_WIDTH_PX, _SEARCH_RANGE_PX = 320, 64  # The search covers a fifth of the image width.
_FLOW_OPTIONS: dict[str, Any] = {
    "winSize": (5, 5),
    "maxLevel": 0,
    "flags": cv2.OPTFLOW_USE_INITIAL_FLOW,
}
_MIN_DISPARITY_PX = 0.5


def sample_inverse_depth(depth: np.ndarray, image_points: np.ndarray) -> np.ndarray:
    """Sample `depth` (meters) by fitting a plane to the 3×3 pixels around each of `image_points`.

    A point on a depth edge has no single depth, so a poor fit gives NaN.
    """
    pixels = image_points * depth.shape[::-1] - 0.5
    centers = pixels.round().clip(1, np.subtract(depth.shape[::-1], 2)).astype(int)
    offsets = np.mgrid[-1:2, -1:2].reshape(2, 9).T
    neighbors = centers[:, None] + offsets
    patches = depth[neighbors[..., 1], neighbors[..., 0]].astype(float)
    patches = 1 / np.where(np.isfinite(patches) & (patches > 0.01), patches, np.nan)
    mean, gradient = patches.mean(axis=1), patches @ offsets / 6
    plane_residual = (patches - gradient @ offsets.T).std(axis=1)
    return np.where(
        plane_residual < _MAX_PLANE_RESIDUAL_RATIO * mean,
        mean + (gradient * (pixels - centers)).sum(axis=1),
        np.nan,
    )


def match_stereo_inverse_depth(
    left: np.ndarray, right: np.ndarray, image_points: np.ndarray, disparity_at_1m_px: float
) -> np.ndarray:
    """Match `image_points` of the rectified grayscale image `left` in `right`.

    Block matching at low resolution gives a coarse disparity, and optical flow refines it.
    `disparity_at_1m_px` is the focal length in pixels times the baseline in meters.
    """
    downscale = max(left.shape[1] / _COARSE_WIDTH_PX, 1)
    downscaled = (
        cv2.resize(image, None, fx=1 / downscale, fy=1 / downscale, interpolation=cv2.INTER_AREA)
        for image in (left, right)
    )
    # `StereoBM` skips a border as wide as its search range, so pad by that width.
    padded = [
        cv2.copyMakeBorder(image, 5, 5, _SEARCH_RANGE_PX + 5, 5, cv2.BORDER_CONSTANT)
        for image in downscaled
    ]
    coarse_map = cv2.StereoBM.create(_SEARCH_RANGE_PX, 9).compute(padded[0], padded[1])
    left_pixels = (image_points * left.shape[::-1] - 0.5).astype(np.float32)
    x, y = (left_pixels / downscale).round().astype(int).T
    coarse_disparity = coarse_map[y + 5, x + _SEARCH_RANGE_PX + 5] / 16 * downscale

    right_pixels = (left_pixels - np.outer(coarse_disparity, (1, 0))).astype(np.float32)
    right_pixels, status, _ = cv2.calcOpticalFlowPyrLK(
        _apply_high_pass(left), _apply_high_pass(right), left_pixels, right_pixels, **_FLOW_OPTIONS
    )
    disparity, vertical_offset = (left_pixels - right_pixels).T
    is_valid = (
        (status.ravel() > 0)
        & (coarse_disparity >= 0)
        & (abs(disparity - coarse_disparity) < downscale)
        & (abs(vertical_offset) < 1)
    )
    return np.where(
        is_valid & (disparity > _MIN_DISPARITY_PX), disparity / disparity_at_1m_px, np.nan
    )


def _apply_high_pass(image: np.ndarray) -> np.ndarray:
    """Subtract the local mean: optical flow assumes equal brightness, and two cameras differ."""
    return cv2.addWeighted(image, 1, cv2.blur(image, (11, 11)), -1, 128)
