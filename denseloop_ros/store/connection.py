"""Opens a map for reading without creating or changing a file, and checks its format."""

import os
import sqlite3
from enum import Enum
from pathlib import Path

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.store import schema
from denseloop_ros.store.sidecars import get_sidecar_path, read_file_state

# From SQLite's file format.
_HEADER_BYTES = 100
_WAL_HEADER_BYTES = 32
_APPLICATION_ID_BYTES = slice(68, 72)
_WRITE_VERSION_OFFSET = 18
_WAL_WRITE_VERSION = 2


class AccessMode(Enum):
    """Each value is the query of an SQLite URI."""

    STANDARD = "mode=ro"  # In WAL mode, it creates the WAL and its index if they are missing.
    READ_ONLY_INDEX = "mode=ro&readonly_shm=1"
    PRIVATE_INDEX = "mode=ro&vfs=unix-none"  # The WAL index is kept in memory.
    IMMUTABLE = "mode=ro&immutable=1"  # It ignores any WAL.

    @property
    def uses_locks(self) -> bool:
        """If not, a read is valid only if the files did not change since the mode was chosen."""
        return self in (AccessMode.STANDARD, AccessMode.READ_ONLY_INDEX)


def choose_access_mode(path: Path) -> AccessMode:
    """The mode that reads all of the map in its current state, and modifies the fewest files."""
    wal = read_file_state(get_sidecar_path(path, "wal"))
    if wal is None:
        is_wal_mode = _read_header(path)[_WRITE_VERSION_OFFSET] == _WAL_WRITE_VERSION
        return AccessMode.IMMUTABLE if is_wal_mode else AccessMode.STANDARD
    # A writer is running or was killed, and the newest keyframes are in the WAL.
    # SQLite cannot read a WAL that is only a header without rebuilding the index.
    if get_sidecar_path(path, "shm").exists() and wal.size_bytes != _WAL_HEADER_BYTES:
        return AccessMode.READ_ONLY_INDEX
    is_writable = os.access(path.resolve().parent, os.W_OK)
    return AccessMode.STANDARD if is_writable else AccessMode.PRIVATE_INDEX


def open_read_connection(path: Path, mode: AccessMode) -> sqlite3.Connection:
    """Raises `DenseLoopError` unless `path` is a map of a known format."""
    uri = f"{path.resolve().as_uri()}?{mode.value}"
    db = sqlite3.connect(uri, uri=True, check_same_thread=False)
    try:
        if mode is AccessMode.PRIVATE_INDEX:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (application_id,) = db.execute("PRAGMA application_id").fetchone()
        _check_format(path, application_id, schema.read_format_version(db))
    except BaseException:
        db.close()
        raise
    return db


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if not header.startswith(b"SQLite format 3\0"):
        cause = "it is not an SQLite file" if header else "it is empty"
        raise DenseLoopError(f"{path} is not a denseloop map: {cause}")
    if len(header) < _HEADER_BYTES:
        raise ValueError(f"its header has {len(header)} bytes, expected {_HEADER_BYTES}")
    _check_format(path, int.from_bytes(header[_APPLICATION_ID_BYTES], "big"), schema.VERSION)
    return header


def _check_format(path: Path, application_id: int, version: int) -> None:
    if application_id != schema.APPLICATION_ID:
        raise DenseLoopError(f"{path} is not a denseloop map: it is another program's database")
    if version < 1:
        raise ValueError(f"its format is {version}, expected at least 1")
    if version > schema.VERSION:
        raise DenseLoopError(
            f"the map {path} has format {version}, newer than this release's {schema.VERSION}: "
            "upgrade denseloop_ros"
        )
