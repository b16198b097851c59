"""Reads calibration files: identifies the format, selects a camera and validates it."""

import logging
import re
from pathlib import Path

import numpy as np

from denseloop_ros.common.text_files import read_text_file
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Calibration
from denseloop_ros.io.messages.camera_info import describe_size_mismatch, parse_camera_info
from denseloop_ros.io.messages.transports import get_base_topic
from denseloop_ros.io.text.calibration_fields import CalibrationFields, parse_calibration_fields
from denseloop_ros.io.text.calibration_formats import (
    CameraInfo,
    convert_colmap_camera,
    convert_keyed_camera,
    is_camera_matrix,
    parse_kitti_projections,
)
from denseloop_ros.io.text.tables import Table
from denseloop_ros.metric.camera_model import InvalidGeometryError, scale_intrinsics
from denseloop_ros.metric.rigid import is_pose
from denseloop_ros.settings_parser import MAX_FILE_BYTES

logger = logging.getLogger(__name__)

_KITTI_ROW = re.compile(r"(?m)^\W*P(_rect_)?0?\d:\W+\d")
_COLMAP_ROW = re.compile(r"(?m)^\W*\d+[\s,;]+[A-Z_]{3,}[\s,;]+\d")
_KEY = re.compile(r"(?m)^[^#\n]*(:\s*[\[{]|^\s*<)|^\s*\"?[\w. -]+\"?:")


def read_camera_info(path: Path, camera_name: str = "") -> CameraInfo:
    """Read a calibration in any supported format.

    `camera_name`, an image topic or a directory, selects among the cameras of one file.
    """
    text = read_text_file(path, MAX_FILE_BYTES)
    if _COLMAP_ROW.search(text):
        table = Table(path)
        rows = {row[1][0]: row for row in table.read_words() if _COLMAP_ROW.match(" ".join(row[1]))}
        name = _select_camera(path, {name: name for name in rows}, camera_name)
        info = convert_colmap_camera(table, rows[name])
    elif _KITTI_ROW.search(text):
        projections = {f"image_{n}": p for n, p in read_kitti_projections(path).items()}
        aliases = {name: name.replace("_", "_0") for name in projections}
        info = CameraInfo(0, 0, projections[_select_camera(path, aliases, camera_name)][:, :3])
    elif _KEY.search(text):
        fields = parse_calibration_fields(text, path)
        info = convert_keyed_camera(_select_kalibr_camera(fields, camera_name))
    else:
        info = CameraInfo(0, 0, _read_bare_matrix(Table(path)))
    _validate_calibration(info, path)
    if problem := describe_size_mismatch(info.k, info.width, info.height):
        logger.warning("%s: %s.", path, problem)
    return info


def read_euroc_sensor(path: Path) -> tuple[Calibration, np.ndarray]:
    """Return the calibration in a camera's `sensor.yaml`, and its `T_base_camera`."""
    fields = parse_calibration_fields(read_text_file(path, MAX_FILE_BYTES), path)
    calibration = _validate_calibration(convert_keyed_camera(fields), path)
    if not is_pose(T_base_camera := fields.get_numbers("t_bs", 16).reshape(4, 4)):
        raise DenseLoopError(f"{path}: T_BS is not a rigid transform")
    return calibration, T_base_camera


def read_kitti_projections(path: Path) -> dict[int, np.ndarray]:
    """Return each rectified camera's 3×4 matrix by its number."""
    if not (projections := parse_kitti_projections(Table(path))):
        raise DenseLoopError(f"{path} has no line such as 'P0:' followed by 12 numbers")
    return projections


def _select_kalibr_camera(fields: CalibrationFields, camera_name: str) -> CalibrationFields:
    """Return a camera of a Kalibr camera chain, or `fields` itself if it is not one."""
    cameras = {key: fields.get_section(key) for key in fields.find_keys(r"cam\d+")}
    topics = {name: camera.get_text("rostopic") for name, camera in cameras.items()}
    return cameras[_select_camera(fields.path, topics, camera_name)] if cameras else fields


def _select_camera(path: Path, aliases: dict[str, str], camera_name: str) -> str:
    """Return the key of `aliases` that `camera_name` ends with or has as a part, else the first."""
    if not aliases:
        raise DenseLoopError(f"{path} has no readable camera")
    padded_name = f"/{get_base_topic(camera_name)}/"
    for candidates in (aliases.items(), zip(aliases, aliases, strict=True)):
        for key, label in candidates:
            if label and f"/{get_base_topic(label).strip('/')}/" in padded_name:
                return key
    first, *others = aliases
    if others:
        logger.warning("%s has %d cameras. Using the first, %s.", path, len(aliases), first)
    return first


def _read_bare_matrix(table: Table) -> np.ndarray:
    """Read a camera matrix that is 3×3, or padded to 3×4 or 4×4."""
    width, rows = table.find_numeric_rows()
    matrix = np.array([table.parse_numbers(row) for row in rows])
    if not 3 <= len(matrix) <= width <= 4:
        raise DenseLoopError(
            f"{table.path} holds {len(matrix)}×{width} numbers, expected a 3×3 camera matrix"
        )
    return matrix[:3, :3]


def _validate_calibration(info: CameraInfo, path: Path) -> Calibration:
    calibration = parse_camera_info(info)
    if calibration is None or not is_camera_matrix(calibration.matrix):
        raise DenseLoopError(f"{path}: the camera matrix is not fx 0 cx, 0 fy cy, 0 0 1")
    size = calibration.width, calibration.height
    if size != (0, 0) and not 0 < min(size) <= max(size) < 10**6:
        raise DenseLoopError(f"{path}: {size[0]}×{size[1]} is not an image size")
    try:
        scale_intrinsics(calibration, max(size[0], 1), max(size[1], 1))
    except InvalidGeometryError as error:
        raise DenseLoopError(f"{path}: {error}") from None
    return calibration
