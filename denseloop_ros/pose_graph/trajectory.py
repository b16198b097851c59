"""Turns the optimized poses of keyframes into a pose for each odometry sample."""

from typing import NamedTuple

import numpy as np

from denseloop_ros.io.text.trajectory import METERS_PER_RADIAN
from denseloop_ros.metric.rigid import invert_transform, transform_to_vector, vector_to_transform
from denseloop_ros.motion.odometry_buffer import OdometryBuffer


class Trajectory(NamedTuple):
    stamps_ns: np.ndarray
    poses: np.ndarray  # N×4×4.


def interpolate_trajectory(
    keyframes: Trajectory, buffer: OdometryBuffer, stamps_ns: np.ndarray
) -> np.ndarray:
    """Return the base's corrected pose at `stamps_ns`, which must be those of odometry samples.

    `keyframes` has the base's optimized poses, on the odometry's clock. Between two of them, the
    path has the odometry's shape, and its error is spread in proportion to the motion.
    """
    odometry = buffer.interpolate_poses(stamps_ns)
    at_keyframes = buffer.interpolate_poses(keyframes.stamps_ns)
    is_usable = np.isfinite(at_keyframes[:, 0, 0])
    is_usable &= (
        keyframes.stamps_ns > np.maximum.accumulate(np.append(-1, keyframes.stamps_ns))[:-1]
    )
    if not is_usable.any():
        return odometry
    keyframe_stamps_ns = keyframes.stamps_ns[is_usable]
    corrections = keyframes.poses[is_usable] @ invert_transform(at_keyframes[is_usable])
    after = np.searchsorted(keyframe_stamps_ns, stamps_ns)
    before, after = (after - 1).clip(0), after.clip(max=len(corrections) - 1)

    steps = transform_to_vector(invert_transform(odometry[:-1]) @ odometry[1:])
    lengths = np.linalg.norm(steps.reshape(-1, 2, 3), axis=2) @ (1, METERS_PER_RADIAN) + 1e-9
    progress = np.append(0, lengths.cumsum())
    at_ends = np.interp(keyframe_stamps_ns - stamps_ns[0], stamps_ns - stamps_ns[0], progress)
    fractions = (progress - at_ends[before]) / (at_ends[after] - at_ends[before]).clip(1e-12)
    forward, backward = corrections[before] @ odometry, corrections[after] @ odometry
    errors = transform_to_vector(invert_transform(forward) @ backward)
    return np.asarray(forward @ vector_to_transform(errors * fractions.clip(0, 1)[:, None]))
