"""Minimizes an `Objective` with Adam, near a prior that is the same for every network."""

import numpy as np

from denseloop_ros.decision_model import (
    COLUMN_NAMES,
    SCORE_NAMES,
    DecisionModel,
    SequenceConstants,
)
from denseloop_ros.training.decision.dataset import PairDataset
from denseloop_ros.training.decision.objective import Objective
from denseloop_ros.training.decision.pairs import TRUE


def _make_row(**values: float) -> np.ndarray:
    """Return a value for each of `COLUMN_NAMES`, which is 0 unless `values` names it."""
    row = np.zeros(len(COLUMN_NAMES))
    row[[COLUMN_NAMES.index(name) for name in values]] = [*values.values()]
    return row


# For standardized features. The rows are as in `DecisionModel.coefficients`.
_PRIOR_COEFFICIENTS = np.array(
    [
        _make_row(descriptor_margin=1.2, distractor_similarity=-0.5, travel_gap=0.3, coverage=-0.3),
        _make_row(inlier_spread=0.7, agreement=1, bias=1),
        _make_row(
            descriptor_margin=0.4,
            distinctness_lead=0.3,
            descriptor_distance=-0.2,
            agreement=0.2,
            bias=0.5,
        ),
    ]
)
_PRIOR_CONSTANTS = SequenceConstants(
    drift_cost=4,
    drift_tolerance=0.3,
    step_cost=0.08,
    discontinuity_cost=0.1,
    unshared_discontinuity_cost=0.3,
    change_cost=20,
    change_tolerance=0.2,
    max_match_cost=1,
    support_gain=8,
    support_offset=5,
    weaker_side_weight=1,
)
# The overlap score may use only these, each with this sign. With other features, it would learn
# that a drawn poster matches too exactly, which a real one does not.
_OVERLAP_SIGNS = _make_row(
    inlier_spread=1,
    excess_inlier_spread=1,
    agreement=1,
    coverage=-1,
    conflict_count=-1,
    handedness=1,
    mirror_support=-1,
    column_slope=1,
)
_COEFFICIENT_PENALTY, _CONSTANT_PENALTY = 0.01, 0.05  # On the squared distance from the prior.
# A wide step reaches the true pairs that start far below the threshold. It narrows to 1 logit.
_INITIAL_STEP_WIDTH_LOGITS = 5.0
_LEARNING_RATE, _MOMENTUM_DECAY, _VARIANCE_DECAY = 0.04, 0.8, 0.95


def optimize_model(dataset: PairDataset, step_count: int) -> DecisionModel:
    """Return the fitted model, with its strongest forbidden pair exactly at the threshold.

    The parameters are the standardized coefficients, then the logarithms of the constants.
    """
    objective, standardization = Objective(dataset), _compute_standardization(dataset)
    prior = np.concatenate([_PRIOR_COEFFICIENTS.ravel(), np.log(_PRIOR_CONSTANTS)])
    coefficient_penalties = np.full(_PRIOR_COEFFICIENTS.shape, _COEFFICIENT_PENALTY)
    coefficient_penalties[:, -1] = 0  # The biases are free.
    penalties = np.append(coefficient_penalties, [_CONSTANT_PENALTY] * len(_PRIOR_CONSTANTS))

    def build_model(parameters: np.ndarray) -> DecisionModel:
        coefficients, log_constants = np.split(parameters, [_PRIOR_COEFFICIENTS.size])
        return DecisionModel(
            coefficients.reshape(_PRIOR_COEFFICIENTS.shape) @ standardization,
            SequenceConstants(*np.exp(log_constants).tolist()),
        )

    parameters, (momentum, variance) = prior.copy(), np.zeros((2, len(prior)))
    for step in range(1, step_count + 1):
        model = build_model(parameters)
        step_width_logits = _INITIAL_STEP_WIDTH_LOGITS ** (1 - step / step_count)
        _, model_gradient = objective.compute_loss(model, step_width_logits)
        gradient = 2 * penalties * (parameters - prior) + np.append(
            model_gradient.coefficients @ standardization.T,
            np.multiply(model_gradient.sequence, model.sequence),
        )
        momentum += (1 - _MOMENTUM_DECAY) * (gradient - momentum)
        variance += (1 - _VARIANCE_DECAY) * (gradient**2 - variance)
        scale = np.sqrt(variance / (1 - _VARIANCE_DECAY**step)) + 1e-8
        rate = _LEARNING_RATE * min(1, 2 * (1 - (step - 1) / step_count))
        parameters -= rate * momentum / (1 - _MOMENTUM_DECAY**step) / scale
        _constrain_signs(parameters[: _PRIOR_COEFFICIENTS.size].reshape(_PRIOR_COEFFICIENTS.shape))

    model = build_model(parameters)
    logits = dataset.compute_logits(model)
    best = dataset.find_best_pairs(logits)
    values = np.take_along_axis(logits.values, best, axis=1)
    return raise_threshold(model, float(values[objective.is_forbidden[best]].max()))


def raise_threshold(model: DecisionModel, logit: float) -> DecisionModel:
    """Return `model` with every pair's logit lower by `logit`."""
    coefficients = model.coefficients.copy()
    coefficients[:2, -1] -= logit
    return model._replace(coefficients=coefficients)


def _constrain_signs(coefficients: np.ndarray) -> None:
    overlap = coefficients[SCORE_NAMES.index("overlap"), :-1]
    overlap *= overlap * _OVERLAP_SIGNS[:-1] > 0
    # Otherwise a nearly empty map, which has few distractors, would give the highest scores.
    distractor_count = coefficients[:, COLUMN_NAMES.index("distractor_count")]
    distractor_count *= distractor_count > 0


def _compute_standardization(dataset: PairDataset) -> np.ndarray:
    """Return the matrix that centers the features on the true pairs, and scales them to about 1."""
    features = dataset.features[:-1]
    true_features = features[:, dataset.labels == TRUE]
    scales = (2 * true_features.std(axis=1) + features.std(axis=1)) / 3 + 0.01
    matrix = np.diag(np.append(1 / scales, 1))
    matrix[:-1, -1] = -true_features.mean(axis=1) / scales
    return matrix
