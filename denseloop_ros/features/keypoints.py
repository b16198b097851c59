"""Keypoints with binary descriptors, for detail that is finer than DenseNet's cells."""

import cv2
import numpy as np

from denseloop_ros.common.view import HALF_SIZE
from denseloop_ros.metric.corners import rank_within_regions

MAX_KEYPOINT_COUNT = 250
_REGIONS = (4, 5)
_MAX_KEYPOINTS_PER_REGION = 18  # So that one textured region cannot take them all.
_PATCH_SIZE_PX = 31
_BORDER_PX = 4


def find_keypoints(view: np.ndarray, scene_mask: np.ndarray) -> np.ndarray:
    """Corner positions where `scene_mask` is not 0, at `HALF_SIZE` to reduce noise and blur."""
    half = cv2.resize(view, HALF_SIZE, interpolation=cv2.INTER_AREA)
    mask = np.zeros_like(scene_mask)
    mask[_BORDER_PX:-_BORDER_PX, _BORDER_PX:-_BORDER_PX] = scene_mask[
        _BORDER_PX:-_BORDER_PX, _BORDER_PX:-_BORDER_PX
    ]
    corners = cv2.goodFeaturesToTrack(half, 0, 0.0005, 3, mask=mask)
    if corners is None:
        return np.empty((0, 2), np.uint8)
    corners = corners.reshape(-1, 2).astype(int)
    ranks = rank_within_regions((corners + 0.5) / HALF_SIZE, _REGIONS)
    return corners[ranks < _MAX_KEYPOINTS_PER_REGION][:MAX_KEYPOINT_COUNT].astype(np.uint8)


def compute_orb_descriptors(view: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Upright and single-scale, like the views of a revisit, which makes them more selective."""
    if not len(positions):
        return np.empty((0, 32), np.uint8)
    upright = [cv2.KeyPoint(x, y, _PATCH_SIZE_PX, 0) for x, y in (2.0 * positions + 0.5).tolist()]
    orb = cv2.ORB_create(nlevels=1, edgeThreshold=0, patchSize=_PATCH_SIZE_PX)  # type: ignore[attr-defined]
    return orb.compute(view, upright)[1]
