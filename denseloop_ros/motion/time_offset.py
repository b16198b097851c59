"""Estimates the offset between the odometry's clock and a camera's."""

import numpy as np

from denseloop_ros.metric.rigid import invert_transform, transform_to_vector
from denseloop_ros.motion.odometry_buffer import OdometryBuffer

MAX_TIME_OFFSET_S = 6.0
_COARSE_STEP_S, _FINE_STEP_S = 0.1, 0.01
_MAX_SAMPLE_COUNT = 20_000
# An offset must reduce the cost to this fraction, and by this much, to be believed.
_MAX_COST_RATIO, _MIN_COST_GAIN = 0.6, 12.0
_MIN_SIGMAS = np.array([0.01, 0.004])  # Meters and radians.
_RELATIVE_SIGMA = 0.1


def estimate_time_offset(
    stamps_ns: np.ndarray, magnitudes: np.ndarray, has_scale: bool, buffer: OdometryBuffer
) -> float:
    """Return the seconds by which the odometry's stamps exceed the camera's, or 0 if none show.

    Each row of `stamps_ns` has the start and end of a camera's step, and `magnitudes` its distance
    and angle. Those do not depend on the extrinsics, and each is matched up to a scale factor.
    """
    sample_stamps_ns, poses = buffer.get_samples()
    first = np.searchsorted(sample_stamps_ns, stamps_ns.min() - int(MAX_TIME_OFFSET_S * 1e9))
    rows = np.arange(first, len(poses), (len(poses) - first) // _MAX_SAMPLE_COUNT + 1)
    if len(rows) < 2:
        return 0.0
    times_s, poses = (sample_stamps_ns[rows] - stamps_ns.min()) / 1e9, poses[rows]
    turns = transform_to_vector(invert_transform(poses[:-1]) @ poses[1:])[:, 3:]
    # Over a short step, the sum of the small rotations is close to their product.
    series = np.hstack([poses[:, :3, 3], np.vstack([np.zeros(3), turns.cumsum(axis=0)])])
    step_times_s = (stamps_ns - stamps_ns.min()) / 1e9
    sigmas = _MIN_SIGMAS + _RELATIVE_SIGMA * magnitudes

    def compute_costs(offsets_s: np.ndarray) -> np.ndarray:
        shifted_s = step_times_s + offsets_s[:, None, None]
        ends = np.stack([np.interp(shifted_s, times_s, column) for column in series.T], axis=-1)
        odometry = np.linalg.norm(
            (ends[:, :, 1] - ends[:, :, 0]).reshape(*ends.shape[:2], 2, 3), axis=3
        )
        scales = (magnitudes.sum(axis=0) / (odometry.sum(axis=1, keepdims=True) + 1e-9)).clip(
            0.3, 3
        )
        costs = np.log1p(((scales * odometry - magnitudes) / sigmas) ** 2)[
            ..., int(not has_scale) :
        ]
        # A step that the odometry does not cover counts as a typical one.
        is_covered = ((shifted_s >= times_s[0]) & (shifted_s <= times_s[-1])).all(axis=2)
        means = (costs.sum(axis=2) * is_covered).sum(axis=1) / is_covered.sum(axis=1).clip(1)
        return np.where(is_covered.mean(axis=1) > 0.5, means * len(magnitudes), np.inf)

    coarse_s = np.arange(-MAX_TIME_OFFSET_S, MAX_TIME_OFFSET_S + 1e-6, _COARSE_STEP_S)
    fine_s = coarse_s[compute_costs(coarse_s).argmin()] + _FINE_STEP_S * np.arange(-10, 11)
    zero_cost, *costs = compute_costs(np.append(0, fine_s))
    if min(costs) > min(_MAX_COST_RATIO * zero_cost, zero_cost - _MIN_COST_GAIN):
        return 0.0
    return round(float(fine_s[np.argmin(costs)]), 2)
