"""The checks of a whole map that `denseloop map info --check` adds to the checksums."""

import sqlite3

import numpy as np

from denseloop_ros.store.graph_rows import NO_ID, GraphRows


def check_consistency(db: sqlite3.Connection, graph: GraphRows) -> None:
    """Raise `DatabaseError` for a malformed SQLite structure or a dangling reference."""
    [(finding,)] = db.execute("PRAGMA integrity_check(1)").fetchall()
    if finding != "ok":
        raise sqlite3.DatabaseError(f"SQLite's integrity check reports: {finding.splitlines()[-1]}")
    keys, detail_keys = (
        np.fromiter((key for (key,) in db.execute(f"SELECT key FROM {table}")), np.int64)
        for table in ("keyframes", "details")
    )
    nodes, edges = graph.nodes, graph.edges
    stored_nodes = nodes[nodes["key"] != NO_ID]
    _check_references("details row", detail_keys, "keyframe", detail_keys, keys)
    _check_references("node", stored_nodes["id"], "keyframe", stored_nodes["key"], keys)
    for end in ("first", "second"):
        _check_references("edge", edges["id"], "node", edges[end], nodes["id"])


def _check_references(
    source: str, source_ids: np.ndarray, target: str, references: np.ndarray, target_ids: np.ndarray
) -> None:
    if (dangling := np.flatnonzero(~np.isin(references, target_ids))).size:
        index = dangling[0]
        raise sqlite3.DatabaseError(
            f"{source} {source_ids[index]} refers to {target} {references[index]}, which is missing"
        )
