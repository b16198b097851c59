"""A dense depth image from a rectified stereo pair."""

import math

import cv2
import numpy as np

_PIXEL_COUNT = 256 * 192
_SEARCH_RANGE_PX, _COARSE_SEARCH_RANGE_PX = 48, 32  # Each must be a multiple of 16.
_BLOCK_SIDE_PX, _UNIQUENESS_PERCENT = 9, 25
_MAX_SPECKLE_AREA_PX = 200
_HOLE_KERNEL = np.ones((11, 11))  # A narrower hole is a depth edge, which must stay unknown.
_DISPARITY_SCALE = 16  # OpenCV's disparities are fixed-point, and negative where unknown.
# The range ends where this disparity error becomes this depth error.
_DISPARITY_SIGMA_PX, _MAX_DEPTH_SIGMA_M = 0.25, 0.2


def compute_stereo_depth(
    left: np.ndarray, right: np.ndarray, disparity_at_1m_px: float
) -> tuple[np.ndarray, float]:
    """Return the depth of the gray image `left`, 0 where unknown, and its range, in meters.

    Block matching is exact where there is texture. Semi-global matching at half the resolution
    fills the rest, such as a plain floor.
    """
    scale = min(math.sqrt(_PIXEL_COUNT / left.size), 1)
    disparities = _match_images(_create_block_matcher(), left, right, scale)
    coarse = _match_images(_create_semi_global_matcher(), left, right, scale / 2)
    coarse = cv2.resize(2 * coarse, disparities.shape[::-1], interpolation=cv2.INTER_NEAREST)
    is_large_hole = cv2.erode((disparities < 0).view(np.uint8), _HOLE_KERNEL).view(bool)
    disparities = np.where(is_large_hole, coarse, disparities)
    disparity_at_1m_px *= scale
    depth_m = np.float32(_DISPARITY_SCALE * disparity_at_1m_px) / disparities.clip(min=1)
    max_range_m = math.sqrt(disparity_at_1m_px * _MAX_DEPTH_SIGMA_M / _DISPARITY_SIGMA_PX)
    return depth_m * (disparities >= 0), max_range_m


def _create_block_matcher() -> cv2.StereoMatcher:
    matcher = cv2.StereoBM.create(_SEARCH_RANGE_PX, _BLOCK_SIDE_PX)
    matcher.setUniquenessRatio(_UNIQUENESS_PERCENT)
    return matcher


def _create_semi_global_matcher() -> cv2.StereoMatcher:
    return cv2.StereoSGBM.create(
        numDisparities=_COARSE_SEARCH_RANGE_PX,
        blockSize=5,
        P1=200,
        P2=800,
        uniquenessRatio=_UNIQUENESS_PERCENT,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )


def _match_images(
    matcher: cv2.StereoMatcher, left: np.ndarray, right: np.ndarray, scale: float
) -> np.ndarray:
    """Return the disparities of `left` resized by `scale`, without small isolated regions."""
    size = max(round(scale * left.shape[1]), 1), max(round(scale * len(left)), 1)
    if min(size) <= _BLOCK_SIDE_PX:
        return np.full(size[::-1], -1, np.int16)
    # A matcher skips a left border as wide as its search range.
    border_px = matcher.getNumDisparities()
    resized = (cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in (left, right))
    padded = [
        cv2.copyMakeBorder(each, 0, 0, border_px, 0, cv2.BORDER_REPLICATE) for each in resized
    ]
    matcher.setDisp12MaxDiff(1)
    disparities = matcher.compute(padded[0], padded[1])[:, border_px:].copy()
    # A match in the padding is a guess.
    disparities[disparities > _DISPARITY_SCALE * np.arange(size[0])] = -1
    cv2.filterSpeckles(disparities, -1, _MAX_SPECKLE_AREA_PX, _DISPARITY_SCALE)
    return disparities
