"""A summary of a map file, which can be read without the model that made it."""

import sqlite3
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.store import reading, schema
from denseloop_ros.store.consistency import check_consistency
from denseloop_ros.store.graph_rows import MAP_COMPONENT
from denseloop_ros.store.reader import read_map
from denseloop_ros.store.sidecars import read_file_states


# The field names of these classes are the keys of `denseloop map info --json`.
@dataclass(frozen=True)
class TrackSummary:
    robot: str
    camera: str
    keyframes: int
    first_id: int
    last_id: int
    placed: int  # Count of keyframes with a pose in the map frame.
    apart: int  # Count of those with a pose in a component that is not joined to the map.


@dataclass(frozen=True)
class SessionSummary:
    session: int
    started: str
    tracks: list[TrackSummary]


@dataclass(frozen=True)
class MapSummary:
    format: int
    bytes: int
    keyframes: int
    checked: int  # How many keyframes' checksums were verified.
    lacks_its_log: bool  # The file was copied without its -wal file.
    fingerprint: dict[str, str]
    sessions: list[SessionSummary]


def summarize_map(path: Path, check_all: bool = False) -> MapSummary:
    """With `check_all`, verify all keyframes and references, and reject a map without its WAL."""
    return read_map(path, partial(_read_summary, path, check_all))


def _read_summary(path: Path, check_all: bool, db: sqlite3.Connection) -> MapSummary:
    with reading.detect_missing_wal(path, db) as is_wal_missing:
        if check_all and is_wal_missing:
            raise DenseLoopError(reading.format_missing_wal_message(path))
        sessions = {
            session: SessionSummary(session, started, [])
            for session, started in reading.read_table(db, schema.SESSIONS)
        }
        # These are read only to verify their checksums.
        reading.read_calibrations(db)
        reading.read_codebook_content(db)
        graph, checked_count = reading.read_graph(db), reading.check_keyframes(db, check_all)
        if check_all:
            check_consistency(db, graph)
        pose_counts = _count_poses(db, graph.nodes)
        for track_id, session, *track in db.execute(
            "SELECT track, session, robot, camera, count(*), min(id), max(id)"
            " FROM keyframes JOIN tracks USING (track) GROUP BY track ORDER BY robot, camera"
        ):
            summary = sessions.setdefault(session, SessionSummary(session, "", []))
            track += pose_counts[track_id, True], pose_counts[track_id, False]
            summary.tracks.append(TrackSummary(*track))
        return MapSummary(
            format=schema.read_format_version(db),
            bytes=sum(state.size_bytes for state in read_file_states(path) if state),
            keyframes=sum(track.keyframes for each in sessions.values() for track in each.tracks),
            checked=checked_count,
            lacks_its_log=is_wal_missing,
            fingerprint=reading.read_fingerprint(db),
            sessions=[sessions[session] for session in sorted(sessions)],
        )


def _count_poses(db: sqlite3.Connection, nodes: np.ndarray) -> Counter[tuple[int, bool]]:
    """Count the keyframes that have a node, by track id and by whether it is in the map frame."""
    component_by_key = dict(nodes[["key", "component"]].tolist())
    return Counter(
        (track_id, component_by_key[key] == MAP_COMPONENT)
        for key, track_id in db.execute("SELECT key, track FROM keyframes")
        if key in component_by_key
    )
