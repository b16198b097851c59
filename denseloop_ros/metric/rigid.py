"""Rigid transforms as 4×4 matrices. A twist is x, y, z, then a rotation vector, as in ROS.

Quaternion conversions are implemented here, because SciPy's take a third of a second to import, and
are slow on single rotations.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

Vector = Sequence[float] | np.ndarray

# Maps the optical frame (x right, y down, z forward) to the body frame (x forward, y left, z up).
T_BODY_OPTICAL = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
_IDENTITY = np.eye(4)
# Multiplying by this is many times faster than `np.cross`.
_SKEW_BASIS = np.cross(np.eye(3), np.eye(3)[:, None]).reshape(3, 9)
# Maps a flattened transform to half its rotation's trace, and the axis times the angle's sine.
_COSINE_AND_SINE_AXIS = (
    np.pad(
        np.vstack([np.eye(3).ravel(), _SKEW_BASIS]).reshape(4, 3, 3) / 2, [(0, 0), (0, 1), (0, 1)]
    )
    .reshape(4, 16)
    .T
)


def make_transform(
    translation: Vector = (0, 0, 0), rotation_vector: Vector = (0, 0, 0)
) -> np.ndarray:
    """Build a transform from `translation` (meters) and `rotation_vector` (radians)."""
    transform = _IDENTITY.copy()
    transform[:3, :3] = cv2.Rodrigues(np.array(rotation_vector, float).reshape(3))[0]
    transform[:3, 3] = np.asarray(translation).ravel()
    return transform


def make_transform_from_angles(
    translation: Vector, roll: float, pitch: float, yaw: float
) -> np.ndarray:
    """Rotate by `roll`, `pitch`, then `yaw` (radians) about the fixed x, y, z axes, as in URDF."""
    about_x, about_y, about_z = (
        make_transform(rotation_vector=vector) for vector in np.diag([roll, pitch, yaw])
    )
    return make_transform(translation) @ about_z @ about_y @ about_x


def make_transform_from_quaternion(translation: Vector, xyzw: Vector) -> np.ndarray:
    if not 0 < (norm := math.hypot(*xyzw)) < math.inf:
        raise ValueError(f"the quaternion has length {norm:g}, expected a finite length above 0")
    x, y, z, w = (float(component) / norm for component in xyzw)
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w), translation[0]],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w), translation[1]],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y), translation[2]],
            [0, 0, 0, 1],
        ]
    )


def compute_quaternion(transform: np.ndarray) -> np.ndarray:
    """Return the rotation of `transform`, or of a stack of them, as x, y, z, w with w ≥ 0."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (
        transform[..., :3, :3].reshape(-1, 3, 3).transpose(1, 2, 0)
    )
    # Each row is a multiple of the quaternion. The largest has the smallest rounding error.
    rows = np.array(
        [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
    )
    xyzw = rows[rows.diagonal().argmax(axis=1), :, np.arange(len(xx))]
    xyzw /= np.copysign(np.linalg.norm(xyzw, axis=1), xyzw[:, 3])[:, None]
    return xyzw.reshape(*transform.shape[:-2], 4)


def compute_euler_angles(transform: np.ndarray) -> np.ndarray:
    """Return roll, pitch and yaw in radians: the inverse of `make_transform_from_angles`."""
    (xx, _, _), (yx, _, _), (zx, zy, zz) = transform[:3, :3]
    return np.arctan2([zy, -zx, yx], [zz, math.hypot(zy, zz), xx])


def transform_to_vector(transform: np.ndarray) -> np.ndarray:
    """Return the 6-vector of `transform`, or of a stack: the inverse of `make_transform`."""
    if transform.size == 16:  # Python's floats are ten times faster than NumPy for one transform.
        xx, xy, xz, x, yx, yy, yz, y, zx, zy, zz, z, *_ = transform.ravel().tolist()
        if (cosine := (xx + yy + zz - 1) / 2) > 0:
            a, b, c = zy - yz, xz - zx, yx - xy
            norm = max(math.hypot(a, b, c), 1e-150)
            scale = math.atan2(norm / 2, cosine) / norm
            vector = np.array([x, y, z, scale * a, scale * b, scale * c])
            return vector.reshape(*transform.shape[:-2], 6)
    parts = transform.reshape(*transform.shape[:-2], 16) @ _COSINE_AND_SINE_AXIS
    if (cosines := parts[..., :1] - 0.5).min(initial=1) > 0:
        sines = np.sqrt((parts[..., 1:] ** 2).sum(axis=-1, keepdims=True)) + 1e-150
        rotation_vector = parts[..., 1:] * (np.arctan2(sines, cosines) / sines)
        return np.concatenate([transform[..., :3, 3], rotation_vector], axis=-1)
    xyzw = compute_quaternion(transform)  # The sine is imprecise near half a turn.
    half_angle_sine = np.linalg.norm(xyzw[..., :3], axis=-1, keepdims=True).clip(1e-150)
    rotation_vector = xyzw[..., :3] * (
        2 * np.arctan2(half_angle_sine, xyzw[..., 3:]) / half_angle_sine
    )
    return np.concatenate([transform[..., :3, 3], rotation_vector], axis=-1)


def vector_to_transform(vectors: np.ndarray) -> np.ndarray:
    """Return `make_transform` of each 6-vector in a stack."""
    if vectors.size == 6:
        return make_transform(*vectors.reshape(2, 3)).reshape(*vectors.shape[:-1], 4, 4)
    angles = np.sqrt((vectors[..., 3:] ** 2).sum(axis=-1) + 1e-24)[..., None, None]
    axes = make_skew_matrices(vectors[..., 3:]) / angles
    transforms = np.zeros((*vectors.shape[:-1], 4, 4)) + _IDENTITY
    transforms[..., :3, :3] += np.sin(angles) * axes + (1 - np.cos(angles)) * axes @ axes
    transforms[..., :3, 3] = vectors[..., :3]
    return transforms


def compute_pose_sigmas(covariance: np.ndarray) -> tuple[float, float]:
    """Return the RMS translation (m) and rotation (rad) errors of a twist's 6×6 `covariance`."""
    translation_sigma_m, rotation_sigma_rad = np.sqrt(
        covariance.diagonal().reshape(2, 3).sum(axis=1).clip(0)
    )
    return float(translation_sigma_m), float(rotation_sigma_rad)


def compute_motion_norms(transform: np.ndarray) -> tuple[float, float]:
    """Return the translation distance (m) and rotation angle (rad) of `transform`."""
    (xx, _, _, x), (_, yy, _, y), (_, _, zz, z) = transform[:3].tolist()
    return math.hypot(x, y, z), math.acos(min(1, max(-1, (xx + yy + zz - 1) / 2)))


def compute_step_lengths(poses: np.ndarray) -> np.ndarray:
    """Return the distances in meters between consecutive `poses` (n×4×4)."""
    return np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1)


