"""The graph's nodes and edges, its components, and the uncertainty between any two nodes."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.metric.rigid import (
    adjoint,
    invert_transform,
    propagate_covariance,
    transform_to_vector,
    vector_to_transform,
)
from denseloop_ros.pose_graph.table import Table
from denseloop_ros.store.graph_rows import (
    MAP_COMPONENT,
    NO_ID,
    EdgeKind,
    GraphChanges,
    GraphRows,
)

# A step's measurement is its transform · exp(jacobian · (bias − reference)).
_BIAS_TERM_DTYPE = np.dtype([("index", "i8"), ("jacobian", "f8", (6, 3)), ("reference", "f8", 3)])
_COST_WEIGHTS = np.repeat([1.0, 25.0], 3)  # A rotation error counts as at a distance of 5 m.
_SLIP_VARIANCE_PER_M = 0.01  # Along a step that no camera checked.
# A saved step has no bias state. Its bias error persists for about this many steps.
_BIAS_CORRELATION_STEPS = 20
_STRAIN_VARIANCE_FACTOR = 0.25


@dataclass
class BiasState:
    """The three odometry biases of one camera in one session."""

    prior_mean: np.ndarray
    prior_covariance: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray


class Prediction(NamedTuple):
    """The pose of one node in another's frame, and the edges that its uncertainty comes from."""

    estimate: PoseWithCovariance
    path: np.ndarray  # Edge ids, from the second node to the first.
    length_m: float  # Of that path.


