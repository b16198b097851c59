"""Follows the robot's base through the map, and withholds its pose whenever it is in doubt."""

import logging
import math
from enum import Enum
from typing import NamedTuple

import numpy as np

from denseloop_ros.detector import LoopDetector
from denseloop_ros.frame import Frame
from denseloop_ros.localization.focal_length import FocalLengthMonitor
from denseloop_ros.localization.heading import HeadingMonitor
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance, make_isotropic_covariance
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_pose_sigmas,
    compute_relative_transform,
    invert_transform,
    parse_pose_numbers,
)
from denseloop_ros.pose_graph.chain import KeyframeChain
from denseloop_ros.result import Result

logger = logging.getLogger(__name__)

_MAX_SIGMA_M = 1.5
MAX_UNSEEN_DISTANCE_M = 20.0  # On odometry alone, as when the camera has failed.
# Wheels that move further than this under an unchanged view are spinning.
_MIN_SPIN_DISTANCE_M, _SPIN_DISTANCE_PER_DEPTH, _UNCALIBRATED_SPIN_DISTANCE_M = 0.3, 0.12, 2.0
_ESTIMATED_EXTRINSICS_COVARIANCE = make_isotropic_covariance(0.1, 0.02)
_MAX_TILT_RAD, _MAX_YAW_ERROR_RAD = 0.3, 0.4
_MIN_RELOCATION = 0.5, 0.3  # Meters or radians from where it was thought to be.


class TrackingState(Enum):
    """Each value but the first says why the robot is lost."""

    TRACKING = ""
    NO_IMAGE = "no image has come yet"
    NO_ODOMETRY = "no odometry has come with the images"
    NO_EXTRINSICS = "the camera's extrinsics are unknown. Give them as camera_pose, or on TF"
    WRONG_EXTRINSICS = (
        "the camera's extrinsics tilt the robot in the map, or turn it from its direction of "
        "travel. Check that camera_pose or TF gives the optical frame (z forward)"
    )
    WRONG_FOCAL_LENGTH = (
        "the images do not fit the map with the calibration's focal length. Check camera_info"
    )
    SEARCHING = (
        "no place of the map has been recognized beyond doubt since it started or was carried"
    )
    CONTRADICTED = "the camera and the odometry disagree, so the robot may have been moved"
    DRIFTED = "it has driven too far since it last recognized a place"
    UNSEEN = "it has driven far since the last usable image"
    WHEELS_SPINNING = "the odometry moves on while the view stays the same"
    ODOMETRY_RESTARTED = "the odometry has restarted"


class TrackedPose(NamedTuple):
    stamp_ns: int
    base: PoseWithCovariance  # In the map's frame.
    T_map_odom: np.ndarray | None  # None without odometry.
    relocation_count: int  # How often the robot was found somewhere new.


