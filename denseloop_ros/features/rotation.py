"""Rotates a view in steps of 45°, for cameras that look up or down."""

import math
from functools import lru_cache

import cv2
import numpy as np

from denseloop_ros.common.view import HALF_SIZE


@lru_cache(maxsize=8)
def list_rotations(aspect_ratio: float) -> list[tuple[int, np.ndarray]]:
    """Return angles in degrees with their matrices, for an image's width over its height.

    Each 2×2 matrix acts on coordinates from -0.5 to 0.5. It keeps the scale, and so crops the view.
    A portrait image may also be a whole landscape view on its side, which needs no crop.
    """
    cases = [(angle_deg, aspect_ratio) for angle_deg in (180, 90, -90, 45, -45, 135, -135)]
    if aspect_ratio < 1:
        cases += [(90, 1.0), (-90, 1.0)]
    rotations = []
    for angle_deg, ratio in cases:
        cosine, sine = math.cos(math.radians(angle_deg)), math.sin(math.radians(angle_deg))
        rotations.append((angle_deg, np.array([[cosine, -sine / ratio], [sine * ratio, cosine]])))
    return rotations


def rotate_image(image: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    size = np.array(image.shape[1::-1])
    linear, center = rotation * size[:, None] / size, (size - 1) / 2
    matrix = np.column_stack([linear, center - linear @ center])
    rotated = cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    return rotated.reshape(image.shape)


def rotate_keypoints(positions: np.ndarray, rotation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `positions` that stay in the view, and their new positions."""
    rotated = np.floor((((positions + 0.5) / HALF_SIZE - 0.5) @ rotation.T + 0.5) * HALF_SIZE)
    indices = np.flatnonzero(((rotated >= 0) & (rotated < HALF_SIZE)).all(axis=1))
    return indices, rotated[indices].astype(np.uint8)
