"""The database of keyframe details: a map file, or a temporary file when there is no map."""

import errno
import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from threading import Lock
from typing import TypeVar

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Calibration, Track
from denseloop_ros.store import reading, schema
from denseloop_ros.store.errors import translate_map_errors
from denseloop_ros.store.graph_rows import GraphRows
from denseloop_ros.store.index import HashIndex
from denseloop_ros.store.locking import acquire_writer_lock
from denseloop_ros.store.reader import MapReader
from denseloop_ros.store.sidecars import get_sidecar_path
from denseloop_ros.store.wal import WalConnection

log = logging.getLogger(__name__)

T = TypeVar("T")

_FILE_REPLACED_MESSAGE = "it was deleted, moved or replaced while it was being written"


class TemporaryDatabase:
    """SQLite unlinks this file on creation, so not even SIGKILL leaves it behind."""

    name = "the temporary keyframe file"
    next_session = 0
    has_codebook = False
    error = None

    def __init__(self) -> None:
        self.index = HashIndex()
        self.graph = GraphRows()
        self.calibrations: dict[Track, Calibration] = {}
        self._db = sqlite3.connect("", check_same_thread=False)
        self._lock = Lock()
        schema.create_tables(self._db, {})

    def run_query(self, query: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock:
            return query(self._db)

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            yield self._db

    def close(self) -> None:
        self._db.close()


class MapFile:
    """A map on disk. Nothing is written to it until every check has passed."""

    def __init__(self, path: Path, fingerprint: dict[str, str], writable: bool) -> None:
        self.name = f"the map {path}"
        self._path = path.resolve()
        self.error: str | None = None  # Why closing it failed.
        self._writable = writable
        self._writer: WalConnection | None = None
        with translate_map_errors(path), ExitStack() as resources:
            writer_lock = resources.enter_context(ExitStack())
            if writable:
                create = partial(_create_if_missing, self._path, fingerprint)
                try:
                    writer_lock.enter_context(acquire_writer_lock(self._path, create))
                except BlockingIOError:
                    raise DenseLoopError(
                        f"{self.name} is being written by another detector: a map has one writer"
                    ) from None
            self._reader = resources.enter_context(closing(MapReader(path)))
            if writable:
                resources.callback(self._reader.unregister_writer, writer_lock.close)
            self._reader.run_query(partial(self._load_snapshot, fingerprint))
            if self._is_wal_missing:
                log.warning("%s.", reading.format_missing_wal_message(path))
            if writable:
                self._reader.register_writer()
            self._resources = resources.pop_all()

    def run_query(self, query: Callable[[sqlite3.Connection], T]) -> T:
        return self._reader.run_query(query)

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        if not self._reader.is_same_file():
            raise OSError(errno.ENOENT, _FILE_REPLACED_MESSAGE)
        if self._writer is None:
            self._writer = WalConnection(self._path)
            # The reader opens the WAL now, and so keeps it if the files are deleted or renamed.
            self._reader.run_query(schema.read_format_version)
        with self._writer.begin_transaction() as db:
            yield db

    def close(self) -> None:
        self._reader.close()
        if self._writable and not self._reader.is_same_file():
            self.error = f"cannot write {self.name}: {_FILE_REPLACED_MESSAGE}"
            if self._writer:
                self._writer.close_without_checkpoint()
        elif self._writer and (cause := self._writer.checkpoint_and_close()):
            self.error = f"{self.name} is complete only with its -wal file beside it: {cause}"
        self._resources.close()

    def _load_snapshot(self, fingerprint: dict[str, str], db: sqlite3.Connection) -> None:
        with reading.detect_missing_wal(self._path, db) as self._is_wal_missing:
            stored = reading.read_fingerprint(db)
            if differences := reading.format_fingerprint_differences(stored, fingerprint):
                raise DenseLoopError(f"{self.name} was made with another model: {differences}")
            self.index = reading.read_index(db)
            reading.check_keyframes(db)
            next_session = reading.read_next_session(db)
            self.next_session = next_session if len(self.index) else 0
            self.calibrations = reading.read_calibrations(db)
            self.has_codebook = reading.read_codebook_content(db) is not None
            self.graph = reading.read_graph(db)


def _create_if_missing(path: Path, fingerprint: dict[str, str]) -> None:
    """Create an empty map at `path` atomically, unless a non-empty file is there."""
    if path.exists() and (not path.is_file() or path.stat().st_size):
        return
    draft = get_sidecar_path(path, "draft")
    # SQLite would replay the WAL of a deleted map into the new one.
    for stale_file in (
        draft,
        get_sidecar_path(path, "wal"),
        get_sidecar_path(path, "shm"),
    ):
        stale_file.unlink(missing_ok=True)
    try:
        with closing(sqlite3.connect(draft)) as db:
            schema.create_tables(db, fingerprint)
    except sqlite3.Error as error:
        draft.unlink(missing_ok=True)
        raise DenseLoopError(f"cannot create the map {path}: {error}") from error
    draft.replace(path)
