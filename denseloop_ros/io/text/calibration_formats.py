"""Converts the calibration formats of other tools to the fields of `sensor_msgs/CameraInfo`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from denseloop_ros.io.text.calibration_fields import CalibrationFields
from denseloop_ros.io.text.numbers import is_number, parse_float
from denseloop_ros.io.text.tables import Row, Table, normalize_name

Numbers = Sequence[float] | np.ndarray

_MODEL_ALIASES = {
    **dict.fromkeys(("radtan", "radialtangential", "none", "plumbbob"), "plumb_bob"),
    **dict.fromkeys(("equi", "fisheye", "kannalabrandt", "kannalabrandt8"), "equidistant"),
}
_PINHOLE_MODELS = ("", "pinhole", "pinholefull", "perspective", "rectified")
# By model: the count of focal lengths, the count of coefficients, and ROS's distortion model.
_COLMAP_MODELS = {
    "SIMPLE_PINHOLE": (1, 0, "plumb_bob"),
    "PINHOLE": (2, 0, "plumb_bob"),
    "SIMPLE_RADIAL": (1, 1, "plumb_bob"),
    "RADIAL": (1, 2, "plumb_bob"),
    "OPENCV": (2, 4, "plumb_bob"),
    "FULL_OPENCV": (2, 8, "rational_polynomial"),
    "SIMPLE_RADIAL_FISHEYE": (1, 1, "equidistant"),
    "RADIAL_FISHEYE": (1, 2, "equidistant"),
    "OPENCV_FISHEYE": (2, 4, "equidistant"),
}


@dataclass
class CameraInfo:
    """The fields of the ROS message that a file supplies. A size of 0 is unknown."""

    width: int
    height: int
    k: np.ndarray
    d: Numbers = ()
    distortion_model: str = "plumb_bob"
    p: np.ndarray = field(default_factory=lambda: np.zeros(12))
    binning_x: int = 0
    binning_y: int = 0
    roi: Any = field(default_factory=lambda: SimpleNamespace(width=0, height=0))


def make_camera_matrix(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def convert_keyed_camera(fields: CalibrationFields) -> CameraInfo:
    """Convert the one camera in `fields`, whose keys identify the format."""
    if "intrinsics" in fields:
        return _convert_kalibr(fields)
    if "projection_parameters" in fields:
        return _convert_vins(fields)
    if "fx" in fields.get_section("camera", "camera1"):
        return _convert_stella(fields)
    if "k" in fields and "width" in fields:
        return _convert_message_dump(fields)
    if fields.find_keys("camera_?matrix"):
        return _convert_ros_or_opencv(fields)
    if "cam0_calib" in fields:
        raise fields.make_error(f"give the camera's own file, {fields.get_text('cam0_calib')}")
    raise fields.make_error(
        "it has no camera_matrix, and is not in the format of Kalibr, VINS, stella_vslam, "
        "ORB-SLAM or COLMAP either"
    )


def convert_colmap_camera(table: Table, row: Row) -> CameraInfo:
    """Convert a row of `cameras.txt`: id, model, width, height and parameters."""
    if (name := row[1][1].upper()) not in _COLMAP_MODELS:
        raise table.make_error(row[0], _describe_unsupported_model(name))
    focal_count, coefficient_count, model = _COLMAP_MODELS[name]
    values = table.parse_numbers(row, range(2, len(row[1])))
    if len(values) != (expected_count := 4 + focal_count + coefficient_count):
        raise table.make_error(row[0], f"{name} needs {expected_count} numbers, not {len(values)}")
    size, focal_lengths, center, distortion = np.split(values, np.cumsum([2, focal_count, 2]))
    # COLMAP's first pixel has its center at 0.5, and ROS's at 0.
    matrix = make_camera_matrix(focal_lengths[0], focal_lengths[-1], *(center - 0.5))
    return _make_info(size, matrix, np.pad(distortion, (0, max(0, 4 - len(distortion)))), model)


def parse_kitti_projections(table: Table) -> dict[int, np.ndarray]:
    """Return each rectified camera's 3×4 matrix, from `calib.txt` or `calib_cam_to_cam.txt`."""
    projections = {}
    for line, words in table.read_words():
        if label := re.fullmatch(r"P(?:_rect_)?0?(\d)\b:?(.*)", words[0], re.IGNORECASE):
            values = [parse_float(word) for word in (label[2], *words[1:]) if is_number(word)]
            if len(values) != 12 or not is_camera_matrix(np.array(values).reshape(3, 4)[:, :3]):
                raise table.make_error(line, "not the 12 numbers of a projection")
            projections[int(label[1])] = np.array(values).reshape(3, 4)
    return projections


def is_camera_matrix(matrix: np.ndarray) -> bool:
    has_last_row = np.allclose(matrix[2], (0, 0, 1))
    return bool(np.isfinite(matrix).all() and min(matrix[0, 0], matrix[1, 1]) > 0 and has_last_row)


def _convert_ros_or_opencv(fields: CalibrationFields) -> CameraInfo:
    matrix = fields.get_numbers(fields.find_keys("camera_?matrix")[0], 9)
    model = fields.get_text("distortion_model")
    keys = fields.find_keys("dist(ortion)?_?(coef.*)?|d") or ["distortion_coefficients"] * bool(
        model
    )
    distortion = fields.get_numbers(keys[0]) if keys else np.empty(0)
    if not keys and (unknown_keys := fields.find_keys("dist.*")):
        raise fields.make_error(f"it has {unknown_keys[0]}, expected distortion_coefficients")
    fisheye_flag = fields.get_text("fisheye_model").lower()
    if fisheye_flag == "true" or parse_float(fisheye_flag):
        model = "equidistant"
    elif not (model or fisheye_flag) and len(distortion) == 4 and distortion.any():
        raise fields.make_error(
            "4 distortion coefficients fit two models: add distortion_model, as plumb_bob or "
            "for a fisheye equidistant"
        )
    if "cameraresolution" in fields:  # OpenCV's interactive calibration.
        size: Numbers = fields.get_numbers("cameraresolution", 2)
    else:
        size = _get_all_or_zeros(fields, "image_width image_height")
    info = _make_info(size, matrix, distortion, model)
    if "projection_matrix" in fields:
        info.p = fields.get_numbers("projection_matrix", 12)
    return info


