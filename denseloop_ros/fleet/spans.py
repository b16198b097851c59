"""The distances along a track that fleet matching searches, derived from the decider's tuning."""

from typing import NamedTuple

from denseloop_ros.tuning import Tuning


class SearchSpans(NamedTuple):
    """Each is in steps of travel."""

    warm_up_steps: float  # The decider needs a few consistent matches before it accepts one.
    context_steps: float  # The preceding travel from which the decider takes its distractors.
    overlap_steps: float  # Keyframes this near along one track show the same scene.
    radius_steps: float  # Of the search window around a match, on the peer's track.
    extension_steps: float  # A matcher ends this far past its last loop, and looks back as far.
    distractor_steps: float  # A hash's distractors lie within this distance.

    @classmethod
    def from_tuning(cls, tuning: Tuning) -> "SearchSpans":
        warm_up_steps, radius_steps = (
            tuning.sequence_radius_steps,
            tuning.distractor_separation_steps,
        )
        return cls(
            warm_up_steps=warm_up_steps,
            context_steps=tuning.full_gap_steps + warm_up_steps,
            overlap_steps=tuning.distractor_offsets_steps[1],
            radius_steps=radius_steps,
            extension_steps=2 * radius_steps,
            distractor_steps=5 * radius_steps,
        )
