"""Maps of earlier formats: their conversion in memory, and their migration on disk.

In format_2_with_loops.map, from `denseloop correct`, session 0 has keys 0 to 7. Session 1 has 8 to
11 and five loops to session 0. Session 2 has keys 12 and 13, in a part that no loop joins.
"""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from graph_factory import assert_graphs_equal, make_node
from map_helpers import MAPS_DIRECTORY, SCRIPT_IMPORTS, execute_sql, load_graph, read_directory

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.localization.export import read_layout
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.graph_rows import NO_ID, EdgeKind, GraphChanges
from denseloop_ros.store.summary import summarize_map

# For each SQL statement of a first write, a fork is killed just before it, on a copy of the map.
KILLED_WRITERS_SCRIPT = """
import itertools, os, pathlib, shutil, signal, sqlite3
from denseloop_ros.store.wal import WalConnection

def kill_at_last_statement(_):
    global remaining_count
    remaining_count -= 1
    if not remaining_count:
        os.kill(os.getpid(), signal.SIGKILL)

def connect_with_trace(*arguments, connect=sqlite3.connect, **options):
    db = connect(*arguments, **options)
    db.execute("PRAGMA cache_size = 1")  # So uncommitted pages reach the WAL, as in a large map.
    db.set_trace_callback(kill_at_last_statement)
    return db

sqlite3.connect = connect_with_trace
for remaining_count in itertools.count(1):
    (directory := pathlib.Path(sys.argv[2], f"{remaining_count:03}")).mkdir()
    path = pathlib.Path(shutil.copy(sys.argv[1], directory / "a.map"))
    if not os.fork():
        WalConnection(path).checkpoint_and_close()
        os._exit(0)
    print(status := os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    if status != -signal.SIGKILL:
        break
"""


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(MAPS_DIRECTORY / "format_2_with_loops.map", tmp_path))


def convert_map(path):
    return load_graph(path, summarize_map(path).fingerprint)


def load_contents(path):
    summary = summarize_map(path, check_all=True)
    with KeyframeStore(summary.fingerprint, path, writable=False) as store:
        graph = store.take_graph()
        return {
            "summary": (summary.fingerprint, summary.checked, summary.sessions),
            "graph": (graph.nodes, graph.edges, store.has_poses),
            "calibrations": {track: astuple(each) for track, each in store.calibrations.items()},
            "layout": astuple(read_layout(path)),
        }


def get_step_sigmas(graph):
    """By the keys of each step edge: its six standard deviations."""
    keys = graph.nodes["key"]
    return {
        (keys[edge["first"]], keys[edge["second"]]): np.sqrt(edge["covariance"].diagonal())
        for edge in graph.edges[graph.edges["kind"] == EdgeKind.STEP]
    }


def test_format_2_rows_become_nodes_and_edges(path):
    graph = convert_map(path)
    nodes, edges = graph.nodes, graph.edges
    assert nodes["id"].tolist() == list(range(19)) and edges["id"].tolist() == list(range(17))
    assert nodes["key"].tolist() == [*range(14), *[NO_ID] * 5]
    assert nodes["session"].tolist() == [0] * 8 + [1] * 4 + [2] * 2 + [1] * 5
    assert nodes["component"].tolist() == [0] * 12 + [1] * 2 + [0] * 5
    assert [(node["stamp_ns"], node["pose"][:3].tobytes()) for node in nodes[:14]] == execute_sql(
        path, "SELECT stamp_ns, pose FROM poses JOIN keyframes USING (key) ORDER BY key"
    )
    assert edges["is_accepted"].all() and (np.linalg.eigvalsh(edges["covariance"]) > 0).all()
    poses = nodes["pose"]
    np.testing.assert_allclose(
        poses[edges["first"]] @ edges["transform"], poses[edges["second"]], atol=1e-12
    )

    sigmas, ties = get_step_sigmas(graph), execute_sql(path, "SELECT * FROM ties")
    assert list(sigmas) == [tie[:2] for tie in ties]
    np.testing.assert_allclose(list(sigmas.values()), [np.repeat(tie[2:], 3) for tie in ties])
    loops = edges[edges["kind"] == EdgeKind.LOOP]
    assert [(edge["first"], *edge["transform"][:3, 3]) for edge in loops] == execute_sql(
        path, "SELECT key, x, y, z FROM loops"
    )
    assert [session for session, _ in read_layout(path).loops] == [1] * 5


