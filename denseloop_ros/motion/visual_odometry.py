"""Measures a camera's motion between keyframes, by tracking the landmarks of recent ones."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.keyframe import Landmarks
from denseloop_ros.metric.landmarks import unpack_landmarks
from denseloop_ros.metric.pose import count_visible_points, match_near_prediction
from denseloop_ros.metric.pose_hypotheses import find_initial_pose, has_reliable_depth
from denseloop_ros.metric.pose_refinement import (
    PoseFit,
    estimate_covariance,
    refine_pose,
    transform_landmarks,
)
from denseloop_ros.metric.pose_with_covariance import make_isotropic_covariance
from denseloop_ros.metric.rigid import invert_transform, invert_with_covariance
from denseloop_ros.result import RelativePose

_WINDOW_KEYFRAMES = 3  # The landmarks of this many recent keyframes are tracked.
_MAX_PRIOR_ERROR = 0.6  # In x/z and y/z: how far a landmark may lie from its predicted position.
_SEARCH_RADIUS_SIGMAS = 4.0
_REFINE_ITERATIONS = 3
_MIN_INLIERS = 12
_MAX_MEDIAN_BITS = 66  # Points that match by chance near a wrong prediction differ by more.
# A fit this far from the prior is replaced by a fit near it that has this ratio of its inliers.
_MIN_PERIOD_M, _MIN_PRIOR_INLIER_RATIO, _PRIOR_RADIUS_FACTOR = 0.4, 0.2, 1.5
# A rolling shutter or late depth shifts all points together, which the residuals do not show.
_SIGMA_FACTOR = 2.5
_MIN_COVARIANCE = make_isotropic_covariance(0.001, 0.0003)
# Triangulated landmarks take their scale from the odometry, so they say little about distance.
_MONOCULAR_SCALE_SIGMA = 0.3


class VisualStep(NamedTuple):
    pose: RelativePose | None  # T_previous_current, or None if tracking failed.
    has_scale: bool = False  # A depth sensor measured the distance.
    visible_fraction: float = 0.0  # Of the previous keyframe's landmarks, by the prediction.
    skips_previous: bool = False  # Most inliers were last seen before the previous keyframe.
    # If tracking failed, the T_previous_current that the next step is measured from.
    assumed_step: np.ndarray | None = None


class VisualOdometry:
    """Takes one camera's keyframes in order."""

    def __init__(self) -> None:
        # Rows of `unpack_landmarks`, in the previous keyframe's optical frame.
        self._points = np.empty((0, 5))
        self._descriptors = np.empty((0, 32), np.uint8)
        self._ages = np.empty(0, int)

    def track_landmarks(self, landmarks: Landmarks | None, priors: list[np.ndarray]) -> VisualStep:
        """Add a keyframe's `landmarks`. `priors` are guesses of T_previous_current, best first."""
        if landmarks is None:
            self._move_landmarks(invert_transform(priors[0]), np.empty(0, int))
            return VisualStep(None, assumed_step=priors[0])
        points = unpack_landmarks(landmarks)
        attempts = (self._estimate_step(points, landmarks.descriptors, prior) for prior in priors)
        first = next(attempts)
        step, tracked_rows = next(
            (each for each in chain([first], attempts) if each[0].pose), first
        )
        motion = step.pose.transform if step.pose else priors[0]
        self._move_landmarks(invert_transform(motion), tracked_rows)
        is_usable = has_reliable_depth(points)
        self._points = np.vstack([points[is_usable], self._points])
        self._descriptors = np.vstack([landmarks.descriptors[is_usable], self._descriptors])
        self._ages = np.append(np.zeros(is_usable.sum(), int), self._ages)
        return step if step.pose else step._replace(assumed_step=motion)

    def _estimate_step(
        self, points: np.ndarray, descriptors: np.ndarray, prior: np.ndarray
    ) -> tuple[VisualStep, np.ndarray]:
        """Return the step, and the rows of the kept landmarks that `points` show again."""
        known, T_current_previous = self._points, invert_transform(prior)
        if len(known) < _MIN_INLIERS:
            return VisualStep(None), np.empty(0, int)
        distances = compute_hamming_distances(self._descriptors, descriptors)
        predicted = transform_landmarks(T_current_previous, known[:, :3])
        newest = predicted[self._ages == 0]
        visible_fraction = count_visible_points(newest, points) / max(len(newest), 1)
        failure = VisualStep(None, visible_fraction=visible_fraction), np.empty(0, int)

        rows, columns = match_near_prediction(predicted, points, distances, _MAX_PRIOR_ERROR)
        initial = find_initial_pose(
            known[rows], points[columns], distances[rows, columns], T_current_previous
        )
        assert initial is not None
        found = self._fit_pose(initial, points, distances)
        if found and _compute_distance_m(found[0], T_current_previous) > _MIN_PERIOD_M:
            # Repeated structure fits best at a shift of whole periods, where most of it is in view.
            near = self._fit_pose(T_current_previous, points, distances, _PRIOR_RADIUS_FACTOR)
            near = near and self._fit_pose(near[0].transform, points, distances)
            if (
                near
                and near[0].inliers > _MIN_PRIOR_INLIER_RATIO * found[0].inliers
                and _compute_distance_m(near[0], T_current_previous) < _MIN_PERIOD_M / 3
            ):
                found = near
        if found is None:
            return failure

        fit, rows = found
        covariance = estimate_covariance(fit, known[rows]).covariance
        covariance = _SIGMA_FACTOR**2 * covariance + _MIN_COVARIANCE
        if not (has_scale := not points[:, 4].any()):
            translation = fit.transform[:3, 3] @ fit.transform[:3, :3]
            covariance[:3, :3] += _MONOCULAR_SCALE_SIGMA**2 * np.outer(translation, translation)
        pose = RelativePose(*invert_with_covariance(fit.transform, covariance), fit.inliers)
        skips_previous = bool(np.median(self._ages[rows]) > 0)
        return VisualStep(pose, has_scale, visible_fraction, skips_previous), rows

    def _fit_pose(
        self, initial: np.ndarray, points: np.ndarray, distances: np.ndarray, widening: float = 1.0
    ) -> tuple[PoseFit, np.ndarray] | None:
        """Refine T_current_previous from `initial`. Also returns the matched landmarks' rows."""
        predicted = transform_landmarks(initial, self._points[:, :3])
        radius = widening * _SEARCH_RADIUS_SIGMAS * points[:, 3]
        rows, columns = match_near_prediction(predicted, points, distances, radius)
        if len(rows) < _MIN_INLIERS or np.median(distances[rows, columns]) > _MAX_MEDIAN_BITS:
            return None
        fit = refine_pose(initial, self._points[rows], points[columns], _REFINE_ITERATIONS)
        return (fit, rows) if fit and fit.inliers >= _MIN_INLIERS else None

    def _move_landmarks(self, T_current_previous: np.ndarray, replaced_rows: np.ndarray) -> None:
        moved = transform_landmarks(T_current_previous, self._points[:, :3])
        is_kept = (abs(moved[:, :2]) < 1.5).all(axis=1) & (self._ages < _WINDOW_KEYFRAMES - 1)
        is_kept[replaced_rows] = False
        self._points = np.hstack([moved, self._points[:, 3:]])[is_kept]
        self._descriptors, self._ages = self._descriptors[is_kept], self._ages[is_kept] + 1


def _compute_distance_m(fit: PoseFit, transform: np.ndarray) -> float:
    return float(np.linalg.norm(fit.transform[:3, 3] - transform[:3, 3]))
