"""Detects a calibration whose focal length does not fit the map."""

from collections import deque

import numpy as np

from denseloop_ros.frame import Frame
from denseloop_ros.keyframe import Landmarks
from denseloop_ros.localization.local_map import LocalMap
from denseloop_ros.metric.absolute_pose import FocalLengthError
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.result import Result

# A smaller error only widens the covariance. The errors of triangulated depths also look like one.
_MAX_FOCAL_ERROR, _MAX_MONOCULAR_FOCAL_ERROR = 0.08, 0.14
_WINDOW_MEASUREMENTS = 7
_MEASUREMENT_INTERVAL = 10  # In loops, once the window is full.


def is_focal_length_wrong(error: FocalLengthError, reference: Landmarks) -> bool:
    """Whether `error`, as measured against `reference`, is too large to give a pose."""
    has_sensor_depth = reference.inverse_depth_sigma is None
    tolerance = _MAX_FOCAL_ERROR if has_sensor_depth else _MAX_MONOCULAR_FOCAL_ERROR
    return abs(error.log_ratio) > max(2.5 * error.sigma, tolerance)


class FocalLengthMonitor:
    """Measures one camera's focal length on its loops with earlier sessions."""

    def __init__(self) -> None:
        self.is_wrong = False
        self._errors: deque[FocalLengthError] = deque(maxlen=_WINDOW_MEASUREMENTS)
        self._pose_error = np.zeros(6)  # That the measured error causes, in the optical frame.
        self._loop_count = 0
        self._matrix: np.ndarray | None = None

    def add_result(self, frame: Frame, result: Result) -> None:
        if frame.calibration is None or result.keyframe is None:
            return
        if self._matrix is None or not np.array_equal(self._matrix, frame.calibration.matrix):
            self._matrix, self.is_wrong = frame.calibration.matrix, False
            self._errors.clear()
            self._pose_error = np.zeros(6)
        for loop, query, match in result.confirmed[-1:]:
            is_same_session = loop.match.track.session == loop.query.track.session
            if is_same_session or not (query.landmarks and match.landmarks):
                continue
            self._loop_count += 1
            is_full = len(self._errors) == _WINDOW_MEASUREMENTS
            if not is_full or self._loop_count % _MEASUREMENT_INTERVAL == 0:
                self._measure_error(query.landmarks, match.landmarks)

    def widen_covariance(self, camera: PoseWithCovariance) -> PoseWithCovariance:
        """Allow for an error that is too small for `is_wrong`."""
        return camera.include_error(self._pose_error)

    def _measure_error(self, query: Landmarks, match: Landmarks) -> None:
        local_map = LocalMap(query, [(np.eye(4), match)])
        if (hypothesis := next(local_map.generate_hypotheses(1), None)) is None:
            return
        fit = local_map.search_focal_lengths(hypothesis).fit
        self._errors.append(fit.focal_length_error)
        error = FocalLengthError(*np.median(self._errors, axis=0))
        self.is_wrong = is_focal_length_wrong(error, match)
        self._pose_error = error.log_ratio * fit.motion_per_log_focal
