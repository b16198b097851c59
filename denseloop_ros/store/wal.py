"""Writes a map through SQLite's write-ahead log (WAL), and checkpoints it into one file.

While the WAL holds rows that the map file lacks, the file has a marker table, which the WAL drops.
So a copy of the file alone is recognizably incomplete, and a map with its WAL shows no marker.
"""

import errno
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from denseloop_ros.store.migration import migrate_map
from denseloop_ros.store.schema import WAL_MARKER_TABLE
from denseloop_ros.store.sidecars import get_sidecar_path, read_file_state

_MIN_FREE_BYTES = 1 << 20
_CHECKPOINT_INTERVAL_BYTES = 4 << 20  # Of growth of the WAL.
# How long a checkpoint is repeated while a reader's transaction blocks it.
_CHECKPOINT_TIMEOUT_S = 2.0
_CLOSE_TIMEOUT_S = 10.0
_BUSY_TIMEOUT_MS = 200  # Of each attempt.


class WalConnection:
    def __init__(self, path: Path) -> None:
        # Without space for the WAL index, even reading would fail in WAL mode.
        if shutil.disk_usage(path).free < _MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, "the disk is full")
        self._wal_path = get_sidecar_path(path, "wal")
        uri = f"{path.as_uri()}?mode=rw"
        self._db = db = sqlite3.connect(uri, uri=True, check_same_thread=False)
        try:
            # A rollback journal left by a kill could only be undone by writing to the map,
            # so switch to WAL mode without ever creating one.
            if db.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                db.execute("PRAGMA journal_mode = MEMORY")
                db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA wal_autocheckpoint = 0")
            migrate_map(db)
            self._checkpoint_with_marker()
        except BaseException:
            db.close()
            raise

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        if self._read_wal_size() >= self._wal_size_at_checkpoint + _CHECKPOINT_INTERVAL_BYTES:
            self._checkpoint_with_marker()
        with self._db:
            yield self._db

    def checkpoint_and_close(self) -> str | None:
        """Returns why the map file is incomplete without its WAL, or None if it is complete."""
        with closing(self._db):
            try:
                if not self._checkpoint_wal(_CLOSE_TIMEOUT_S):
                    return "another program has a read transaction open"
            except sqlite3.Error as error:
                return str(error)
            # This removes the empty WAL, unless another process has the map open.
            with suppress(sqlite3.Error):
                self._db.execute("PRAGMA busy_timeout = 0")
                self._db.execute("PRAGMA journal_mode = MEMORY")
        return None

    def close_without_checkpoint(self) -> None:
        """Close without accessing any file by its path, which may belong to another map by now."""
        self._db.close()

    def _checkpoint_with_marker(self) -> None:
        self._db.execute(f"CREATE TABLE IF NOT EXISTS {WAL_MARKER_TABLE} (unused)")
        try:
            self._checkpoint_wal(_CHECKPOINT_TIMEOUT_S)
        finally:
            self._db.execute(f"DROP TABLE {WAL_MARKER_TABLE}")
        self._wal_size_at_checkpoint = self._read_wal_size()

    def _read_wal_size(self) -> int:
        state = read_file_state(self._wal_path)
        return state.size_bytes if state else 0

    def _checkpoint_wal(self, timeout_s: float) -> bool:
        """Returns whether all of the WAL is now in the map file.

        A checkpoint that a reader blocks copies only some pages, which leaves the file inconsistent
        without its WAL. It is repeated, because within one attempt SQLite keeps waiting for a lock
        that has passed to a newer reader, although that one does not block it.
        """
        self._db.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")
        deadline = time.monotonic() + timeout_s
        while True:
            _, frame_count, copied_count = self._db.execute(
                "PRAGMA wal_checkpoint(TRUNCATE)"
            ).fetchone()
            if 0 <= frame_count == copied_count:
                return True
            if time.monotonic() > deadline:
                return False
