"""Saving and loading the pose graph and the calibrations."""

from dataclasses import astuple

import numpy as np
import pytest
from graph_factory import CALIBRATION, assert_graphs_equal, make_edge, make_graph, make_node
from keyframe_factory import FINGERPRINT, TRACK, make_keyframe
from map_helpers import (
    execute_sql,
    limit_file_size,
    load_graph,
    read_directory,
    run_script_then_kill,
    wait_until,
)

from denseloop_ros.localization.export import read_layout
from denseloop_ros.store import KeyframeStore, writer
from denseloop_ros.store.graph_rows import NODE_DTYPE, EdgeKind, GraphChanges, GraphRows
from denseloop_ros.store.summary import summarize_map


def test_map_keeps_the_latest_change_of_each_row(tmp_path):
    rng, path, nodes, edges = np.random.default_rng(0), tmp_path / "a.map", {}, {}
    for session in range(3):
        with KeyframeStore(FINGERPRINT, path) as store:
            for seed in range(2 * session, 2 * session + 2):
                changes = GraphChanges()
                for row_id in rng.choice(900, 400, replace=False):
                    node, edge = make_node(row_id, seed=seed), make_edge(row_id, 0, 1, seed=seed)
                    changes.nodes[row_id] = node if rng.random() < 0.8 else None
                    changes.edges[row_id] = edge if rng.random() < 0.8 else None
                store.save_graph(changes)
                nodes, edges = nodes | changes.nodes, edges | changes.edges
        assert_graphs_equal(load_graph(path), make_graph(nodes, edges))


def test_take_graph_returns_the_opened_snapshot_once(tmp_path):
    path, nodes = tmp_path / "a.map", {0: make_node(0, key=0)}
    with KeyframeStore(FINGERPRINT, path) as store:
        store.save_graph(GraphChanges({0: make_node(0)}))
        assert not store.has_poses
        store.add_keyframe(make_keyframe(0))
        store.save_graph(GraphChanges(nodes))
        assert store.has_poses
        assert_graphs_equal(store.take_graph(), GraphRows())
    with KeyframeStore(FINGERPRINT, path, writable=False) as reader:
        with KeyframeStore(FINGERPRINT, path) as store:
            store.save_graph(GraphChanges({1: make_node(1)}))
        assert_graphs_equal(reader.take_graph(), make_graph(nodes, {}))
        assert_graphs_equal(reader.take_graph(), GraphRows())
        assert reader.has_poses


def test_save_graph_copies_records_that_are_views(tmp_path):
    nodes = np.array([make_node(0)], NODE_DTYPE)
    with KeyframeStore(FINGERPRINT, tmp_path / "a.map") as store:
        store.save_graph(GraphChanges({0: nodes[0]}))
        nodes["pose"] = 0
    assert_graphs_equal(load_graph(tmp_path / "a.map"), make_graph({0: make_node(0)}, {}))


@pytest.mark.parametrize("has_file", [False, True])
def test_saving_has_no_effect_without_a_writable_map_file(tmp_path, has_file):
    KeyframeStore(FINGERPRINT, path := tmp_path / "a.map").close()
    before = read_directory(tmp_path)
    with KeyframeStore(FINGERPRINT, path if has_file else None, writable=not has_file) as store:
        store.save_graph(GraphChanges({0: make_node(0, key=0)}))
        store.save_calibration(TRACK, CALIBRATION)
        store.save_codebook(b"content")
        assert not store.has_poses and not store.calibrations
        assert_graphs_equal(store.take_graph(), GraphRows())
    assert store.error is None and read_directory(tmp_path) == before


def test_map_keeps_calibrations(tmp_path):
    with KeyframeStore(FINGERPRINT, path := tmp_path / "a.map") as store:
        store.save_calibration(TRACK, CALIBRATION)
        assert store.calibrations[TRACK] is CALIBRATION
    with KeyframeStore(FINGERPRINT, path, writable=False) as store:
        np.testing.assert_equal(astuple(store.calibrations[TRACK]), astuple(CALIBRATION))


