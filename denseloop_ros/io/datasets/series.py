"""Selects and orders the camera's images in a plain directory."""

import logging
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.io.datasets.file_names import (
    IMAGE_SUFFIXES,
    list_files,
    parse_name_stamp,
    sort_naturally,
)
from denseloop_ros.io.images.files import read_image_file

logger = logging.getLogger(__name__)

_UNSUPPORTED_SUFFIXES = (
    ".heic",
    ".heif",
    ".hif",
    ".jxl",
    ".dng",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".raf",
)
_AUXILIARY_NAME = re.compile(
    r"depth|(?<![a-z])(disp(arity)?|mask|label|seg|normal|conf(idence)?)s?(?![a-z])"
)
# Seconds since 1970 and their fraction, or a name that is one decimal number.
_TIME = re.compile(r"^(\d+)\.(\d+)$|(?<!\d)(\d{9,10})[._](\d{1,9})(?!\d)")


def find_camera_series(directory: Path) -> list[tuple[Path, int]]:
    """Return the images in order, each with the stamp in its name in nanoseconds, or 0."""
    paths = list_files(directory, IMAGE_SUFFIXES)
    if paths and (problem := describe_unreadable_images(directory, readable=paths)):
        logger.warning("%s.", problem)
    paths = _drop_auxiliary_images(directory, paths)
    return _sort_by_unpadded_times(paths) or [(path, parse_name_stamp(path)) for path in paths]


def describe_unreadable_images(directory: Path, readable: list[Path]) -> str | None:
    """Describe the images in unsupported formats that have no copy in `readable`, if any."""
    copies = {path.stem for path in readable}
    if not (
        unreadable := [
            path for path in list_files(directory, _UNSUPPORTED_SUFFIXES) if path.stem not in copies
        ]
    ):
        return None
    format_name = unreadable[0].suffix[1:].upper()
    return (
        f"{directory} holds {len(unreadable)} {format_name} files, which cannot be read: "
        "convert them to JPEG"
    )


def _drop_auxiliary_images(directory: Path, paths: list[Path]) -> list[Path]:
    """Drop depth, mask and right images that are stored in the camera's directory."""
    series: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        series[re.sub(r"\d+", "*", path.name.lower())].append(path)
    if len(series) == 1:
        return paths
    auxiliary = {
        name
        for name in series
        if _AUXILIARY_NAME.search(name)
        or ("right" in name and name.replace("right", "left") in series)
    }
    if len(auxiliary) == len(series):  # The word is in the device's name.
        auxiliary = set()
    if len(others := [name for name in series.keys() - auxiliary if series[name][1:]]) > 1:
        high_bit_depth = {name for name in others if _is_high_bit_depth_gray(series[name][0])}
        auxiliary |= high_bit_depth if len(high_bit_depth) < len(others) else set()
    kept = [path for name in series.keys() - auxiliary for path in series[name]]
    if not auxiliary:
        return paths
    names = ", ".join(sorted(auxiliary)[:5])
    logger.info(
        "Reading the camera's %d images in %s, and not the %d depth or other images named %s.",
        *(len(kept), directory, len(paths) - len(kept), names),
    )
    return sort_naturally(kept)


def _is_high_bit_depth_gray(path: Path) -> bool:
    try:
        image = read_image_file(path)
    except BadFrame:
        return False
    return image.ndim == 2 and image.dtype != np.uint8


def _sort_by_unpadded_times(paths: list[Path]) -> list[tuple[Path, int]] | None:
    """Sort names whose fraction is an unpadded integer, in which `5.70` is later than `5.8`."""
    matches = [_TIME.search(path.stem) for path in paths]
    parts = [(item[1] or item[3], item[2] or item[4]) for item in matches if item]
    if not parts or len(parts) < len(paths) or len({_TIME.sub("", p.stem) for p in paths}) > 1:
        return None
    digits = max(len(fraction) for _, fraction in parts)
    decimal_count = min(-(-digits // 3) * 3, 9)  # Milliseconds, microseconds or nanoseconds.
    unpadded_ns = [
        int(seconds) * 10**9 + int(part) * 10 ** (9 - decimal_count) for seconds, part in parts
    ]
    if not all(item and "." in item[0] for item in matches):
        if digits < 9:
            return None  # After an underscore, a short number may be a frame counter.
    elif digits > 9 or not _lacks_leading_zeros(paths, parts, unpadded_ns):
        return None
    stamps = (time if 10**18 <= time < 4 * 10**18 else 0 for time in unpadded_ns)
    return [
        (path, stamp) for _, path, stamp in sorted(zip(unpadded_ns, paths, stamps, strict=True))
    ]


def _lacks_leading_zeros(
    paths: list[Path], parts: list[tuple[str, str]], unpadded_ns: list[int]
) -> bool:
    """Whether the fractions omit their leading zeros, as opposed to their trailing zeros."""
    fractions = [fraction for _, fraction in parts if fraction != "0"]
    if len(set(map(len, fractions))) <= 1 or any(item.startswith("0") for item in fractions):
        return False
    if any(item.endswith("0") for item in fractions):
        return True
    decimal_ns = [int(seconds) * 10**9 + int(part.ljust(9, "0")) for seconds, part in parts]
    unpadded_jitter, decimal_jitter = (
        _compute_period_jitter(unpadded_ns),
        _compute_period_jitter(decimal_ns),
    )
    if min(unpadded_jitter, decimal_jitter) < max(unpadded_jitter, decimal_jitter) / 2:
        return unpadded_jitter < decimal_jitter
    for index in range(1, len(paths)):  # `paths` is in decimal order.
        if unpadded_ns[index] < unpadded_ns[index - 1]:
            raise DenseLoopError(
                f"the names in {paths[0].parent} do not tell whether {paths[index - 1].name} or "
                f"{paths[index].name} is first: pad the numbers after the point to one length"
            )
    return False


def _compute_period_jitter(times_ns: list[int]) -> float:
    """Measure how uneven the periods are. The correct parse of a camera's stamps gives less."""
    steps = np.diff([float(time - times_ns[0]) for time in sorted(times_ns)])
    return float(np.abs(steps - np.median(steps)).sum() / max(steps.sum(), 1))
