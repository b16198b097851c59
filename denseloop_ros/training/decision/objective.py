"""The loss of a `DecisionModel`: minus its smoothed recall just above its strongest false pairs."""

import numpy as np
from scipy.special import expit, logsumexp

from denseloop_ros.decision_model import DecisionModel, SequenceConstants
from denseloop_ros.training.decision.dataset import Logits, PairDataset
from denseloop_ros.training.decision.pairs import FALSE, TRUE
from denseloop_ros.training.decision.runs import RECALL_WEIGHTS

_IMMEDIATE_WEIGHT = 0.5  # Of the loops that are published at once, beside 1 for all loops.
_AMBIGUOUS_FALSE_WEIGHT = 6  # Of a false pair in an ambiguous stream, relative to a missed loop.


class Objective:
    def __init__(self, dataset: PairDataset) -> None:
        self._dataset = dataset
        runs = dataset.runs
        is_ambiguous = dataset.expand_runs([run.is_ambiguous for run in runs])
        stream_count = len({run.stream for run in runs})
        run_weights = [
            RECALL_WEIGHTS.get(run.name.partition(".")[0], 0) / max(run.revisit_count, 1)
            for run in runs
        ]
        is_false = dataset.labels == FALSE
        signs = (dataset.labels == TRUE) - _AMBIGUOUS_FALSE_WEIGHT * (is_false & is_ambiguous)
        self._rewards = signs * dataset.expand_runs(run_weights) / stream_count
        self.is_forbidden = is_false & ~is_ambiguous  # These set the threshold.

    def compute_loss(
        self, model: DecisionModel, step_width_logits: float = 1.0
    ) -> tuple[float, DecisionModel]:
        """Return the loss, and its gradient in the form of a model.

        A pair counts as found by a smooth step at the threshold, of `step_width_logits`.
        """
        logits = self._dataset.compute_logits(model)
        best = self._dataset.find_best_pairs(logits)
        values = np.take_along_axis(logits.values, best, axis=1).astype(float)
        is_forbidden = self.is_forbidden[best]
        threshold = logsumexp(values[is_forbidden])
        rewards = self._rewards[best] * np.array([[_IMMEDIATE_WEIGHT], [1]])
        # A step with heavy tails, so that pairs far below the threshold still have a gradient.
        heights = (values - threshold) / step_width_logits
        loss = -(rewards * (1 + heights / (1 + abs(heights)))).sum() / 2
        slopes = -rewards / (1 + abs(heights)) ** 2 / (2 * step_width_logits)
        slopes[is_forbidden] = -slopes.sum() * np.exp(values[is_forbidden] - threshold)
        gradients = np.zeros(logits.values.shape)
        np.put_along_axis(gradients, best, slopes, axis=1)
        return float(loss), self._compute_gradient(model, logits, gradients)

    def _compute_gradient(
        self, model: DecisionModel, logits: Logits, value_gradients: np.ndarray
    ) -> DecisionModel:
        constants, scores = model.sequence, logits.scores
        support_gradients = np.zeros(logits.supports.values.shape)
        gain_gradient = side_gradient = 0.0
        sequence_gradients = value_gradients * logits.is_supported
        for is_final, row in enumerate(sequence_gradients):
            pairs = np.flatnonzero(row)
            index = np.s_[:, logits.directions[is_final, pairs], pairs]
            sides = logits.supports.values[index] * np.array([[1], [is_final]])
            is_weaker = np.array([sides[0] < sides[1], sides[0] >= sides[1]])
            side_weights = np.where(is_weaker, constants.weaker_side_weight, 1) * row[pairs]
            gain_gradient += (side_weights * np.log1p(sides)).sum()
            side_gradient += constants.support_gain * row[pairs].dot(np.log1p(sides.min(axis=0)))
            support_gradients[index] += (
                constants.support_gain * side_weights / (1 + sides) * (sides > 0)
            )
        pair_gradients, gradients = self._dataset.graph.compute_gradients(
            logits.supports, support_gradients, constants
        )
        unbounded_fractions = expit(2 * (scores[2] + constants.max_match_cost))
        own_gradients, is_uniqueness = value_gradients.sum(axis=0), scores[0] < scores[1]
        score_gradients = np.array(
            [
                own_gradients * is_uniqueness,
                own_gradients * ~is_uniqueness,
                pair_gradients * unbounded_fractions,
            ],
            np.float32,
        )
        return DecisionModel(
            score_gradients @ self._dataset.features.T,
            SequenceConstants(
                **gradients,
                max_match_cost=-float(pair_gradients.dot(1 - unbounded_fractions)),
                support_gain=gain_gradient,
                support_offset=-sequence_gradients.sum(),
                weaker_side_weight=side_gradient,
            ),
        )
