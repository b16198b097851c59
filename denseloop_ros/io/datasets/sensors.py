"""Finds a data set camera's calibration, extrinsics, depth and right images."""

import logging
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Calibration
from denseloop_ros.io.datasets.layouts import (
    StampedImagePath,
    list_images,
    read_image_index,
    split_directory_path,
)
from denseloop_ros.io.datasets.stereo import StereoRectifier, is_side_by_side
from denseloop_ros.io.messages.camera_info import parse_camera_info
from denseloop_ros.io.text import calibration as files
from denseloop_ros.io.text.calibration_formats import make_camera_matrix
from denseloop_ros.metric.rigid import compute_relative_transform, make_transform

logger = logging.getLogger(__name__)

TUM_DEPTH_UNITS_PER_M = 5000  # In a metre.
_SYNC_TOLERANCE_NS = 20_000_000
# TUM RGB-D publishes its three Kinects' calibrations on its site, not with the sequences.
_FREIBURG_CALIBRATIONS = {
    "1": ((517.3, 516.5, 318.6, 255.3), (0.2624, -0.9531, -0.0054, 0.0026, 1.1633)),
    "2": ((520.9, 521.0, 325.1, 249.7), (0.2312, -0.7849, -0.0033, -0.0001, 0.9172)),
    "3": ((535.4, 539.2, 320.1, 247.6), ()),
}


class AuxiliaryImages:
    """A series of depth or right images, matched to frames by stamp or file name."""

    def __init__(self, images: Iterable[StampedImagePath], index_files: Iterable[Path]) -> None:
        self._images = sorted(images, key=lambda image: image.stamp_ns)
        self._stamps = [image.stamp_ns for image in self._images]
        self._paths_by_stem = {image.path.stem: image.path for image in self._images}
        self.files = [*(image.path for image in self._images), *index_files]

    def find_image(self, image: StampedImagePath) -> Path | None:
        if not any(self._stamps[-1:]):
            return self._paths_by_stem.get(image.path.stem)
        after = bisect_left(self._stamps, image.stamp_ns)
        neighbors = self._images[max(after - 1, 0) : after + 1]
        offset_ns, path = min(
            (abs(neighbor.stamp_ns - image.stamp_ns), neighbor.path) for neighbor in neighbors
        )
        return path if offset_ns <= _SYNC_TOLERANCE_NS else None


@dataclass
class Sensors:
    calibration: Calibration | None = None
    T_base_camera: np.ndarray | None = None  # The base is the frame of the ground truth.
    depth: AuxiliaryImages | None = None
    right: AuxiliaryImages | None = None
    rectifier: StereoRectifier | None = None
    files: list[Path] = field(default_factory=list)  # The calibrations that were read.


def find_sensors(
    directory: Path, override: Calibration | None, excluded_kinds: Collection[str]
) -> Sensors:
    """Find the sensors of the camera whose images are in `directory`.

    `override` replaces the data set's calibration. `excluded_kinds` may hold "depth", "right" and
    "info".
    """
    parent, name = split_directory_path(directory)
    if "info" in excluded_kinds and not override:
        return Sensors()
    if name == "rgb" and (parent / "rgb.txt").is_file():
        return _load_tum_sensors(parent, override, "depth" not in excluded_kinds)
    if name == "data" and (parent / "sensor.yaml").is_file():
        return _load_euroc_sensors(parent.resolve(), override, "right" not in excluded_kinds)
    if name == "data" and (parent / "timestamps.txt").is_file():
        camera = parent.resolve()
        candidates = (ancestor / "calib_cam_to_cam.txt" for ancestor in list(camera.parents)[:2])
        if path := next(filter(Path.is_file, candidates), None):
            return _load_kitti_sensors(
                camera, "data", path, override, "right" not in excluded_kinds
            )
    if (path := parent / "calib.txt").is_file():
        return _load_kitti_sensors(parent / name, "", path, override, "right" not in excluded_kinds)
    return Sensors(override)


def _load_tum_sensors(root: Path, override: Calibration | None, with_depth: bool) -> Sensors:
    sensors = Sensors(override, np.eye(4))
    if not override and (path := root / "camera.yaml").is_file():
        sensors.calibration, sensors.files = parse_camera_info(files.read_camera_info(path)), [path]
    elif not override and (kinect := re.search(r"freiburg([123])", root.resolve().name)):
        intrinsics, distortion = _FREIBURG_CALIBRATIONS[kinect[1]]
        sensors.calibration = Calibration(
            640, 480, make_camera_matrix(*intrinsics), distortion=distortion
        )
    if with_depth and (index_file := root / "depth.txt").is_file() and (root / "depth").is_dir():
        if sensors.calibration:
            sensors.depth = AuxiliaryImages(read_image_index(index_file, root, 10**9), [index_file])
        else:
            logger.warning("Loops get no pose without a calibration. Give it with --calibration.")
    return sensors


def _load_euroc_sensors(camera: Path, override: Calibration | None, with_right: bool) -> Sensors:
    left, T_base_left = files.read_euroc_sensor(path := camera / "sensor.yaml")
    sensors = Sensors(left := override or left, T_base_left, files=[path])
    right_directory = camera.with_name("cam1")
    has_right = camera.name == "cam0" and (right_directory / "data").is_dir()
    if with_right and has_right and (path := right_directory / "sensor.yaml").is_file():
        right, T_base_right = files.read_euroc_sensor(path)
        sensors.files.append(path)
        if is_side_by_side(
            left, right, T_left_right := compute_relative_transform(T_base_left, T_base_right)
        ):
            sensors.rectifier = rectifier = StereoRectifier(left, right, T_left_right)
            sensors.calibration, sensors.T_base_camera = (
                rectifier.calibration,
                T_base_left @ rectifier.T_left_rectified,
            )
            sensors.right = AuxiliaryImages(*list_images(right_directory / "data"))
    return sensors


def _load_kitti_sensors(
    camera: Path, subdirectory: str, path: Path, override: Calibration | None, with_right: bool
) -> Sensors:
    if not (name_match := re.fullmatch(r"(image_0?)(\d)", camera.name)):
        return Sensors(override)
    number, projections = int(name_match[2]), files.read_kitti_projections(path)
    if number not in projections:
        raise DenseLoopError(f"{path} has no projection for {camera.name}")
    offsets = {n: -np.linalg.solve(p[:, :3], p[:, 3]) for n, p in projections.items()}
    calibration = override or Calibration(0, 0, projections[number][:, :3])
    sensors = Sensors(calibration, make_transform(offsets[number]), files=[path])
    right_directory = camera.with_name(f"{name_match[1]}{number + 1}") / subdirectory
    if with_right and number % 2 == 0 and number + 1 in projections and right_directory.is_dir():
        baseline = float(offsets[number + 1][0] - offsets[number][0])
        if not 0 < baseline < 10:
            raise DenseLoopError(f"{path} gives a baseline of {baseline:.3g} m")
        sensors.calibration = replace(calibration, baseline=baseline)
        sensors.right = AuxiliaryImages(*list_images(right_directory))
    return sensors
