"""Inverse depths of corners that one camera observed from two poses with a known baseline.

The images give the translation direction and the rotation. The odometry gives the baseline and the
rotation angle, which do not depend on the camera's orientation on the base.
"""

from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.metric.ransac import make_ransac_parameters
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    make_homogeneous,
    make_skew_matrices,
    make_transform,
)

_MIN_MATCHES = 20
_REFINE_ITERATIONS = 5
_MATCH_SIGMA_FACTOR = 0.6  # The combined noise of a match's two rays, in bearing sigmas.
_MAX_INLIER_SIGMAS = 2.5
# The sigma of the odometry's angle in radians: constant, per radian and per meter.
_ANGLE_SIGMA_COEFFICIENTS = np.array([0.002, 0.02, 0.005])
# Beyond this, the images and the odometry measured different motions.
_MAX_ANGLE_ERROR_SIGMAS = 10.0


class TriangulatedDepths(NamedTuple):
    inverse_depth: np.ndarray  # 1/m for each match, in the current view. NaN for an outlier.
    inverse_depth_sigma: np.ndarray  # 1/m.


def triangulate_inverse_depths(
    rays: np.ndarray,
    reference_rays: np.ndarray,
    bearing_sigma_rad: np.ndarray,
    baseline_m: float,
    rotation_rad: float,
) -> TriangulatedDepths | None:
    """Triangulate matched rows (x/z, y/z) of `rays` and `reference_rays`.

    `baseline_m` and `rotation_rad` are the odometry's motion between the views. Returns None unless
    enough matches are inliers of one motion with that angle.
    """
    if len(rays) < _MIN_MATCHES:
        return None
    motion = _estimate_motion_ransac(rays, reference_rays, bearing_sigma_rad, rotation_rad)
    if motion is None:
        return None
    rays, reference_rays = make_homogeneous(rays), make_homogeneous(reference_rays)
    match_sigma = _MATCH_SIGMA_FACTOR * bearing_sigma_rad
    angle_sigma_rad = _ANGLE_SIGMA_COEFFICIENTS @ (1, rotation_rad, baseline_m)
    for _ in range(_REFINE_ITERATIONS):
        motion, residuals = _refine_motion(
            motion, rays, reference_rays, match_sigma, rotation_rad, angle_sigma_rad
        )
    if (
        abs(compute_motion_norms(motion)[1] - rotation_rad)
        > _MAX_ANGLE_ERROR_SIGMAS * angle_sigma_rad
    ):
        return None

    epipolar_normals = reference_rays @ make_skew_matrices(motion[:3, 3] * baseline_m)
    normal_lengths = np.linalg.norm(epipolar_normals, axis=1).clip(1e-9)
    parallax = _compute_cross_products(reference_rays, rays @ motion[:3, :3].T)
    inverse_depth = -(epipolar_normals * parallax).sum(axis=1) / normal_lengths**2
    sigma, is_inlier = match_sigma / normal_lengths, abs(residuals) < _MAX_INLIER_SIGMAS
    # The essential matrix leaves the sign of the translation ambiguous.
    inverse_depth *= np.sign(np.sign(inverse_depth[is_inlier]).sum())
    is_inlier &= inverse_depth > -_MAX_INLIER_SIGMAS * sigma
    return (
        TriangulatedDepths(np.where(is_inlier, inverse_depth, np.nan), sigma)
        if is_inlier.sum() >= _MIN_MATCHES
        else None
    )


def _estimate_motion_ransac(
    rays: np.ndarray, reference_rays: np.ndarray, bearing_sigma_rad: np.ndarray, rotation_rad: float
) -> np.ndarray | None:
    """Return T_reference_current with a unit translation of arbitrary sign, or None."""
    camera_matrix, distortion = np.eye(3), np.zeros(4)
    parameters = make_ransac_parameters(bearing_sigma_rad)
    essential, _ = cv2.findEssentialMat(
        rays, reference_rays, camera_matrix, camera_matrix, distortion, distortion, parameters
    )
    if essential is None or not np.isfinite(essential).all():
        return None
    *rotations, direction = cv2.decomposeEssentialMat(essential[:3])
    motions = [make_transform(direction, cv2.Rodrigues(rotation)[0]) for rotation in rotations]
    return min(motions, key=lambda motion: abs(compute_motion_norms(motion)[1] - rotation_rad))


def _refine_motion(
    motion: np.ndarray,
    rays: np.ndarray,
    reference_rays: np.ndarray,
    match_sigma: np.ndarray,
    rotation_rad: float,
    angle_sigma_rad: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `motion` after one Gauss-Newton step, and the whitened Sampson errors before it."""
    rotation, direction = motion[:3, :3], motion[:3, 3]
    rotated_rays = rays @ rotation.T
    direction_skew = make_skew_matrices(direction)
    epipolar_lines, reverse_lines = rotated_rays @ direction_skew.T, reference_rays @ direction_skew
    gradient_norms = np.sqrt(
        np.hstack([epipolar_lines[:, :2], reverse_lines @ rotation[:, :2]]) ** 2 @ np.ones(4)
    )
    residual_sigma = match_sigma * gradient_norms.clip(1e-9) / 2**0.5
    residuals = np.einsum("ni,ni->n", reference_rays, epipolar_lines) / residual_sigma
    tangent_basis = np.linalg.svd(direction[None])[2][1:]
    jacobian = np.hstack(
        [
            _compute_cross_products(rotated_rays, reverse_lines),
            _compute_cross_products(rotated_rays, reference_rays) @ tangent_basis.T,
        ]
    )
    jacobian /= residual_sigma[:, None]
    weighted_jacobian = jacobian.T / (1 + residuals**2) ** 2
    information = weighted_jacobian @ jacobian + 1e-6 * np.eye(5)
    gradient = weighted_jacobian @ residuals

    # Images alone confuse rotation with lateral translation, so the odometry's angle is a prior.
    rotation_vector = cv2.Rodrigues(rotation)[0].ravel()
    angle = np.linalg.norm(rotation_vector) + 1e-9
    axis_projector = np.outer(rotation_vector, rotation_vector) / angle**2
    excess = 1 - rotation_rad / angle
    information[:3, :3] += (
        axis_projector + max(excess, 0) * (np.eye(3) - axis_projector)
    ) / angle_sigma_rad**2
    gradient[:3] += excess * rotation_vector / angle_sigma_rad**2

    step = -np.linalg.solve(information, gradient)
    direction = direction + step[3:] @ tangent_basis
    refined_motion = make_transform(rotation_vector=step[:3]) @ motion
    refined_motion[:3, 3] = direction / np.linalg.norm(direction)
    return refined_motion, residuals


def _compute_cross_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("nij,nj->ni", make_skew_matrices(first), second)
