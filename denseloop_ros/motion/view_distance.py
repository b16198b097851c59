"""Measures a camera's travel by the decay of keypoint overlap between its views.

Each keyframe is compared with an earlier anchor keyframe, not with its predecessor, so the result
is independent of the frame rate and of camera shake.
"""

import math
from typing import NamedTuple

import numpy as np

from denseloop_ros.common.matching import match_points
from denseloop_ros.keyframe import Keypoints

_MATCH_RATIO = 0.9
_REPEATABILITY = 0.8  # The fraction of keypoints that a stationary camera detects again.
_ANCHOR_SPACING_STEPS = 0.7
_MAX_STEPS = 2.5
_MIN_MATCHES = 8
# A visual discontinuity may be only a sharp turn, but dropped frames always hide some travel.
_DISCONTINUITIES_PER_DROP = 3
# Travel must strictly increase, since it identifies a keyframe on its track.
_MIN_INCREMENT_STEPS = 1e-6
# A match is kept if enough neighbors within the radius have a similar flow.
_NEIGHBOR_RADIUS_WIDTHS, _FLOW_TOLERANCE_WIDTHS, _MAX_FLOW_GRADIENT = 0.2, 0.02, 0.4
_MIN_CONSISTENT_NEIGHBORS = 4
_HEIGHT_TO_WIDTH = 0.75


class ViewChange(NamedTuple):
    """The keypoint motion between two views."""

    steps: float  # One step leaves 1/e of the keypoints in common.
    # Their earlier positions, as complex x + iy in image widths from the center.
    before: np.ndarray
    after: np.ndarray  # Their later positions, likewise.

    @property
    def is_discontinuous(self) -> bool:
        return len(self.before) < _MIN_MATCHES


class ViewDistanceEstimator:
    """Takes the keyframes of one camera in order, and accumulates their travel in `steps`."""

    def __init__(self) -> None:
        self.steps = 0.0
        self.discontinuity_count = 0  # Counts views that do not overlap their anchor.
        self._anchor: tuple[float, Keypoints] | None = None

    def add_keypoints(self, points: Keypoints, frames_dropped: bool) -> ViewChange | None:
        """Return the change from the anchor if `points` become the next anchor, otherwise None."""
        if self._anchor is None:
            self.steps, self._anchor = 1.0, (1.0, points)
            return None
        anchor_steps, anchor = self._anchor
        view_change = measure_view_change(anchor, points)
        self.steps = max(self.steps + _MIN_INCREMENT_STEPS, anchor_steps + view_change.steps)
        if view_change.steps < _ANCHOR_SPACING_STEPS:
            return None
        # Perceptual aliasing gives a few matches too, so a known drop has a lower threshold.
        is_gap = frames_dropped and view_change.steps > 2 * _ANCHOR_SPACING_STEPS
        self.discontinuity_count += (
            _DISCONTINUITIES_PER_DROP if is_gap else view_change.is_discontinuous
        )
        self._anchor = self.steps, points
        return view_change


def measure_view_change(earlier: Keypoints, later: Keypoints) -> ViewChange:
    pairs = (match_points(later, earlier, _MATCH_RATIO)[2] - 0.5) * (
        1,
        _HEIGHT_TO_WIDTH,
        1,
        _HEIGHT_TO_WIDTH,
    )
    after, before = pairs.astype(np.float32).view(np.complex64).T
    flow, distances = after - before, abs(after[:, None] - after)
    is_consistent = (distances < _NEIGHBOR_RADIUS_WIDTHS) & (
        abs(flow[:, None] - flow) < _FLOW_TOLERANCE_WIDTHS + _MAX_FLOW_GRADIENT * distances
    )
    is_inlier = is_consistent.sum(axis=1) >= _MIN_CONSISTENT_NEIGHBORS
    max_match_count = _REPEATABILITY * math.sqrt(len(earlier.descriptors) * len(later.descriptors))
    steps = math.log(max(max_match_count / is_inlier.sum(), 1)) if is_inlier.any() else _MAX_STEPS
    return ViewChange(min(steps, _MAX_STEPS), before[is_inlier], after[is_inlier])
