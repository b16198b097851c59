"""Estimates the odometry's biases, its time offset and the extrinsics from the camera's motion."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from denseloop_ros.metric.rigid import (
    T_BODY_OPTICAL,
    compute_euler_angles,
    compute_motion_norms,
    compute_relative_transform,
    invert_transform,
    make_transform,
    transform_to_vector,
)
from denseloop_ros.motion.noise import (
    BIAS_SIGMAS,
    OdometryCalibration,
    OdometryNoise,
    correct_steps,
    predict_camera_steps,
)
from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.motion.steps import StepMeasurement, get_odometry_steps
from denseloop_ros.motion.time_offset import estimate_time_offset

MIN_STEP_COUNT = 6
_MAX_STEP_COUNT = 240
_MIN_PATH_LENGTH_M = 0.5  # For the extrinsics to show.
_ITERATION_COUNT = 6
# Weak priors of the fit: the three biases, then the camera's position and orientation.
_PRIOR_SIGMAS = np.array([0.5, 0.5, 0.02, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5])
# The camera's own biases, from the errors of its depth scale and focal length.
_CAMERA_BIAS_SIGMAS = np.array([0.008, 0.008, 0.0003])
_TYPICAL_BIAS_SIGMAS = np.array([0.03, 0.05, 0.003])
_MAX_EXTRINSICS_COST_RATIO, _MIN_EXTRINSICS_COST_GAIN = 0.6, 15.0
_VARIANCE_MARGIN, _VARIANCE_FACTOR_RANGE = 2.0, (0.15, 25.0)
_MIN_NOISE_STEP_COUNT = 30
# The smallest deviations that are reported.
_REPORTED_BIAS, _REPORTED_TIME_OFFSET_S, _REPORTED_EXTRINSICS = 0.1, 0.1, (0.3, 0.15)


class _Comparison(NamedTuple):
    """The steps that both the odometry and the camera measured."""

    odometry: np.ndarray  # 6-vectors of the base.
    visual: np.ndarray  # 4×4, of the camera.
    whitening: np.ndarray  # 6×6.

    def compute_residuals(self, bias: np.ndarray, T_base_camera: np.ndarray) -> np.ndarray:
        base_steps = correct_steps(self.odometry, bias)
        errors = invert_transform(base_steps @ T_base_camera) @ T_base_camera @ self.visual
        return np.asarray(self.whitening @ transform_to_vector(errors)[..., None])[..., 0]


class _Fit(NamedTuple):
    bias: np.ndarray
    bias_sigmas: np.ndarray
    T_base_camera: np.ndarray
    residuals: np.ndarray

    @property
    def cost(self) -> float:
        """A Cauchy loss, because a slip spoils some steps."""
        return float(3 * np.log1p((self.residuals**2).sum(axis=1) / 3).sum())


def calibrate_odometry(
    steps: Sequence[StepMeasurement],
    given_extrinsics: np.ndarray | None,
    noise: OdometryNoise,
    buffer: OdometryBuffer,
) -> OdometryCalibration | None:
    """Return the calibration that `steps` show, or None if too few have both measurements.

    `given_extrinsics` (T_base_camera) are kept unless others fit clearly better.
    """
    steps = [step for step in steps if step.visual.pose and step.odometry is not None]
    steps = steps[:: -(len(steps) // _MAX_STEP_COUNT + 1)]
    if len(steps) < MIN_STEP_COUNT:
        return None
    poses = [step.visual.pose for step in steps if step.visual.pose]
    visual = np.array([pose.transform for pose in poses])
    has_scale = all(step.visual.has_scale for step in steps)
    magnitudes = np.linalg.norm(transform_to_vector(visual).reshape(-1, 2, 3), axis=2)
    stamps_ns = np.array([step.stamps_ns for step in steps])
    has_clock = np.median(stamps_ns[:, 1] - stamps_ns[:, 0]) > 0
    offset_s = estimate_time_offset(stamps_ns, magnitudes, has_scale, buffer) if has_clock else 0.0

    odometry = get_odometry_steps(steps, offset_s, buffer)
    if (is_known := np.isfinite(odometry[:, 0, 0])).sum() < MIN_STEP_COUNT:
        return None
    is_known &= np.array([step.is_visual_valid(offset_s) for step in steps], bool)
    odometry, visual = odometry[is_known], visual[is_known]
    has_moved = magnitudes[is_known, 0].sum() > _MIN_PATH_LENGTH_M
    if len(odometry) < MIN_STEP_COUNT:  # The offset has spoiled the others.
        extrinsics = T_BODY_OPTICAL if given_extrinsics is None else given_extrinsics
        return OdometryCalibration(extrinsics, given_extrinsics is not None, time_offset_s=offset_s)
    if given_extrinsics is None and not has_moved:
        return None
    guess = _align_motion_axes(transform_to_vector(odometry), transform_to_vector(visual))
    covariances = np.array([pose.covariance for pose in poses])[is_known]
    covariances += predict_camera_steps(odometry, OdometryCalibration(guess), noise).covariances
    whitening = np.linalg.inv(np.linalg.cholesky(covariances))
    comparison = _Comparison(transform_to_vector(odometry), visual, whitening)

    fit = _fit_parameters(comparison, guess, has_scale, fits_extrinsics=True)
    if given_extrinsics is not None:
        given_fit = _fit_parameters(comparison, given_extrinsics, has_scale, fits_extrinsics=False)
        max_cost = given_fit.cost - _MIN_EXTRINSICS_COST_GAIN
        if fit.cost > min(_MAX_EXTRINSICS_COST_RATIO * given_fit.cost, max_cost):
            fit = given_fit
        else:  # Motion on level ground does not show the height.
            fit.T_base_camera[2, 3] = abs(given_extrinsics[2, 3])
    return replace(_summarize_fit(fit), time_offset_s=offset_s)


def _align_motion_axes(odometry: np.ndarray, visual: np.ndarray) -> np.ndarray:
    """Return the T_base_camera, a pure rotation, that best aligns the two sets of 6-vectors."""
    # A turn moves a camera off the base's axis sideways, so it says little about the direction.
    straightness = 1 / (1 + (np.linalg.norm(odometry[:, 3:], axis=1) / 0.05) ** 2)
    correlation = (odometry[:, :3] * straightness[:, None]).T @ visual[:, :3]
    correlation += odometry[:, 3:].T @ visual[:, 3:] + 1e-4 * T_BODY_OPTICAL[:3, :3]
    left, _, right = np.linalg.svd(correlation)
    left[:, 2] *= np.linalg.det(left @ right)
    T_base_camera = np.eye(4)
    T_base_camera[:3, :3] = left @ right
    return T_base_camera


def _fit_parameters(
    comparison: _Comparison, T_base_camera: np.ndarray, has_scale: bool, fits_extrinsics: bool
) -> _Fit:
    """Run iteratively reweighted Gauss-Newton on the biases, and optionally the extrinsics."""
    free = np.arange(int(not has_scale), 9 if fits_extrinsics else 3)
    parameters, prior_information = np.zeros(9), np.diag(_PRIOR_SIGMAS[free] ** -2)

    def get_extrinsics(values: np.ndarray) -> np.ndarray:
        return np.asarray(T_base_camera @ make_transform(values[3:6], values[6:]))

    def compute_residuals(values: np.ndarray) -> np.ndarray:
        return comparison.compute_residuals(values[:3], get_extrinsics(values))

    residuals = compute_residuals(parameters)
    for iteration in range(_ITERATION_COUNT):
        if iteration % 3 == 0:  # The problem is almost linear.
            moved = [compute_residuals(parameters + 1e-4 * np.eye(9)[index]) for index in free]
            jacobian = np.stack(moved - residuals, axis=2) / 1e-4
        # The scale of the loss shrinks, so that a large bias is not taken for outliers at first.
        weights = 1 / (1 + (residuals**2).sum(axis=1) / max(3, 300 / 4**iteration))
        weighted = (jacobian * weights[:, None, None]).reshape(-1, len(free))
        information = weighted.T @ jacobian.reshape(-1, len(free)) + prior_information
        gradient = weighted.T @ residuals.ravel() + prior_information @ parameters[free]
        parameters[free] -= np.linalg.solve(information, gradient)
        residuals = compute_residuals(parameters)
    sigmas = _PRIOR_SIGMAS.copy()
    sigmas[free] = np.sqrt(np.linalg.inv(information).diagonal())
    return _Fit(parameters[:3], sigmas[:3], get_extrinsics(parameters), residuals)


def _summarize_fit(fit: _Fit) -> OdometryCalibration:
    factors = np.ones(2)
    if len(fit.residuals) >= _MIN_NOISE_STEP_COUNT:
        squares = (fit.residuals**2).reshape(-1, 2, 3).mean(axis=2)
        mean_squares = np.minimum(squares, 6 * np.median(squares, axis=0)).mean(axis=0)
        factors = (_VARIANCE_MARGIN * mean_squares).clip(*_VARIANCE_FACTOR_RANGE)
    # A camera whose steps are noisy also has the larger biases.
    scales = factors[[0, 1, 1]]
    variances = scales * fit.bias_sigmas**2 + (scales * 2).clip(1) * _CAMERA_BIAS_SIGMAS**2
    # An estimate is shrunk towards 0, unless it is plainly not that of typical odometry.
    prior_variances = np.where(variances < BIAS_SIGMAS**2, _TYPICAL_BIAS_SIGMAS, BIAS_SIGMAS) ** 2
    is_typical = fit.bias**2 < 9 * (variances + prior_variances)
    gains = np.where(is_typical, prior_variances / (prior_variances + variances), 1)
    return OdometryCalibration(
        fit.T_base_camera, True, gains * fit.bias, np.diag(gains * variances), 0.0, factors
    )


def describe_deviations(
    calibration: OdometryCalibration, given_extrinsics: np.ndarray | None
) -> Iterator[str]:
    """Yield a sentence for each estimate that is far from its nominal value."""
    for name, bias in zip(("distances", "turns"), calibration.bias[:2], strict=True):
        if abs(bias) > _REPORTED_BIAS:
            yield (
                f"The odometry's {name} are {1 / (1 + bias):.2f} times those that the camera "
                "measures, and are corrected by that scale"
            )
    if abs(offset_s := calibration.time_offset_s) > _REPORTED_TIME_OFFSET_S:
        direction = "later" if offset_s > 0 else "earlier"
        yield (
            f"The odometry's stamps are {abs(offset_s):.2f} s {direction} than the images' stamps "
            "for the same motion. Synchronize the two clocks"
        )
    estimate = calibration.T_base_camera
    if given_extrinsics is None or _are_extrinsics_close(given_extrinsics, estimate):
        return
    causes = {
        "are those of the camera's body frame (x forward), not its optical frame (z forward)": (
            given_extrinsics @ T_BODY_OPTICAL
        ),
        "are the base's pose in the camera's frame, not the reverse": invert_transform(
            given_extrinsics
        ),
    }
    matching = (
        cause
        for cause, intended in causes.items()
        if compute_motion_norms(compute_relative_transform(intended, estimate))[1] < 0.3
    )
    values = " ".join(
        f"{value:.2f}" for value in (*estimate[:3, 3], *compute_euler_angles(estimate))
    )
    yield (
        f"The camera's extrinsics (camera_pose or TF) {next(matching, 'are wrong')}. Its motion "
        f"shows {values}, which is used instead"
    )


def _are_extrinsics_close(first: np.ndarray, second: np.ndarray) -> bool:
    difference = compute_motion_norms(compute_relative_transform(first, second))
    return bool(np.less(difference, _REPORTED_EXTRINSICS).all())
