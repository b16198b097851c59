"""A directory of images as a recording."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from denseloop_ros.common.pixels import convert_to_8bit
from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.frame import Calibration, Frame
from denseloop_ros.io.datasets.file_names import parse_last_number
from denseloop_ros.io.datasets.layouts import StampedImagePath, list_images
from denseloop_ros.io.datasets.sensors import TUM_DEPTH_UNITS_PER_M, AuxiliaryImages, find_sensors
from denseloop_ros.io.images.files import read_image_file
from denseloop_ros.io.messages.timestamps import FrameIdAssigner
from denseloop_ros.io.recording import LazyFrame, Recording

logger = logging.getLogger(__name__)


class DirectoryRecording(Recording):
    def __init__(
        self,
        path: Path,
        camera: str = "",
        calibration: Calibration | None = None,
        excluded_kinds: Collection[str] = (),
    ) -> None:
        images, index_files = list_images(path)
        if not images:
            raise DenseLoopError(f"{path} holds no images")
        self._sensors = sensors = find_sensors(path, calibration, excluded_kinds)
        auxiliary_images = sensors.depth or sensors.right
        other_files = [
            *index_files,
            *sensors.files,
            *(auxiliary_images.files if auxiliary_images else ()),
        ]
        super().__init__([*(entry.path for entry in images), *other_files], len(images))
        self._warned = False
        self.path, self._camera = path, camera
        # None at a time step for which only the rig's other cameras have an image.
        self.image_slots: Sequence[StampedImagePath | None] = images
        self._has_stamp_index = all(entry.stamp_ns for entry in images[1:]) and bool(index_files)

    def list_frames(self) -> Iterator[LazyFrame]:
        id_assigner = FrameIdAssigner()
        for entry in self.image_slots:
            # Only an index file's stamps can jump back. File names are sorted.
            id_assigner.add_frame(entry.stamp_ns if entry and self._has_stamp_index else None)
            if entry:
                load, location = partial(self._load_frame, entry, id_assigner.id), str(entry.path)
                yield LazyFrame(
                    id_assigner.id,
                    id_assigner.session,
                    self._camera,
                    location,
                    load,
                    entry.stamp_ns,
                )

    def read_extrinsics(self, base_frame: str = "") -> dict[str, np.ndarray]:
        return (
            {}
            if self._sensors.T_base_camera is None
            else {self._camera: self._sensors.T_base_camera}
        )

    def _load_frame(self, entry: StampedImagePath, frame_id: int) -> Frame:
        sensors = self._sensors
        frame = Frame(self._read_image(entry.path), frame_id, entry.stamp_ns, self._camera)
        frame.calibration = sensors.calibration
        frame.depth = self._read_auxiliary_image(entry, sensors.depth, _read_depth)
        frame.right = self._read_auxiliary_image(
            entry, sensors.right, partial(self._read_image, right=True)
        )
        return frame

    def _read_image(self, path: Path, right: bool = False) -> np.ndarray:
        image, rectifier = convert_to_8bit(read_image_file(path)), self._sensors.rectifier
        return rectifier.rectify_image(image, right) if rectifier else image

    def _read_auxiliary_image(
        self,
        entry: StampedImagePath,
        auxiliary_images: AuxiliaryImages | None,
        read: Callable[[Path], np.ndarray],
    ) -> np.ndarray | None:
        if not auxiliary_images or not (path := auxiliary_images.find_image(entry)):
            return None
        try:
            return read(path)
        except BadFrame as error:
            if not self._warned:
                self._warned = True
                logger.warning("Detection goes on without %s and any like it: %s.", path, error)
            return None


def align_directories(directories: Sequence[DirectoryRecording]) -> None:
    """Align a rig's `directories` by the numbers in their file names, if their lengths differ."""
    if len({directory.length for directory in directories}) <= 1:
        return
    numbered = [
        {parse_last_number(p.path): p for p in directory.image_slots if p}
        for directory in directories
    ]
    slot_numbers = sorted(
        {number for numbers in numbered for number in numbers if number is not None}
    )
    lengths = [directory.length for directory in directories]
    has_unique_numbers = [len(numbers.keys() - {None}) for numbers in numbered] == lengths
    if not has_unique_numbers or len(slot_numbers) > max(lengths) + min(lengths) / 2:
        counts = " and ".join(
            f"{directory.path} has {directory.length}" for directory in directories
        )
        raise DenseLoopError(f"a rig needs one image per time step from each camera, but {counts}")
    for directory, numbers in zip(directories, numbered, strict=True):
        directory.image_slots = [numbers.get(number) for number in slot_numbers]


def _read_depth(path: Path) -> np.ndarray:
    depth = read_image_file(path)
    if depth.ndim != 2 or depth.dtype != np.uint16:
        raise BadFrame("encoding", f"it is {depth.dtype} {depth.shape}, expected 16-bit depth")
    return depth / np.float32(TUM_DEPTH_UNITS_PER_M)
