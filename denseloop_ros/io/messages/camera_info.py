"""Converts `sensor_msgs/CameraInfo` to a `Calibration` as REP 104 specifies, and checks it."""

from typing import Any, NamedTuple

import numpy as np

from denseloop_ros.frame import Calibration

_MIN_BASELINE_M, _MAX_BASELINE_M = 0.002, 4.0
_MAX_CENTER_OFFSET = 0.15  # Of the principal point from the middle, as a fraction of the size.


class StereoBaseline(NamedTuple):
    length_m: float  # 0 if the pair is unusable.
    problem: str = ""


def parse_camera_info(
    info: Any, right_info: Any = None, rectified: bool = False
) -> Calibration | None:
    """Return the calibration of the image that `info` describes, or None if it is uncalibrated.

    The region of interest and the binning are applied. A rectified image, as both of a stereo pair
    are, follows `P` and has no distortion.
    """
    matrix, distortion = get_array_field(info, "k").reshape(3, 3), get_array_field(info, "d")
    projection = get_array_field(info, "p").reshape(3, 4)
    if rectified or right_info is not None:
        matrix = projection[:, :3].copy() if projection[0, 0] > 0 else matrix
        distortion = np.empty(0)
    if not (np.isfinite([*matrix.flat, *distortion]).all() and min(matrix.diagonal()[:2]) > 0):
        return None
    width, height = int(info.width), int(info.height)
    if info.roi.width and info.roi.height:
        width, height = int(info.roi.width), int(info.roi.height)
        matrix[:2, 2] -= info.roi.x_offset, info.roi.y_offset
    binning_x, binning_y = max(int(info.binning_x), 1), max(int(info.binning_y), 1)
    for axis, binning in enumerate((binning_x, binning_y)):
        matrix[axis, 2] -= (binning - 1) / 2  # Pixel centers are at integer coordinates.
        matrix[axis] /= binning
    model = info.distortion_model if distortion.size and info.distortion_model else "plumb_bob"
    baseline_m = 0.0 if right_info is None else compute_baseline(info, right_info).length_m
    size = width // binning_x, height // binning_y
    return Calibration(*size, matrix, model, tuple(distortion.tolist()), baseline_m)


def compute_baseline(left_info: Any, right_info: Any) -> StereoBaseline:
    """Compute the distance between a rectified pair's cameras, and describe any fault in `P`."""
    left, right = (get_array_field(info, "p").reshape(3, 4) for info in (left_info, right_info))
    left_matrix = left[:, :3] if left[0, 0] else get_array_field(left_info, "k").reshape(3, 3)
    if not (right[0, 0] > 0 and np.allclose(left_matrix, right[:, :3], rtol=0, atol=0.05)):
        return StereoBaseline(0.0, "the two P matrices differ, so the pair is not rectified")
    baseline_m = float((left[0, 3] - right[0, 3]) / right[0, 0])
    if not _MIN_BASELINE_M <= abs(baseline_m) <= _MAX_BASELINE_M:
        return StereoBaseline(
            0.0,
            f"the right P[3] is {right[0, 3]:g}, a baseline of {abs(baseline_m):.3g} m; "
            "it must be -fx times the baseline in metres",
        )
    if baseline_m > 0:
        return StereoBaseline(baseline_m)
    if left[0, 3]:
        return StereoBaseline(0.0, f"the left P[3] is {left[0, 3]:g}: are left and right swapped?")
    return StereoBaseline(
        -baseline_m,
        f"the right P[3] is +{right[0, 3]:g} and should be negative. Its sign is ignored, "
        "which fails if left and right are swapped",
    )


def describe_size_mismatch(matrix: np.ndarray, width: int, height: int) -> str:
    """Describe a camera `matrix` that seems made for another image size, or return ""."""
    if min(width, height, matrix.flat[0]) <= 0:
        return ""
    center = np.reshape(matrix, (3, 3))[:2, 2]
    if not np.abs(center / (width, height) - 0.5).max() > _MAX_CENTER_OFFSET:
        return ""
    return (
        f"the calibration's principal point ({center[0]:.0f}, {center[1]:.0f}) is far from the "
        f"centre of its {width}×{height} image. If the matrix was made for about "
        f"{2 * center[0]:.0f}×{2 * center[1]:.0f}, poses will be wrong"
    )


def get_array_field(info: Any, name: str) -> np.ndarray:
    """Copy the field `name`, which ROS 1 spells in upper case."""
    return np.array(getattr(info, name if hasattr(info, name) else name.upper()), float)
