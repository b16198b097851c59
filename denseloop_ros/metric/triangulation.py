"""Landmarks for a monocular camera, from its keyframes and the odometry between them."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.frame import Frame
from denseloop_ros.keyframe import Keyframe, Landmarks
from denseloop_ros.metric.corners import find_mutual_matches
from denseloop_ros.metric.landmarks import (
    Bearings,
    extract_bearings,
    has_depth_sensor,
    select_landmarks,
)
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    invert_transform,
)
from denseloop_ros.metric.two_views import triangulate_inverse_depths

_WINDOW_KEYFRAMES = 30
_MAX_ROTATION_RAD = np.radians(35)  # Views with a larger relative rotation overlap too little.
_TARGET_BASELINE_RATIO = 0.15  # Baseline over scene depth.
_MIN_BASELINE_M, _INITIAL_BASELINE_M, _MAX_BASELINE_M = 0.03, 0.25, 3.0
_MAX_DISTANCE_BITS, _MAX_AUXILIARY_DISTANCE_BITS = 70, 45
_AUXILIARY_SCALES = (1.0,)  # Both views are at about the same distance from the scene.
_MIN_COMMON_POINTS = 6
# The relative error of the odometry's distance, and the typical offset of the camera from the
# base's axis.
# During a rotation, that offset makes the camera's baseline differ from the base's.
_ODOMETRY_SCALE_ERROR, _LEVER_ARM_M = 0.02, 0.15
_MAX_SCALE_ERROR = 0.3


class _View(NamedTuple):
    bearings: Bearings
    # ORB corners. The trained keypoints are too few and too coarse to estimate a short motion.
    auxiliary_bearings: Bearings | None
    pose: np.ndarray  # The base's, so that it stays valid when the extrinsics are estimated again.


class _ReferenceView(NamedTuple):
    view: _View
    baseline_m: float
    rotation_rad: float

    @property
    def scale_error(self) -> float:
        return _ODOMETRY_SCALE_ERROR + _LEVER_ARM_M * self.rotation_rad / self.baseline_m


class Triangulator:
    """Triangulates the keyframes of one camera, which must be added in order."""

    def __init__(self, uses_trained_keypoints: bool) -> None:
        """`uses_trained_keypoints`: whether `Keyframe.points` come from the trained network."""
        self._uses_trained_keypoints = uses_trained_keypoints
        self._views: deque[_View] = deque(maxlen=_WINDOW_KEYFRAMES)
        self._pose = np.eye(4)
        self._target_baseline_m = _INITIAL_BASELINE_M

    def add_landmarks(
        self, keyframe: Keyframe, frame: Frame, step: np.ndarray | None, T_base_camera: np.ndarray
    ) -> Keyframe:
        """Add landmarks to `keyframe`, if `frame` has a calibration and odometry but no depth.

        `step` is the camera's 4×4 motion since the previous keyframe, as the odometry and
        `T_base_camera` predict it, or None if it is unknown.
        """
        if keyframe.motion.odometry is None or step is None:
            self._views.clear()
        else:
            self._pose = self._pose @ T_base_camera @ step @ invert_transform(T_base_camera)
        keypoints = keyframe.points if self._uses_trained_keypoints else None
        if keyframe.motion.odometry is None or has_depth_sensor(frame):
            return keyframe
        if (bearings := extract_bearings(frame, keypoints)) is None:
            return keyframe
        auxiliary_bearings = (
            extract_bearings(frame, scales=_AUXILIARY_SCALES) if keypoints else None
        )
        view = _View(bearings, auxiliary_bearings, self._pose)
        return replace(keyframe, landmarks=self._triangulate_landmarks(view, T_base_camera))

    def _triangulate_landmarks(self, view: _View, T_base_camera: np.ndarray) -> Landmarks | None:
        """Without parallax, landmarks are bearing-only, and can still match ones with depth."""
        bearings = view.bearings
        inverse_depth, sigma = np.full((2, len(bearings.rays)), np.nan)
        for reference in self._select_reference_views(view.pose, T_base_camera):
            new_inverse_depth, new_sigma = _triangulate_view_pair(view, reference)
            if (
                is_common := (new_inverse_depth > 0) & (inverse_depth > 0)
            ).sum() >= _MIN_COMMON_POINTS:
                # Align the scale with the previous reference view's.
                new_inverse_depth *= np.median(
                    inverse_depth[is_common] / new_inverse_depth[is_common]
                )
            is_missing = np.isnan(inverse_depth)
            inverse_depth[is_missing] = new_inverse_depth[is_missing]
            sigma[is_missing] = new_sigma[is_missing]
        if np.isfinite(inverse_depth).any():
            self._target_baseline_m = _TARGET_BASELINE_RATIO / max(
                np.nanmedian(inverse_depth), _TARGET_BASELINE_RATIO / _MAX_BASELINE_M
            )
        self._views.appendleft(view)
        return select_landmarks(bearings, inverse_depth, sigma)

    def _select_reference_views(
        self, pose: np.ndarray, T_base_camera: np.ndarray
    ) -> list[_ReferenceView]:
        """Return the latest view at the target baseline from `pose`, and one about half as far.

        The nearer view has more corners in common with the current one.
        """
        eligible = []
        for view in self._views:
            motion = compute_relative_transform(view.pose @ T_base_camera, pose @ T_base_camera)
            reference = _ReferenceView(view, *compute_motion_norms(motion))
            is_suitable = (
                reference.baseline_m > _MIN_BASELINE_M
                and reference.rotation_rad < _MAX_ROTATION_RAD
            )
            if is_suitable and reference.scale_error < _MAX_SCALE_ERROR:
                eligible.append(reference)
                if reference.baseline_m >= self._target_baseline_m:
                    break
        eligible.sort(key=lambda reference: -reference.baseline_m)
        return eligible[:: max(len(eligible) // 2, 1)][:2]


def _triangulate_view_pair(view: _View, reference: _ReferenceView) -> np.ndarray:
    """Return a 2×n array: the inverse depth of each corner of `view` and its sigma, or NaN."""
    rows, pairs = _match_bearings(view.bearings, reference.view.bearings, _MAX_DISTANCE_BITS)
    if view.auxiliary_bearings and reference.view.auxiliary_bearings:
        pairs = np.vstack(
            [
                pairs,
                _match_bearings(
                    view.auxiliary_bearings,
                    reference.view.auxiliary_bearings,
                    _MAX_AUXILIARY_DISTANCE_BITS,
                )[1],
            ]
        )
    rays, reference_rays, bearing_sigma_rad = pairs[:, :2].copy(), pairs[:, 2:4].copy(), pairs[:, 4]
    measured = np.full((2, len(view.bearings.rays)), np.nan)
    if depths := triangulate_inverse_depths(
        rays, reference_rays, bearing_sigma_rad, reference.baseline_m, reference.rotation_rad
    ):
        inverse_depth, sigma = (array[: len(rows)] for array in depths)
        measured[:, rows] = inverse_depth, np.hypot(sigma, reference.scale_error * inverse_depth)
    return measured


def _match_bearings(
    current: Bearings, reference: Bearings, max_distance_bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the matched indices of `current`, and rows of both rays and the bearing sigma."""
    rows, columns = find_mutual_matches(
        compute_hamming_distances(current.descriptors, reference.descriptors), max_distance_bits
    )
    bearing_sigma_rad = np.maximum(
        current.bearing_sigma_rad[rows], reference.bearing_sigma_rad[columns]
    )
    return rows, np.column_stack([current.rays[rows], reference.rays[columns], bearing_sigma_rad])