def _convert_message_dump(fields: CalibrationFields) -> CameraInfo:
    """Convert a `CameraInfo` as `ros2 topic echo` or `rostopic echo` prints it."""
    matrix, distortion = fields.get_numbers("k", 9), fields.get_numbers("d")
    size, model = fields.get_scalars("width height"), fields.get_text("distortion_model")
    info = _make_info(size, matrix, distortion, model)
    info.p = fields.get_numbers("p", 12) if "p" in fields else info.p
    info.binning_x, info.binning_y = map(int, fields.get_scalars("binning_x binning_y", 0))
    roi_keys = "x_offset y_offset width height"
    roi = fields.get_section("roi").get_scalars(roi_keys, 0)
    info.roi = SimpleNamespace(**dict(zip(roi_keys.split(), roi, strict=True)))
    return info


def _convert_kalibr(fields: CalibrationFields) -> CameraInfo:
    """Convert a camera of Kalibr or OpenVINS, or the similar `sensor.yaml` of EuRoC and Kimera."""
    _check_camera_model(fields, "camera_model")
    matrix = make_camera_matrix(*fields.get_numbers("intrinsics", 4))
    model = fields.get_text("distortion_model")
    keys = fields.find_keys("distortion_coef.*") or ["distortion_coeffs"]
    distortion = np.empty(0) if model.lower() == "none" else fields.get_numbers(keys[0])
    if distortion.any() and not model:
        raise fields.make_error("it has no distortion_model")
    return _make_info(fields.get_numbers("resolution", 2), matrix, distortion, model)


def _convert_vins(fields: CalibrationFields) -> CameraInfo:
    size = fields.get_scalars("image_width image_height")
    values = fields.get_section("projection_parameters", "distortion_parameters")
    if _is_fisheye(fields, "model_type"):
        matrix = make_camera_matrix(*values.get_scalars("mu mv u0 v0"))
        return _make_info(size, matrix, values.get_scalars("k2 k3 k4 k5"), "equidistant")
    matrix = make_camera_matrix(*values.get_scalars("fx fy cx cy"))
    return _make_info(size, matrix, _get_radial_tangential(values))


def _convert_stella(fields: CalibrationFields) -> CameraInfo:
    """Convert the settings of stella_vslam, OpenVSLAM, ORB-SLAM2 or ORB-SLAM3."""
    camera = fields.get_section("camera", "camera1")
    size = _get_all_or_zeros(camera, "cols rows" if "cols" in camera else "width height")
    matrix = make_camera_matrix(*camera.get_scalars("fx fy cx cy"))
    # With a rectifier, `camera` describes its output, and the raw camera is given separately.
    if "k_left" in (raw := fields.get_section("stereorectifier")):
        model = "equidistant" if _is_fisheye(raw, "model") else ""
        info = _make_info(size, raw.get_numbers("k_left", 9), raw.get_numbers("d_left"), model)
    elif "k" in (raw := fields.get_section("left")):
        info = _make_info(size, raw.get_numbers("k", 9), raw.get_numbers("d"))
    elif _is_fisheye(camera, "model" if "model" in camera else "type"):
        return _make_info(size, matrix, camera.get_scalars("k1 k2 k3 k4"), "equidistant")
    else:
        return _make_info(size, matrix, _get_radial_tangential(camera))
    info.p = np.column_stack([matrix, np.zeros(3)])
    return info


def _is_fisheye(fields: CalibrationFields, key: str) -> bool:
    _check_camera_model(fields, key)
    return normalize_name(fields.get_text(key)) not in _PINHOLE_MODELS


def _check_camera_model(fields: CalibrationFields, key: str) -> None:
    """Raise `DenseLoopError` unless `key` names a pinhole or an equidistant camera."""
    name = normalize_name(fields.get_text(key))
    if name not in _PINHOLE_MODELS and _MODEL_ALIASES.get(name) != "equidistant":
        raise fields.make_error(_describe_unsupported_model(fields.get_text(key)))


def _describe_unsupported_model(name: str) -> str:
    return (
        f"the camera model {name[:40]!r} is not supported: calibrate as a pinhole camera with "
        "radial-tangential or equidistant distortion"
    )


def _get_radial_tangential(fields: CalibrationFields) -> list[float]:
    coefficients = _get_all_or_zeros(fields, "k1 k2 p1 p2") + fields.get_scalars("k3 k4 k5 k6", 0)
    return coefficients if any(coefficients[5:]) else coefficients[:5]


def _get_all_or_zeros(fields: CalibrationFields, keys: str) -> list[float]:
    return fields.get_scalars(keys, None if any(key in fields for key in keys.split()) else 0)


def _make_info(
    size: Numbers, matrix: np.ndarray, distortion: Numbers, model: str = ""
) -> CameraInfo:
    default_model = "rational_polynomial" if len(distortion) > 5 else "plumb_bob"
    model = _MODEL_ALIASES.get(normalize_name(model), model.lower()) or default_model
    return CameraInfo(int(size[0]), int(size[1]), matrix, distortion, model)
