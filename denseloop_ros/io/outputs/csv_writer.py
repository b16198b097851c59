"""Writes a CSV file row by row, so that a run that is killed keeps every row that it produced."""

import csv
import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from denseloop_ros.common.text_files import escape_file_name
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.files import translate_write_errors
from denseloop_ros.io.outputs.paths import is_stream


class CsvWriter:
    """An unbuffered UTF-8 file, locked while it is open. `OutputSet.open_csv` creates it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_stream = is_stream(path)
        self._size_bytes = 0
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb" if self._is_stream else "xb", buffering=0)
        if not self._is_stream:
            _try_lock(self._file.fileno())

    def write_row(self, row: Iterable[object]) -> None:
        """Append `row`. If the write fails, the file ends with the last complete row."""
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(row)
        encoded = remaining = escape_file_name(line.getvalue()).encode()
        with translate_write_errors(self._path):
            try:
                while remaining:
                    remaining = remaining[self._file.write(remaining) :]
            except OSError:
                if not self._is_stream:
                    self._file.truncate(self._size_bytes)
                raise
        self._size_bytes += len(encoded)

    def replace_rows(self, rows: Iterable[Iterable[object]]) -> None:
        """Write the file again from its start. A stream keeps what it was sent."""
        if self._is_stream:
            return
        with translate_write_errors(self._path):
            self._size_bytes = self._file.seek(0)
            self._file.truncate()
        for row in rows:
            self.write_row(row)

    def flush_to_disk(self) -> None:
        if not self._is_stream:
            with translate_write_errors(self._path):
                os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # No data is buffered, so `write_row` has reported any failure.
            self._file.close()


def check_not_in_use(path: Path) -> None:
    """Raise `DenseLoopError` if a `CsvWriter` in any process has `path` open."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if not _try_lock(file.fileno()):
            raise DenseLoopError(f"another run is writing {path}: choose another output name")


def _try_lock(descriptor: int) -> bool:
    """Lock `descriptor` until it is closed. Return False only if another holds the lock."""
    if sys.platform != "win32":  # Windows itself refuses to remove a file that is open.
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks.
            return not isinstance(error, BlockingIOError)
    return True
