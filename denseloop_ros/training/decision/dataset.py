"""The recorded pairs of all runs as one table, and the logits that a model gives them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from denseloop_ros.decision_model import DecisionModel, compute_regressors
from denseloop_ros.place_recognition.verification import bound_support
from denseloop_ros.training.decision.pairs import RecordedPairs, RecordedRun
from denseloop_ros.training.decision.sequence_graph import SequenceGraph, Supports


class Logits(NamedTuple):
    """Each array has a column for each pair."""

    scores: np.ndarray  # A row for each of `SCORE_NAMES`.
    supports: Supports
    # Two rows: when the pair's query arrives, and after all later keyframes.
    values: np.ndarray
    directions: np.ndarray  # Of the sequence that gives each of `values`.
    is_supported: np.ndarray  # Whether that sequence adds anything.


class PairDataset:
    def __init__(self, runs: Sequence[RecordedRun]) -> None:
        self.runs = runs
        counts = [len(run.pairs.labels) for run in runs]
        first_indices = np.cumsum(counts) - counts
        parts = [
            run.pairs._replace(link_pairs=run.pairs.link_pairs + first_index)
            for run, first_index in zip(runs, first_indices, strict=True)
        ]
        pairs = RecordedPairs(*map(np.concatenate, zip(*parts, strict=True)))
        self.labels, self.frame_ids = pairs.labels, pairs.frame_ids
        self.run_indices = np.repeat(np.arange(len(runs)), counts)
        # A row for each of `COLUMN_NAMES`.
        self.features = np.ascontiguousarray(compute_regressors(pairs.features).T, np.float32)
        self.graph = SequenceGraph(pairs.query_indices, pairs.link_pairs, pairs.links)
        queries = self.run_indices.astype(np.int64) << 32 | pairs.query_indices
        _, self._query_starts, self._pair_queries = np.unique(
            queries, return_index=True, return_inverse=True
        )

    def expand_runs(self, run_values: Sequence) -> np.ndarray:
        """Return, for each pair, the entry of `run_values` for its run."""
        return np.asarray(run_values)[self.run_indices]

    def compute_logits(self, model: DecisionModel) -> Logits:
        constants = model.sequence
        scores = model.coefficients.astype(np.float32) @ self.features
        supports = self.graph.compute_supports(
            bound_support(scores[2], constants.max_match_cost), constants
        )
        before, after = np.log1p(supports.values)
        both = np.maximum(before, after) + constants.weaker_side_weight * np.minimum(before, after)
        forward, backward = np.stack([before, both], axis=1)
        sequence_logits = constants.support_gain * np.maximum(forward, backward)
        sequence_logits -= constants.support_offset
        values = np.minimum(*scores[:2]) + np.maximum(sequence_logits, 0)
        return Logits(
            scores, supports, values, (backward > forward).astype(int), sequence_logits > 0
        )

    def find_best_pairs(self, logits: Logits) -> np.ndarray:
        """Return, for each row of `logits.values`, the index of each query's best pair."""
        maxima = np.maximum.reduceat(logits.values, self._query_starts, axis=1)
        is_best = logits.values == maxima[:, self._pair_queries]
        indices = is_best * np.arange(len(self.labels))
        return np.asarray(np.maximum.reduceat(indices, self._query_starts, axis=1))
