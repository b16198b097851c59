"""The files beside a map file, such as SQLite's write-ahead log (-wal) and its index (-shm)."""

from pathlib import Path
from typing import NamedTuple


class FileState(NamedTuple):
    inode: int
    size_bytes: int
    modified_ns: int


FileStates = tuple[FileState | None, ...]


def get_sidecar_path(path: Path, suffix: str) -> Path:
    return Path(f"{path.resolve()}-{suffix}")


def read_file_state(path: Path) -> FileState | None:
    """None if there is no such file. A writer may delete its sidecars at any time."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return FileState(stat.st_ino, stat.st_size, stat.st_mtime_ns)


def read_file_states(path: Path) -> FileStates:
    """The states of the WAL and then of the map file, which is the order that a writer uses."""
    return read_file_state(get_sidecar_path(path, "wal")), read_file_state(path)
