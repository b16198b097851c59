"""Gauss-Newton optimization of a set of nodes, with the rest of the graph held fixed."""

from collections.abc import Collection

import numpy as np

from denseloop_ros.metric.rigid import (
    adjoint,
    invert_transform,
    transform_to_vector,
    vector_to_transform,
)
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store.graph_rows import NO_ID, EdgeKind

_MAX_ITERATIONS = 25
_CONVERGED_STEP = 0.01  # The largest change in meters, or in radians times `_LEVER_ARM_M`.
_LEVER_ARM_M = 10.0
_CONVERGED_COST_GAIN = 0.02  # In chi-squared. A long ring can bend by meters for less.
_CAUCHY_SCALE = 6.0  # The chi-squared at which a loop has half its weight.
# Relative to the diagonal. It keeps a path of kilometers without a loop solvable in doubles.
_DAMPING = 1e-13


def optimize_nodes(graph: PoseGraph, nodes: np.ndarray, new_edges: Collection[int] = ()) -> None:
    """Move `nodes` to fit their edges. Loops have a Cauchy loss, except for `new_edges`.

    A bias is optimized too, if `nodes` touch every edge that depends on it.
    """
    problem = _Problem(graph, nodes, new_edges)
    if not len(problem.free_nodes) or not len(problem.edges):
        return
    initial_cost = problem.compute_cost()
    for _ in range(_MAX_ITERATIONS):
        step, cost_gain = problem.take_step()
        if step < _CONVERGED_STEP or cost_gain < _CONVERGED_COST_GAIN or graph.should_stop():
            break
    if problem.compute_cost() <= initial_cost:
        problem.write_solution()


def compute_chi_squared(graph: PoseGraph, edges: np.ndarray) -> np.ndarray:
    """Return how far each of `edges` is from the poses of its two nodes."""
    transforms, covariances = graph.get_measurements(edges)
    first, second = (graph.nodes["pose"][graph.edges[end][edges]] for end in ("first", "second"))
    residuals = transform_to_vector(invert_transform(first @ transforms) @ second)
    return np.asarray(
        (residuals * np.linalg.solve(covariances, residuals[..., None])[..., 0]).sum(1)
    )


def compute_loop_weights(chi_squared: np.ndarray) -> np.ndarray:
    """Return the factor that the Cauchy loss puts on the information of each loop."""
    return 1 / (1 + chi_squared / _CAUCHY_SCALE)


