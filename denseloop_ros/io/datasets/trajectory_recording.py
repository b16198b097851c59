"""A recording whose odometry comes from a trajectory file."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Frame
from denseloop_ros.io.messages.monotonic import split_monotonic_segments
from denseloop_ros.io.messages.odometry_checks import describe_clock_mismatch, describe_gap
from denseloop_ros.io.recording import NOMINAL_PERIOD_NS, LazyFrame, Recording, RigRecording
from denseloop_ros.io.text.trajectory import OdometryTrajectory, read_poses
from denseloop_ros.metric.rigid import compute_step_lengths

logger = logging.getLogger(__name__)

_CLOCK_SAMPLE_FRAMES = 30  # Enough to tell whether a recording has a clock.
_LENGTH_TOLERANCE_M = 1e-3


class TrajectoryFileRecording(RigRecording):
    """Frames and poses are paired by stamp. Where either has no clock, row n is frame n."""

    def __init__(self, cameras: Sequence[Recording], path: Path) -> None:
        super().__init__(cameras)
        self.files = [*self.files, path]
        self._path = path
        self._restamped = self._warned = False
        stamps, poses = read_poses(path)
        sample = list(islice(self.list_frame_stamps(), _CLOCK_SAMPLE_FRAMES))
        has_clock = 2 * len(set(sample)) > max(len(sample), 2)
        if stamps is None or not has_clock:
            self._pair_by_row(stamps, poses, has_clock)
            return
        self._odometry = self._sort_by_stamp(stamps, poses)
        # If sorting lengthens the path, the rows are in order and the stamps are faulty.
        if (
            compute_step_lengths(self._odometry.poses).sum()
            > compute_step_lengths(poses).sum() + _LENGTH_TOLERANCE_M
        ):
            self._odometry = self._filter_stamp_faults(stamps, poses)
        if sample[0] == 0 and len(poses) == self.length:  # A video counts from its own start.
            frame_poses = map(self._odometry.interpolate_pose, self.list_frame_stamps())
            if any(pose is None for pose in frame_poses):
                self._pair_by_row(stamps, poses, has_clock=False)
        elif problem := describe_clock_mismatch(self._odometry, self.list_frame_stamps()):
            raise DenseLoopError(f"{path}: {problem}")

    def list_frame_stamps(self) -> Iterator[int]:
        if self._restamped:
            return iter(self._odometry.stamps_ns.tolist())
        return super().list_frame_stamps()

    def list_frames(self) -> Iterator[LazyFrame]:
        for lazy_frame in super().list_frames():
            if lazy_frame.session:
                raise DenseLoopError(f"the frames' time jumps back, so {self._path} cannot be used")
            yield replace(lazy_frame, load=partial(self._load_frame, lazy_frame))

    def read_odometry(self) -> OdometryTrajectory:
        return self._odometry

    def _pair_by_row(self, stamps: np.ndarray | None, poses: np.ndarray, has_clock: bool) -> None:
        frame_stamps = [(lazy_frame.id, lazy_frame.stamp_ns) for lazy_frame in self.list_frames()]
        count = max((frame for frame, _ in frame_stamps), default=-1) + 1
        if len(poses) != count:
            which = "it has" if stamps is None else "the frames have"
            raise DenseLoopError(
                f"{self._path} has {len(poses)} poses for {count} frames; "
                f"{which} no stamps, so it needs one pose per frame"
            )
        if has_clock:
            stamps_by_id = {
                frame: stamp for frame, stamp in reversed(frame_stamps) if stamp is not None
            }
            self._odometry = self._sort_by_stamp(
                np.array(list(stamps_by_id.values())), poses[list(stamps_by_id)]
            )
            return
        if stamps is None:
            stamps = np.arange(count) * NOMINAL_PERIOD_NS
        for row in np.flatnonzero(np.diff(stamps) <= 0):
            raise DenseLoopError(f"{self._path}: pose {row + 2} is no later than the one before")
        self._odometry, self._restamped = OdometryTrajectory(stamps, poses), True

    def _sort_by_stamp(self, stamps: np.ndarray, poses: np.ndarray) -> OdometryTrajectory:
        unique_stamps, rows = np.unique(stamps, return_index=True)
        if 2 * len(unique_stamps) <= len(stamps) and len(np.unique(poses, axis=0)) > len(
            unique_stamps
        ):
            raise DenseLoopError(f"most stamps for {self._path} repeat: were they rounded?")
        return OdometryTrajectory(unique_stamps, poses[rows])

    def _filter_stamp_faults(self, stamps: np.ndarray, poses: np.ndarray) -> OdometryTrajectory:
        rows, *later = split_monotonic_segments(stamps.tolist())
        if later:
            raise DenseLoopError(f"{self._path}: time jumps back at pose {min(later[0]) + 1}")
        return OdometryTrajectory(np.array(list(rows.values())), poses[list(rows)])

    def _load_frame(self, lazy_frame: LazyFrame) -> Frame:
        frame = lazy_frame.load()
        if self._restamped:
            frame.stamp_ns = int(self._odometry.stamps_ns[lazy_frame.id])
        frame.odometry = self._odometry.interpolate_pose(frame.stamp_ns)
        if frame.odometry is None and not self._warned:
            self._warned = True
            cause = self._describe_missing_pose(frame.stamp_ns)
            logger.warning(
                "%s has no pose for frame %d, and maybe others: %s.",
                self._path,
                lazy_frame.id,
                cause,
            )
        return frame

    def _describe_missing_pose(self, stamp_ns: int) -> str:
        stamps_ns = self._odometry.stamps_ns
        after = int(np.searchsorted(stamps_ns, stamp_ns))
        if 0 < after < len(stamps_ns):
            return describe_gap(stamps_ns[after] - stamps_ns[after - 1])
        return "the file ends earlier" if after else "the file starts later"
