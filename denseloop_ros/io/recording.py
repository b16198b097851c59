"""The base class of all recordings: frames are listed in order, then decoded in parallel."""

import heapq
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from denseloop_ros.common.threads import map_in_order
from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.frame import Frame
from denseloop_ros.io.images.files import make_out_of_memory_error
from denseloop_ros.io.messages.camera_info import describe_size_mismatch
from denseloop_ros.io.messages.odometry_checks import find_trajectory_problem
from denseloop_ros.io.messages.poses import StaticTransformTree
from denseloop_ros.io.text.trajectory import OdometryTrajectory

logger = logging.getLogger(__name__)

NOMINAL_PERIOD_NS = 100_000_000  # Assigned to frames without stamps where one is required.
_MAX_DECODER_THREADS = 8
_READ_AHEAD_BYTES = 200_000_000
_MAX_WARNINGS_PER_CAUSE = 10  # Further damaged frames are only counted.


@dataclass(frozen=True)
class LazyFrame:
    """A frame that has an id and is not yet decoded."""

    id: int
    session: int
    camera: str
    location: str  # The file or topic, for messages.
    load: Callable[[], Frame]  # Raises `BadFrame`.
    stamp_ns: int | None = None


@dataclass(frozen=True)
class DamagedFrame:
    """The placeholder for a frame that cannot be decoded."""

    id: int
    camera: str
    error: BadFrame


