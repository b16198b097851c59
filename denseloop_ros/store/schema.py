"""The map format: its tables, and how values become rows. docs/maps.md describes it."""

import json
import sqlite3
import struct
import zlib
from dataclasses import asdict, astuple
from datetime import datetime, timezone

import numpy as np

from denseloop_ros.frame import Calibration, Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.store import codec
from denseloop_ros.store.checksums import Row, Table, index_rows, write_rows

APPLICATION_ID = int.from_bytes(b"DLMP", "big")
VERSION = 3
WAL_MARKER_TABLE = "needs_its_log"  # See wal.py.

# These are the same in every format. The checksum in `details` covers all three.
# Details have a table of their own, so that opening a map reads only the small rows.
_KEYFRAME_SCHEMA = f"""
PRAGMA page_size = 2048;
PRAGMA journal_mode = MEMORY;
PRAGMA application_id = {APPLICATION_ID};
CREATE TABLE tracks (
    track INTEGER PRIMARY KEY, robot TEXT NOT NULL, session INTEGER NOT NULL, camera TEXT NOT NULL,
    UNIQUE (robot, session, camera));
CREATE TABLE keyframes (
    key INTEGER PRIMARY KEY, track INTEGER NOT NULL, travel REAL NOT NULL, hash BLOB NOT NULL,
    id INTEGER NOT NULL, stamp_ns INTEGER NOT NULL, optical_frame TEXT NOT NULL);
CREATE TABLE details (key INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, arrays BLOB NOT NULL);
"""
# checksums.py defines `checksum` and `totals`, and graph_rows.py the columns of the graph.
_CHECKSUMMED_SCHEMA = """
CREATE TABLE totals (
    name TEXT PRIMARY KEY, row_count INTEGER NOT NULL, checksum_sum INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE fingerprint (
    name TEXT PRIMARY KEY, value TEXT NOT NULL, checksum INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE sessions (
    session INTEGER PRIMARY KEY, started TEXT NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE calibrations (
    robot TEXT, session INTEGER, camera TEXT, calibration TEXT NOT NULL, checksum INTEGER NOT NULL,
    PRIMARY KEY (robot, session, camera)) WITHOUT ROWID;
CREATE TABLE codebook (id INTEGER PRIMARY KEY, content BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE nodes (
    id INTEGER PRIMARY KEY, key INTEGER NOT NULL, session INTEGER NOT NULL,
    stamp_ns INTEGER NOT NULL, component INTEGER NOT NULL, is_aliased INTEGER NOT NULL,
    pose BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE edges (
    id INTEGER PRIMARY KEY, first INTEGER NOT NULL, second INTEGER NOT NULL, kind INTEGER NOT NULL,
    is_accepted INTEGER NOT NULL, cluster INTEGER NOT NULL, transform BLOB NOT NULL,
    covariance BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE VIEW poses (key, part, pose) AS SELECT key, component, pose FROM nodes WHERE key >= 0
"""

FINGERPRINT = Table("fingerprint", ("name", "value"))
SESSIONS = Table("sessions", ("session", "started"))
CALIBRATIONS = Table("calibrations", ("robot", "session", "camera", "calibration"), 3)
CODEBOOK = Table("codebook", ("id", "content"))  # No row, or a custom codebook's file with id 0.
NODES = Table(
    "nodes",
    ("id", "key", "session", "stamp_ns", "component", "is_aliased", "pose"),
    serialize=struct.Struct("<6q96s").pack,
)
EDGES = Table(
    "edges",
    ("id", "first", "second", "kind", "is_accepted", "cluster", "transform", "covariance"),
    serialize=struct.Struct("<6q96s168s").pack,
)
# Each with the format that introduced it.
METADATA_TABLES = {FINGERPRINT: 1, SESSIONS: 1, CALIBRATIONS: 2, CODEBOOK: 3}
GRAPH_TABLES = NODES, EDGES


