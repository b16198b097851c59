"""Finds a directory's cameras and stamped images: plain, or as in TUM, EuRoC and KITTI."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.datasets.file_names import IMAGE_SUFFIXES, list_files, sort_naturally
from denseloop_ros.io.datasets.series import describe_unreadable_images, find_camera_series
from denseloop_ros.io.text.numbers import is_number, parse_scaled_integer
from denseloop_ros.io.text.tables import Table

logger = logging.getLogger(__name__)


class StampedImagePath(NamedTuple):
    path: Path
    stamp_ns: int  # 0 if unknown.


def find_camera_directories(root: Path, requested: Sequence[str]) -> dict[str, Path]:
    """Return the directories of the `requested` cameras, or of the first camera, by name."""
    cameras = dict(_find_dataset_cameras(root))
    if not cameras and not list_files(root, IMAGE_SUFFIXES):
        subdirectories = sort_naturally(
            p for p in root.iterdir() if p.is_dir() and not p.name.startswith(".")
        )
        cameras = {path.name: path for path in subdirectories if list_files(path, IMAGE_SUFFIXES)}
        if not cameras:
            causes = (
                describe_unreadable_images(directory, []) for directory in (root, *subdirectories)
            )
            raise DenseLoopError(
                next(filter(None, causes), f"{root} holds no images, bag or video")
            )
        if len(cameras) > 1 and not requested:
            names = ", ".join(list(cameras)[:20])
            raise DenseLoopError(f"{root} holds no images itself; choose one of: {names}")
    for name in requested:
        if name not in cameras:
            available = (
                f"it has {', '.join(cameras)}" if cameras else "it is a plain directory of images"
            )
            raise DenseLoopError(f"{root} has no camera {name!r}: {available}")
    if len(cameras) > 1 and not requested:
        logger.info("Reading the first of %s. Choose with --topic.", ", ".join(cameras))
    return {name: cameras[name] for name in requested or list(cameras)[:1]} or {root.name: root}


def list_images(directory: Path) -> tuple[list[StampedImagePath], list[Path]]:
    """Return one camera's images in order, and the index files that gave their stamps."""
    parent, name = split_directory_path(directory)
    if name == "rgb" and (index_file := parent / "rgb.txt").is_file():
        return read_image_index(index_file, parent, 10**9), [index_file]
    if name == "data" and (index_file := parent / "data.csv").is_file():
        return read_image_index(index_file, directory, 1), [index_file]
    if name.startswith("image_") and (index_file := parent / "times.txt").is_file():
        return _read_times_file(index_file, directory), [index_file]
    if name == "data" and (index_file := parent / "timestamps.txt").is_file():
        return _read_times_file(index_file, directory), [index_file]
    return [StampedImagePath(*entry) for entry in find_camera_series(directory)], []


def split_directory_path(directory: Path) -> tuple[Path, str]:
    """Return the parent and name of `directory`, even if it is `.` or `..`."""
    resolved = directory.resolve() if directory.name in ("", "..") else directory
    return resolved.parent, resolved.name


def _find_dataset_cameras(root: Path) -> Iterator[tuple[str, Path]]:
    if (root / "rgb.txt").is_file():
        yield "rgb", root / "rgb"
    if (root / "times.txt").is_file():
        yield from ((path.name, path) for path in sorted(root.glob("image_*")) if path.is_dir())
    for camera in (
        root,
        *sorted([*root.glob("cam*"), *root.glob("mav0/cam*"), *root.glob("image_*")]),
    ):
        indexed = (camera / "data.csv").is_file() or (camera / "timestamps.txt").is_file()
        if indexed and (camera / "data").is_dir():
            yield camera.name, camera / "data"


def read_image_index(index_file: Path, directory: Path, unit_ns: int) -> list[StampedImagePath]:
    """Read rows of a stamp in units of `unit_ns` and a file name, in either order."""
    table = Table(index_file)
    images: list[StampedImagePath] = []
    for line, words in table.read_words():
        words = [word.strip("'") for word in words]
        name_ends = [i + 1 for i, word in enumerate(words) if word.lower().endswith(IMAGE_SUFFIXES)]
        if not name_ends and not (images and words[0][:1].isdigit()):
            continue  # A title or a header.
        name_end = name_ends[0] if name_ends else 0
        if is_number(words[0]):
            stamp, name_words = words[0], words[1:name_end]
        else:
            stamp, name_words = "".join(words[name_end:][:1]), words[:name_end]
        # A number before the name is the rest of a stamp with digit grouping.
        if not (name_words and _is_stamp(stamp)) or is_number(name_words[0]):
            raise table.make_error(line, f"{' '.join(words)[:80]!r} is not a stamp and a file")
        path = directory / " ".join(name_words).replace("\\", "/")
        images.append(StampedImagePath(path, _parse_stamp_ns(stamp, unit_ns)))
    if not images:
        raise DenseLoopError(f"{index_file} lists no images: a row is a stamp, then a file name")
    return images


def _read_times_file(index_file: Path, directory: Path) -> list[StampedImagePath]:
    """Row n has the time of the image named n, in seconds or as a date."""
    table, paths, stamps = Table(index_file), list_files(directory, IMAGE_SUFFIXES), []
    for line, cells in table.read_rows():
        # The separator may be a decimal comma, or the space in a date. Remarks are dropped.
        numeric_cells = [cell for cell in cells[1:] if cell[:1].isdigit()]
        text = table.separator.join(filter(None, [cells[0], *numeric_cells])).strip("';")
        try:
            if _is_stamp(text):
                stamps.append(_parse_stamp_ns(text, 10**9))
            elif text[:1].isdigit():
                stamps.append(int(np.datetime64(text, "ns").astype(np.int64)))
            elif stamps or text.startswith(("-", "#")):  # Skipping it would shift later rows.
                raise ValueError
        except ValueError:
            raise table.make_error(line, f"{text[:80]!r} is not a time") from None
    if len(stamps) == len(paths):
        return list(map(StampedImagePath, paths, stamps))
    if all(path.stem.isdecimal() and int(path.stem) < len(stamps) for path in paths):
        return [StampedImagePath(path, stamps[int(path.stem)]) for path in paths]
    logger.warning(
        "%s has %d times for %d images, so it is not used.", index_file, len(stamps), len(paths)
    )
    return [StampedImagePath(path, 0) for path in paths]


def _is_stamp(text: str) -> bool:
    return text[:1].isdigit() and is_number(text)


def _parse_stamp_ns(text: str, unit_ns: int) -> int:
    return min(parse_scaled_integer(text, unit_ns), 2**63 - 1)
