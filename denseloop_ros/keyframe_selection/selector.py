"""Selects keyframes and measures travel from pixels only, independent of stamps and frame rate."""

import math
from functools import cached_property
from typing import Literal

import cv2
import numpy as np

from denseloop_ros.common.view import View, make_gray_view
from denseloop_ros.keyframe_selection.projector_dots import ProjectorDotFilter
from denseloop_ros.keyframe_selection.static_mask import StaticMaskEstimator
from denseloop_ros.keyframe_selection.tiles import TileGrid, split_into_tiles

_MIN_RELATIVE_CONTRAST = 0.012  # Relative to the brightness. A tile below it is textureless.
_MIN_TEXTURED_TILES = 3
# Smoothing retains 0.13 of pure noise, as from a covered lens at high gain.
_MIN_CONTRAST_TO_NOISE = 0.18
_NOISE_RANGE_GRAY_LEVELS = (0.4, 1.2)  # Sensor noise after smoothing.

# A tile has changed if its residual exceeds a fraction of its contrast. That threshold, and the
# required fraction of changed tiles, are each given for a view change and for a full step.
_RESIDUAL_THRESHOLDS = np.array([[0.3], [0.6]], np.float32)
_CHANGE_TILE_FRACTION, _STEP_TILE_FRACTION = 0.14, 0.5
# Keyframes of a turning camera then share 80% of the view, or 70% at a high frame rate.
_GRADUAL_CHANGES_PER_KEYFRAME, _HIGH_RATE_CHANGES_PER_KEYFRAME = 3, 4
# The rate is high if a change takes this many frames. Only one frame in this many is then compared.
_HIGH_RATE_STRIDE_FRAMES = 3
_THUMBNAIL_SIZE = (40, 30)
# A thumbnail may differ by this multiple of a difference that the tiles have shown to be gradual.
_GRADUAL_DIFFERENCE_RATIO = 1.25
_MIN_STEP = 0.05


class _FrameViews:
    """One frame at the sizes that are compared."""

    def __init__(self, gray: np.ndarray) -> None:
        self._half_view = cv2.pyrDown(gray)
        self.thumbnail = cv2.resize(self._half_view, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)

    @cached_property
    def half_view(self) -> np.ndarray:
        return self._half_view.astype(np.float32)

    @cached_property
    def tile_grid(self) -> TileGrid:
        return TileGrid(self.half_view)


class KeyframeSelector:
    """Compares each frame of one camera with a reference, which is replaced at every view change.

    A change from one frame to the next is always a keyframe. In video, where the view changes
    gradually, only every few changes are. Tiles are aligned independently, which makes the
    comparison robust to camera shake and static regions.
    """

    view: View  # Of the last frame that `get_rejection_stage` accepted.

    def __init__(self) -> None:
        self.travel = 0.0  # In steps. One step is a change of half the view.
        self._static_mask, self._dot_filter = StaticMaskEstimator(), ProjectorDotFilter()
        self._reference_tiles: TileGrid | None = None
        self._previous: _FrameViews | None = None
        self._gradual_difference = 0.0  # The greatest since the last keyframe.
        self._gradual_change_count = self._frames_since_change = 0
        self._is_high_rate = False

    def get_rejection_stage(
        self, image: np.ndarray, may_skip_change: bool = True
    ) -> Literal["blank", "unchanged"] | None:
        """Return why the gray or BGR `image` is rejected, or None if it is the next keyframe.

        Unless `may_skip_change`, a gradual change is a keyframe too.
        """
        gray = self._dot_filter.remove_dots(make_gray_view(image))
        views, reference = _FrameViews(gray), self._reference_tiles
        previous, self._previous = self._previous, views
        difference = cv2.norm(views.thumbnail, previous.thumbnail) if previous else math.inf
        is_gradual = (
            may_skip_change and difference < _GRADUAL_DIFFERENCE_RATIO * self._gradual_difference
        )
        self._frames_since_change += 1
        is_skipped = self._is_high_rate and self._frames_since_change % _HIGH_RATE_STRIDE_FRAMES
        if reference and is_gradual and is_skipped:
            return "unchanged"
        tiles = views.tile_grid
        textured = (
            tiles.contrast > _NOISE_RANGE_GRAY_LEVELS[0] + _MIN_RELATIVE_CONTRAST * tiles.brightness
        )
        if np.count_nonzero(textured) < _MIN_TEXTURED_TILES:
            return "blank"
        step_fraction = 1.0
        if reference and previous:
            weak_fraction, strong_fraction = _compute_changed_fractions(tiles, reference, textured)
            if weak_fraction < _CHANGE_TILE_FRACTION:
                return "unchanged"
            step_fraction = strong_fraction / _STEP_TILE_FRACTION
            if (
                may_skip_change
                and not is_gradual
                and previous.tile_grid is not reference
                and _compute_changed_fractions(tiles, previous.tile_grid, textured)[0]
                < _CHANGE_TILE_FRACTION
            ):
                is_gradual, self._gradual_difference = True, difference
        if _is_noise(gray, tiles):
            return "blank"
        # Squared, because many small changes mean less travel than one change of their total size.
        step = min(max(step_fraction**2, _MIN_STEP), 1.0)
        self.travel += step
        self._reference_tiles, mask = tiles, self._static_mask
        mask.add_view(views.half_view, step)
        if mask.has_static_regions:
            textured &= split_into_tiles(mask.scene_mask).all(axis=1)
        if np.count_nonzero(textured) < _MIN_TEXTURED_TILES:
            return "blank"
        if not self._count_change(is_gradual and reference is not None):
            return "unchanged"
        self.view = View(gray, mask.scene_mask, mask.inpaint_mask, image.shape[1] / image.shape[0])
        return None

    def clear_reference(self) -> None:
        """Accept the next view even if unchanged, because the previous keyframe was discarded."""
        self._reference_tiles = None

    def _count_change(self, is_gradual: bool) -> bool:
        """Return whether this view change makes a keyframe."""
        self._is_high_rate |= self._frames_since_change >= _HIGH_RATE_STRIDE_FRAMES
        self._gradual_change_count += 1
        self._frames_since_change = 0
        limit = (
            _HIGH_RATE_CHANGES_PER_KEYFRAME if self._is_high_rate else _GRADUAL_CHANGES_PER_KEYFRAME
        )
        if is_gradual and self._gradual_change_count < limit:
            return False
        self._gradual_change_count, self._gradual_difference, self._is_high_rate = 0, 0.0, False
        return True


def _is_noise(gray: np.ndarray, tiles: TileGrid) -> bool:
    pixel_noise = cv2.norm(gray, cv2.blur(gray, (3, 3))) / math.sqrt(gray.size)
    contrast = cv2.norm(tiles.contrast) / math.sqrt(len(tiles.contrast))
    return contrast < _MIN_CONTRAST_TO_NOISE * pixel_noise


def _compute_changed_fractions(
    tiles: TileGrid, reference: TileGrid, textured: np.ndarray
) -> list[float]:
    """Return the fractions of `textured` tiles that differ weakly and strongly from `reference`."""
    residuals = tiles.compute_residual_contrast(reference)
    noise = min(
        max(sorted(residuals.tolist())[len(residuals) // 4], _NOISE_RANGE_GRAY_LEVELS[0]),
        _NOISE_RANGE_GRAY_LEVELS[1],
    )
    changed = textured & (residuals > np.hypot(_RESIDUAL_THRESHOLDS * tiles.contrast, 1.5 * noise))
    return [np.count_nonzero(mask) / np.count_nonzero(textured) for mask in changed]