class _Problem:
    def __init__(self, graph: PoseGraph, nodes: np.ndarray, new_edges: Collection[int]) -> None:
        self._graph = graph
        nodes = nodes[graph.nodes["session"][nodes] >= graph.first_free_session]
        edge_ids = sorted({edge for node in nodes.tolist() for edge in graph.adjacency[node]})
        self.edges, self._terms = graph.edges.rows[edge_ids], graph.bias_terms[edge_ids]
        ends = np.column_stack([self.edges["first"], self.edges["second"]])
        self._nodes, indices = np.unique(ends, return_inverse=True)
        self._ends = indices.reshape(-1, 2)
        self._poses = graph.nodes["pose"][self._nodes]
        self._is_free = np.isin(self._nodes, nodes)
        sessions, components = (graph.nodes[name][self._nodes] for name in ("session", "component"))
        for component in set(components.tolist()):
            # The oldest node holds the component's frame, and any fixed neighbor does as well.
            members = graph.list_members(component)
            anchor = graph.find_anchor(members)
            self._is_free[self._nodes == anchor] = False
        self.free_nodes = self._nodes[self._is_free]
        self._whitening = np.linalg.inv(np.linalg.cholesky(self.edges["covariance"]))
        self._is_robust = self.edges["kind"] >= EdgeKind.LOOP
        self._is_robust &= ~np.isin(self.edges["id"], list(new_edges))

        # Within one session, loops do not show the scale, and a smaller path always fits better.
        self._is_bias_observable = np.array([len(set(sessions.tolist())) > 1, True, True])
        self._bias_means = np.array([*(bias.mean for bias in graph.biases), np.zeros(3)])
        self._bias_covariance = np.empty((0, 0))
        is_live = (graph.edges["id"] != NO_ID) & graph.edges["is_accepted"]
        all_indices = graph.bias_terms["index"][: len(is_live)][is_live]
        self._free_biases = [
            index
            for index in sorted(set(self._terms["index"].tolist()) - {NO_ID})
            if (self._terms["index"] == index).sum() == (all_indices == index).sum()
        ]

    def compute_cost(self) -> float:
        squares = (self._compute_residuals()[0] ** 2).sum(axis=1)
        robust = _CAUCHY_SCALE * np.log1p(squares / _CAUCHY_SCALE)
        information, offsets = self._get_bias_prior()
        return float(
            np.where(self._is_robust, robust, squares).sum() + offsets @ information @ offsets
        )

    def take_step(self) -> tuple[float, float]:
        """Apply one iteration. Returns its largest change, and the cost that it should save."""
        from scipy import sparse
        from scipy.sparse.linalg import splu

        residuals, errors, T_first_second = self._compute_residuals()
        squares = (residuals**2).sum(axis=1)
        weights = np.where(self._is_robust, np.sqrt(compute_loop_weights(squares)), 1)
        whitening = weights[:, None, None] * self._whitening
        residuals = (weights[:, None] * residuals).ravel()

        by_second = whitening.copy()
        by_second[..., :3] = whitening[..., :3] @ errors[:, :3, :3]
        blocks = np.stack([-by_second @ adjoint(invert_transform(T_first_second)), by_second], 1)
        has_block, columns = self._is_free[self._ends], (self._is_free.cumsum() - 1)[self._ends]
        jacobian = sparse.bsr_matrix(
            (blocks[has_block], columns[has_block], np.append(0, has_block.sum(axis=1).cumsum())),
            shape=(len(residuals), 6 * len(self.free_nodes)),
        )
        transposed = jacobian.T
        information = (transposed @ jacobian).tocsc()
        information.setdiag(information.diagonal() * (1 + _DAMPING))
        factor = splu(
            information, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        )

        # The biases touch every step, so a Schur complement keeps them out of the sparse matrix.
        by_bias = -whitening @ self._terms["jacobian"] * self._is_bias_observable
        masks = self._terms["index"][:, None] == np.array(self._free_biases, int)
        by_bias = (by_bias[:, :, None] * masks[:, None, :, None]).reshape(len(residuals), -1)
        projected = transposed @ np.column_stack([residuals, by_bias])
        solved = factor.solve(projected)
        prior_information, offsets = self._get_bias_prior()
        reduced = by_bias.T @ np.column_stack([residuals, by_bias]) - projected[:, 1:].T @ solved
        self._bias_covariance = np.linalg.inv(reduced[:, 1:] + prior_information)
        bias_gradient = reduced[:, 0] + prior_information @ offsets
        bias_step = -self._bias_covariance @ bias_gradient
        step = -(solved[:, 0] + solved[:, 1:] @ bias_step).reshape(-1, 6)

        self._bias_means[self._free_biases] += bias_step.reshape(-1, 3)
        self._poses[self._is_free] = self._poses[self._is_free] @ vector_to_transform(step)
        cost_gain = projected[:, 0] @ solved[:, 0] - bias_gradient @ bias_step
        return float((abs(step) * np.repeat([1, _LEVER_ARM_M], 3)).max()), float(cost_gain)

    def write_solution(self) -> None:
        self._graph.nodes.update_rows(self.free_nodes, pose=self._poses[self._is_free])
        for number, index in enumerate(self._free_biases):
            bias, block = self._graph.biases[index], slice(3 * number, 3 * number + 3)
            bias.mean, bias.covariance = (
                self._bias_means[index],
                self._bias_covariance[block, block],
            )
            # The saved form of each step includes the bias.
            self._graph.edges.update_rows(self.edges["id"][self._terms["index"] == index])

    def _compute_residuals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each edge's whitened residual, 4×4 error, and T_first_second."""
        T_first_second = (
            invert_transform(self._poses[self._ends[:, 0]]) @ self._poses[self._ends[:, 1]]
        )
        errors = invert_transform(self.edges["transform"]) @ T_first_second
        indices = self._terms["index"]
        changes = (self._bias_means[indices] - self._terms["reference"]) * (indices != NO_ID)[
            :, None
        ]
        residuals = (
            transform_to_vector(errors)[..., None] - self._terms["jacobian"] @ changes[..., None]
        )
        return (self._whitening @ residuals)[..., 0], errors, T_first_second

    def _get_bias_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the free biases' prior information, and their offsets from the prior means."""
        count = len(self._free_biases)
        information, offsets = np.zeros((count, 3, count, 3)), np.zeros((count, 3))
        for number, index in enumerate(self._free_biases):
            bias = self._graph.biases[index]
            information[number, :, number] = np.linalg.inv(bias.prior_covariance)
            offsets[number] = self._bias_means[index] - bias.prior_mean
        return information.reshape(3 * count, 3 * count), offsets.ravel()
