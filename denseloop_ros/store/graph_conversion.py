"""Builds a pose graph from format 2's tables `poses`, `ties` and `loops`, without writing.

The result depends only on those rows, so a reader and the migration assign the same ids.
"""

import math
import sqlite3
import struct
import zlib
from itertools import pairwise

import numpy as np

from denseloop_ros.store.graph_codec import decode_transforms
from denseloop_ros.store.graph_rows import EDGE_DTYPE, NO_ID, NODE_DTYPE, EdgeKind, GraphRows

# For an edge with no stored sigmas: meters and radians, per root meter of its length.
_DEFAULT_SIGMAS = np.array([0.02, 0.01])
_MIN_LENGTH_M = 0.1
_UNKNOWN_ROTATION_SIGMA_RAD = 1.0

Sigmas = tuple[float, float]  # Of each translation axis in meters, and each rotation in radians.


def convert_graph(db: sqlite3.Connection) -> GraphRows:
    """Keyframes' nodes come first, in key order. Step edges come before loop edges."""
    nodes = _convert_poses(db)
    id_by_key = {key: node_id for node_id, key in enumerate(nodes["key"].tolist())}
    ties = _read_ties(db, nodes, id_by_key)
    steps = _make_step_edges(nodes, ties | _compute_missing_ties(nodes, ties))
    query_nodes, loops = _convert_loops(db, nodes, id_by_key)
    # Without a dtype, NumPy may drop the padding of the aligned records.
    graph = GraphRows(
        np.concatenate([nodes, query_nodes], dtype=NODE_DTYPE),
        np.concatenate([steps, loops], dtype=EDGE_DTYPE),
    )
    for records in (graph.nodes, graph.edges):
        records["id"] = np.arange(len(records))
    return graph


def _convert_poses(db: sqlite3.Connection) -> np.ndarray:
    rows = db.execute(
        "SELECT key, session, stamp_ns, part, pose, checksum FROM poses"
        " LEFT JOIN keyframes USING (key) LEFT JOIN tracks USING (track) ORDER BY key"
    ).fetchall()
    for key, session, _, part, pose, checksum in rows:
        if checksum != zlib.crc32(struct.pack("<qq", key, part) + pose):
            raise sqlite3.DatabaseError(f"the pose of keyframe {key} fails its checksum")
        if session is None:
            raise sqlite3.DatabaseError(f"keyframe {key} has a pose, but is missing")
    nodes = np.zeros(len(rows), NODE_DTYPE)
    for column, name in enumerate(("key", "session", "stamp_ns", "component")):
        nodes[name] = [row[column] for row in rows]
    nodes["pose"] = decode_transforms(b"".join(row[4] for row in rows))
    return nodes


def _read_ties(
    db: sqlite3.Connection, nodes: np.ndarray, id_by_key: dict[int, int]
) -> dict[tuple[int, int], Sigmas]:
    """By node ids: the ties that have valid sigmas and join two poses of one component."""
    components, ties = nodes["component"].tolist(), {}
    for first_key, second_key, translation_sigma_m, rotation_sigma_rad in db.execute(
        "SELECT first, second, metres, radians FROM ties"
    ):
        first, second = id_by_key.get(first_key), id_by_key.get(second_key)
        if first is None or second is None or first == second:
            continue
        sigmas = translation_sigma_m, rotation_sigma_rad
        if components[first] == components[second] and all(0 < each < 1e9 for each in sigmas):
            ties[first, second] = sigmas
    return ties


def _compute_missing_ties(
    nodes: np.ndarray, ties: dict[tuple[int, int], Sigmas]
) -> dict[tuple[int, int], Sigmas]:
    """Join consecutive nodes of a component if either has no tie, or no path connects them.

    Format 2 saved ties only at the end of a session, so a killed session has none.
    """
    parents = list(range(len(nodes)))  # A union-find forest.

    def find_root(node_id: int) -> int:
        while parents[node_id] != node_id:
            parents[node_id] = parents[parents[node_id]]
            node_id = parents[node_id]
        return node_id

    components = nodes["component"].tolist()
    order = np.argsort(components, kind="stable").tolist()
    consecutive = [(a, b) for a, b in pairwise(order) if components[a] == components[b]]
    tied_ids = {node_id for pair in ties for node_id in pair}
    missing = [pair for pair in consecutive if not tied_ids.issuperset(pair)]
    for first, second in (*ties, *missing):
        parents[find_root(second)] = find_root(first)
    for first, second in consecutive:
        if find_root(first) != find_root(second):
            parents[find_root(second)] = find_root(first)
            missing.append((first, second))
    positions = nodes["pose"][:, :3, 3]
    return {
        (first, second): _compute_default_sigmas(math.dist(positions[first], positions[second]))
        for first, second in missing
    }


def _make_step_edges(nodes: np.ndarray, ties: dict[tuple[int, int], Sigmas]) -> np.ndarray:
    pairs = sorted(ties)
    edges = _make_edges(EdgeKind.STEP, [ties[pair] for pair in pairs])
    edges["first"], edges["second"] = np.reshape(pairs, (-1, 2)).T
    transforms = np.linalg.solve(nodes["pose"][edges["first"]], nodes["pose"][edges["second"]])
    edges["transform"][:, :3] = transforms[:, :3]  # The last row stays exact, as a map stores it.
    return edges


def _convert_loops(
    db: sqlite3.Connection, nodes: np.ndarray, id_by_key: dict[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """For each loop whose match has a pose: a node at the query's position, and an edge to it.

    Format 2 has neither the query's stamp nor its orientation. They become 0 and the match's.
    """
    loops = [
        (id_by_key[key], session, position)
        for key, session, *position in db.execute(
            "SELECT key, session, x, y, z FROM loops ORDER BY key, session"
        )
        if key in id_by_key
    ]
    translation_sigmas_m = (_compute_default_sigmas(math.hypot(*each))[0] for *_, each in loops)
    edges = _make_edges(
        EdgeKind.LOOP, [(sigma, _UNKNOWN_ROTATION_SIGMA_RAD) for sigma in translation_sigmas_m]
    )
    edges["first"] = [match_id for match_id, _, _ in loops]
    edges["second"] = len(nodes) + np.arange(len(loops))
    edges["transform"][:, :3, 3] = np.reshape([position for *_, position in loops], (-1, 3))
    query_nodes = nodes[edges["first"]]
    query_nodes["key"], query_nodes["stamp_ns"] = NO_ID, 0
    query_nodes["session"] = [session for _, session, _ in loops]
    query_nodes["pose"] = query_nodes["pose"] @ edges["transform"]
    return query_nodes, edges


def _make_edges(kind: EdgeKind, sigmas: list[Sigmas]) -> np.ndarray:
    """Accepted edges with identity transforms, one for each item of `sigmas`."""
    edges = np.zeros(len(sigmas), EDGE_DTYPE)
    edges["kind"], edges["is_accepted"], edges["cluster"] = kind, True, NO_ID
    edges["transform"] = np.eye(4)
    edges["covariance"][:, range(6), range(6)] = np.reshape(sigmas, (-1, 2)).repeat(3, axis=1) ** 2
    return edges


def _compute_default_sigmas(length_m: float) -> Sigmas:
    translation_sigma_m, rotation_sigma_rad = _DEFAULT_SIGMAS * max(length_m, _MIN_LENGTH_M) ** 0.5
    return translation_sigma_m, rotation_sigma_rad
