import cv2
import numpy as np
import pytest

from denseloop_ros.keyframe_selection.tiles import TileGrid, split_into_tiles


def make_texture(seed):
    return cv2.blur(np.random.default_rng(seed).random((120, 160), np.float32), (3, 3)) * 255


@pytest.mark.parametrize("seed", range(3))
def test_residual_contrast_matches_exhaustive_shift_search(seed):
    earlier, later = (
        TileGrid(make_texture(seed)),
        TileGrid(make_texture(seed) + make_texture(seed + 10) * seed),
    )
    later_tiles, best_correlation = split_into_tiles(later._detail), 0
    for shift in np.ndindex(9, 9):
        earlier_tiles = split_into_tiles(np.roll(earlier._detail, np.subtract(shift, 4), (0, 1)))
        best_correlation = np.maximum(
            best_correlation,
            (later_tiles * earlier_tiles).sum(axis=1) / np.linalg.norm(earlier_tiles, axis=1),
        )
    expected = (
        np.maximum((later_tiles**2).sum(axis=1) - best_correlation**2, 0) / later_tiles.shape[1]
    )
    np.testing.assert_allclose(
        later.compute_residual_contrast(earlier) ** 2, expected, rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize(
    ("shift", "is_unchanged"), [((4, -4), True), ((-4, 3), True), ((0, 7), False)]
)
def test_residual_contrast_ignores_shifts_up_to_four_pixels(shift, is_unchanged):
    later = TileGrid(np.roll(make_texture(0), shift, (0, 1)))
    residual_fraction = np.median(
        later.compute_residual_contrast(TileGrid(make_texture(0))) / later.contrast
    )
    assert residual_fraction < 0.01 if is_unchanged else residual_fraction > 0.8