def is_pose(matrix: np.ndarray) -> bool:
    return bool(
        np.shape(matrix) == (4, 4)
        and (np.abs(matrix) < 1e9).all()
        and abs(cv2.determinant(np.asarray(matrix, float)) - 1) < 0.01
    )


def compute_relative_transform(T_world_a: np.ndarray, T_world_b: np.ndarray) -> np.ndarray:
    """Return T_a_b, the pose of frame b in frame a."""
    if T_world_a.shape == T_world_b.shape == (4, 4) and T_world_a.dtype == T_world_b.dtype == float:
        return cv2.solve(T_world_a, T_world_b)[1]  # It has a fifth of NumPy's overhead.
    return np.linalg.solve(T_world_a, T_world_b)


def transform_points(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ transform[:3, :3].T + transform[:3, 3]


def make_homogeneous(rays: np.ndarray) -> np.ndarray:
    """Append a 1 to each row (x/z, y/z) of `rays`."""
    return np.column_stack([rays, np.ones(len(rays))])


def make_skew_matrices(vectors: np.ndarray) -> np.ndarray:
    """Return, for each v of `vectors`, the matrix that maps u to v × u."""
    return (vectors @ _SKEW_BASIS).reshape(*vectors.shape, 3)


def adjoint(transform: np.ndarray) -> np.ndarray:
    """Return the 6×6 adjoint of `transform` T, such that T · exp(e) = exp(adjoint(T) · e) · T.

    It takes one transform or a stack.
    """
    adjoint_matrix = np.zeros((*transform.shape[:-2], 6, 6))
    adjoint_matrix[..., :3, :3] = adjoint_matrix[..., 3:, 3:] = rotation = transform[..., :3, :3]
    adjoint_matrix[..., :3, 3:] = make_skew_matrices(transform[..., :3, 3]) @ rotation
    return adjoint_matrix


def invert_transform(transform: np.ndarray) -> np.ndarray:
    """Return the inverse of `transform`, or of each in a stack."""
    inverse = transform.copy()
    inverse[..., :3, :3] = rotation = transform[..., :3, :3].swapaxes(-1, -2)
    inverse[..., :3, 3:] = -rotation @ transform[..., :3, 3:]
    return inverse


def propagate_covariance(jacobian: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return J · Σ · Jᵀ, for single matrices or stacks."""
    return np.asarray(jacobian @ covariance @ jacobian.swapaxes(-1, -2))


def invert_with_covariance(
    transform: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverse of `transform`, and `covariance` propagated to it."""
    return invert_transform(transform), propagate_covariance(adjoint(transform), covariance)


def parse_pose_numbers(numbers: Sequence[float]) -> np.ndarray | None:
    """Return the 4×4 pose of x y z roll pitch yaw or of x y z qx qy qz qw, or None if empty."""
    position, rotation = numbers[:3], numbers[3:]
    if len(rotation) == 3:
        return make_transform_from_angles(position, *rotation)
    return make_transform_from_quaternion(position, rotation) if rotation else None
