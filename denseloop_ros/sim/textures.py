"""Procedural textures, with structure at scales from a meter to a few centimeters."""

from string import ascii_uppercase, digits

import cv2
import numpy as np

TEXELS_PER_METER = 128
# Its random streams are frozen, so a seed gives the same scene on every NumPy version.
RandomState = np.random.RandomState


def make_palette(rng: RandomState) -> np.ndarray:
    """Return eight BGR colors around two hues, from dark to light."""
    hues = np.resize(rng.uniform(0, 180, 2), 8) + rng.uniform(-12, 12, 8)
    hsv = np.stack([hues % 180, rng.uniform(20, 160, 8), np.linspace(45, 245, 8)], axis=1)
    return cv2.cvtColor(hsv.astype(np.uint8)[None], cv2.COLOR_HSV2BGR)[0]


def make_wall_texture(
    rng: RandomState, colors: np.ndarray, width_m: float, height_m: float
) -> np.ndarray:
    """Return a patterned BGR texture of `width_m` by `height_m`, with framed posters on it."""
    image = _make_solid_texture(colors[rng.randint(3, 8)], width_m, height_m)
    _PATTERN_FUNCTIONS[rng.randint(len(_PATTERN_FUNCTIONS))](image, rng, colors)
    rows, columns = image.shape[:2]
    for _ in range(round(width_m * height_m / 3.5) + 1):
        poster_width, poster_height = (rng.uniform(0.2, 0.5, 2) * (columns, rows)).astype(int)
        x, y = rng.randint(columns - poster_width), rng.randint(rows - poster_height)
        poster, poster_colors = (
            image[y : y + poster_height, x : x + poster_width],
            make_palette(rng),
        )
        poster[:] = _choose_color(rng, poster_colors)
        _PATTERN_FUNCTIONS[rng.randint(len(_PATTERN_FUNCTIONS))](poster, rng, poster_colors)
        cv2.rectangle(
            poster,
            (0, 0),
            (poster_width - 1, poster_height - 1),
            _choose_color(rng, poster_colors),
            6,
        )
    return _add_gain_noise(image, rng)


def make_floor_texture(
    rng: RandomState, color: np.ndarray, width_m: float, height_m: float
) -> np.ndarray:
    return _add_gain_noise(_make_solid_texture(color, width_m, height_m), rng)


def _make_solid_texture(color: np.ndarray, width_m: float, height_m: float) -> np.ndarray:
    size = round(width_m * TEXELS_PER_METER), round(height_m * TEXELS_PER_METER)
    return np.tile(color.astype(np.uint8), (size[1], size[0], 1))


def _choose_color(rng: RandomState, colors: np.ndarray) -> list[int]:
    return colors[rng.randint(len(colors))].tolist()


def _add_gain_noise(image: np.ndarray, rng: RandomState) -> np.ndarray:
    rows, columns = image.shape[:2]
    noise: np.ndarray = np.zeros((2, 2), np.float32)
    for cell_size, sigma in ((64, 0.08), (20, 0.05), (6, 0.04)):
        noise = cv2.resize(noise, (columns // cell_size + 2, rows // cell_size + 2))
        noise = noise + rng.normal(0, sigma, noise.shape)
    gain = cv2.resize(cv2.convertScaleAbs(noise, alpha=128, beta=128), (columns, rows))
    return cv2.multiply(image, cv2.cvtColor(gain, cv2.COLOR_GRAY2BGR), scale=1 / 128)


def _draw_polygons(image: np.ndarray, rng: RandomState, colors: np.ndarray) -> None:
    extent, vertex_count = image.shape[1::-1], rng.randint(3, 7)
    for radius in np.geomspace(max(extent) / 3, 6, rng.randint(15, 50)):
        center = rng.uniform(0, extent)
        polygon = center + rng.uniform(-radius, radius, (vertex_count, 2))
        cv2.fillPoly(image, [polygon.astype(np.int32)], _choose_color(rng, colors))


def _draw_circles(image: np.ndarray, rng: RandomState, colors: np.ndarray) -> None:
    extent, thickness = image.shape[1::-1], int(rng.choice([-1, -1, 5]))
    for radius in np.geomspace(max(extent) / 4, 4, rng.randint(15, 60)):
        center = rng.randint(0, extent).tolist()
        cv2.circle(image, center, int(radius), _choose_color(rng, colors), thickness)


def _draw_blocks(image: np.ndarray, rng: RandomState, colors: np.ndarray) -> None:
    """Draw rows of rectangles, which resemble bricks, planks or books by their aspect ratio."""
    (rows, columns), (width, height) = image.shape[:2], rng.randint(14, 90, 2).tolist()
    for y in range(0, rows, height):
        x = 0
        while x < columns:
            right, top = x + rng.randint(width // 2, width * 2), y + rng.randint(height // 3)
            cv2.rectangle(
                image, (x, top), (right - 3, y + height - 3), _choose_color(rng, colors), -1
            )
            x = right


def _draw_text(image: np.ndarray, rng: RandomState, colors: np.ndarray) -> None:
    y, font = 0, rng.randint(8)
    while y < image.shape[0]:
        scale = rng.uniform(0.8, 3)
        y += int(34 * scale)
        text = "".join(rng.choice(list(ascii_uppercase + digits + "      "), 24))
        cv2.putText(
            image, text, (6, y), font, scale, _choose_color(rng, colors), int(2 * scale) + 1
        )


def _draw_branches(image: np.ndarray, rng: RandomState, colors: np.ndarray) -> None:
    for thickness in np.geomspace(16, 2, rng.randint(8, 24)):
        steps = rng.normal(rng.normal(0, 12, 2), 22, (8, 2))
        line = (rng.uniform(0, image.shape[1::-1]) + steps.cumsum(axis=0)).astype(np.int32)
        cv2.polylines(image, [line], False, _choose_color(rng, colors), int(thickness))


def _draw_marble(image: np.ndarray, rng: RandomState, colors: np.ndarray) -> None:
    coarse = rng.uniform(0, len(colors), rng.randint(3, 14, 2)).astype(np.float32)
    level = cv2.resize(coarse, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    image[:] = rng.permutation(colors).take(level.astype(int), axis=0, mode="wrap")


_PATTERN_FUNCTIONS = (
    _draw_polygons,
    _draw_circles,
    _draw_blocks,
    _draw_text,
    _draw_branches,
    _draw_marble,
)
