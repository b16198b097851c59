"""Removes old nodes that hold no stored keyframe, so that the graph grows only with the map."""

from collections.abc import Iterator, Sequence

import numpy as np

from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store.graph_rows import EdgeKind


def remove_redundant_nodes(graph: PoseGraph, nodes: Sequence[int]) -> Iterator[int]:
    """Remove those of `nodes` that have no key, and yield the id of each edge that goes too.

    A node's edges pass to its most certain neighbor, and of two parallel edges the better stays.
    """
    keyed = set(graph.node_by_key.values())
    removed = [node for node in nodes if node not in keyed and graph.adjacency[node]]
    edges = graph.edges.get_used_rows()
    is_attached = np.isin(edges["first"], removed) | np.isin(edges["second"], removed)
    for edge in edges["id"][is_attached & ~edges["is_accepted"]].tolist():
        graph.remove_edge(edge)
        yield edge
    for node in removed:
        by_cost = sorted(graph.adjacency[node].items(), key=lambda item: item[1][1])
        measurements = [_get_outward_measurement(graph, edge, node) for edge, _ in by_cost]
        for edge, _ in by_cost:
            graph.remove_edge(edge)
            yield edge
        graph.remove_node(node)
        for (_, (neighbor, _)), measurement in zip(by_cost[1:], measurements[1:], strict=True):
            if neighbor != (host := by_cost[0][1][0]):
                composed = measurements[0].invert_pose().compose_pose(*measurement)
                graph.add_edge(host, neighbor, EdgeKind.STEP, composed)
                parallel = [
                    (cost, edge)
                    for edge, (end, cost) in graph.adjacency[host].items()
                    if end == neighbor
                ]
                for _, edge in sorted(parallel)[1:]:
                    graph.remove_edge(edge)
                    yield edge


def _get_outward_measurement(graph: PoseGraph, edge: int, node: int) -> PoseWithCovariance:
    (transform,), (covariance,) = graph.get_measurements(np.array([edge]))
    measurement = PoseWithCovariance(transform, covariance)
    return measurement if graph.edges["first"][edge] == node else measurement.invert_pose()
