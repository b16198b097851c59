"""Unprojection of pixels to rays, with the distortion models of `sensor_msgs/CameraInfo`."""

from dataclasses import replace

import cv2
import numpy as np

from denseloop_ros.frame import Calibration
from denseloop_ros.metric.rigid import make_homogeneous

# By distortion model. Some calibration tools write `fisheye` for `equidistant`.
_MAX_COEFFICIENT_COUNTS = {
    "": 14,
    "plumb_bob": 14,
    "rational_polynomial": 14,
    "equidistant": 4,
    "fisheye": 4,
}
_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-4)
# 72° off the optical axis. Beyond it, depth along the axis is uninformative.
_MAX_RAY_TANGENT = 3.0


class InvalidGeometryError(ValueError):
    """The calibration, depth image or right image is invalid or inconsistent with the frame."""


def scale_intrinsics(calibration: Calibration, width: int, height: int) -> Calibration:
    """Validate `calibration`, and return it rescaled to an image of `width`×`height` pixels."""
    matrix = np.array(calibration.matrix, float)
    if matrix.size != 9 or not np.isfinite([*matrix.flat, *calibration.distortion]).all():
        raise InvalidGeometryError(
            f"the calibration has matrix {matrix.tolist()} and distortion "
            f"{[float(value) for value in calibration.distortion]}, "
            "expected a 3×3 matrix and only finite values"
        )
    matrix = matrix.reshape(3, 3)
    if min(matrix[0, 0], matrix[1, 1]) <= 0:
        raise InvalidGeometryError(
            f"the calibration has no focal length (fx={matrix[0, 0]:g}, fy={matrix[1, 1]:g}, "
            "expected both above 0): calibrate the camera"
        )
    model = calibration.model.lower()
    if model not in _MAX_COEFFICIENT_COUNTS and any(calibration.distortion):
        raise InvalidGeometryError(
            f"the distortion model {calibration.model!r} is not supported, "
            f"expected one of {', '.join(filter(None, _MAX_COEFFICIENT_COUNTS))}"
        )
    if any(calibration.distortion[_MAX_COEFFICIENT_COUNTS.get(model, 0) :]):
        raise InvalidGeometryError(
            f"the calibration has too many distortion coefficients for {model!r}: "
            f"{len(calibration.distortion)}, expected at most {_MAX_COEFFICIENT_COUNTS[model]}"
        )
    calibrated_size = calibration.width or width, calibration.height or height
    check_aspect_ratio("calibration", calibrated_size, (width, height))
    scale = np.divide((width, height), calibrated_size)
    matrix[:2] *= scale[:, None]
    matrix[:2, 2] += (scale - 1) / 2  # Pixel centers have integer coordinates.
    return replace(calibration, width=width, height=height, matrix=matrix, model=model)


def check_aspect_ratio(name: str, size: tuple[int, int], image_size: tuple[int, int]) -> None:
    """Raise unless `size`, the width and height of `name`, has the aspect ratio of `image_size`.

    An equal ratio means a rescaled image. A different one means a crop at an unknown offset.
    """
    if min(size) <= 0 or abs(size[0] * image_size[1] / (size[1] * image_size[0]) - 1) > 0.01:
        raise InvalidGeometryError(
            f"the {name} is {size[0]}×{size[1]}, expected the aspect ratio of the "
            f"{image_size[0]}×{image_size[1]} image"
        )


def unproject_pixels(pixels: np.ndarray, calibration: Calibration) -> np.ndarray:
    """Return x/z and y/z in the optical frame for each row (x, y) of `pixels`.

    A row is NaN where the distortion model of `calibration` is not invertible, or the ray is too
    far off the optical axis.
    """
    coefficient_count = _MAX_COEFFICIENT_COUNTS.get(calibration.model, 14)
    intrinsics = (
        calibration.matrix,
        np.array([*calibration.distortion, *[0.0] * coefficient_count][:coefficient_count]),
    )
    points, zero_vector = pixels.reshape(1, -1, 2).astype(float), np.zeros(3)
    if coefficient_count == 4:
        rays = cv2.fisheye.undistortPoints(points, *intrinsics)
    elif hasattr(cv2, "undistortPointsIter"):  # OpenCV 5 merged it into `undistortPoints`.
        rays = cv2.undistortPointsIter(points, *intrinsics, None, None, _UNDISTORT_CRITERIA)
    else:
        rays = cv2.undistortPoints(points, *intrinsics, criteria=_UNDISTORT_CRITERIA)
    rays = rays.reshape(-1, 2)
    project = cv2.fisheye.projectPoints if coefficient_count == 4 else cv2.projectPoints
    reprojected = project(make_homogeneous(rays)[None], zero_vector, zero_vector, *intrinsics)[
        0
    ].reshape(-1, 2)
    is_valid = (np.hypot(*(reprojected - pixels).T) < 0.1) & (np.hypot(*rays.T) < _MAX_RAY_TANGENT)
    return np.where(is_valid[:, None], rays, np.nan)