def test_graph_follows_its_keyframes_and_does_not_wait_for_later_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_SIZE", 4)
    monkeypatch.setattr(writer, "FLUSH_INTERVAL_S", 0)
    write_batch, counts = writer.BackgroundWriter._write_batch, []

    def write_then_refill_queue(self, *arguments):
        is_committed = write_batch(self, *arguments)
        summary = summarize_map(path, check_all=True)  # It rejects a node without its keyframe.
        counts.append((summary.keyframes, len(load_graph(path).nodes)))
        while len(store) < min(summary.keyframes + 10, 40):
            key = store.add_keyframe(make_keyframe(len(store)))
            store.save_graph(GraphChanges({key: make_node(key, key)}))
        return is_committed

    with KeyframeStore(FINGERPRINT, path := tmp_path / "a.map") as store:
        wait_until(lambda: summarize_map(path).sessions)
        monkeypatch.setattr(writer.BackgroundWriter, "_write_batch", write_then_refill_queue)
        store.start_session()
        wait_until(lambda: (40, 40) in counts)
    assert counts[:5] == [(0, 0), (4, 0), (8, 0), (10, 10), (14, 10)]
    assert max(keyframe_count - node_count for keyframe_count, node_count in counts) < 10


def test_graph_is_flushed_without_close(tmp_path):
    script = """
from graph_factory import make_node
from denseloop_ros.store.graph_rows import GraphChanges
store = KeyframeStore(FINGERPRINT, sys.argv[1])
store.save_graph(GraphChanges({0: make_node(0, store.add_keyframe(make_keyframe(0)))}))
print()
sys.stdin.read()
"""
    with run_script_then_kill(script, path := tmp_path / "a.map"):
        wait_until(lambda: len(load_graph(path).nodes))
    assert_graphs_equal(load_graph(path), make_graph({0: make_node(0, key=0)}, {}))


def test_failed_write_is_retried_and_keeps_newer_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "RETRY_INTERVAL_S", 0.02)
    older = {node_id: make_node(node_id) for node_id in range(1000)}
    newer = {0: make_node(0, seed=1), 1: None}
    with KeyframeStore(FINGERPRINT, path := tmp_path / "a.map") as store:
        wait_until(lambda: summarize_map(path).sessions)
        with limit_file_size(80_000):
            store.save_graph(GraphChanges(older))
            wait_until(lambda: store.error)
            store.save_graph(GraphChanges(newer))
            assert not len(load_graph(path).nodes)
    assert store.error is None
    assert_graphs_equal(load_graph(path), make_graph(older | newer, {}))


@pytest.fixture
def two_component_map(tmp_path):
    """Keyframes 0 and 1 are in the map frame, 2 is in another component, and 3 has no node."""
    nodes = [make_node(0, key=0), make_node(2, key=1), make_node(3, key=2, component=1)]
    nodes += [make_node(5, session=1), make_node(6, component=1)]
    edges = [
        make_edge(0, 0, 2),
        make_edge(1, 0, 5, EdgeKind.LOOP),
        make_edge(2, 2, 5, EdgeKind.LOOP, is_accepted=False),
        make_edge(3, 2, 0, EdgeKind.LOOP_WITHOUT_POSE),
        make_edge(4, 3, 6, EdgeKind.LOOP),
    ]
    with KeyframeStore(FINGERPRINT, path := tmp_path / "a.map") as store:
        for frame_id in range(4):
            store.add_keyframe(make_keyframe(frame_id))
        store.save_graph(GraphChanges(*({r["id"]: r for r in rows} for rows in (nodes, edges))))
    return path


def test_poses_view_and_summary_cover_the_nodes_of_stored_keyframes(two_component_map):
    assert execute_sql(two_component_map, "SELECT key, part, pose FROM poses") == [
        (key, part, make_node(node_id)["pose"][:3].astype("<f8").tobytes())
        for node_id, key, part in ((0, 0, 0), (2, 1, 0), (3, 2, 1))
    ]
    (track,) = summarize_map(two_component_map, check_all=True).sessions[0].tracks
    assert (track.keyframes, track.placed, track.apart) == (4, 2, 1)


def test_layout_has_only_accepted_loops_in_the_map_frame(two_component_map):
    poses = {node_id: make_node(node_id)["pose"] for node_id in (0, 2, 5)}
    loops = [
        (session, np.array([poses[first][:3, 3], poses[second][:3, 3]]))
        for session, first, second in ((1, 0, 5), (0, 2, 0))
    ]
    layout = read_layout(two_component_map)
    np.testing.assert_equal(layout.poses, [(0, poses[0]), (10**8, poses[2])])
    np.testing.assert_equal(layout.loops, loops)
    assert layout.omitted_count == 2
    np.testing.assert_equal(read_layout(two_component_map, session=1).loops, loops[:1])