@pytest.mark.parametrize(
    ("statement", "expected_pairs"),
    [
        ("DELETE FROM ties WHERE second BETWEEN 8 AND 11", [(7, 8), (8, 9), (9, 10), (10, 11)]),
        ("DELETE FROM ties WHERE first = 4 AND second = 8", [(7, 8)]),
        ("DELETE FROM ties", [*((key, key + 1) for key in range(11)), (12, 13)]),
        ("UPDATE ties SET metres = -1 WHERE first = 2", [(2, 3)]),
        ("UPDATE ties SET second = 99 WHERE first = 12", [(12, 13)]),
        ("UPDATE ties SET second = 12 WHERE first = 10", [(10, 11)]),
    ],
)
def test_poses_without_usable_ties_are_connected_with_default_sigmas(
    path, statement, expected_pairs
):
    execute_sql(path, statement)
    graph = convert_map(path)
    sigmas, positions = get_step_sigmas(graph), graph.nodes["pose"][:, :3, 3]
    usable_ties = execute_sql(
        path,
        "SELECT first, second FROM ties, poses a, poses b"
        " WHERE (a.key, b.key, a.part) = (first, second, b.part) AND metres > 0",
    )
    assert list(sigmas) == sorted(usable_ties + expected_pairs)
    for first, second in expected_pairs:
        length_m = np.linalg.norm(positions[first] - positions[second])
        np.testing.assert_allclose(
            sigmas[first, second], np.repeat([0.02, 0.01], 3) * length_m**0.5
        )


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE poses SET part = 0", "the pose of keyframe 12 fails its checksum"),
        ("DELETE FROM keyframes WHERE key = 13", "keyframe 13 has a pose, but is missing"),
    ],
)
def test_corrupted_format_2_map_is_rejected_and_not_migrated(path, statement, cause):
    fingerprint = summarize_map(path).fingerprint
    execute_sql(path, statement)
    before = read_directory(path.parent)
    with pytest.raises(DenseLoopError, match=f"damaged: {cause}"):
        KeyframeStore(fingerprint, path)
    assert read_directory(path.parent) == before


@pytest.mark.parametrize("name", ["format_1.map", "format_2.map", "format_2_with_loops.map"])
def test_migrated_map_has_the_contents_that_a_reader_converts(tmp_path, name):
    path = Path(shutil.copy(MAPS_DIRECTORY / name, tmp_path))
    before, expected = read_directory(tmp_path), load_contents(path)
    assert read_directory(tmp_path) == before
    assert bool(expected["calibrations"]) == expected["graph"][2] == (name != "format_1.map")
    with KeyframeStore(summarize_map(path).fingerprint, path) as store:
        pass
    actual = load_contents(path)
    assert actual["summary"][2].pop().session == store.session
    np.testing.assert_equal(actual, expected)
    assert summarize_map(path).format == 3 and list(read_directory(tmp_path)) == [name]


def test_first_write_changes_rows_by_their_converted_ids(path):
    old_poses = execute_sql(path, "SELECT key, part, pose FROM poses WHERE key != 3")
    with KeyframeStore(summarize_map(path).fingerprint, path) as store:
        graph = store.take_graph()
        graph.nodes[3], graph.edges["is_accepted"][16] = make_node(3, key=3), False
        store.save_graph(GraphChanges({3: graph.nodes[3]}, {16: graph.edges[16]}))
    assert_graphs_equal(convert_map(path), graph)
    assert execute_sql(path, "SELECT * FROM poses WHERE key != 3") == old_poses


@pytest.mark.parametrize(("name", "version"), [("format_1.map", 1), ("format_2_with_loops.map", 2)])
def test_kill_before_any_statement_of_the_migration_loses_nothing(tmp_path, name, version):
    source = MAPS_DIRECTORY / name
    command = [sys.executable, "-c", SCRIPT_IMPORTS + KILLED_WRITERS_SCRIPT, source, tmp_path]
    *kill_statuses, last_status = map(int, subprocess.check_output(command).split())
    assert set(kill_statuses) == {-signal.SIGKILL} and last_status == os.EX_OK

    expected, versions = load_contents(source), []
    for path in sorted(tmp_path.glob("*/a.map")):
        summary = summarize_map(path)
        versions.append(summary.format)
        np.testing.assert_equal(load_contents(path), expected)
        with KeyframeStore(summary.fingerprint, path) as store:
            pass
        assert store.error is None and summarize_map(path).format == 3
        np.testing.assert_equal(load_contents(path)["graph"], expected["graph"])
        shutil.rmtree(path.parent)
    assert versions == sorted(versions) and set(versions) == {version, 3}
