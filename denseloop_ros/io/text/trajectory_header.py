"""Finds the columns of a trajectory file from the names in its header."""

import csv
import re
from collections import defaultdict
from typing import NamedTuple

from denseloop_ros.io.text.tables import SEPARATORS, find_column, normalize_name

_STAMP_NAMES = (".*stamp.*", "t|ts|t?(sec|second|[mun]s|[mun]sec)s?|.*(time|clock|epoch).*")
_POSITION_PREFIX = re.compile(r"|t|p|prsr|.*(pos|pose|position|trans|translation)")
_QUATERNION_PREFIX = re.compile(r"q.*|.*(quat|quaternion|orientation|rot|rotation)")
_TIME_UNITS_NS = {
    "ns|nsecs?|nanosec(ond)?s?": 1,
    "[uμ]s|usecs?|microsec(ond)?s?": 10**3,
    "ms|msecs?|millisec(ond)?s?": 10**6,
    "s|sec(ond)?s?": 10**9,
}
_LENGTH_UNITS_M = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_ROLES = ("the time", "x", "y", "z", "qx", "qy", "qz", "qw")
_AXES = ("x", "y", "z", "w")
_BRACKETS = r"[\[(][^\])]*[\])]"


class TrajectoryColumns(NamedTuple):
    stamp: int | None
    pose: tuple[int, ...]  # x y z qx qy qz qw, or a 3×4 matrix row by row.
    stamp_unit_ns: int | None = None  # None if the file does not state it.
    nanoseconds: int | None = None  # A column that is added to the seconds in `stamp`.
    length_unit_m: float = 1.0


class AmbiguousHeaderError(ValueError):
    """A line names a quaternion, but does not identify every column."""


def parse_header(line: str, separator: str, width: int) -> TrajectoryColumns | None:
    """Return the columns that `line` names, or None if it does not give the quaternion's order.

    The rows have `width` cells, split at `separator`.
    """
    names = _split_names(line, separator, width)
    plain_names = list(map(normalize_name, names))
    if plain_names[1:3] == ["q", "p"]:
        # OpenVINS's state file. Its JPL quaternion of the inverse rotation has the same numbers.
        return TrajectoryColumns(0, (5, 6, 7, 1, 2, 3, 4))
    vectors = _group_by_prefix(names)
    quaternion = _select_quaternion(vectors)
    if quaternion is None:
        if sum(bool(re.fullmatch(r"q(uat)?\w", name)) for name in plain_names) >= 4:
            raise AmbiguousHeaderError("it does not say which quaternion column is w")
        return None
    others = {prefix: axes for prefix, axes in vectors.items() if axes is not quaternion}
    position = _select_position(others, is_only_vector=width <= len(_ROLES))
    stamp, nanoseconds = _find_stamp_columns(plain_names)
    columns = [stamp, *map(position.get, "xyz"), *map(quaternion.get, "xyzw")]
    unused = [index for index in range(width) if index not in (*columns, nanoseconds)]
    # One unknown name is found by elimination, and a time also as the only column before the pose.
    is_leading_time = stamp is None and unused[:1] == [0] and 1 not in unused
    if columns.count(None) == 1 and (len(unused) == 1 or is_leading_time):
        columns[columns.index(None)] = unused[0]
    stamp, pose = columns[0], tuple(column for column in columns[1:] if column is not None)
    if len(pose) < 7 or (stamp is None and unused):
        missing = [role for role, column in zip(_ROLES, columns, strict=True) if column is None]
        raise AmbiguousHeaderError(f"no column is named as {', '.join(missing)}")
    stamp_unit = _get_unit(names, stamp)
    units_ns = (
        unit for pattern, unit in _TIME_UNITS_NS.items() if re.fullmatch(pattern, stamp_unit)
    )
    length_unit_m = _LENGTH_UNITS_M.get(_get_unit(names, pose[0]), 1.0)
    return TrajectoryColumns(stamp, pose, next(units_ns, None), nanoseconds, length_unit_m)


def _split_names(line: str, separator: str, width: int) -> list[str]:
    """Split at the header's own separator, after any comment sign or label such as 'format:'."""
    line = re.sub(r"^[ #%/]*(?:[\w ]+: )?", "", line[:8192])
    for mark in (separator, *SEPARATORS):
        if mark != " " and line.count(mark) >= 6:
            return next(csv.reader([line], delimiter=mark, skipinitialspace=True))
    names = re.findall(rf"""[^\s\[(,;|"]+(?:\s*{_BRACKETS})?""", line)
    # Words may precede the names, as in "# pose timestamp x y z ...".
    stamp = _find_stamp_columns(list(map(normalize_name, names)))[0]
    vectors = [axes for axes in _group_by_prefix(names).values() if len(axes) >= 3]
    named = [*([] if stamp is None else [stamp]), *(min(axes.values()) for axes in vectors)]
    return names[max(0, min([len(names) - width, *named])) :]


def _group_by_prefix(names: list[str]) -> dict[str, dict[str, int]]:
    """Map the rest of each name to columns by axis: q_RS_w at 4 gives {"qrs": {"w": 4}}."""
    vectors: dict[str, dict[str, int]] = defaultdict(dict)
    repeated = set()
    for column, name in enumerate(names):
        words = _split_words(re.sub(_BRACKETS, "", name))
        words = words[:-1] if words[1:] and words[-1] in _LENGTH_UNITS_M else words
        if words[1:] and words[0] in _AXES and words[-1] not in _AXES:
            words = [*words[1:], words[0]]  # As in x_pos.
        prefix, axis = "".join(words)[:-1], "".join(words)[-1:]
        if axis in _AXES and vectors[prefix].setdefault(axis, column) != column:
            repeated.add(prefix)
    return {prefix: axes for prefix, axes in vectors.items() if prefix not in repeated}


def _select_quaternion(vectors: dict[str, dict[str, int]]) -> dict[str, int] | None:
    """Prefer a complete quaternion by name, then three named parts, then any four axes."""
    named = {prefix for prefix in vectors if _QUATERNION_PREFIX.fullmatch(prefix)}
    complete = {prefix for prefix in vectors if len(vectors[prefix]) == 4}
    partial = {prefix for prefix in named if prefix[0] == "q" and len(vectors[prefix]) == 3}
    candidates = sorted(named & complete or partial or complete)
    if candidates[1:]:
        raise AmbiguousHeaderError(f"it has several quaternions: {', '.join(candidates)}")
    return vectors[candidates[0]] if candidates else None


def _select_position(vectors: dict[str, dict[str, int]], is_only_vector: bool) -> dict[str, int]:
    """In a wider table, a vector with an unknown prefix may be a velocity."""
    candidates = [
        axes
        for prefix, axes in vectors.items()
        if is_only_vector or _POSITION_PREFIX.fullmatch(prefix)
    ]
    return max(candidates, key=len, default={})


def _find_stamp_columns(plain_names: list[str]) -> tuple[int | None, int | None]:
    """Return the time's column, and that of its nanoseconds if the two are separate."""
    for column, name in enumerate(plain_names):
        match = re.fullmatch(r"(.*?)n(ano)?sec(ond)?s?", name)
        if match and (seconds := find_column(plain_names, f"{match[1]}sec(ond)?s?")) is not None:
            return seconds, column
    columns = (find_column(plain_names, pattern) for pattern in _STAMP_NAMES)
    return next((column for column in columns if column is not None), None), None


def _get_unit(names: list[str], column: int | None) -> str:
    """Return the last word of a column's name, as in 'time [ms]' or 'time_ms'."""
    words = _split_words(names[column]) if column is not None and column < len(names) else []
    return words[-1] if words else ""


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())
