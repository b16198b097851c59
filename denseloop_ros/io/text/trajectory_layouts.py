"""Finds the columns of a trajectory file: from its header, or by the layouts that tools write."""

from dataclasses import dataclass

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.text.numbers import is_number
from denseloop_ros.io.text.tables import Row, Table, normalize_name
from denseloop_ros.io.text.trajectory_header import (
    AmbiguousHeaderError,
    TrajectoryColumns,
    parse_header,
)

_W_LAST, _W_FIRST = (1, 2, 3, 4, 5, 6, 7), (1, 2, 3, 5, 6, 7, 4)
_TUM_WIDTH, _VINS_WIDTH, _KITTI_WIDTH, _EUROC_WIDTH = 8, 11, 12, 17
# `ros2 topic echo --csv` of PoseStamped, PoseWithCovarianceStamped, TransformStamped and Odometry.
_ECHO_POSE_STARTS = {10: 3, 46: 3, 11: 4, 89: 4}
# The fraction of a vehicle's path along one body axis, with the right order and with the wrong one.
_MIN_ALIGNED_FRACTION, _MAX_UNALIGNED_FRACTION = 0.9, 0.75
_MAX_MOTION_SAMPLES = 500
_HEADER_ADVICE = "start the file with a line such as '# time x y z qx qy qz qw', in its order"


@dataclass(frozen=True)
class TrajectoryLayout:
    columns: TrajectoryColumns
    width: int | None = None  # Of every row. None if a header names the columns.
    is_order_unstated: bool = False  # The quaternion's columns are in file order.
    has_trailing_separator: bool = False


def find_layout(table: Table, titles: list[tuple[int, str]], first_row: Row) -> TrajectoryLayout:
    """Identify the columns from the numbered `titles` above `first_row`, or from that row."""
    cells = first_row[1]
    width = max(index + 1 for index, cell in enumerate(cells) if cell)
    for line, title in reversed(titles):
        try:
            if columns := parse_header(title, table.separator, width):
                return TrajectoryLayout(columns)
        except AmbiguousHeaderError as error:
            cause = f"the header is ambiguous: {error}; name them time x y z qx qy qz qw"
            raise table.make_error(line, cause) from None
    if width in _ECHO_POSE_STARTS and is_number(cells[1]) and not is_number(cells[2]):
        start = _ECHO_POSE_STARTS[width]
        return TrajectoryLayout(
            TrajectoryColumns(0, tuple(range(start, start + 7)), 10**9, 1), width
        )
    if width == _KITTI_WIDTH:
        return TrajectoryLayout(TrajectoryColumns(None, tuple(range(_KITTI_WIDTH))), width)
    if width not in (_TUM_WIDTH, _VINS_WIDTH, _EUROC_WIDTH):
        raise DenseLoopError(
            f"{table.path} has {width} columns; a trajectory has 8 (TUM), 11 (VINS), 12 (KITTI) "
            f"or 17 (EuRoC), or else {_HEADER_ADVICE}"
        )
    comments = normalize_name(" ".join(title for _, title in titles))
    if "wxyz" in comments or "xyzw" in comments:
        return TrajectoryLayout(
            TrajectoryColumns(0, _W_FIRST if "wxyz" in comments else _W_LAST), width
        )
    columns = TrajectoryColumns(0, _W_LAST)
    return TrajectoryLayout(columns, width, True, has_trailing_separator=len(cells) > width)


def resolve_quaternion_order(
    table: Table, layout: TrajectoryLayout, values: np.ndarray, stamp_unit_ns: int
) -> np.ndarray:
    """Return the quaternions of N×7 `values`, in an unstated order, as x y z w.

    The layout suggests an order, which is checked against the motion: either order gives unit
    quaternions, but only the right one turns a vehicle with its path.
    """
    # VINS writes w first, after nanoseconds, and ends each row with a comma. ORB-SLAM3 writes w
    # last, after nanoseconds, with spaces. Other CSV files in nanoseconds exist in both orders.
    is_nanosecond_csv = stamp_unit_ns == 1 and table.separator != " "
    is_vins = is_nanosecond_csv and layout.has_trailing_separator
    is_ambiguous = not is_vins and (
        layout.width == _VINS_WIDTH
        or (layout.width == _TUM_WIDTH and is_nanosecond_csv and table.separator != "\t")
    )
    is_w_first = is_vins or layout.width != _TUM_WIDTH
    positions, if_w_last, if_w_first = values[:, :3], values[:, 3:], values[:, [4, 5, 6, 3]]
    quaternions, alternative = (if_w_first, if_w_last) if is_w_first else (if_w_last, if_w_first)
    guessed_fraction = _compute_aligned_fraction(positions, quaternions)
    alternative_fraction = _compute_aligned_fraction(positions, alternative)
    worse, better = sorted([guessed_fraction, alternative_fraction])
    is_decisive = better > _MIN_ALIGNED_FRACTION and worse < _MAX_UNALIGNED_FRACTION
    is_contradicted = is_decisive and alternative_fraction > guessed_fraction
    if is_ambiguous and is_decisive:
        return alternative if is_contradicted else quaternions
    if is_ambiguous or is_contradicted:
        evidence = f" (its motion suggests that w is {'last' if is_w_first else 'first'})"
        raise DenseLoopError(
            f"{table.path} does not state its quaternion order, qx qy qz qw or qw qx qy qz"
            f"{evidence if is_contradicted else ''}: {_HEADER_ADVICE}"
        )
    return quaternions


def _compute_aligned_fraction(positions: np.ndarray, quaternions: np.ndarray) -> float:
    """Measure how much of the path runs along one body axis, from 1/3 to 1."""
    from scipy.spatial.transform import Rotation

    stride = len(positions) // _MAX_MOTION_SAMPLES + 1
    steps = np.diff(positions[::stride], axis=0)
    if not (lengths := np.linalg.norm(steps, axis=1)).any():
        return 1.0
    body_steps = Rotation.from_quat(quaternions[::stride][:-1]).apply(steps, inverse=True)
    scatter = (body_steps.T / np.maximum(lengths, 1e-12)) @ body_steps
    return float(np.linalg.eigvalsh(scatter)[-1] / lengths.sum())