class PoseTracker:
    """Call `add_frame` with each result, while nothing else uses `detector`."""

    def __init__(self, detector: LoopDetector, has_odometry: bool) -> None:
        self.state = TrackingState.NO_IMAGE
        self._detector, self._has_odometry = detector, has_odometry
        self._focal_length, self._heading = FocalLengthMonitor(), HeadingMonitor()
        self._latest: TrackedPose | None = None
        self._initial_pose: tuple[PoseWithCovariance, np.ndarray | None] | None = None

    @property
    def pose(self) -> TrackedPose | None:
        return self._latest if self.state is TrackingState.TRACKING else None

    def relocalize(self) -> None:
        """Discard the pose, and search the whole map from the next frame on."""
        self._detector.pose_estimator.discard_map_pose()
        self._detector.force_keyframes()
        self._initial_pose = None
        self.state = TrackingState.SEARCHING

    def set_initial_pose(self, base: PoseWithCovariance, T_odom_base: np.ndarray | None) -> None:
        """Continue from `base` in the map, where the odometry was at `T_odom_base`."""
        self.relocalize()
        self._initial_pose = base, T_odom_base

    def add_frame(self, frame: Frame, result: Result) -> TrackedPose | None:
        """Return the pose at `frame`, or None while the robot is lost."""
        chain = self._detector.pose_estimator.chains.get(result.origin.track)
        if self._has_odometry and frame.odometry is None:
            if self.state is TrackingState.NO_IMAGE:
                self.state = TrackingState.NO_ODOMETRY
            return None
        self._focal_length.add_result(frame, result)
        if chain:
            self._apply_initial_pose(chain)
        found = (
            self._read_graph(frame, result, chain)
            if chain and chain.latest
            else self._locate_frame(frame, result)
        )
        if self._focal_length.is_wrong:
            found = TrackingState.WRONG_FOCAL_LENGTH
        if isinstance(found, TrackingState):
            if self.state is TrackingState.TRACKING and self._has_odometry:
                logger.warning("Lost: %s.", found.value)
            self.state = found
            return None
        base, T_odom_base = found
        T_map_odom = None if T_odom_base is None else base.pose @ invert_transform(T_odom_base)
        relocation_count = self._latest.relocation_count if self._latest else 0
        was_lost = self.state is not TrackingState.TRACKING
        # One frame can both reveal a kidnap and be recognized. While mapping, a jump is a loop.
        may_jump = T_odom_base is not None and not (
            self._detector.mapping and self._detector.store.writable
        )
        if was_lost or may_jump:
            relocation_count += self._is_elsewhere(base.pose, T_odom_base)
        if was_lost and (self._has_odometry or not self._latest):
            logger.info("Localized at x %.2f, y %.2f.", *base.pose[:2, 3])
        self._latest = TrackedPose(frame.stamp_ns, base, T_map_odom, relocation_count)
        self.state = TrackingState.TRACKING
        return self._latest

    def _apply_initial_pose(self, chain: KeyframeChain) -> None:
        if not (self._initial_pose and chain.latest) or chain.T_base_camera is None:
            return
        (base, T_odom_base), self._initial_pose = self._initial_pose, None
        keyframe, estimator = chain.latest.observation, self._detector.pose_estimator
        if T_odom_base is not None and keyframe.odometry:
            step = compute_relative_transform(T_odom_base, keyframe.odometry.pose)
            base = base.compose_pose(*chain.predict_base_step(step))
        camera = base.compose_pose(chain.T_base_camera)
        recognized = estimator.get_map_pose(keyframe.origin.track)
        if not (recognized and recognized.is_consistent_with(camera)):
            estimator.set_map_pose(keyframe.origin.track, camera)

    def _read_graph(
        self, frame: Frame, result: Result, chain: KeyframeChain
    ) -> tuple[PoseWithCovariance, np.ndarray | None] | TrackingState:
        """Return the base's pose and the odometry's at the same moment, or why there is none."""
        estimator = self._detector.pose_estimator
        assert chain.latest
        keyframe = chain.latest.observation
        self._heading.add_keyframe(keyframe)
        if (camera := estimator.get_map_pose(result.origin.track)) is None:
            return TrackingState.SEARCHING
        if estimator.gate.has_conflict or chain.is_kidnap_suspected:
            return TrackingState.CONTRADICTED
        is_mapping = self._detector.mapping and self._detector.store.writable
        if not is_mapping and compute_pose_sigmas(camera.covariance)[0] > _MAX_SIGMA_M:
            return TrackingState.DRIFTED
        if (T_base_camera := chain.T_base_camera) is None:
            return TrackingState.NO_EXTRINSICS
        camera = self._focal_length.widen_covariance(camera)
        is_given = keyframe.T_base_camera is not None and np.allclose(
            keyframe.T_base_camera, T_base_camera, atol=1e-3
        )
        base = camera.compose_pose(
            invert_transform(T_base_camera), 0.0 if is_given else _ESTIMATED_EXTRINSICS_COVARIANCE
        )
        if frame.odometry is None or keyframe.odometry is None:
            return base, None
        # The map and the odometry agree on which way is up, unless the extrinsics are wrong.
        if not chain.is_calibrated:
            map_up, odometry_up = base.pose[2, :3], keyframe.odometry.pose[2, :3]
            if map_up @ odometry_up < math.cos(_MAX_TILT_RAD):
                return TrackingState.WRONG_EXTRINSICS
            base = base.include_error(np.append(np.zeros(3), np.cross(map_up, odometry_up)))
        if (yaw_error_rad := self._heading.measure_error_rad(T_base_camera)) > _MAX_YAW_ERROR_RAD:
            return TrackingState.WRONG_EXTRINSICS
        base = base.include_error(np.array([0, 0, 0, 0, 0, yaw_error_rad]))
        step = compute_relative_transform(keyframe.odometry.pose, frame.odometry)
        distance_m = math.hypot(*step[:2, 3])
        if result.stage == "unchanged" and distance_m > _get_spin_distance(keyframe.scene_depth_m):
            return TrackingState.WHEELS_SPINNING
        if distance_m > MAX_UNSEEN_DISTANCE_M:
            return TrackingState.UNSEEN
        return base.compose_pose(*chain.predict_base_step(step)), frame.odometry

    def _locate_frame(
        self, frame: Frame, result: Result
    ) -> tuple[PoseWithCovariance, None] | TrackingState:
        """With nothing to measure its motion, each keyframe is located by itself."""
        if not result.keyframe:
            return (
                (self._latest.base, None) if self._latest and self.pose else TrackingState.SEARCHING
            )
        found = self._detector.locate(frame, [result.origin.track])
        if found is None or found.pose is None or found.covariance is None:
            return TrackingState.SEARCHING
        T_base_camera = parse_pose_numbers(self._detector.settings.camera_pose)
        T_base_camera = frame.extrinsics if T_base_camera is None else T_base_camera
        if T_base_camera is None:
            return TrackingState.NO_EXTRINSICS
        return PoseWithCovariance(found.pose, found.covariance).compose_pose(
            invert_transform(T_base_camera)
        ), None

    def _is_elsewhere(self, T_map_base: np.ndarray, T_odom_base: np.ndarray | None) -> bool:
        if (last := self._latest) is None:
            return True
        expected = last.base.pose
        if last.T_map_odom is not None and T_odom_base is not None:
            expected = last.T_map_odom @ T_odom_base
        offset = compute_motion_norms(compute_relative_transform(expected, T_map_base))
        return bool(np.greater(offset, _MIN_RELOCATION).any())


def _get_spin_distance(scene_depth_m: float | None) -> float:
    if scene_depth_m is None:
        return _UNCALIBRATED_SPIN_DISTANCE_M
    return max(_MIN_SPIN_DISTANCE_M, _SPIN_DISTANCE_PER_DEPTH * scene_depth_m)
