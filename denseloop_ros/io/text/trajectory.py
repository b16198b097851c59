"""A recording's complete odometry, and the trajectory files that can supply it."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from denseloop_ros.common.text_files import translate_memory_error
from denseloop_ros.io.text.numbers import parse_scaled_integer
from denseloop_ros.io.text.tables import Row, Table
from denseloop_ros.io.text.trajectory_layouts import (
    TrajectoryLayout,
    find_layout,
    resolve_quaternion_order,
)
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    compute_step_lengths,
    make_transform,
    transform_to_vector,
)

STAMP_TOLERANCE_NS = 100_000_000  # Without a pose on each side, the nearest is used up to this far.
MAX_GAP_NS = 2_000_000_000  # Poses are not interpolated across a longer gap.
METERS_PER_RADIAN = 3.0
_SAME_STAMP_NS = 100_000
_MAX_STAMP_NS = 4 * 10**18
_MIN_PERIOD_NS, _MAX_PERIOD_NS = 200_000, 600 * 10**9


@dataclass(frozen=True)
class OdometryTrajectory:
    """Poses of the robot's base, in the order in which they were recorded."""

    stamps_ns: np.ndarray  # N, int64.
    poses: np.ndarray  # N×4×4.
    frame: str = "odom"
    base_frame: str = ""  # Empty if the source does not name it.

    def __len__(self) -> int:
        return len(self.poses)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        return zip(self.stamps_ns.tolist(), self.poses, strict=True)

    @property
    def median_speed_mps(self) -> float:
        """The median over up to 100 intervals, which ignores jumps."""
        stride = len(self) // 100 + 1
        meters = compute_step_lengths(self.poses[::stride])
        seconds = np.diff(self.stamps_ns[::stride]) / 1e9
        speeds = meters[seconds > 0] / seconds[seconds > 0]
        return float(np.median(speeds)) if len(speeds) else 0.0

    def interpolate_pose(
        self, stamp_ns: int, tolerance_ns: float = STAMP_TOLERANCE_NS
    ) -> np.ndarray | None:
        """Return the 4×4 pose at `stamp_ns`. `stamps_ns` must be increasing.

        Outside the trajectory or in a gap, return the nearest pose within `tolerance_ns`, or None.
        """
        after = min(int(np.searchsorted(self.stamps_ns, stamp_ns)), len(self) - 1)
        before = max(after - 1, 0)
        start, end = int(self.stamps_ns[before]), int(self.stamps_ns[after])
        offset, nearest = min((abs(stamp_ns - start), before), (abs(stamp_ns - end), after))
        if offset > _SAME_STAMP_NS and start < stamp_ns < end <= start + MAX_GAP_NS:
            fraction = (stamp_ns - start) / (end - start)
            return interpolate_transform(self.poses[before], self.poses[after], fraction)
        return self.poses[nearest] if offset <= tolerance_ns else None


def compute_weighted_path_length(step: np.ndarray) -> float:
    """Return the 4×4 `step`'s length in metres, plus an equivalent for the drift from its turn."""
    meters, radians = compute_motion_norms(step)
    return meters + METERS_PER_RADIAN * radians


def interpolate_transform(before: np.ndarray, after: np.ndarray, fraction: float) -> np.ndarray:
    step = transform_to_vector(compute_relative_transform(before, after)) * fraction
    return before @ make_transform(step[:3], step[3:])


