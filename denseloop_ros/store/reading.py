"""Queries that load and verify a map when it is opened."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Calibration, Track
from denseloop_ros.store import schema
from denseloop_ros.store.checksums import Row, Table, read_rows, read_totals
from denseloop_ros.store.errors import CORRUPTION_ERRORS
from denseloop_ros.store.graph_codec import decode_rows
from denseloop_ros.store.graph_conversion import convert_graph
from denseloop_ros.store.graph_rows import GraphRows
from denseloop_ros.store.index import HashIndex
from denseloop_ros.store.sidecars import get_sidecar_path

# Opening checks this many keyframes, evenly spread. Each is checked again whenever it is read.
KEYFRAMES_CHECKED_AT_OPEN = 1000
_FIRST_CHECKSUMMED_FORMAT = 3


@contextmanager
def detect_missing_wal(path: Path, db: sqlite3.Connection) -> Iterator[bool]:
    """Yield whether the map has the marker table but no -wal file. `db` must be in a transaction.

    Such a file may hold only part of a checkpoint, so corruption is then reported as a missing WAL.
    """
    has_marker = _has_table(db, schema.WAL_MARKER_TABLE)
    is_missing = has_marker and not get_sidecar_path(path, "wal").exists()
    try:
        yield is_missing
    except CORRUPTION_ERRORS as error:
        if is_missing:
            raise DenseLoopError(format_missing_wal_message(path)) from error
        raise


def format_missing_wal_message(path: Path) -> str:
    return (
        f"the map {path} lacks its write-ahead log, and so its newest keyframes: it was copied "
        f"while it was being written, or after a kill, without {path.name}-wal"
    )


def read_table(db: sqlite3.Connection, table: Table) -> list[Row]:
    """The rows of one of `METADATA_TABLES` in any format, verified if the format has checksums."""
    version = schema.read_format_version(db)
    if version >= _FIRST_CHECKSUMMED_FORMAT:
        return list(read_rows(db, table))
    if version < schema.METADATA_TABLES[table]:
        return []
    return db.execute(f"SELECT {', '.join(table.columns)} FROM {table.name}").fetchall()


def read_graph(db: sqlite3.Connection) -> GraphRows:
    """The verified pose graph. That of an earlier format is converted in memory."""
    version = schema.read_format_version(db)
    if version >= _FIRST_CHECKSUMMED_FORMAT:
        return GraphRows(*(decode_rows(each, read_rows(db, each)) for each in schema.GRAPH_TABLES))
    if version == 2:
        return convert_graph(db)
    if _has_table(db, "poses"):  # No checksum covers the version, and format 1 has no poses.
        raise sqlite3.DatabaseError(f"its format is {version}, but its tables are of a later one")
    return GraphRows()


def read_fingerprint(db: sqlite3.Connection) -> dict[str, str]:
    return dict(read_table(db, schema.FINGERPRINT))


def read_calibrations(db: sqlite3.Connection) -> dict[Track, Calibration]:
    return dict(map(schema.decode_calibration, read_table(db, schema.CALIBRATIONS)))


def read_codebook_content(db: sqlite3.Connection) -> bytes | None:
    """The file content of the map's custom codebook, if it holds one."""
    return next((content for _, content in read_table(db, schema.CODEBOOK)), None)


def format_fingerprint_differences(stored: dict[str, str], expected: dict[str, str]) -> str:
    """The entries in which `stored` differs from `expected`, or an empty string."""
    return "; ".join(
        f"its {name} is {stored.get(name, 'not set')}, expected {expected.get(name, 'not set')}"
        for name in sorted({*stored, *expected})
        if stored.get(name) != expected.get(name)
    )


def read_index(db: sqlite3.Connection) -> HashIndex:
    tracks = {
        track_id: Track(*track)
        for track_id, *track in db.execute("SELECT track, robot, session, camera FROM tracks")
    }
    index = HashIndex()
    rows = db.execute("SELECT track, key, travel, hash FROM keyframes ORDER BY key")
    while chunk := rows.fetchmany(512):
        for track_id, track_rows in groupby(chunk, itemgetter(0)):
            _, keys, travels, hashes = zip(*track_rows, strict=True)
            index.add_keyframes(tracks[track_id], keys, travels, b"".join(hashes))
    return index


def check_keyframes(db: sqlite3.Connection, check_all: bool = False) -> int:
    """Verify the newest keyframe and an even sample, or all keyframes. Returns the count."""
    (last_key,) = db.execute("SELECT coalesce(max(key), -1) FROM keyframes").fetchone()
    if schema.read_format_version(db) >= _FIRST_CHECKSUMMED_FORMAT:
        expected_count, _ = read_totals(db, "keyframes")
        if last_key + 1 != expected_count:
            raise sqlite3.DatabaseError(
                f"its last keyframe has key {last_key}, expected {expected_count - 1}"
            )
    keys = range(
        last_key, -1, -1 if check_all else -1 - max(last_key, 0) // KEYFRAMES_CHECKED_AT_OPEN
    )
    for key in keys:
        schema.select_row(db, key)
    return len(keys)


def read_next_session(db: sqlite3.Connection) -> int:
    rows = *read_table(db, schema.SESSIONS), *db.execute("SELECT session FROM tracks")
    return max((row[0] + 1 for row in rows), default=0)


def _has_table(db: sqlite3.Connection, name: str) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchall())
