"""Detects image regions fixed to the camera, such as the robot's body, a lens rim or an overlay."""

import cv2
import numpy as np

from denseloop_ros.common.view import HALF_SIZE

MIN_TRAVEL_STEPS = 4  # With less travel, the scene has not moved enough to be told apart.
_AVERAGING_WINDOW_STEPS = 30
_BLOCK_GRID = (20, 15)
# The fraction of a block's high-frequency energy that must remain after temporal averaging.
_MIN_STATIC_ENERGY_FRACTION = 0.4
_MIN_ENERGY = 0.02
# Gray levels. The black area outside a lens rim has no detail, so it is detected by its variance.
_MAX_CONSTANT_SIGMA = 3
_DILATION_PX = 9  # A corner on the edge of a static region is not a valid landmark either.
# Of the image. Less is not worth inpainting, and more means that the robot has not moved yet.
_MIN_INPAINT_FRACTION, _MAX_STATIC_FRACTION = 0.1, 0.6


class StaticMaskEstimator:
    """Averages one camera's views over its travel. The scene blurs, and static regions do not."""

    def __init__(self) -> None:
        self.scene_mask = np.ones(HALF_SIZE[::-1], np.uint8)  # 1 where the view shows the scene.
        self.inpaint_mask: np.ndarray | None = None  # 1 where the view is to be inpainted.
        self.has_static_regions = False
        self._steps = 0.0
        self._static_blocks = np.zeros(_BLOCK_GRID[::-1], bool)
        self._scene_blocks = np.ones(_BLOCK_GRID[::-1], bool)
        self._previous_detail = np.zeros(HALF_SIZE[::-1], np.float32)
        # Running means of the high-pass image, the intensity, its square, and the block energy.
        self._mean_detail, self._mean_intensity, self._mean_squared_intensity = np.zeros(
            (3, *HALF_SIZE[::-1]), np.float32
        )
        self._mean_energy = np.zeros(_BLOCK_GRID[::-1], np.float32)

    def add_view(self, half_view: np.ndarray, step: float) -> None:
        """Add a keyframe's `half_view` (at `HALF_SIZE`), `step` of travel after the last."""
        # Clipped, so that a high-contrast scene has no more weight than a dim one.
        detail = cv2.addWeighted(half_view, 0.25, cv2.blur(half_view, (5, 5)), -0.25, 0).clip(-1, 1)
        energy = _compute_block_means(detail * detail)
        if self._steps >= MIN_TRAVEL_STEPS and self._is_stationary(detail, energy):
            return
        self._steps, self._previous_detail = self._steps + step, detail
        weight = step / min(self._steps, _AVERAGING_WINDOW_STEPS)
        means = (
            self._mean_detail,
            self._mean_energy,
            self._mean_intensity,
            self._mean_squared_intensity,
        )
        for mean, sample in zip(
            means, (detail, energy, half_view, half_view * half_view), strict=True
        ):
            cv2.accumulateWeighted(sample, mean, weight)
        if self._steps >= MIN_TRAVEL_STEPS:
            self._update_masks()

    def _is_stationary(self, detail: np.ndarray, energy: np.ndarray) -> bool:
        """Passing objects cause keyframes on a parked robot, whose scene must not be masked."""
        is_textured_scene = (energy > _MIN_ENERGY) & self._scene_blocks
        is_unchanged = is_textured_scene & (
            _compute_block_means(detail * self._previous_detail) > 0.7 * energy
        )
        return bool(np.count_nonzero(is_unchanged) > 0.4 * np.count_nonzero(is_textured_scene))

    def _update_masks(self) -> None:
        # The second term is the fraction that averaging uncorrelated views leaves.
        min_fraction = _MIN_STATIC_ENERGY_FRACTION + 1 / min(self._steps, _AVERAGING_WINDOW_STEPS)
        static_blocks = (
            _compute_block_means(self._mean_detail**2)
            > min_fraction * self._mean_energy + _MIN_ENERGY
        )
        if static_blocks.tobytes() != self._static_blocks.tobytes():
            static_mask = cv2.resize(
                static_blocks.view(np.uint8), HALF_SIZE, interpolation=cv2.INTER_NEAREST
            )
            if (
                _compute_mask_fraction(dilated_mask := _dilate_mask(static_mask, _DILATION_PX))
                > _MAX_STATIC_FRACTION
            ):
                return
            self._static_blocks = static_blocks
            self.scene_mask = 1 - dilated_mask
            self.has_static_regions = bool(static_blocks.any())
            self._scene_blocks = _compute_block_means(self.scene_mask) > 0
        self.inpaint_mask = None
        if (
            self.has_static_regions
            and _compute_mask_fraction(self.scene_mask) < 1 - _MIN_INPAINT_FRACTION
        ):
            is_constant = (
                self._mean_squared_intensity - self._mean_intensity**2 < _MAX_CONSTANT_SIGMA**2
            )
            self.inpaint_mask = _dilate_mask(
                is_constant | (_dilate_mask(self.scene_mask, _DILATION_PX + 4) == 0), 3
            )


def _compute_mask_fraction(mask: np.ndarray) -> float:
    return cv2.countNonZero(mask) / mask.size


def _compute_block_means(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, _BLOCK_GRID, interpolation=cv2.INTER_AREA)


def _dilate_mask(mask: np.ndarray, kernel_size_px: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), np.ones((kernel_size_px, kernel_size_px), np.uint8))
