"""Names the faults in odometry that cannot be repaired, in a stream or a whole trajectory."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np

from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.poses import extract_pose, get_pose_fields
from denseloop_ros.io.text.trajectory import MAX_GAP_NS, STAMP_TOLERANCE_NS, OdometryTrajectory

logger = logging.getLogger(__name__)

_MAX_SPEED_MPS = 200.0  # Odometry in millimetres exceeds this.
_MAX_CLOCK_OFFSET_NS = 15_000_000_000  # A smaller offset may be latency or a clock's drift.
_MIN_FAULT_COUNT = 10  # Consecutive messages that show a fault before it is reported.
_PERIOD_SAMPLE_COUNT = 5
_MIN_JUMP_M = 0.05
_MAX_RETURN_NS = 1_000_000_000  # For the jump to the other path and back.
_MAX_OFFSET_CHANGE = 0.15  # From one jump to the next, as a fraction of the offset.
_MIN_JUMP_COUNT = 20


class DuplicatePublisherDetector:
    """Detects a position that alternates between two paths.

    It then jumps aside and back by nearly the same offset each time. Noise varies its offset, and
    a correction or a kidnap does not return.
    """

    def __init__(self) -> None:
        self.problem = ""  # Stays set, since the two paths coincide from time to time.
        self._samples: deque[tuple[int, Sequence[float]]] = deque(maxlen=3)
        self._last_offset = np.zeros(3)
        self._jump_count = 0  # Consistent jumps, less the inconsistent ones.

    def add_position(self, stamp_ns: int, position: Sequence[float]) -> None:
        """Add x, y and z in metres, in the order of arrival."""
        if self._samples and self._samples[-1] == (stamp_ns, position):
            return
        self._samples.append((stamp_ns, position))
        if self.problem or (offset := self._measure_jump()) is None:
            return
        length_m = float(np.linalg.norm(offset))
        change_m = min(np.linalg.norm(offset - sign * self._last_offset) for sign in (1, -1))
        is_consistent = change_m < _MAX_OFFSET_CHANGE * length_m
        self._jump_count = self._jump_count + 1 if is_consistent else max(self._jump_count - 1, 0)
        self._last_offset = offset
        if self._jump_count >= _MIN_JUMP_COUNT:
            self.problem = (
                f"the odometry alternates between two paths {length_m:.2f} m apart, so it seems to "
                "have two publishers, such as the wheels and a filter: keep only one"
            )

    def _measure_jump(self) -> np.ndarray | None:
        """Return the middle sample's offset from its neighbours' path, if it jumps and returns."""
        if len(self._samples) < 3:
            return None
        (start_ns, start), (middle_ns, middle), (end_ns, end) = self._samples
        shorter_m, longer_m = sorted([math.dist(start, middle), math.dist(middle, end)])
        is_return = shorter_m > _MIN_JUMP_M and math.dist(start, end) < longer_m < 3 * shorter_m
        if not is_return or abs(end_ns - start_ns) > _MAX_RETURN_NS:
            return None
        fraction = np.clip((middle_ns - start_ns) / (end_ns - start_ns or 1), 0, 1)
        return np.subtract(middle, start) - fraction * np.subtract(end, start)


class OdometryMonitor:
    """Checks a stream of odometry against the images' stamps. Feed both in the order of arrival.

    It detects invalid poses, two publishers, another clock and sparse poses, and logs each once.
    """

    def __init__(self) -> None:
        self._problems: dict[str, str] = {}  # By cause. Empty once it no longer applies.
        self.logged_causes: set[str] = set()  # The monitors of one stream may share it.
        self._publishers = DuplicatePublisherDetector()
        self._pose_stamps: deque[int] = deque(maxlen=_PERIOD_SAMPLE_COUNT + 1)
        self._image_stamps: deque[int] = deque(maxlen=_PERIOD_SAMPLE_COUNT + 1)
        self._has_new_pose = False  # Since the last image.
        self._invalid_count = self._offset_count = 0

    @property
    def problem(self) -> str:
        """A current fault, or ""."""
        return next(filter(None, list(self._problems.values())), "")

    def add_odometry(self, message: Any) -> None:
        """Add a message of any of `POSE_TYPES`."""
        stamp_ns, pose = get_stamp_ns(message), extract_pose(message)
        self._pose_stamps.append(stamp_ns)
        self._has_new_pose = True
        self._invalid_count = self._invalid_count + 1 if pose is None else 0
        is_invalid = self._invalid_count >= _MIN_FAULT_COUNT
        self._set_problem("pose", describe_invalid_pose(message) if is_invalid else "")
        if pose is not None:
            self._publishers.add_position(stamp_ns, pose[:3, 3].tolist())
            self._set_problem("publishers", self._publishers.problem)

    def add_image_stamp(self, stamp_ns: int) -> None:
        self._image_stamps.append(stamp_ns)
        if not self._has_new_pose:  # A silent topic says nothing about its clock.
            return
        self._has_new_pose = False
        pose_stamp_ns = self._pose_stamps[-1]
        is_offset = abs(stamp_ns - pose_stamp_ns) > _MAX_CLOCK_OFFSET_NS
        self._offset_count = self._offset_count + 1 if is_offset else 0
        has_other_clock = self._offset_count >= _MIN_FAULT_COUNT
        problem = _describe_clocks(pose_stamp_ns, stamp_ns) if has_other_clock else ""
        self._set_problem("clock", problem)
        if min(len(self._pose_stamps), len(self._image_stamps)) > _PERIOD_SAMPLE_COUNT:
            period_ns = _compute_period_ns(self._pose_stamps)
            # Sparse poses suffice if the images are as sparse.
            is_sparse = period_ns > max(MAX_GAP_NS, 1.5 * _compute_period_ns(self._image_stamps))
            self._set_problem("gaps", describe_gap(period_ns) if is_sparse else "")

    def _set_problem(self, cause: str, problem: str) -> None:
        self._problems[cause] = problem
        if problem and cause not in self.logged_causes:
            self.logged_causes.add(cause)
            logger.warning("%s%s.", problem[0].upper(), problem[1:])


def find_trajectory_problem(
    odometry: OdometryTrajectory, list_frame_stamps: Callable[[], Iterable[int]]
) -> str:
    """Describe a fault that makes `odometry` unusable for the frames, or return "".

    `list_frame_stamps` may be slow, so all stamps are read only to confirm a fault.
    """
    if problem := describe_clock_mismatch(odometry, list_frame_stamps()):
        return problem
    publishers = DuplicatePublisherDetector()
    for stamp_ns, pose in odometry:
        publishers.add_position(stamp_ns, pose[:3, 3].tolist())
    if publishers.problem:
        return publishers.problem
    if (speed_mps := odometry.median_speed_mps) > _MAX_SPEED_MPS:
        return (
            f"the odometry moves at {speed_mps:.0f} m/s, expected at most {_MAX_SPEED_MPS:.0f}: "
            "is it in metres, and its time in seconds?"
        )
    return _describe_sparse_poses(odometry, list_frame_stamps)


def describe_clock_mismatch(odometry: OdometryTrajectory, frame_stamps: Iterable[int]) -> str:
    """Name both clocks if no frame lies within the odometry's time span, or return ""."""
    start_ns, end_ns = int(odometry.stamps_ns.min()), int(odometry.stamps_ns.max())
    first_frame_ns = None
    for stamp_ns in frame_stamps:
        if start_ns - STAMP_TOLERANCE_NS <= stamp_ns <= end_ns + STAMP_TOLERANCE_NS:
            return ""
        first_frame_ns = stamp_ns if first_frame_ns is None else first_frame_ns
    return "" if first_frame_ns is None else _describe_clocks(start_ns, first_frame_ns)


