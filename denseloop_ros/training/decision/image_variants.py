"""Degraded revisits, and objects drawn into a stream. The frame's `index` seeds all randomness."""

from collections.abc import Callable
from functools import cache

import cv2
import numpy as np
from numpy.typing import ArrayLike

ImageVariant = Callable[[np.ndarray, int], np.ndarray]  # Takes a BGR image and its index.


def warp_image(
    image: np.ndarray, roll_deg: float = 0.0, shift_px: ArrayLike = 0.0, zoom: float = 1.0
) -> np.ndarray:
    height, width = image.shape[:2]
    affine = cv2.getRotationMatrix2D((width / 2, height / 2), roll_deg, zoom)
    affine[:, 2] += np.asarray(shift_px)
    return cv2.warpAffine(image, affine, (width, height), borderMode=cv2.BORDER_REFLECT)


def add_noise(image: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    noise = _make_noise_buffer(image.size)[rng.integers(image.size) :][: image.size]
    return np.clip(image + sigma * noise.reshape(image.shape), 0, 255).astype(np.uint8)


@cache
def _make_noise_buffer(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2 * size, np.float32)


def simulate_dusk(image: np.ndarray, index: int) -> np.ndarray:
    """A quarter of the light, a blue cast, blur, 2 to 4 degrees of roll, and sensor noise."""
    rng = np.random.default_rng(index)
    image = warp_image(image, rng.uniform(2, 4) * rng.choice([-1, 1]))
    image = cv2.GaussianBlur(image, (0, 0), image.shape[1] / 320)
    return add_noise(image * np.array([0.32, 0.25, 0.2], np.float32), 4, rng)


def draw_bumper(image: np.ndarray, frame_id: int) -> np.ndarray:
    """Cover the bottom fifth of `image` with the same texture in every frame."""
    height, width = image.shape[:2]
    blocks = np.random.default_rng(0).integers(0, 256, (6, 40, 3), np.uint8)
    image = image.copy()
    image[-(height // 5) :] = cv2.resize(blocks, (width, height // 5), interpolation=0)
    return image


def mirror_image(image: np.ndarray, index: int) -> np.ndarray:
    return cv2.flip(image, 1)


def draw_poster(
    image: np.ndarray, index: int, object_image: np.ndarray, area_fraction: float
) -> np.ndarray:
    """Move `object_image` across the view in three frames of every 26, at a varying size."""
    if (step := index % 26 - 6) not in range(3):
        return image
    height, width = image.shape[:2]
    side = area_fraction**0.5 * (1 - 0.08 * (index // 26 % 2))
    size = int(width * side), int(height * side)
    left, top = int((0.3 + 0.2 * step - side / 2) * width), (height - size[1]) // 2
    image = image.copy()
    image[top : top + size[1], left : left + size[0]] = cv2.resize(
        object_image, size, interpolation=cv2.INTER_AREA
    )
    return image


def draw_load(
    image: np.ndarray, index: int, object_image: np.ndarray, area_fraction: float
) -> np.ndarray:
    """Fill the bottom of the view with a band of `object_image` for half of every 28 frames."""
    if index % 28 >= 14:
        return image
    image, rows = image.copy(), int(len(image) * area_fraction)
    band = object_image[5 * len(object_image) // 16 : 11 * len(object_image) // 16]
    image[-rows:] = cv2.resize(band, (image.shape[1], rows), interpolation=cv2.INTER_AREA)
    return image


REVISIT_VARIANTS: dict[str, ImageVariant] = {
    "dusk": simulate_dusk,
    "rolled": lambda image, _: warp_image(image, roll_deg=30),
    "zoomed": lambda image, _: warp_image(image, zoom=1.6),
}
OBJECT_VARIANTS = {"poster": draw_poster, "load": draw_load}
