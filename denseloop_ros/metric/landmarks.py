"""Landmarks: corners with an inverse depth, compact enough to store with every keyframe."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.common.pixels import convert_to_8bit
from denseloop_ros.common.view import HALF_SIZE, resize_image
from denseloop_ros.errors import BadFrame
from denseloop_ros.frame import Calibration, Frame
from denseloop_ros.keyframe import Keypoints, Landmarks
from denseloop_ros.metric.camera_model import (
    InvalidGeometryError,
    check_aspect_ratio,
    scale_intrinsics,
    unproject_pixels,
)
from denseloop_ros.metric.corners import SCALES, find_corners, rank_within_regions, refine_corners
from denseloop_ros.metric.depth import match_stereo_inverse_depth, sample_inverse_depth

MAX_LANDMARKS = 225  # 40 bytes each.
MIN_LANDMARKS = 15
_WORKING_PIXEL_COUNT = 320 * 240
_RAY_QUANTIZATION = 1e-4
_MIN_INVERSE_DEPTH, _DEFAULT_INVERSE_DEPTH, _MAX_INVERSE_DEPTH = 1e-3, 0.3, 100.0
UNKNOWN_INVERSE_DEPTH_SIGMA = 2.0  # 1/m. Marks an inverse depth that was not measured.
# A corner of unknown depth needs this multiple of the response to displace one of known depth.
_KNOWN_DEPTH_WEIGHT = 4.0


class Bearings(NamedTuple):
    """The corners of one image, without depth."""

    image_points: np.ndarray  # x and y from 0 to 1, so independent of the image size.
    rays: np.ndarray  # x/z and y/z in the optical frame.
    bearing_sigma_rad: np.ndarray  # The angle of one pixel at the corner's scale.
    responses: np.ndarray
    descriptors: np.ndarray


def has_depth_sensor(frame: Frame) -> bool:
    return frame.depth is not None or frame.right is not None


def extract_landmarks(frame: Frame, keypoints: Keypoints | None = None) -> Landmarks | None:
    """Return the landmarks of `frame`, or None without a calibration and depth or stereo.

    `keypoints` is as in `extract_bearings`.
    """
    if not has_depth_sensor(frame) or (bearings := extract_bearings(frame, keypoints)) is None:
        return None
    try:
        return select_landmarks(bearings, _measure_inverse_depth(frame, bearings.image_points))
    except (InvalidGeometryError, BadFrame) as error:
        _warn_once(f"Loops will have no pose: {error}.")
        return None


def extract_bearings(
    frame: Frame, keypoints: Keypoints | None = None, scales: Sequence[float] = SCALES
) -> Bearings | None:
    """Return the corners of `frame`, or None with too few or without a valid calibration.

    `keypoints`, from the trained network, are refined and used as the corners. Without them,
    corners are detected at each of `scales`.
    """
    if frame.calibration is None:
        return None
    try:
        calibration = _get_scaled_calibration(frame)
    except InvalidGeometryError as error:
        _warn_once(f"Loops will have no pose: {error}.")
        return None
    gray = _make_gray_image(frame.image, _WORKING_PIXEL_COUNT)
    if keypoints is None:
        corners = find_corners(gray, scales)
    else:
        corners = refine_corners(
            gray, (keypoints.positions + 0.5) / HALF_SIZE, keypoints.descriptors
        )
    if len(corners.pixels) < MIN_LANDMARKS:
        return None
    image_points = (corners.pixels + 0.5) / gray.shape[::-1]
    rays = unproject_pixels(
        image_points * (calibration.width, calibration.height) - 0.5, calibration
    )
    bearing_sigma_rad = (
        corners.scales * calibration.width / gray.shape[1] / calibration.matrix[0, 0]
    )
    is_valid = np.isfinite(rays[:, 0])
    arrays = image_points, rays, bearing_sigma_rad, corners.responses, corners.descriptors
    return (
        Bearings(*(array[is_valid] for array in arrays))
        if is_valid.sum() >= MIN_LANDMARKS
        else None
    )


def select_landmarks(
    bearings: Bearings, inverse_depth: np.ndarray, inverse_depth_sigma: np.ndarray | None = None
) -> Landmarks | None:
    """Select and quantize the strongest of `bearings`, spread over the image. None if too few.

    `inverse_depth` and `inverse_depth_sigma` are per corner, in 1/m. If the sigma is given, corners
    with a NaN inverse depth are eligible too, as bearing-only landmarks.
    """
    is_known, responses = inverse_depth > _MIN_INVERSE_DEPTH, bearings.responses
    eligible = np.flatnonzero(is_known)
    if inverse_depth_sigma is not None:
        median_inverse_depth = (
            np.median(inverse_depth[is_known]) if is_known.any() else _DEFAULT_INVERSE_DEPTH
        )
        inverse_depth = np.where(is_known, inverse_depth, median_inverse_depth)
        inverse_depth_sigma = np.where(is_known, inverse_depth_sigma, UNKNOWN_INVERSE_DEPTH_SIGMA)
        eligible = np.arange(len(is_known))
        responses = responses * np.where(is_known, _KNOWN_DEPTH_WEIGHT, 1)
    selected = eligible[
        _order_by_region(bearings.image_points[eligible], responses[eligible])[:MAX_LANDMARKS]
    ]
    if len(selected) < MIN_LANDMARKS:
        return None
    return Landmarks(
        (bearings.rays[selected] / _RAY_QUANTIZATION).round().astype(np.int16),
        np.stack([inverse_depth.clip(0, _MAX_INVERSE_DEPTH), bearings.bearing_sigma_rad], 1)[
            selected
        ].astype(np.float16),
        bearings.descriptors[selected],
        None
        if inverse_depth_sigma is None
        else inverse_depth_sigma[selected].clip(0, UNKNOWN_INVERSE_DEPTH_SIGMA).astype(np.float16),
    )


def unpack_landmarks(landmarks: Landmarks) -> np.ndarray:
    """Return rows of x/z, y/z, 1/z (1/m), the bearing sigma (rad) and the sigma of 1/z (1/m)."""
    inverse_depth_sigma = (
        np.zeros(len(landmarks.rays))
        if landmarks.inverse_depth_sigma is None
        else landmarks.inverse_depth_sigma
    )
    return np.column_stack(
        [
            landmarks.rays * _RAY_QUANTIZATION,
            landmarks.inverse_depth_and_bearing_sigma,
            inverse_depth_sigma,
        ]
    )


def _get_scaled_calibration(frame: Frame) -> Calibration:
    assert frame.calibration
    return scale_intrinsics(frame.calibration, frame.image.shape[1], frame.image.shape[0])


def _measure_inverse_depth(frame: Frame, image_points: np.ndarray) -> np.ndarray:
    if frame.depth is not None:
        return sample_inverse_depth(get_checked_depth(frame), image_points)
    left, right, disparity_at_1m_px = prepare_stereo_pair(frame)
    return match_stereo_inverse_depth(left, right, image_points, disparity_at_1m_px)


def get_checked_depth(frame: Frame) -> np.ndarray:
    """Return the H×W depth of a calibrated `frame`. Raises `InvalidGeometryError`."""
    assert frame.depth is not None
    calibration, depth = _get_scaled_calibration(frame), frame.depth.squeeze()
    if depth.ndim != 2 or depth.dtype.kind != "f" or min(depth.shape) < 3:
        raise InvalidGeometryError(
            f"depth has dtype {depth.dtype} and shape {depth.shape}, "
            "expected a float image in meters of at least 3×3 pixels"
        )
    check_aspect_ratio("depth", depth.shape[::-1], (calibration.width, calibration.height))
    return depth


def prepare_stereo_pair(frame: Frame) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the gray left and right images of a calibrated `frame`, and their disparity at 1 m.

    Raises `InvalidGeometryError` or `BadFrame`.
    """
    assert frame.right is not None
    calibration = _get_scaled_calibration(frame)
    right = convert_to_8bit(frame.right)
    if right.shape[:2] != frame.image.shape[:2]:
        raise InvalidGeometryError(
            f"the left and right images differ in size: left is {frame.image.shape[1]}×"
            f"{frame.image.shape[0]}, right is {right.shape[1]}×{right.shape[0]}"
        )
    if not 0 < calibration.baseline < np.inf or any(calibration.distortion):
        raise InvalidGeometryError(
            f"the calibration has baseline {calibration.baseline:g} m and distortion "
            f"{[float(value) for value in calibration.distortion]}, "
            "expected a rectified stereo pair with a baseline above 0"
        )
    left, right = (
        _make_gray_image(image, 4 * _WORKING_PIXEL_COUNT) for image in (frame.image, right)
    )
    focal_length_px = calibration.matrix[0, 0] * left.shape[1] / calibration.width
    return left, right, focal_length_px * calibration.baseline


def _make_gray_image(image: np.ndarray, max_pixel_count: int) -> np.ndarray:
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.ndim == 3 else image
    scale = min(1, (max_pixel_count / gray.size) ** 0.5)
    return resize_image(
        gray, (max(round(scale * gray.shape[1]), 1), max(round(scale * len(gray)), 1))
    )


def _order_by_region(image_points: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Return indices that take the strongest remaining corner of each image region in turn."""
    by_response = np.argsort(-responses, kind="stable")
    return by_response[
        np.argsort(rank_within_regions(image_points[by_response], (6, 5)), kind="stable")
    ]


@lru_cache(maxsize=32)
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