def read_poses(path: Path) -> tuple[np.ndarray | None, np.ndarray]:
    """Return a trajectory file's stamps in nanoseconds and its N×4×4 poses, in row order.

    The stamps are None if the file has none, as in KITTI's format.
    """
    with translate_memory_error(path):
        table = Table(path)
        titles, first_row, rows = table.split_titles()
        layout = find_layout(table, titles, first_row)
        columns, lines, numbers, stamps = layout.columns, array("q"), array("d"), []
        for row in table.require_width(rows, layout.width) if layout.width else rows:
            lines.append(row[0])
            numbers.frombytes(table.parse_numbers(row, columns.pose).tobytes())
            if columns.stamp is not None:
                stamps.append(_parse_stamp(table, row, columns.stamp, columns.nanoseconds))
        values = np.frombuffer(numbers).reshape(len(lines), -1).clip(-1e20, 1e20)
        unit_ns = _infer_stamp_unit(stamps, columns.stamp_unit_ns) if stamps else 0
        poses = _build_poses(table, layout, values, lines, unit_ns)
        stamps_ns = np.array([stamp * unit_ns // 10**9 for stamp in stamps], np.int64)
        return stamps_ns if stamps else None, poses


def _build_poses(
    table: Table,
    layout: TrajectoryLayout,
    values: np.ndarray,
    lines: Sequence[int],
    stamp_unit_ns: int,
) -> np.ndarray:
    """Validate and convert `values`, whose rows are x y z qx qy qz qw or 3×4 matrices."""
    from scipy.spatial.transform import Rotation

    if is_matrix := values.shape[1] == 12:
        positions, orientations = values[:, 3::4], values.reshape(-1, 3, 4)[:, :, :3]
        errors = np.abs(orientations @ orientations.transpose(0, 2, 1) - np.eye(3)).max(axis=(1, 2))
        errors += np.linalg.det(orientations) < 0
    else:
        positions, orientations = values[:, :3] * layout.columns.length_unit_m, values[:, 3:]
        errors = np.abs(np.linalg.norm(orientations, axis=1) - 1)
    for index in np.flatnonzero(errors > 0.05):
        cause = "is not a rotation" if orientations[index].any() else "is all zero"
        raise table.make_error(lines[int(index)], f"the orientation {cause}")
    for index in np.flatnonzero(np.abs(positions).max(axis=1) > 1e8):
        raise table.make_error(lines[int(index)], "the position is too large to be in metres")
    if layout.is_order_unstated:
        orientations = resolve_quaternion_order(table, layout, values, stamp_unit_ns)
    rotations = (Rotation.from_matrix if is_matrix else Rotation.from_quat)(orientations)
    poses = np.tile(np.eye(4), (len(values), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations.as_matrix(), positions
    return poses


def _parse_stamp(table: Table, row: Row, column: int, nanoseconds_column: int | None) -> int:
    """Return the time in billionths of the file's unit, which is not known yet."""
    if abs(table.parse_number(row, column)) >= _MAX_STAMP_NS:
        raise table.make_error(row[0], f"{row[1][column][:40]!r} is not a time")
    stamp = parse_scaled_integer(row[1][column], 10**9)
    if nanoseconds_column is None:
        return stamp
    if not 0 <= (nanoseconds := table.parse_number(row, nanoseconds_column)) < 1e10:
        raise table.make_error(row[0], f"{nanoseconds:g} is not a count of nanoseconds")
    return stamp + int(nanoseconds)


def _infer_stamp_unit(stamps: list[int], stated_unit_ns: int | None) -> int:
    """Return the file's time unit in nanoseconds. `stamps` are in billionths of it.

    The unit is the first that gives a plausible period, of: `stated_unit_ns`, seconds, one that
    gives a Unix time, nanoseconds and microseconds. Simulated time starts at 0, so the magnitude
    alone does not tell.
    """
    largest = max(map(abs, stamps)) // 10**9
    units_ns = [unit for unit in (10**9, 10**6, 10**3, 1) if largest * unit < _MAX_STAMP_NS] or [1]
    steps = np.diff(np.unique(np.array(stamps, float)))
    period = float(np.median(steps)) / 1e9 if len(steps) else 0.0
    unix_units_ns = [unit for unit in units_ns if largest * unit >= 10**18]
    plausible = (
        unit
        for unit in (stated_unit_ns, 10**9, *unix_units_ns, 1, 10**3)
        if unit in units_ns and _MIN_PERIOD_NS <= period * unit <= _MAX_PERIOD_NS
    )
    return next(plausible, units_ns[0])
