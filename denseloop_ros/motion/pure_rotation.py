"""Tracks since when a camera may only have rotated. A view repeated in that time is not a loop.

Odometry or depth decides it if available. Otherwise parallax indicates translation. Translation
along a planar wall has no parallax, so image motion beyond a full rotation also counts as
translation.
"""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.common.hamming import estimate_cosine
from denseloop_ros.common.view import VIEW_SIZE
from denseloop_ros.keyframe import KeyframeOdometry, Keypoints, Landmarks
from denseloop_ros.metric.pose import estimate_relative_pose
from denseloop_ros.metric.rigid import compute_motion_norms, compute_relative_transform
from denseloop_ros.motion.view_distance import ViewChange, measure_view_change

# Between two anchors. Rotating the base moves an off-axis camera by less.
_FULL_TRANSLATION_M = 0.3
_MIN_HOMOGRAPHY_INLIER_FRACTION = 0.78  # The fraction of matches that must show no parallax.
_MIN_FIELD_OF_VIEW_RAD = 0.7  # The horizontal field of view of the narrowest common lens.
_FULL_ROTATION_RAD = 7.0  # 2π plus a margin.
_ZOOM_WEIGHT = 8.0  # Makes a magnification of 2.4 equivalent to a full rotation.
_MAX_LOG_ZOOM = 0.3  # Per anchor, so that one set of false matches cannot amount to that.
_MAX_SAME_VIEW_STEPS = 1.2
_MAX_ANCHORS = 64
_MIN_COSINE_GAIN = 0.08  # In the cosine similarity of two hashes.
_MAX_SHAKE_WIDTHS = 0.03
# A view from this few full translations ago is still in sight, whatever the rotation since.
_MAX_NEARBY_TRANSLATIONS = 5.5
_OCCLUSION_WINDOW_ANCHORS = 6


class Anchor(NamedTuple):
    travel: float
    hash: np.ndarray
    points: Keypoints
    landmarks: Landmarks | None
    odometry: KeyframeOdometry | None


class PureRotationDetector:
    """Takes the anchor keyframes of one camera's `ViewDistanceEstimator`, in order."""

    def __init__(self, first_anchor: Anchor) -> None:
        self.stationary_since_travel = 0.0  # The travel at which the camera came near its position.
        # The anchors since then, each with the accumulated motion: the four components of
        # `_compute_image_motion`, then translation. A difference above 1 means another position.
        self._nearby_anchors = deque([(first_anchor, np.zeros(5))], maxlen=_MAX_ANCHORS)

    def add_anchor(self, anchor: Anchor, view_change: ViewChange) -> None:
        previous, previous_motion = self._nearby_anchors[-1]
        translation = _estimate_translation_fraction(previous, anchor, view_change)
        motion = previous_motion + (
            _compute_image_motion(view_change)
            if translation is None
            else (0, 0, 0, 0, translation / _MAX_NEARBY_TRANSLATIONS)
        )
        if translation is None and self._is_beyond_range(motion).any():
            motion = self._wrap_rotation(anchor, motion)
        elif translation and not anchor.odometry:
            motion = self._discard_occlusion_motion(anchor, motion)
        self._nearby_anchors.append((anchor, motion))
        if distant_indices := np.flatnonzero(self._is_beyond_range(motion)).tolist():
            for _ in range(distant_indices[-1] + 1):
                self._nearby_anchors.popleft()
            self.stationary_since_travel = self._nearby_anchors[0][0].travel

    def _is_beyond_range(self, motion: np.ndarray) -> np.ndarray:
        differences = motion - [earlier_motion for _, earlier_motion in self._nearby_anchors]
        return (np.linalg.norm(differences[:, :4], axis=1) > 1) | (differences[:, 4] > 1)

    def _wrap_rotation(self, anchor: Anchor, motion: np.ndarray) -> np.ndarray:
        """Wrap `motion` if `anchor` repeats an earlier view, as in a continued rotation."""
        if earlier_anchors := list(self._nearby_anchors)[:-4]:
            other, earlier_motion = max(
                earlier_anchors, key=lambda entry: estimate_cosine(entry[0].hash, anchor.hash)
            )
            view_change = measure_view_change(other.points, anchor.points)
            if view_change.steps < _MAX_SAME_VIEW_STEPS:
                return earlier_motion + _compute_image_motion(view_change)
        return motion

    def _discard_occlusion_motion(self, anchor: Anchor, motion: np.ndarray) -> np.ndarray:
        """Restore the earlier `motion` if `anchor` repeats a recent view after an occlusion."""
        recent_anchors = list(self._nearby_anchors)[-_OCCLUSION_WINDOW_ANCHORS:]
        cosines = [estimate_cosine(other.hash, anchor.hash) for other, _ in recent_anchors]
        if max(cosines) < cosines[-1] + _MIN_COSINE_GAIN:
            return motion
        other, earlier_motion = recent_anchors[cosines.index(max(cosines))]
        view_change = measure_view_change(other.points, anchor.points)
        return (
            motion
            if view_change.is_discontinuous
            or np.median(abs(view_change.after - view_change.before)) > _MAX_SHAKE_WIDTHS
            else earlier_motion
        )


def _estimate_translation_fraction(
    previous: Anchor, anchor: Anchor, view_change: ViewChange
) -> float | None:
    """Return the translation from `previous` to `anchor` over `_FULL_TRANSLATION_M`, up to 1.

    Returns None if the motion may be a pure rotation.
    """
    if (
        previous.odometry
        and anchor.odometry
        and previous.odometry.discontinuity_count == anchor.odometry.discontinuity_count
    ):
        distance_m = compute_motion_norms(
            compute_relative_transform(previous.odometry.pose, anchor.odometry.pose)
        )[0]
        return min(distance_m / _FULL_TRANSLATION_M, 1)
    if view_change.is_discontinuous or not _is_homography(view_change):
        return 1
    pose = estimate_relative_pose(anchor.landmarks, previous.landmarks)
    return 1 if pose and compute_motion_norms(pose.transform)[0] > _FULL_TRANSLATION_M else None


def _is_homography(view_change: ViewChange) -> bool:
    before, after = (
        VIEW_SIZE[0] * points.view(np.float32).reshape(-1, 2) for points in view_change[1:]
    )
    # Lens distortion grows with the rotation angle.
    tolerance_px = 4 + np.hypot(*(after - before).mean(axis=0)) / 20
    # OpenCV uses the same seed at every call, so this is deterministic.
    inlier_mask = cv2.findHomography(before, after, cv2.RHO, float(tolerance_px), maxIters=12)[1]
    return inlier_mask is not None and bool(inlier_mask.mean() >= _MIN_HOMOGRAPHY_INLIER_FRACTION)


def _compute_image_motion(view_change: ViewChange) -> np.ndarray:
    """Return x shift, y shift, roll and zoom as fractions of a full rotation, then a 0."""
    before = view_change.before - view_change.before.mean()
    after = view_change.after - view_change.after.mean()
    similarity = np.vdot(before, after) / np.vdot(before, before)
    shift = _MIN_FIELD_OF_VIEW_RAD * (
        view_change.after.mean() - similarity * view_change.before.mean()
    )
    log_similarity = np.log(similarity)
    zoom = _ZOOM_WEIGHT * np.clip(log_similarity.real, -_MAX_LOG_ZOOM, _MAX_LOG_ZOOM)
    return np.array([shift.real, shift.imag, log_similarity.imag, zoom, 0]) / _FULL_ROTATION_RAD
