"""The most recent keyframes of one camera, whether or not they are stored in the map."""

from bisect import bisect_right
from dataclasses import replace

from denseloop_ros.keyframe import Keyframe
from denseloop_ros.tuning import Tuning

_MIN_SPACING_STEPS = 0.25  # Otherwise a stationary camera would fill the buffer.


class RecentKeyframes:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._travels: list[float] = []
        self._keyframes: list[Keyframe] = []

    @property
    def oldest_travel(self) -> float:
        """The travel from which keyframes are too recent to close a loop."""
        return self._travels[-1] - self._tuning.exclusion_steps

    def add_keyframe(self, keyframe: Keyframe) -> None:
        travels, keyframes = self._travels, self._keyframes
        if len(travels) > 1 and travels[-1] - travels[-2] < _MIN_SPACING_STEPS:
            del travels[-1], keyframes[-1]
        travels.append(keyframe.travel)
        keyframes.append(keyframe)
        expired_count = max(
            bisect_right(travels, keyframe.travel - self._tuning.distractor_offsets_steps[-1]) - 1,
            0,
        )
        del travels[:expired_count], keyframes[:expired_count]

    def assign_identity(self, match: Keyframe) -> None:
        """Give the last keyframe the origin and travel of `match`, which shows the same view.

        Otherwise, on a short circuit, it would become a distractor for `match`.
        """
        self._keyframes[-1] = replace(self._keyframes[-1], origin=match.origin, travel=match.travel)

    def get_distractors(self) -> list[Keyframe]:
        """Return recently passed keyframes, oldest first, as samples of the local appearance."""
        travels = (self._travels[-1] - steps for steps in self._tuning.distractor_offsets_steps)
        end_indices = {bisect_right(self._travels, travel) for travel in travels}
        return [self._keyframes[end - 1] for end in sorted(end_indices) if end]
