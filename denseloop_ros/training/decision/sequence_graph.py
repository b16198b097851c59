"""`SequenceMatcher`'s dynamic programming for many recorded runs at once, and its gradient.

It gives each pair the support of all its later matches, which is the limit of the live score.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from denseloop_ros.decision_model import SequenceConstants
from denseloop_ros.place_recognition.sequence import MAX_SUPPORT, compute_link_costs

_LINK_CONSTANTS = (
    *("drift_cost", "drift_tolerance", "step_cost", "change_cost", "change_tolerance"),
    *("discontinuity_cost", "unshared_discontinuity_cost"),
)


class Supports(NamedTuple):
    values: np.ndarray  # Indexed by the side (before, after), the direction and the pair.
    best_edges: np.ndarray  # The edges that give the positive `values`.
    is_saturated: np.ndarray  # Whether `MAX_SUPPORT` limits each of those edges.


class SequenceGraph:
    """It has a state for each side, direction and pair, and so four edges for each link."""

    def __init__(
        self, query_indices: np.ndarray, link_pairs: np.ndarray, links: np.ndarray
    ) -> None:
        """The arguments are as in `RecordedPairs`. `query_indices` may restart at each run."""
        self._pair_count, self._links = len(query_indices), np.ascontiguousarray(links.T)
        earlier, later = link_pairs.T
        offsets = self._pair_count * np.arange(4)[:, None]
        sources = (np.array([earlier, earlier, later, later]) + offsets).ravel()
        targets = (np.array([later, later, earlier, earlier]) + offsets).ravel()
        # Every source is in a lower layer than its targets, so one layer is one vector operation.
        reversed_indices = query_indices.max(initial=0) - query_indices
        layers = np.concatenate([query_indices] * 2 + [reversed_indices] * 2)[targets]
        order = np.lexsort((targets, layers))
        self._sources, self._targets = sources[order], targets[order]
        self._source_pairs = self._sources % self._pair_count
        self._edge_links = order % len(links)
        # Into the drift costs: those of all links forward, then those of all links backward.
        self._edge_drifts = order % (2 * len(links))
        self._novelties = np.minimum(self._links[0], 1)[self._edge_links]
        self._layers = []
        bounds = np.flatnonzero(np.diff(layers[order], prepend=-1, append=-1)).tolist()
        for start, end in pairwise(bounds):
            states, first_edges = np.unique(self._targets[start:end], return_index=True)
            self._layers.append((slice(start, end), states, first_edges))

    def compute_supports(self, pair_supports: np.ndarray, constants: SequenceConstants) -> Supports:
        costs, *drift_costs = compute_link_costs(constants, *self._links)
        totals = self._novelties * pair_supports.astype(np.float32).take(self._source_pairs)
        totals -= costs.take(self._edge_links)
        arrivals = np.concatenate(drift_costs).take(self._edge_drifts)
        values = np.zeros(4 * self._pair_count, np.float32)
        for layer, states, first_edges in self._layers:
            total, arrival = totals[layer], arrivals[layer]
            total += values.take(self._sources[layer])
            np.subtract(np.minimum(total, MAX_SUPPORT), arrival, out=arrival)
            values[states] = np.maximum(np.maximum.reduceat(arrival, first_edges), 0)
        edges = np.flatnonzero(arrivals > 0)
        edges = edges[arrivals[edges] == values[self._targets[edges]]]
        edges = edges[np.diff(self._targets[edges], prepend=-1) != 0]  # One of any tied edges.
        return Supports(values.reshape(2, 2, -1), edges, totals[edges] > MAX_SUPPORT)

    def compute_gradients(
        self, supports: Supports, value_gradients: np.ndarray, constants: SequenceConstants
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Backpropagate `value_gradients` to the pairs' supports, and to `constants` by name."""
        edges, is_open = supports.best_edges, ~supports.is_saturated
        flows = _accumulate_along_paths(
            value_gradients.ravel(), self._targets[edges[is_open]], self._sources[edges[is_open]]
        )[self._targets[edges]]
        pair_gradients = np.bincount(
            self._source_pairs[edges], flows * is_open * self._novelties[edges], self._pair_count
        )
        links = self._links[:, self._edge_links[edges]].astype(float)
        is_backward = self._edge_drifts[edges] >= self._links.shape[1]

        def sum_costs(changed: SequenceConstants) -> float:
            costs, forward, backward = compute_link_costs(changed, *links)
            return float(flows.dot(costs * is_open + np.where(is_backward, backward, forward)))

        # Finite differences, so that the form of the costs is written only once.
        step, total_cost = 1e-6, sum_costs(constants)
        gradients = {}
        for name in _LINK_CONSTANTS:
            changed = constants._replace(**{name: getattr(constants, name) + step})
            gradients[name] = (total_cost - sum_costs(changed)) / step
        return pair_gradients, gradients


def _accumulate_along_paths(
    values: np.ndarray, children: np.ndarray, parents: np.ndarray
) -> np.ndarray:
    """Return the sum of `values` over each node of a forest and all its descendants."""
    sums, ancestors = values.astype(float), np.full(len(values), -1)
    ancestors[children] = parents
    while len(children):  # Each iteration doubles the distance to the ancestors.
        sums += np.bincount(ancestors[children], sums[children], len(sums))
        ancestors[children] = ancestors[ancestors[children]]
        children = children[ancestors[children] >= 0]
    return sums