def describe_invalid_pose(message: Any) -> str:
    """Say why `extract_pose` finds no pose in `message`."""
    orientation = get_pose_fields(message).orientation
    if math.hypot(orientation.x, orientation.y, orientation.z, orientation.w) < 1e-6:
        return "the odometry's orientations are all zero: its publisher must set the quaternion"
    return "the odometry's poses are NaN or out of range"


def describe_gap(gap_ns: float) -> str:
    return (
        f"the odometry's poses are {gap_ns / 1e9:.1f} s apart, and gaps of more than "
        f"{MAX_GAP_NS / 1e9:.0f} s are not interpolated: give a pose for every frame, not only "
        "for keyframes"
    )


def _describe_sparse_poses(
    odometry: OdometryTrajectory, list_frame_stamps: Callable[[], Iterable[int]]
) -> str:
    """Report gaps that hold most frames. A pause of the whole recording holds none."""
    stamps_ns, rows = np.unique(odometry.stamps_ns, return_index=True)
    steps_ns = np.diff(stamps_ns)
    gaps_ns = steps_ns[steps_ns > MAX_GAP_NS]
    if 2.0 * gaps_ns.sum() <= steps_ns.sum():
        return ""
    ordered = OdometryTrajectory(stamps_ns, odometry.poses[rows])
    is_missing = [
        ordered.interpolate_pose(stamp_ns) is None
        for stamp_ns in list_frame_stamps()
        if stamps_ns[0] <= stamp_ns <= stamps_ns[-1]
    ]
    return describe_gap(float(np.median(gaps_ns))) if 2 * sum(is_missing) > len(is_missing) else ""


def _describe_clocks(pose_stamp_ns: int, image_stamp_ns: int) -> str:
    return (
        f"the odometry is stamped {pose_stamp_ns / 1e9:.3f} s where the images are stamped "
        f"{image_stamp_ns / 1e9:.3f} s, an offset of {(pose_stamp_ns - image_stamp_ns) / 1e9:+.3f} "
        "s: both need the same clock, simulated or real, and the same time unit"
    )


def _compute_period_ns(stamps_ns: deque[int]) -> float:
    return median(later - earlier for earlier, later in pairwise(stamps_ns))
