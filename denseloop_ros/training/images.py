"""Converts a user's images to training images: N×1×H×W uint8 grayscale."""

from collections.abc import Iterable

import cv2
import numpy as np

from denseloop_ros.errors import DenseLoopError

IMAGE_SIZE = (288, 224)  # Larger than the network's input, since each view is a crop.
MIN_IMAGE_COUNT = 20
_MIN_MEAN_DIFFERENCE = 3  # Gray levels. A stationary camera contributes one image.
_VALIDATION_FRACTION = 0.1


def collect_images(images: Iterable[np.ndarray], max_count: int) -> np.ndarray:
    """Drop repeated `images`, and subsample the rest uniformly to at most `max_count`."""
    kept: list[np.ndarray] = []
    previous, distinct_count, stride = None, 0, 1
    for image in map(_convert_image, images):
        if previous is not None and cv2.absdiff(image, previous).mean() < _MIN_MEAN_DIFFERENCE:
            continue
        if distinct_count % stride == 0:
            kept.append(image)
        previous, distinct_count = image, distinct_count + 1
        if len(kept) > max_count:
            kept, stride = kept[::2], 2 * stride
    if len(kept) < MIN_IMAGE_COUNT:
        raise DenseLoopError(
            f"the number of distinct images is {len(kept)}, expected at least {MIN_IMAGE_COUNT}"
        )
    return np.stack(kept)[:, None]


def collect_aligned_scene(images: Iterable[np.ndarray], name: str) -> np.ndarray:
    """Convert the pixel-aligned `images` of one scene. `name` identifies it in the error."""
    converted = list(map(_convert_image, images))
    if len(converted) < 2:
        raise DenseLoopError(
            f"the number of images in aligned scene {name} is {len(converted)}, expected at least 2"
        )
    return np.stack(converted)[:, None]


def split_validation_images(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and validation images. A random split would leak adjacent frames."""
    validation_count = max(round(_VALIDATION_FRACTION * len(images)), MIN_IMAGE_COUNT // 4)
    return images[:-validation_count], images[-validation_count:]


def _convert_image(image: np.ndarray) -> np.ndarray:
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.ndim == 3 else image
    return cv2.resize(gray, IMAGE_SIZE, interpolation=cv2.INTER_AREA)
