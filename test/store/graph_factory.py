"""Seeded pose graph rows for storage tests."""

import numpy as np

from denseloop_ros.frame import Calibration
from denseloop_ros.metric.rigid import make_transform
from denseloop_ros.store.graph_rows import EDGE_DTYPE, NO_ID, NODE_DTYPE, EdgeKind, GraphRows

CALIBRATION = Calibration(640, 480, np.diag([230.4, 230.4, 1]), "equidistant", (0.1, -0.2), 0.12)


def make_node(node_id, key=NO_ID, session=0, component=0, seed=0):
    pose = make_transform(*np.random.default_rng([node_id, seed]).normal(size=(2, 3)))
    stamp_ns = 1_800_000_000 * 10**9 + node_id
    return np.array((node_id, key, session, stamp_ns, component, node_id % 2, pose), NODE_DTYPE)[()]


def make_edge(edge_id, first, second, kind=EdgeKind.STEP, is_accepted=True, seed=0):
    rng = np.random.default_rng([edge_id, seed])
    transform, noise = make_transform(*rng.normal(size=(2, 3))), rng.random((6, 6))
    covariance = noise + noise.T + 12 * np.eye(6)
    values = edge_id, first, second, kind, is_accepted, edge_id - 1, transform, covariance
    return np.array(values, EDGE_DTYPE)[()]


def make_graph(nodes, edges):
    """`nodes` and `edges` map ids to records, or to None for a deleted row."""
    return GraphRows(
        *(
            np.array([rows[each] for each in sorted(rows) if rows[each] is not None], dtype)
            for rows, dtype in ((nodes, NODE_DTYPE), (edges, EDGE_DTYPE))
        )
    )


def assert_graphs_equal(actual, expected):
    assert (actual.nodes.dtype, actual.edges.dtype) == (NODE_DTYPE, EDGE_DTYPE)
    np.testing.assert_array_equal(actual.nodes, expected.nodes)
    np.testing.assert_array_equal(actual.edges, expected.edges)
