"""Detects the dot pattern of a depth camera's infrared projector, and removes it from the view.

The pattern moves with the camera, so any two bare walls would match. It also shifts with the
distance to the scene, so `StaticMaskEstimator` does not find it.
"""

import logging

import cv2
import numpy as np

log = logging.getLogger(__name__)

# Odd, so that a projector that is on in every second frame is detected.
_CHECK_INTERVAL_FRAMES = 7
_HOLD_FRAMES = 100  # Distant scenes show few dots, so the filter stays on after a detection.
_DOT_KERNEL = np.ones((5, 5), np.uint8)  # Larger than a dot at `VIEW_SIZE`.
_RING_KERNEL = np.pad(np.zeros((3, 3), np.uint8), 1, constant_values=1)
_MIN_PEAK_GRAY_LEVELS = 8
_BLOCK_GRID = (8, 6)
# Natural texture has about as many dark peaks as bright ones. A projector adds only bright ones.
_MIN_BRIGHT_TO_DARK_RATIO, _MIN_BRIGHT_PEAK_FRACTION = 3, 0.004
_MIN_DOTTED_BLOCK_FRACTION = 0.75


class ProjectorDotFilter:
    """Takes every frame of one camera, in order."""

    def __init__(self) -> None:
        self._frame_count = 0
        self._active_until_frame = 0

    def remove_dots(self, gray: np.ndarray) -> np.ndarray:
        """Return the view `gray`, without its small bright features if a projector is on."""
        if self._frame_count % _CHECK_INTERVAL_FRAMES == 0 and _has_dot_pattern(gray):
            if not self._active_until_frame:
                log.warning(
                    "The images show the dots of an infrared projector. They are filtered out, "
                    "at the cost of fine detail: turn the emitter off, or use the color camera."
                )
            self._active_until_frame = self._frame_count + _HOLD_FRAMES
        self._frame_count += 1
        if self._frame_count > self._active_until_frame:
            return gray
        return cv2.morphologyEx(gray, cv2.MORPH_OPEN, _DOT_KERNEL)


def _has_dot_pattern(gray: np.ndarray) -> bool:
    bright = _compute_peak_fractions(cv2.subtract(gray, cv2.dilate(gray, _RING_KERNEL)))
    dark = _compute_peak_fractions(cv2.subtract(cv2.erode(gray, _RING_KERNEL), gray))
    is_dotted = bright > _MIN_BRIGHT_TO_DARK_RATIO * dark + _MIN_BRIGHT_PEAK_FRACTION
    return bool(is_dotted.mean() >= _MIN_DOTTED_BLOCK_FRACTION)


def _compute_peak_fractions(peak_heights: np.ndarray) -> np.ndarray:
    is_peak = (peak_heights > _MIN_PEAK_GRAY_LEVELS).astype(np.float32)
    return cv2.resize(is_peak, _BLOCK_GRID, interpolation=cv2.INTER_AREA)
