"""Splits a view into tiles, and aligns each with an earlier view within a small search radius."""

from functools import cache, cached_property

import cv2
import numpy as np

# Views are compared at 160×120, sampling every second pixel, in 8×6 tiles inside a border.
_ROWS, _COLUMNS, _TILE_SAMPLES = 6, 8, 9
_TOP_PX, _LEFT_PX = 6, 8
_MAX_SHIFT_PX = 4  # 2.5% of the width. A tile that shifts by up to this counts as unchanged.

_TILE_COUNT, _PITCH_PX, _SHIFT_COUNT = _ROWS * _COLUMNS, 2 * _TILE_SAMPLES, 2 * _MAX_SHIFT_PX + 1
# The width that a tile covers over all of its shifts.
_SEARCH_WIDTH_PX = _PITCH_PX - 1 + 2 * _MAX_SHIFT_PX
_MEAN_WEIGHTS = np.full(_TILE_SAMPLES**2, 1 / _TILE_SAMPLES**2, np.float32)


class TileGrid:
    def __init__(self, half_view: np.ndarray) -> None:
        smooth = cv2.GaussianBlur(half_view, (5, 5), 1)
        local_mean = cv2.blur(smooth, (13, 13))
        self._detail = smooth - local_mean
        self._pixels = split_into_tiles(self._detail)
        self.contrast = np.sqrt((self._pixels * self._pixels).dot(_MEAN_WEIGHTS))
        self.brightness = split_into_tiles(local_mean).dot(_MEAN_WEIGHTS)

    def compute_residual_contrast(self, earlier: "TileGrid") -> np.ndarray:
        """Return each tile's RMS residual against the best small shift of its `earlier` tile.

        The earlier tile is shifted vertically and this one horizontally, so that one small matrix
        product evaluates every shift.
        """
        shifted_rows, norms = earlier._vertical_shifts
        correlations = shifted_rows @ _build_horizontal_shifts(self._pixels) / norms
        explained = correlations.reshape(_TILE_COUNT, -1).max(axis=1, initial=0) / _TILE_SAMPLES
        return np.sqrt(np.maximum(self.contrast**2 - explained**2, 0))

    @cached_property
    def _vertical_shifts(self) -> tuple[np.ndarray, np.ndarray]:
        """Each tile's rows at each vertical shift, and the norm of its samples at each 2D shift."""
        width = self._detail.shape[1]
        shape = _ROWS, _COLUMNS, _SHIFT_COUNT, _TILE_SAMPLES, _SEARCH_WIDTH_PX
        strides = _PITCH_PX * width, _PITCH_PX, width, 2 * width, 1
        rows = _copy_strided(
            self._detail,
            (_TOP_PX - _MAX_SHIFT_PX) * width + _LEFT_PX - _MAX_SHIFT_PX,
            shape,
            strides,
        )
        squared_norms = (
            (rows * rows).reshape(-1, _TILE_SAMPLES * _SEARCH_WIDTH_PX).dot(_get_sampling_mask())
        )
        norms = np.sqrt(squared_norms.reshape(_TILE_COUNT, _SHIFT_COUNT, _SHIFT_COUNT)) + 1e-6
        return rows.reshape(_TILE_COUNT, _SHIFT_COUNT, -1), norms


def split_into_tiles(image: np.ndarray) -> np.ndarray:
    """Return one row of sampled pixels for each tile of the 160×120 `image`."""
    width = image.shape[1]
    shape = (_ROWS, _COLUMNS, _TILE_SAMPLES, _TILE_SAMPLES)
    strides = (_PITCH_PX * width, _PITCH_PX, 2 * width, 2)
    return _copy_strided(image, _TOP_PX * width + _LEFT_PX, shape, strides).reshape(_TILE_COUNT, -1)


def _build_horizontal_shifts(tiles: np.ndarray) -> np.ndarray:
    """Return a column for each tile and shift: its rows, with zeros at unsampled pixels."""
    padded = np.zeros((len(tiles), _TILE_SAMPLES + 1, _SEARCH_WIDTH_PX), np.float32)
    padded[:, 1:, :_PITCH_PX:2] = tiles.reshape(-1, _TILE_SAMPLES, _TILE_SAMPLES)
    shape = (len(tiles), _SHIFT_COUNT, _TILE_SAMPLES * _SEARCH_WIDTH_PX)
    strides = (padded[0].size, -1, 1)
    return _copy_strided(padded, _SEARCH_WIDTH_PX, shape, strides).transpose(0, 2, 1)


@cache
def _get_sampling_mask() -> np.ndarray:
    return _build_horizontal_shifts(np.ones((1, _TILE_SAMPLES**2)))[0].copy()


def _copy_strided(
    array: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    """Copy a strided view of `array`. `offset` and `strides` are in items, not bytes."""
    item_size = array.itemsize
    return np.ndarray(
        shape, array.dtype, array, offset * item_size, [item_size * stride for stride in strides]
    ).copy()
