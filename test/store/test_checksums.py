"""Changed, lost and outdated rows, and dangling references, in every table of a map."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from graph_factory import CALIBRATION, make_edge, make_node
from keyframe_factory import FINGERPRINT, TRACK, make_keyframe
from map_helpers import execute_sql

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.store import KeyframeStore, reading, schema
from denseloop_ros.store.graph_rows import GraphChanges
from denseloop_ros.store.reader import read_map
from denseloop_ros.store.summary import summarize_map

KEYFRAME_COUNT = 12


@pytest.fixture(scope="module")
def intact_map(tmp_path_factory):
    with KeyframeStore(FINGERPRINT, tmp_path_factory.mktemp("intact") / "a.map") as store:
        store.save_codebook(bytes(range(256)))
        store.save_calibration(TRACK, CALIBRATION)
        for key in range(KEYFRAME_COUNT):
            store.add_keyframe(make_keyframe(key, thumbnail_bytes=10))
            edges = {key - 1: make_edge(key - 1, key - 1, key)} if key else {}
            store.save_graph(GraphChanges({key: make_node(key, key)}, edges))
    return store.path


@pytest.fixture
def path(intact_map, tmp_path):
    return Path(shutil.copy(intact_map, tmp_path))


def load_contents(path):
    """Everything that a detector reads from the map, in a form that `==` compares."""
    with KeyframeStore(FINGERPRINT, path, writable=False) as store:
        graph, keyframes = store.take_graph(), map(store.load_keyframe, store.list_keys())
        return (
            store.session,
            repr([(track, astuple(each)) for track, each in store.calibrations.items()]),
            [(each.origin, each.travel, each.hash.tobytes(), each.thumbnail) for each in keyframes],
            [
                rows[name].tobytes()
                for rows in (graph.nodes, graph.edges)
                for name in rows.dtype.names
            ],
            read_map(path, reading.read_codebook_content),
        )


def check_map(path):
    return summarize_map(path, check_all=True)


def change_value(value):
    if isinstance(value, bytes):
        return value[::-1]
    return value + ("x" if isinstance(value, str) else 1)


def assert_rejected_as_damaged(path, cause):
    for read in (load_contents, summarize_map):
        with pytest.raises(DenseLoopError, match=f"is damaged: .*{cause}"):
            read(path)


def test_flipped_bit_is_rejected_or_changes_nothing(path):
    rng, original = np.random.default_rng(0), path.read_bytes()
    expected = {load_contents: load_contents(path), check_map: check_map(path)}
    rejected_counts = dict.fromkeys(expected, 0)
    # Most zero bytes are free space.
    for offset in rng.choice(np.flatnonzero(np.frombuffer(original, np.uint8)), 400, replace=False):
        corrupted = bytearray(original)
        corrupted[offset] ^= 1 << int(rng.integers(8))
        path.write_bytes(corrupted)
        is_rejected = {}
        for read in expected:
            try:
                assert read(path) == expected[read], f"byte {offset}"
                is_rejected[read] = False
            except DenseLoopError:
                is_rejected[read] = True
            rejected_counts[read] += is_rejected[read]
        assert is_rejected[check_map] >= is_rejected[load_contents], f"byte {offset}"
    assert min(rejected_counts.values()) > 250


@pytest.mark.parametrize(
    "table", [*schema.METADATA_TABLES, *schema.GRAPH_TABLES], ids=lambda table: table.name
)
def test_change_of_any_column_and_loss_of_a_row_are_rejected(intact_map, path, table):
    columns = [row[1] for row in execute_sql(path, f"PRAGMA table_info({table.name})")]
    key = columns[0]
    last_row = f"{key} = (SELECT max({key}) FROM {table.name})"
    for column in columns:
        [(value,)] = execute_sql(path, f"SELECT {column} FROM {table.name} WHERE {last_row}")
        changed = change_value(value)
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(f"UPDATE {table.name} SET {column} = ? WHERE {last_row}", (changed,))
        assert_rejected_as_damaged(path, f"of table {table.name} fails its checksum")
        shutil.copy(intact_map, path)
    execute_sql(path, f"DELETE FROM {table.name} WHERE {last_row}")
    assert_rejected_as_damaged(path, rf"table {table.name} has \d+ rows, expected \d+")


def test_outdated_row_is_rejected(intact_map, path):
    with KeyframeStore(FINGERPRINT, path) as store:
        store.save_graph(GraphChanges({3: make_node(3, key=3, seed=1)}))
    [old_row] = execute_sql(intact_map, "SELECT * FROM nodes WHERE id = 3")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?)", old_row)
    assert_rejected_as_damaged(path, "the checksums of table nodes sum to")


def test_lost_last_keyframe_is_rejected(path):
    for table in ("keyframes", "details"):
        execute_sql(path, f"DELETE FROM {table} WHERE key = 11")
    assert_rejected_as_damaged(path, "its last keyframe has key 10, expected 11")


@pytest.mark.parametrize("version", [0, 1, 2])
def test_changed_format_version_is_rejected(path, version):
    execute_sql(path, f"PRAGMA user_version = {version}")
    assert_rejected_as_damaged(path, "(its format is|no such column)")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (GraphChanges({20: make_node(20, key=99)}), "node 20 refers to keyframe 99"),
        (GraphChanges({0: None}), "edge 0 refers to node 0"),
        (GraphChanges({11: None}), "edge 10 refers to node 11"),
    ],
)
def test_check_finds_a_dangling_graph_reference(path, changes, cause):
    with KeyframeStore(FINGERPRINT, path) as store:
        store.save_graph(changes)
    with pytest.raises(DenseLoopError, match=cause):
        check_map(path)


def test_check_finds_details_without_a_keyframe(path):
    execute_sql(path, "INSERT INTO details VALUES (50, 0, x'00')")
    with pytest.raises(DenseLoopError, match="details row 50 refers to keyframe 50"):
        check_map(path)
