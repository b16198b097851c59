"""Detects a camera that looks up or down, and matches its views at other headings."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from denseloop_ros.keyframe import Keyframe, RotatedView
from denseloop_ros.place_recognition.point_geometry import measure_roll_deg
from denseloop_ros.place_recognition.verification import VerifiedPair

# Upright cameras measure about 0.9 by day and 0.7 by night, and vertical ones about 0.45.
_MIN_UPRIGHT_SLOPE = 0.6
_PRIOR_SLOPE, _PRIOR_KEYFRAMES = 0.85, 0.5
_AVERAGING_KEYFRAMES = 12
_MIN_ROLL_INLIERS = 5
_MAX_ROLL_ERROR_DEG = 30


class _Attempt(NamedTuple):
    query: Keyframe
    pairs: list[VerifiedPair]  # Their inliers are in the query's own orientation.
    rotation_index: int | None = None

    @property
    def logit(self) -> float:
        return max((pair.logit for pair in self.pairs), default=-math.inf)


class OrientationSearch:
    """Takes one camera's keyframes in order.

    An upright camera's sky matches sky and its ground matches ground, even at other locations, so
    a cell's row predicts the row of its best match. No row is special if the camera is vertical.
    """

    def __init__(self) -> None:
        self._mean_slope, self._keyframe_count = _PRIOR_SLOPE, _PRIOR_KEYFRAMES
        self._last_rotation_index: int | None = None  # The last that gave a loop by itself.

    def add_row_slope(self, slope: float) -> None:
        """`slope` is from `CellComparison.measure_row_slope`."""
        self._keyframe_count = min(self._keyframe_count + 1, _AVERAGING_KEYFRAMES)
        self._mean_slope += (slope - self._mean_slope) / self._keyframe_count

    def find_best_matches(
        self,
        query: Keyframe,
        pairs: list[VerifiedPair],
        find_pairs: Callable[[Keyframe], list[VerifiedPair]],
    ) -> tuple[Keyframe, list[VerifiedPair]]:
        """Return `query` and its `pairs`, or those of a rotation of it that matches better.

        It tries the last successful rotation, the quarter turns, and the diagonal that the best
        match so far suggests, until a pair is a loop by itself.
        """
        if self._mean_slope >= _MIN_UPRIGHT_SLOPE:
            return query, pairs
        best, untried = _Attempt(query, pairs), list(range(len(query.rotations)))
        while best.logit < 0 and (index := self._choose_rotation(query, untried, best)) is not None:
            untried.remove(index)
            view = query.rotations[index].extract_view()
            rotated = replace(query, hash=view.hash, cells=view.cells, points=view.points)
            restored = [_restore_inliers(pair, view) for pair in find_pairs(rotated)]
            if (attempt := _Attempt(query, restored, index)).logit > best.logit:
                best = attempt._replace(query=_transfer_descriptors(query, view))
        if best.logit >= 0:
            self._last_rotation_index = best.rotation_index
        return best.query, best.pairs

    def _choose_rotation(self, query: Keyframe, untried: list[int], best: _Attempt) -> int | None:
        if self._last_rotation_index in untried:
            return self._last_rotation_index
        angles_deg = {index: query.rotations[index].angle_deg for index in untried}
        choices = [index for index, angle_deg in angles_deg.items() if angle_deg % 90 == 0]
        inliers = max((pair.points for pair in best.pairs), key=len, default=np.empty(0))
        if not choices and len(inliers) >= _MIN_ROLL_INLIERS:
            roll_deg = measure_roll_deg(inliers)
            choices = [
                index
                for index, angle_deg in angles_deg.items()
                if abs(math.remainder(angle_deg - roll_deg, 360)) < _MAX_ROLL_ERROR_DEG
            ]
        return choices[0] if choices else None


def _restore_inliers(pair: VerifiedPair, view: RotatedView) -> VerifiedPair:
    points = pair.points.copy()
    points[:, :2] = (points[:, :2] - 0.5) @ np.linalg.inv(view.matrix).T + 0.5
    return replace(pair, points=points.clip(0, 1))


def _transfer_descriptors(query: Keyframe, view: RotatedView) -> Keyframe:
    """Return `query` with the landmark descriptors of its rotated `view`, for a relative pose."""
    if not (query.landmarks and query.points and view.points):
        return query
    originals = map(bytes, query.points.descriptors[view.point_indices])
    rotated = dict(zip(originals, view.points.descriptors, strict=True))
    descriptors = [rotated.get(bytes(each), each) for each in query.landmarks.descriptors]
    return replace(query, landmarks=query.landmarks._replace(descriptors=np.array(descriptors)))
