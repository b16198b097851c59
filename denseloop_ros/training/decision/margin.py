"""Chooses how much more conservative than its fit a model must be at an unseen site."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from denseloop_ros.decision_model import DecisionModel
from denseloop_ros.training.decision.optimizer import raise_threshold

MIN_MARGIN_LOGITS = 1.0  # Covers the differences between processors, and between precisions.
_SAFETY_LOGITS = 0.05
_SEQUENCE_WEIGHTS = np.linspace(1, 0.05, 20).tolist()
# Not all: a fit cannot learn a kind of perceptual aliasing that only the left-out site has. The
# final fit includes that site.
_MIN_CLEAN_SITE_FRACTION = 2 / 3


class Margin(NamedTuple):
    """A sequence adds tens of logits, so its errors are proportional, unlike a single pair's."""

    logits: float  # Subtracted from every pair's logit.
    sequence_weight: float  # Multiplies what a sequence adds to it.

    def apply_to_model(self, model: DecisionModel) -> DecisionModel:
        constants = model.sequence._replace(
            support_gain=self.sequence_weight * model.sequence.support_gain,
            support_offset=self.sequence_weight * model.sequence.support_offset,
        )
        return raise_threshold(model._replace(sequence=constants), self.logits)


def choose_margin(compute_excesses: Callable[[Margin], list[float]]) -> Margin:
    """`compute_excesses` gives the logit of each left-out site's strongest false pair.

    With the result, no such pair passes by itself, and most sites have none that passes at all.
    """
    logits = max(max(compute_excesses(Margin(0, 0))) + _SAFETY_LOGITS, MIN_MARGIN_LOGITS)
    for weight in _SEQUENCE_WEIGHTS:
        margin = Margin(logits, weight)
        if np.mean(np.less(compute_excesses(margin), 0)) >= _MIN_CLEAN_SITE_FRACTION:
            return margin
    return Margin(logits, 0)