class Recording(ABC):
    """A repeatable iterable with one `Frame` or `DamagedFrame` for each input frame."""

    def __init__(self, files: Sequence[Path], length: int) -> None:
        self.files = files  # Every input file, so that no output overwrites one.
        self.length = length  # The frame count, for progress bars. It is an estimate for a video.
        self.threads = 1  # The run's thread budget. Decoding uses at most half of it.
        self.truncation_reason: str | None = None  # After iterating: why the recording ends early.
        self.damaged: Counter[str] = Counter()  # By cause, counted by `frames`.
        self.odometry_choices: list[str] = []  # The candidates, if the choice is ambiguous.

    @abstractmethod
    def list_frames(self) -> Iterator[LazyFrame]: ...

    def list_frame_stamps(self) -> Iterator[int]:
        """Yield the known stamps of the first camera's frames, in nanoseconds."""
        return (frame.stamp_ns for frame in self.list_frames() if frame.stamp_ns is not None)

    def read_odometry(self) -> OdometryTrajectory | None:
        """Read every odometry pose, including those between frames. The result is not cached."""
        return None

    def read_checked_odometry(self) -> OdometryTrajectory | None:
        """Read the odometry, if there is any. Raise `DenseLoopError` if ambiguous or unusable."""
        if self.odometry_choices:
            choices = ", ".join(self.odometry_choices)
            raise DenseLoopError(
                f"several topics may be odometry; choose with --odometry: {choices}"
            )
        if (odometry := self.read_odometry()) is None:
            if problem := self.describe_missing_odometry():
                raise DenseLoopError(problem)
            return None
        if problem := find_trajectory_problem(odometry, self.list_frame_stamps):
            raise DenseLoopError(problem)
        return odometry

    def describe_missing_odometry(self) -> str:
        """If `read_odometry` returns None: why its source is unusable, or "" if it has none."""
        return ""

    def read_extrinsics(self, base_frame: str = "") -> dict[str, np.ndarray]:
        """Return `T_base_camera` (optical frame to `base_frame`) by `Frame.camera`, where known."""
        return {}

    def read_static_tree(self) -> StaticTransformTree:
        """Return the recording's fixed transforms."""
        return StaticTransformTree()

    def __iter__(self) -> Iterator[Frame | DamagedFrame]:
        sessions: dict[str, int] = {}
        for lazy_frame, item in self._decode_frames():
            if isinstance(item, Frame):
                item.starts_session = lazy_frame.session != sessions.get(lazy_frame.camera, 0)
                _fill_calibration_size(item, check_size=lazy_frame.camera not in sessions)
                sessions[lazy_frame.camera] = lazy_frame.session
            yield item

    def frames(self, on_damaged: Callable[[DamagedFrame], None] | None = None) -> Iterator[Frame]:
        """Yield the decodable frames. The others are logged, and counted in `damaged`."""
        self.damaged.clear()
        for item in self:
            if isinstance(item, Frame):
                yield item
                continue
            if on_damaged:
                on_damaged(item)
            self.damaged[item.error.cause] += 1
            if self.damaged[item.error.cause] <= _MAX_WARNINGS_PER_CAUSE:
                logger.warning("Skipped frame %d, %s.", item.id, item.error)

    def _decode_frames(self) -> Iterator[tuple[LazyFrame, Frame | DamagedFrame]]:
        decoder_count = min(self.threads // 2, _MAX_DECODER_THREADS)
        read_ahead_count = 1  # Until the size of a frame is known.
        threads = 1 + decoder_count if decoder_count > 1 else 1  # Including the reader thread.
        loaded = map_in_order(_load_frame, self.list_frames(), threads, lambda: read_ahead_count)
        for lazy_frame, item in loaded:
            if isinstance(item, Frame):
                read_ahead_count = max(
                    1, min(8 * decoder_count, _READ_AHEAD_BYTES // item.image.nbytes)
                )
            yield lazy_frame, item


class RigRecording(Recording):
    """Interleaves one recording per camera, in the order of frame ids."""

    def __init__(self, cameras: Sequence[Recording]) -> None:
        files = [file for camera in cameras for file in camera.files]
        super().__init__(files, sum(camera.length for camera in cameras))
        self._cameras = cameras
        self.odometry_choices = [name for camera in cameras for name in camera.odometry_choices]

    def list_frames(self) -> Iterator[LazyFrame]:
        streams = (camera.list_frames() for camera in self._cameras)
        yield from heapq.merge(*streams, key=lambda lazy_frame: (lazy_frame.session, lazy_frame.id))
        self.truncation_reason = next(
            (camera.truncation_reason for camera in self._cameras if camera.truncation_reason), None
        )

    def read_odometry(self) -> OdometryTrajectory | None:
        return next(filter(None, (camera.read_odometry() for camera in self._cameras)), None)

    def describe_missing_odometry(self) -> str:
        return next(
            filter(None, (camera.describe_missing_odometry() for camera in self._cameras)), ""
        )

    def list_frame_stamps(self) -> Iterator[int]:
        return self._cameras[0].list_frame_stamps()

    def read_extrinsics(self, base_frame: str = "") -> dict[str, np.ndarray]:
        return {
            name: pose
            for camera in self._cameras
            for name, pose in camera.read_extrinsics(base_frame).items()
        }

    def read_static_tree(self) -> StaticTransformTree:
        tree = StaticTransformTree()
        for camera in self._cameras:
            for frame_pair, pose in camera.read_static_tree().get_transforms().items():
                tree.set_transform(frame_pair, pose)
        return tree


def raise_unreadable_frame(reason: str) -> Frame:
    """The `LazyFrame.load` of a frame that is already known to be damaged."""
    raise BadFrame("damaged", reason)


def _fill_calibration_size(frame: Frame, check_size: bool) -> None:
    """Give the image's size to a calibration from a format that has none, such as KITTI's."""
    if frame.calibration and not frame.calibration.width:
        height, width = frame.image.shape[:2]
        frame.calibration = replace(frame.calibration, width=width, height=height)
        if check_size and (
            problem := describe_size_mismatch(frame.calibration.matrix, width, height)
        ):
            logger.warning("With the images' size assumed, %s.", problem)


def _load_frame(lazy_frame: LazyFrame) -> tuple[LazyFrame, Frame | DamagedFrame]:
    try:
        return lazy_frame, lazy_frame.load()
    except BadFrame as error:
        cause, reason = error.cause, str(error)
    except (MemoryError, cv2.error) as error:
        if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
            raise
        memory_error = make_out_of_memory_error("the image")
        cause, reason = memory_error.cause, str(memory_error)
    return lazy_frame, DamagedFrame(
        lazy_frame.id, lazy_frame.camera, BadFrame(cause, f"{lazy_frame.location}: {reason}")
    )
