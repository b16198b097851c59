"""The small image that all later steps use, independent of camera resolution and exposure."""

import math
from typing import NamedTuple

import cv2
import numpy as np

VIEW_SIZE = (320, 240)
HALF_SIZE = (160, 120)
MIN_GRAY_RANGE = 24  # Stretching a narrower range would amplify only noise.
MID_GRAY = 0.45


class View(NamedTuple):
    gray: np.ndarray  # At `VIEW_SIZE`.
    scene_mask: np.ndarray  # At `HALF_SIZE`: 0 where something fixed to the camera hides the scene.
    inpaint_mask: np.ndarray | None  # At `HALF_SIZE`: 1 where that is large enough to inpaint.
    aspect_ratio: float = VIEW_SIZE[0] / VIEW_SIZE[1]  # The source image's width over its height.


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize to `size` (width, height) by averaging, first by halving, OpenCV's fast case."""
    double = (2 * size[0], 2 * size[1])
    while image.shape[1] >= 2 * double[0] and image.shape[0] >= 2 * double[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    if image.shape[1::-1] == size:
        return image
    return cv2.resize(cv2.resize(image, double), size, interpolation=cv2.INTER_AREA)


def make_gray_view(image: np.ndarray) -> np.ndarray:
    return resize_image(
        cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.ndim == 3 else image, VIEW_SIZE
    )


def normalize_exposure(gray: np.ndarray) -> np.ndarray:
    """Stretch `gray` to the full range, then apply a gamma that brightens a dark image."""
    histogram = cv2.calcHist([gray], [0], None, [256], [0, 256]).ravel() / gray.size
    low, high = histogram.cumsum().searchsorted([0.005, 0.995]).tolist()
    levels = (np.arange(-low, 256 - low) / max(high - low, MIN_GRAY_RANGE)).clip(0, 1)
    mean = min(max(histogram.dot(levels), 0.02), 0.98)
    gamma = min(max(math.log(MID_GRAY) / math.log(mean), 0.5), 1)
    return cv2.LUT(gray, np.rint(255 * levels**gamma).astype(np.uint8))


def inpaint_static_regions(view: View) -> np.ndarray:
    """The view with its static regions replaced by a blur of the surrounding scene.

    Omitting their cells would not suffice, since each cell's receptive field covers much of the
    image.
    """
    if view.inpaint_mask is None:
        return view.gray

    def blur_widely(image: np.ndarray) -> np.ndarray:
        small = cv2.resize(image, (40, 30), interpolation=cv2.INTER_AREA)
        return cv2.GaussianBlur(small, (0, 0), 1.5) + 0.02 * cv2.GaussianBlur(small, (0, 0), 6)

    visible = 1 - view.inpaint_mask.astype(np.float32)
    fill = cv2.resize(
        blur_widely(cv2.pyrDown(view.gray) * visible) / (blur_widely(visible) + 1e-6), VIEW_SIZE
    )
    blend_weight = cv2.resize(cv2.blur(visible, (3, 3)), VIEW_SIZE)
    return cv2.convertScaleAbs(fill + blend_weight * (view.gray - fill))
