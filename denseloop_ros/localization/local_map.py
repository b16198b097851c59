"""The landmarks of a few keyframes in one frame, and the camera poses that they support."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.keyframe import Landmarks
from denseloop_ros.metric.absolute_pose import (
    CameraFit,
    compute_calibrated_pose,
    make_map_points,
    project_map_points,
    refine_camera,
)
from denseloop_ros.metric.corners import find_mutual_matches
from denseloop_ros.metric.landmarks import MIN_LANDMARKS, unpack_landmarks
from denseloop_ros.metric.pose import (
    MAX_DISTANCE_BITS,
    SEARCH_RADIUS_SIGMAS,
    count_visible_points,
)
from denseloop_ros.metric.pose_hypotheses import has_reliable_depth, solve_pnp_ransac
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.metric.rigid import invert_transform

_MAX_GUIDED_DISTANCE_BITS = 78  # Stricter than for one keyframe, since each adds chance matches.
_MIN_RANSAC_INLIERS, _MIN_MATCHES_PER_INLIER = 10, 1.5
_MAX_RANSAC_MATCHES = 80  # The most similar ones. They have fewer outliers, so RANSAC ends sooner.
_MIN_ALTERNATIVE_RATIO = 0.35  # Of a strong pose's matches. A weaker pose is not worth refining.
_INITIAL_ITERATIONS, _FINAL_ITERATIONS = 2, 3
# A wrong focal length first fits only part of the image, so matching repeats while it changes.
_MAX_MATCHING_ROUNDS, _CONVERGED_FOCAL_STEP = 3, 0.015
_FOCAL_STEPS = np.array([0.12, 0.25])  # Of its logarithm.
# The matches that another focal length needs before and after refinement, per present inlier.
_MIN_START_RATIO, _MIN_INLIER_GAIN = 0.85, 1.08
_MIN_STRONG_MATCHED_FRACTION = 0.45
# A match this near to its prediction, in search radii, is no evidence for another pose.
_EXPLAINED_RADII = 2.0


class PoseHypothesis(NamedTuple):
    fit: CameraFit
    point_indices: np.ndarray  # The map point of each match of `fit`.
    corner_indices: np.ndarray  # The query's corner of each match.
    inlier_count: int  # The corners that have an inlier.
    match_counts: np.ndarray  # For each keyframe, the corners that match its landmarks.
    matched_fraction: float  # Of the best keyframe's landmarks that should be in view.

    @property
    def is_strong(self) -> bool:
        """Whether it has more matches than a similar place or a moved object gives."""
        return self.matched_fraction >= _MIN_STRONG_MATCHED_FRACTION

    @property
    def keyframe_index(self) -> int:
        return int(self.match_counts.argmax())


class LocalMap:
    """Matches `query` with `keyframes`, each of which is a T_map_keyframe and its landmarks."""

    def __init__(self, query: Landmarks, keyframes: Sequence[tuple[np.ndarray, Landmarks]]) -> None:
        self._corners = unpack_landmarks(query)
        self._poses = [pose for pose, _ in keyframes]
        landmarks = [unpack_landmarks(each) for _, each in keyframes]
        self._landmarks = np.vstack(landmarks)
        self._points = np.hstack(list(map(make_map_points, self._poses, landmarks)))
        counts = list(map(len, landmarks))
        self._keyframe_indices = np.arange(len(counts)).repeat(counts)
        distances = compute_hamming_distances(
            np.vstack([each.descriptors for _, each in keyframes]), query.descriptors
        )
        # Matches and pairs are 2×n arrays of map point indices and corner indices.
        starts = np.cumsum([0, *counts[:-1]])
        matches = np.hstack(
            [
                np.add(find_mutual_matches(block, MAX_DISTANCE_BITS), [[start], [0]])
                for start, block in zip(starts, np.split(distances, starts[1:]), strict=True)
            ]
        )
        self._mutual_matches = matches[:, distances[tuple(matches)].argsort(kind="stable")]
        similar = np.flatnonzero(distances < _MAX_GUIDED_DISTANCE_BITS)
        self._similar_pairs = np.array(np.divmod(similar, len(self._corners)))
        self._similar_distances = distances.take(similar)

    def generate_hypotheses(self, max_attempts: int) -> Iterator[PoseHypothesis]:
        """Yield a pose, and then poses from the matches that no earlier one explains.

        Identical places give several, and so does an object that has moved.
        """
        matches = self._mutual_matches
        matches = matches[:, has_reliable_depth(self._landmarks[matches[0]])]
        min_inliers = _MIN_RANSAC_INLIERS
        for _ in range(max_attempts):
            keyframe_indices = self._keyframe_indices[matches[0]]
            counts = np.bincount(keyframe_indices, minlength=1)
            if counts.max() < _MIN_MATCHES_PER_INLIER * min_inliers:
                return
            is_used = keyframe_indices == (keyframe_index := int(counts.argmax()))
            sample = matches[:, is_used][:, :_MAX_RANSAC_MATCHES]
            if hypothesis := self._estimate_pose(keyframe_index, sample, min_inliers):
                yield hypothesis
                is_explained = self._measure_errors(hypothesis.fit, matches) < _EXPLAINED_RADII**2
                explained_count = np.count_nonzero(is_explained & is_used)
                # If it explains next to none of them, the same matches would only repeat it.
                if explained_count >= _MIN_RANSAC_INLIERS:
                    is_used = is_explained
                if hypothesis.is_strong:
                    min_inliers = max(min_inliers, int(_MIN_ALTERNATIVE_RATIO * explained_count))
            matches = matches[:, ~is_used]

    def compute_relative_pose(self, hypothesis: PoseHypothesis) -> PoseWithCovariance:
        """Return the camera's pose in the frame of the keyframe with the most matches."""
        return PoseWithCovariance(
            *compute_calibrated_pose(
                hypothesis.fit,
                self._poses[hypothesis.keyframe_index],
                self._points[:, hypothesis.point_indices],
                self._corners[hypothesis.corner_indices],
            )
        )

    def search_focal_lengths(self, hypothesis: PoseHypothesis) -> PoseHypothesis:
        """Return `hypothesis`, or one with more inliers from another initial focal length.

        Matches that were found near a prediction favor the focal length that made it.
        """
        best, fit = hypothesis, hypothesis.fit
        for steps in -_FOCAL_STEPS, _FOCAL_STEPS:
            starts = [fit.change_focal_length(fit.log_focal_ratio + step) for step in steps]
            counts = [len(np.unique(self._match_near_prediction(each)[1])) for each in starts]
            if max(counts) < _MIN_START_RATIO * hypothesis.inlier_count:
                continue
            other = self._complete_fit(starts[np.argmax(counts)])
            min_count = max(_MIN_INLIER_GAIN * hypothesis.inlier_count, best.inlier_count)
            if other and other.inlier_count > min_count:
                best = other
        return best

    def _estimate_pose(
        self, keyframe_index: int, matches: np.ndarray, min_inliers: int
    ) -> PoseHypothesis | None:
        solution = solve_pnp_ransac(self._landmarks[matches[0]], self._corners[matches[1]])
        if solution is None or len(solution[1]) < min_inliers:
            return None
        T_map_camera = self._poses[keyframe_index] @ invert_transform(solution[0])
        fit = self._refine_camera(T_map_camera, 0.0, matches[:, solution[1]], _INITIAL_ITERATIONS)
        return fit and self._complete_fit(fit)

    def _complete_fit(self, fit: CameraFit) -> PoseHypothesis | None:
        """Match all corners near where `fit` predicts them, and refine it on those matches."""
        for _ in range(_MAX_MATCHING_ROUNDS):
            matches, previous = self._match_near_prediction(fit), fit.log_focal_ratio
            refined = self._refine_camera(fit.T_map_camera, previous, matches, _FINAL_ITERATIONS)
            if refined is None:
                return None
            fit = refined
            if abs(fit.log_focal_ratio - previous) < _CONVERGED_FOCAL_STEP:
                break
        point_indices, corner_indices = matches[:, fit.is_inlier]
        if (inlier_count := len(np.unique(corner_indices))) < MIN_LANDMARKS:
            return None
        match_counts = np.bincount(self._keyframe_indices[point_indices])
        points = self._points[:, self._keyframe_indices == match_counts.argmax()]
        predicted = project_map_points(fit.T_map_camera, points).T
        fraction = match_counts.max() / max(count_visible_points(predicted, self._corners), 1)
        return PoseHypothesis(fit, matches[0], matches[1], inlier_count, match_counts, fraction)

    def _match_near_prediction(self, fit: CameraFit) -> np.ndarray:
        """Return each corner's most similar landmark in each keyframe, near where `fit` puts it."""
        near = np.flatnonzero(self._measure_errors(fit, self._similar_pairs) < 1)
        pairs = self._similar_pairs[:, near[self._similar_distances[near].argsort(kind="stable")]]
        slots = self._keyframe_indices[pairs[0]] * len(self._corners) + pairs[1]
        return pairs[:, np.unique(slots, return_index=True)[1]]

    def _refine_camera(
        self, T_map_camera: np.ndarray, log_focal_ratio: float, matches: np.ndarray, iterations: int
    ) -> CameraFit | None:
        points, corners = self._points[:, matches[0]], self._corners[matches[1]]
        weights = 1 / np.bincount(matches[1])[matches[1]]  # A corner's matches share its error.
        return refine_camera(T_map_camera, log_focal_ratio, points, corners, weights, iterations)

    def _measure_errors(self, fit: CameraFit, pairs: np.ndarray) -> np.ndarray:
        """Return the squared reprojection error of each of `pairs`, in search radii."""
        predicted = project_map_points(fit.T_map_camera, self._points)[:2]
        predicted *= np.exp(fit.log_focal_ratio)
        x, y, _, sigma, _ = self._corners.T
        point_indices, corner_indices = pairs
        squares = (predicted[0].take(point_indices) - x.take(corner_indices)) ** 2
        squares += (predicted[1].take(point_indices) - y.take(corner_indices)) ** 2
        return np.asarray(squares / ((SEARCH_RADIUS_SIGMAS * sigma) ** 2).take(corner_indices))