class PoseGraph:
    def __init__(self, rows: GraphRows | None = None) -> None:
        rows = rows or GraphRows()
        self.nodes, self.edges = Table(rows.nodes), Table(rows.edges)
        self._bias_terms = np.zeros(0, _BIAS_TERM_DTYPE)
        self.biases: list[BiasState] = []
        self.first_free_session = 0  # The poses of earlier sessions never move.
        self.should_stop: Callable[[], bool] = lambda: False  # Ends an optimization early.
        stored = rows.nodes[rows.nodes["key"] != NO_ID]
        self.node_by_key = dict(zip(stored["key"].tolist(), stored["id"].tolist(), strict=True))
        self._next_component = int(rows.nodes["component"].max(initial=MAP_COMPONENT - 1)) + 1

    @cached_property
    def adjacency(self) -> dict[int, dict[int, tuple[int, float]]]:
        """For each node, its accepted edges' ids, with the other node and the edge's cost."""
        adjacency: dict[int, dict[int, tuple[int, float]]] = defaultdict(dict)
        edges = self.edges.get_used_rows()
        edges = edges[edges["is_accepted"]]
        costs = _compute_costs(edges["covariance"])
        for (edge, first, second), cost in zip(
            edges[["id", "first", "second"]].tolist(), costs.tolist(), strict=True
        ):
            adjacency[first][edge], adjacency[second][edge] = (second, cost), (first, cost)
        return adjacency

    @property
    def bias_terms(self) -> np.ndarray:
        """One row for each row of `edges`. An edge with no bias has the index NO_ID."""
        if (count := len(self._bias_terms)) < len(self.edges.rows):
            grown = np.zeros(len(self.edges.rows), _BIAS_TERM_DTYPE)
            grown[:count], grown["index"][count:] = self._bias_terms, NO_ID
            self._bias_terms = grown
        return self._bias_terms

    def get_pose(self, node: int) -> np.ndarray:
        return np.array(self.nodes["pose"][node])

    def get_component(self, node: int) -> int:
        return int(self.nodes["component"][node])

    def add_node(self, session: int, stamp_ns: int, pose: np.ndarray, component: int | None) -> int:
        """Add a node at `pose` in `component`, or with None, in a new one."""
        if component is None:
            component, self._next_component = self._next_component, self._next_component + 1
        return self.nodes.add_row(NO_ID, session, stamp_ns, component, False, pose)

    def set_key(self, node: int, key: int, is_saved: bool) -> None:
        """Unless `is_saved`, a map does not give the node's rough pose as the keyframe's."""
        self.node_by_key[key] = node
        if is_saved:
            self.nodes.update_rows(node, key=key)

    def remove_node(self, node: int) -> None:
        """The node must have no edge."""
        self.adjacency.pop(node, None)
        self.nodes.remove_row(node)

    def remove_edge(self, edge: int) -> None:
        self.reject_edges([edge])
        self.edges.remove_row(edge)

    def add_edge(
        self,
        first: int,
        second: int,
        kind: EdgeKind,
        measurement: PoseWithCovariance,
        cluster: int = NO_ID,
    ) -> int:
        """Add T_first_second. If it joins two components, the newer moves to satisfy it."""
        self.adjacency  # noqa: B018  It must be built before the edge exists.
        edge = self.edges.add_row(first, second, kind, False, cluster, *measurement)
        self.bias_terms["index"][edge] = NO_ID
        self.accept_edge(edge)
        return edge

    def accept_edge(self, edge: int) -> None:
        _, first, second, _, _, _, transform, covariance = self.edges.rows[edge].item()
        self.edges.update_rows(edge, is_accepted=True)
        cost = float(_compute_costs(covariance))
        self.adjacency[first][edge], self.adjacency[second][edge] = (second, cost), (first, cost)
        first_component, second_component = self.get_component(first), self.get_component(second)
        if first_component != second_component:
            shift = self.get_pose(first) @ transform @ invert_transform(self.get_pose(second))
            if first_component < second_component:
                self.move_component(second_component, shift, first_component)
            else:
                self.move_component(first_component, invert_transform(shift), second_component)

    def reject_edges(self, edges: Iterable[int]) -> None:
        """Call `split_components` afterwards, unless the edges are accepted again."""
        for edge in edges:
            for end in ("first", "second"):
                self.adjacency[int(self.edges[end][edge])].pop(edge, None)
            self.edges.update_rows(edge, is_accepted=False)

    def split_components(self, nodes: Iterable[int]) -> None:
        """Give a new component to each of `nodes` that has lost its path to its oldest node."""
        remaining = set(nodes)
        while remaining:
            members = self.find_neighborhood([node := remaining.pop()], math.inf)
            remaining.difference_update(members.tolist())
            if self.find_anchor(self.list_members(self.get_component(node))) not in members:
                self.nodes.update_rows(members, component=self._next_component)
                self._next_component += 1

    def list_members(self, component: int) -> np.ndarray:
        return np.flatnonzero((self.nodes["component"] == component) & (self.nodes["id"] != NO_ID))

    def find_anchor(self, nodes: np.ndarray) -> int:
        """Return the oldest of `nodes`, whose pose defines their frame."""
        sessions = self.nodes["session"][nodes]
        nodes = nodes[sessions == sessions.min()]
        return int(nodes[self.nodes["stamp_ns"][nodes].argmin()])

    def move_component(self, component: int, shift: np.ndarray, target: int) -> None:
        """Apply the 4×4 `shift` to the poses of `component`, and renumber it to `target`."""
        members = self.list_members(component)
        self.nodes.update_rows(members, pose=shift @ self.nodes["pose"][members], component=target)

    def find_neighborhood(self, seeds: Iterable[int], max_count: float) -> np.ndarray:
        """Return `seeds` and the nodes fewest edges away, until there are `max_count`."""
        found = list(dict.fromkeys(seeds))
        visited, adjacency = set(found), self.adjacency
        for node in found:
            if len(found) >= max_count:
                break
            for neighbor, _ in adjacency[node].values():
                if neighbor not in visited:
                    visited.add(neighbor)
                    found.append(neighbor)
        return np.array(found)

    def predict_pose(self, first: int, second: int) -> Prediction | None:
        """Return T_first_second, or None if no path joins the two nodes.

        The covariance is that of the most certain path. Other paths could only reduce it.
        """
        if self.get_component(first) != self.get_component(second):
            return None
        if (found := self._find_path(first, second)) is None:
            return None
        path, ends = found
        edges, terms, poses = self.edges.rows[path], self.bias_terms[path], self.nodes["pose"]
        T_second_world = invert_transform(poses[second])
        T_second_ends = T_second_world @ poses[edges["second"]]
        to_second, covariances = adjoint(T_second_ends), edges["covariance"]
        translations = edges["transform"][:, :3, 3]
        lengths_m = np.sqrt((translations * translations).sum(axis=1))
        if (is_unchecked := edges["kind"] == EdgeKind.UNCHECKED_STEP).any():
            travel = (translations[:, None] @ edges["transform"][:, :3, :3])[:, 0]
            weights = is_unchecked * _SLIP_VARIANCE_PER_M / (lengths_m + 1e-6)
            covariances[:, :3, :3] += (weights[:, None] * travel)[..., None] * travel[:, None]
        covariance = propagate_covariance(to_second, covariances).sum(axis=0)
        signs = np.where(edges["second"] == ends, 1, -1)
        for index in set(terms["index"].tolist()) - {NO_ID}:
            weights = signs * (terms["index"] == index)
            jacobian = (weights[:, None, None] * (to_second @ terms["jacobian"])).sum(axis=0)
            covariance += propagate_covariance(jacobian, self.biases[index].covariance)
        # Other edges may have pulled the poses away from what this path measured.
        starts = poses[edges["first"]] @ self._apply_biases(edges["transform"], terms)
        residuals = transform_to_vector(invert_transform(starts) @ poses[edges["second"]])
        strain = signs @ (to_second @ residuals[..., None])[..., 0]
        covariance += np.outer(strain, strain) * _STRAIN_VARIANCE_FACTOR
        # A large heading error bends the path, which moves its end beyond the linear model.
        reach_squared = (T_second_ends[:, :3, 3] ** 2).sum(axis=1).max(initial=0)
        rotation_variance = covariance[3:, 3:].trace()
        covariance[:3, :3] += np.eye(3) * reach_squared * min(rotation_variance / 2, 1) ** 2
        pose = invert_transform(T_second_world @ poses[first])
        return Prediction(PoseWithCovariance(pose, covariance), path, float(lengths_m.sum()))

    def get_measurements(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the transforms and covariances of `edges`, with the biases folded into them."""
        terms, covariances = self.bias_terms[edges], self.edges["covariance"][edges]
        for index in set(terms["index"].tolist()) - {NO_ID}:
            rows, covariance = terms["index"] == index, self.biases[index].covariance
            covariances[rows] += propagate_covariance(
                terms["jacobian"][rows], _BIAS_CORRELATION_STEPS * covariance
            )
        return self._apply_biases(self.edges["transform"][edges], terms), covariances

    def take_changes(self) -> GraphChanges:
        """Return the rows that have changed since the last call."""
        nodes, edges = self.nodes.take_changes(), self.edges.take_changes()
        if rows := [row for row in edges.values() if row is not None]:
            measurements = self.get_measurements(np.array([row["id"] for row in rows]))
            for row, transform, covariance in zip(rows, *measurements, strict=True):
                row["transform"], row["covariance"] = transform, covariance
        return GraphChanges(nodes, edges)

    def _apply_biases(self, transforms: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """Return `transforms` as measured with the current biases, given their bias `terms`."""
        indices = terms["index"]
        means = np.array([*(bias.mean for bias in self.biases), np.zeros(3)])
        changes = (means[indices] - terms["reference"]) * (indices != NO_ID)[:, None]
        corrections = (terms["jacobian"] @ changes[..., None])[..., 0]
        return np.asarray(transforms @ vector_to_transform(corrections))

    def _find_path(self, first: int, second: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the cheapest path's edges, and each one's end nearer to `second`."""
        adjacency, arrivals = self.adjacency, {}
        queue = [(0.0, second, NO_ID, NO_ID)]
        while first not in arrivals:
            if not queue:
                return None
            cost, node, edge, previous = heapq.heappop(queue)
            if node not in arrivals:
                arrivals[node] = edge, previous
                for edge, (neighbor, edge_cost) in adjacency[node].items():
                    if neighbor not in arrivals:
                        heapq.heappush(queue, (cost + edge_cost, neighbor, edge, node))
        steps = []
        while first != second:
            steps.append(arrivals[first])
            first = steps[-1][1]
        path, ends = np.array(steps[::-1], int).reshape(-1, 2).T
        return path, ends


def _compute_costs(covariances: np.ndarray) -> np.ndarray:
    """Return sigmas rather than variances, since heading errors and biases add up along a path."""
    return np.asarray(np.sqrt(covariances.diagonal(axis1=-2, axis2=-1) @ _COST_WEIGHTS))
