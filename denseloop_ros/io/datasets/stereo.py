"""Rectifies the images of a calibrated horizontal stereo pair."""

import cv2
import numpy as np

from denseloop_ros.errors import BadFrame
from denseloop_ros.frame import Calibration


class StereoRectifier:
    """`T_left_right` maps the right camera's optical frame to the left camera's."""

    def __init__(self, left: Calibration, right: Calibration, T_left_right: np.ndarray) -> None:
        self._size = left.width, left.height
        T_right_left = np.linalg.inv(T_left_right)
        distortions = [
            np.zeros(5) if _is_fisheye(camera) else _pad_distortion(camera)
            for camera in (left, right)
        ]
        *rotations, projection = cv2.stereoRectify(
            *(left.matrix, distortions[0], right.matrix, distortions[1], self._size),
            *(T_right_left[:3, :3].copy(), T_right_left[:3, 3:].copy()),
            alpha=0,
        )[:3]
        matrix = projection[:, :3].copy()
        baseline = float(np.linalg.norm(T_left_right[:3, 3]))
        self.calibration = Calibration(*self._size, matrix, baseline=baseline)
        self.T_left_rectified = np.eye(4)  # Rectified to raw left optical frame.
        self.T_left_rectified[:3, :3] = rotations[0].T
        self._maps = [
            (cv2.fisheye if _is_fisheye(camera) else cv2).initUndistortRectifyMap(
                camera.matrix, _pad_distortion(camera), rotation, matrix, self._size, cv2.CV_16SC2
            )
            for camera, rotation in zip((left, right), rotations, strict=True)
        ]

    def rectify_image(self, image: np.ndarray, right: bool = False) -> np.ndarray:
        if image.shape[1::-1] != self._size:
            sizes = (*image.shape[1::-1], *self._size)
            raise BadFrame("size", "the image is {}×{}, but its calibration {}×{}".format(*sizes))
        pixels, fractions = self._maps[right]
        return cv2.remap(image, pixels, fractions, cv2.INTER_LINEAR)


def is_side_by_side(left: Calibration, right: Calibration, T_left_right: np.ndarray) -> bool:
    """Whether the cameras have one size and direction, with `right` on the right."""
    lateral_m, *other_axes_m = T_left_right[:3, 3]
    same_size = (left.width, left.height) == (right.width, right.height)
    return bool(
        same_size and lateral_m > 2 * np.abs(other_axes_m).max() and T_left_right[2, 2] > 0.9
    )


def _is_fisheye(camera: Calibration) -> bool:
    return camera.model in ("equidistant", "fisheye")


def _pad_distortion(camera: Calibration) -> np.ndarray:
    count = 4 if _is_fisheye(camera) else 14
    return np.array([*camera.distortion, *[0.0] * count][:count])
