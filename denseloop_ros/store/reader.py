"""Consistent reads of a map file that a writer may start, checkpoint or close at any time."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Lock, RLock
from typing import TypeVar
from weakref import WeakValueDictionary

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.store.connection import AccessMode, choose_access_mode, open_read_connection
from denseloop_ros.store.errors import (
    CORRUPTION_ERRORS,
    ConcurrentWriteError,
    is_transient_error,
    translate_map_errors,
)
from denseloop_ros.store.sidecars import FileStates, read_file_states

T = TypeVar("T")

RETRY_TIMEOUT_S = 3.0  # From the first failed attempt of a query.
_RETRY_INTERVAL_S = 0.01
_READ_ERRORS = (OSError, DenseLoopError, *CORRUPTION_ERRORS)


class _ProcessState:
    """This process's users of one map file.

    They cannot rely on SQLite's locks alone. Closing any descriptor of a file releases all of the
    process's POSIX locks on it, and SQLite shares one WAL index among a process's connections, so
    a reader's read-only index would make the writer read-only.
    """

    def __init__(self) -> None:
        self.lock = RLock()
        self.readers: set[MapReader] = set()
        self.has_writer = False


_process_states: WeakValueDictionary[tuple[int, int], _ProcessState] = WeakValueDictionary()
_process_states_lock = Lock()


def _get_process_state(stat: os.stat_result) -> _ProcessState:
    with _process_states_lock:
        return _process_states.setdefault((stat.st_dev, stat.st_ino), _ProcessState())


def has_writer_in_process(path: Path) -> bool:
    return path.exists() and _get_process_state(path.stat()).has_writer


def read_map(path: Path, query: Callable[[sqlite3.Connection], T]) -> T:
    """Run one `query` as `MapReader.run_query` does. Raises `DenseLoopError` for any failure."""
    with translate_map_errors(path), closing(MapReader(path)) as reader:
        return reader.run_query(query)


class MapReader:
    """A read-only connection to the map at `path`. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()  # The working directory or a symbolic link may change.
        self._stat = self._path.stat()
        self._db: sqlite3.Connection | None = None
        self._mode = AccessMode.STANDARD
        self._states_at_connect: FileStates = ()
        self._process = _get_process_state(self._stat)
        with self._process.lock:
            self._process.readers.add(self)

    def is_same_file(self) -> bool:
        """Whether the path still names the file that was opened."""
        try:
            return os.path.samestat(self._stat, self._path.stat())
        except OSError:
            return False

    def run_query(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """Call `query` on one snapshot of the map. It is called again if a writer interfered."""
        deadline = None
        while True:
            with self._process.lock:
                if self not in self._process.readers:
                    raise DenseLoopError(f"the map {self._path} is closed")
                was_connected = self._db is not None
                try:
                    result = self._run_transaction(query)
                    if self._mode.uses_locks or not self._has_changed():
                        return result
                    raise ConcurrentWriteError("it changed while it was read without locks")
                except _READ_ERRORS as error:
                    deadline = deadline or time.monotonic() + RETRY_TIMEOUT_S
                    if not self._should_retry(error, was_connected) or time.monotonic() > deadline:
                        raise
                self._disconnect()
            time.sleep(_RETRY_INTERVAL_S)

    def register_writer(self) -> None:
        """Put this process's readers in the standard mode, because it is about to write the map."""
        with self._reconnect_readers():
            self._process.has_writer = True

    def unregister_writer(self, release_lock: Callable[[], None]) -> None:
        """Call `release_lock`, which closes a descriptor of the map, while no reader has locks."""
        with self._reconnect_readers():
            self._process.has_writer = False
            release_lock()

    def close(self) -> None:
        with self._process.lock:
            self._disconnect()
            self._process.readers.discard(self)

    def _run_transaction(self, query: Callable[[sqlite3.Connection], T]) -> T:
        db = self._db or self._connect()
        db.execute("BEGIN")
        try:
            return query(db)
        finally:
            db.rollback()

    def _should_retry(self, error: Exception, was_connected: bool) -> bool:
        if not self.is_same_file():
            return False
        if is_transient_error(error):
            return True
        # A new connection that holds locks reads a consistent snapshot, so its errors are real.
        is_conclusive = not was_connected and self._db is not None and self._mode.uses_locks
        return not is_conclusive and self._has_changed()

    def _has_changed(self) -> bool:
        """A writer creates its WAL before it modifies the map file, so none goes unnoticed."""
        return read_file_states(self._path) != self._states_at_connect and self.is_same_file()

    def _connect(self) -> sqlite3.Connection:
        self._states_at_connect = read_file_states(self._path)
        has_writer = self._process.has_writer
        self._mode = AccessMode.STANDARD if has_writer else choose_access_mode(self._path)
        self._db = open_read_connection(self._path, self._mode)
        return self._db

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    @contextmanager
    def _reconnect_readers(self) -> Iterator[None]:
        """Close this process's read connections for the duration of the block."""
        with self._process.lock:
            # A deleted or moved map stays readable only through the connection that is open.
            readers = [reader for reader in list(self._process.readers) if reader.is_same_file()]
            for reader in readers:
                reader._disconnect()
            yield
            for reader in self._process.readers.intersection(readers):
                with suppress(*_READ_ERRORS):  # Its next query connects again, and reports it.
                    reader._connect()
