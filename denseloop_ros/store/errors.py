"""Classifies the errors that reading a map can raise."""

import sqlite3
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from denseloop_ros.errors import DenseLoopError

# Corruption can also change the type of a value, or refer to a row that does not exist.
CORRUPTION_ERRORS = (sqlite3.Error, struct.error, TypeError, ValueError, LookupError)
# SQLite's messages, since Python exposes its error codes only from 3.11. A reader gets the
# transient ones while a writer creates or deletes the WAL and its index.
_TRANSIENT_MESSAGES = ("unable to open", "readonly database", "locking protocol")
_DISK_MESSAGES = ("disk I/O error", "disk is full")


class ConcurrentWriteError(sqlite3.OperationalError):
    """The map changed during a read that held no locks."""


def is_transient_error(error: Exception) -> bool:
    """Whether a writer can cause `error` in an intact map, for a moment."""
    return isinstance(error, ConcurrentWriteError) or _has_message(error, *_TRANSIENT_MESSAGES)


def is_lock_timeout(error: Exception) -> bool:
    return _has_message(error, "is locked")


@contextmanager
def translate_map_errors(path: Path) -> Iterator[None]:
    """Turn any failure to read the map at `path` into a `DenseLoopError` that names the cause."""
    try:
        yield
    except OSError as error:
        raise DenseLoopError(f"cannot open the map {path}: {error.strerror}") from error
    except CORRUPTION_ERRORS as error:
        if is_lock_timeout(error):
            raise DenseLoopError(f"the map {path} is locked by another program") from error
        if is_transient_error(error) or _has_message(error, *_DISK_MESSAGES):
            raise DenseLoopError(f"cannot read the map {path} or its -wal file: {error}") from error
        raise DenseLoopError(f"the map {path} is damaged: {error}") from error


def _has_message(error: Exception, *messages: str) -> bool:
    return isinstance(error, sqlite3.Error) and any(text in str(error) for text in messages)
