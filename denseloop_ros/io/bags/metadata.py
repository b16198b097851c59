"""Selects the storage files of a bag, by its `metadata.yaml` where it has one."""

import logging
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import yaml

from denseloop_ros.common.text_files import read_text_file
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.datasets.file_names import BAG_SUFFIXES, list_files

logger = logging.getLogger(__name__)

METADATA_NAME = "metadata.yaml"
_MAX_METADATA_BYTES = 20_000_000


class StorageFiles(NamedTuple):
    paths: list[Path]
    truncation_reason: str | None  # Set if the directory shows that data is missing.


def select_storage_files(sources: Sequence[Path]) -> StorageFiles:
    """Expand `sources`, which are bag directories and storage files, keeping their order."""
    paths, reasons = [], []
    for source in sources:
        files = _list_bag_directory(source) if source.is_dir() else StorageFiles([source], None)
        paths += files.paths
        reasons.append(files.truncation_reason)
    return StorageFiles(_drop_duplicates(paths), next(filter(None, reasons), None))


def _list_bag_directory(directory: Path) -> StorageFiles:
    present = _drop_duplicates(list_files(directory, BAG_SUFFIXES))
    by_name = {_strip_compression(path.name): path for path in present}
    listed = list(dict.fromkeys(map(_strip_compression, _read_listed_names(directory))))
    paths = [by_name[name] for name in listed if name in by_name]
    if not paths:  # The metadata is absent or unreadable, or the files were renamed.
        paths = present
    elif unlisted := [path.name for path in present if path not in paths]:
        names = ", ".join(unlisted[:5])
        logger.warning("Skipped what %s does not list: %s.", directory / METADATA_NAME, names)
    if len(listed) > len(paths):
        return StorageFiles(paths, f"{directory} lacks {len(listed) - len(paths)} of its files")
    # The other formats show a truncation by their missing footer.
    if paths[-1].suffix == ".db3" and not (directory / METADATA_NAME).is_file():
        reason = f"{directory} has no {METADATA_NAME}, so its recording was cut off"
        return StorageFiles(paths, reason)
    return StorageFiles(paths, None)


def _drop_duplicates(paths: list[Path]) -> list[Path]:
    """Keep one of a file and its compressed copy, since either may be incomplete.

    A player decompresses beside the listed file. A recorder that was killed while it compressed
    has not listed the copy.
    """
    unique, dropped = dict.fromkeys(paths), set()
    for path in unique:
        if path.suffix == ".zstd" and path.with_suffix("") in unique:
            is_listed = path.name in _read_listed_names(path.parent)
            dropped.add(path.with_suffix("") if is_listed else path)
    return [path for path in unique if path not in dropped]


def _read_listed_names(directory: Path) -> list[str]:
    """Return the file names in the metadata, or none if it is absent or unreadable."""
    try:
        document = yaml.safe_load(read_text_file(directory / METADATA_NAME, _MAX_METADATA_BYTES))
    except (DenseLoopError, yaml.YAMLError, ValueError, RecursionError):
        return []
    for key in ("rosbag2_bagfile_information", "relative_file_paths"):
        document = document.get(key) if isinstance(document, dict) else None
    entries = document if isinstance(document, list) else []
    # Old versions prefix the directory's name, with the separator of the recording system.
    return [PureWindowsPath(entry).name for entry in entries if isinstance(entry, str)]


def _strip_compression(name: str) -> str:
    return name.removesuffix(".zstd")