def create_tables(db: sqlite3.Connection, fingerprint: dict[str, str]) -> None:
    db.executescript(_KEYFRAME_SCHEMA)
    with db:
        db.execute("BEGIN")
        create_checksummed_tables(db)
        write_rows(db, FINGERPRINT, index_rows(FINGERPRINT, list(fingerprint.items())))


def create_checksummed_tables(db: sqlite3.Connection) -> None:
    """Add them, empty, to the keyframe tables in the caller's transaction, and set the format."""
    for statement in _CHECKSUMMED_SCHEMA.split(";"):  # `executescript` would commit.
        db.execute(statement)
    names = [(table.name,) for table in (*METADATA_TABLES, *GRAPH_TABLES)]
    db.executemany("INSERT INTO totals VALUES (?, 0, 0)", names)
    # A map's keys are consecutive from 0, so their count alone reveals a lost keyframe.
    db.execute("INSERT INTO totals SELECT 'keyframes', coalesce(max(key) + 1, 0), 0 FROM keyframes")
    db.execute(f"PRAGMA user_version = {VERSION}")


def read_format_version(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchall()[0][0]


def encode_session(session: int) -> Row:
    """The row of a session that starts now."""
    return session, datetime.now(timezone.utc).isoformat(timespec="seconds")


def encode_calibration(track: Track, calibration: Calibration) -> Row:
    text = json.dumps(asdict(calibration), default=lambda numbers: numbers.tolist())
    return *astuple(track), text


def decode_calibration(row: Row) -> tuple[Track, Calibration]:
    *track, text = row
    fields = json.loads(text)
    matrix, distortion = np.array(fields.pop("matrix"), float), fields.pop("distortion")
    return Track(*track), Calibration(matrix=matrix, distortion=tuple(distortion), **fields)


def insert_keyframe(db: sqlite3.Connection, key: int, keyframe: Keyframe) -> None:
    origin, arrays = keyframe.origin, codec.encode_keyframe(keyframe)
    track = astuple(origin.track)
    travel, hash = float(keyframe.travel), keyframe.hash.tobytes()
    frame = int(origin.id), int(origin.stamp_ns), origin.optical_frame
    db.execute("INSERT OR IGNORE INTO tracks VALUES (NULL, ?, ?, ?)", track)
    db.execute(
        "INSERT OR REPLACE INTO keyframes SELECT ?, track, ?, ?, ?, ?, ? FROM tracks"
        " WHERE robot = ? AND session = ? AND camera = ?",
        (key, travel, hash, *frame, *track),
    )
    checksum = _compute_checksum([*track, *frame], travel, hash, arrays)
    db.execute("INSERT OR REPLACE INTO details VALUES (?, ?, ?)", (key, checksum, arrays))
    db.execute(
        "UPDATE totals SET row_count = max(row_count, ?) WHERE name = 'keyframes'", (key + 1,)
    )


def delete_keyframe(db: sqlite3.Connection, key: int) -> None:
    db.execute("DELETE FROM keyframes WHERE key = ?", (key,))
    db.execute("DELETE FROM details WHERE key = ?", (key,))


def select_row(db: sqlite3.Connection, key: int) -> tuple:
    """The column values of keyframe `key`. Raises `DatabaseError` if its checksum is wrong."""
    row = db.execute(
        "SELECT robot, session, camera, id, stamp_ns, optical_frame, travel, hash, arrays, checksum"
        " FROM keyframes JOIN tracks USING (track) JOIN details USING (key) WHERE key = ?",
        (key,),
    ).fetchone()
    if row is None or _compute_checksum(list(row[:6]), *row[6:9]) != row[9]:
        raise sqlite3.DatabaseError(f"keyframe {key} fails its checksum")
    return row[:9]


def _compute_checksum(origin: list, travel: float, hash: bytes, arrays: bytes) -> int:
    text = json.dumps(origin, separators=(",", ":")).encode()
    # SQLite reads −0.0 back as 0.0; adding zero gives both the same bytes.
    return zlib.crc32(arrays, zlib.crc32(text + struct.pack("<d", travel + 0.0) + hash))
