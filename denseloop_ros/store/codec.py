"""Serializes keyframes, for maps and for peers. docs/maps.md describes the format."""

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from denseloop_ros.common.view import HALF_SIZE
from denseloop_ros.frame import Origin
from denseloop_ros.keyframe import (
    DepthRecord,
    Keyframe,
    KeyframeOdometry,
    Keypoints,
    Landmarks,
    Motion,
)
from denseloop_ros.metric.rigid import is_pose

MAX_KEYFRAME_BYTES = 256 * 1024  # Ten times a real keyframe's.
MAX_KEYPOINTS = 1000  # The time and memory of matching are quadratic in this.
DESCRIPTOR_BYTES = 32
MAX_DEPTH_SIDE = 512  # Rows or columns.

Arrays = dict[str, np.ndarray]
Shape = tuple[int | None, ...]  # None is any length.

_KEYPOINT_ARRAYS = "points", "point_codes"
_LANDMARK_ARRAYS = "landmarks_rays", "landmarks_nearness_blur", "landmarks_codes", "landmarks_doubt"


class MalformedKeyframeError(ValueError):
    """The bytes do not encode a valid keyframe."""


def encode_keyframe(keyframe: Keyframe) -> bytes:
    arrays = {"motion": np.array(keyframe.motion[:2], float)}
    if odometry := keyframe.motion.odometry:
        arrays |= {"odometry": odometry.pose, "odometry_run": np.array(odometry[1:], float)}
    if keyframe.cells is not None:
        arrays["cells"] = keyframe.cells
    if keyframe.points:
        arrays.update(zip(_KEYPOINT_ARRAYS, keyframe.points, strict=True))
    if keyframe.landmarks:
        parts = zip(_LANDMARK_ARRAYS, keyframe.landmarks, strict=True)
        arrays |= {name: part for name, part in parts if part is not None}
    if keyframe.thumbnail:
        arrays["thumbnail"] = np.frombuffer(keyframe.thumbnail, np.uint8)
    if depth := keyframe.depth:
        arrays["depth"] = np.frombuffer(depth.content, np.uint8)
        arrays["depth_info"] = np.array([*depth.shape, depth.max_range_m], float)
        if depth.T_base_camera is not None:
            arrays["extrinsics"] = depth.T_base_camera
    # safetensors ignores strides, so each array must be contiguous.
    return safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})


def decode_keyframe(
    origin: Origin, travel: float, hash: np.ndarray, encoded: bytes, cell_shape: Shape | None
) -> Keyframe:
    """Raises `MalformedKeyframeError`. A `cell_shape` makes cells and keypoints mandatory."""
    if len(encoded) > MAX_KEYFRAME_BYTES:
        raise MalformedKeyframeError(
            f"size is {len(encoded)} bytes, expected at most {MAX_KEYFRAME_BYTES}"
        )
    try:
        arrays = safetensors.numpy.load(encoded)
    except (SafetensorError, KeyError, ValueError, TypeError) as error:  # Types that NumPy lacks.
        raise MalformedKeyframeError(f"its arrays cannot be read ({error})") from error
    cells = points = landmarks = None
    if cell_shape or "cells" in arrays:
        cells, points = (
            _get_array(arrays, "cells", "u1", cell_shape or (None,) * 3),
            _decode_keypoints(arrays),
        )
    if arrays.keys() & _LANDMARK_ARRAYS:
        landmarks = _decode_landmarks(arrays)
    thumbnail = (
        bytes(_get_array(arrays, "thumbnail", "u1", (None,))) if "thumbnail" in arrays else b""
    )
    depth = _decode_depth(arrays) if "depth" in arrays else None
    return Keyframe(
        origin, travel, hash, _decode_motion(arrays), cells, points, landmarks, thumbnail, depth
    )


def _decode_keypoints(arrays: Arrays) -> Keypoints:
    positions = _get_array(arrays, "points", "u1", (None, 2))
    if len(positions) > MAX_KEYPOINTS:
        raise MalformedKeyframeError(
            f"keypoint count is {len(positions)}, expected at most {MAX_KEYPOINTS}"
        )
    if (outside := positions[(positions >= HALF_SIZE).any(axis=1)]).size:
        raise MalformedKeyframeError(f"a keypoint is at {outside[0]}, outside the {HALF_SIZE} grid")
    return Keypoints(
        positions, _get_array(arrays, "point_codes", "u1", (len(positions), DESCRIPTOR_BYTES))
    )


def _decode_landmarks(arrays: Arrays) -> Landmarks:
    rays = _get_array(arrays, "landmarks_rays", "i2", (None, 2))
    inverse_depth_and_bearing_sigma = _get_array(
        arrays, "landmarks_nearness_blur", "f2", rays.shape
    )
    if not 0 < len(rays) <= MAX_KEYPOINTS:
        raise MalformedKeyframeError(
            f"landmark count is {len(rays)}, expected 1 to {MAX_KEYPOINTS}"
        )
    if (minimum := inverse_depth_and_bearing_sigma.min()) <= 0:
        raise MalformedKeyframeError(
            f"a landmark's inverse depth or bearing sigma is {minimum}, expected above 0"
        )
    descriptors = _get_array(arrays, "landmarks_codes", "u1", (len(rays), DESCRIPTOR_BYTES))
    inverse_depth_sigma = None
    if "landmarks_doubt" in arrays:
        inverse_depth_sigma = _get_array(arrays, "landmarks_doubt", "f2", (len(rays),))
    return Landmarks(rays, inverse_depth_and_bearing_sigma, descriptors, inverse_depth_sigma)


def _decode_depth(arrays: Arrays) -> DepthRecord:
    rows, columns, max_range_m = _get_array(arrays, "depth_info", "f8", (3,)).tolist()
    if not (1 <= rows <= MAX_DEPTH_SIDE and 1 <= columns <= MAX_DEPTH_SIDE and max_range_m > 0):
        raise MalformedKeyframeError(
            f"depth has {rows:g}×{columns:g} samples and a range of {max_range_m:g} m, "
            f"expected 1 to {MAX_DEPTH_SIDE} a side and a range above 0"
        )
    return DepthRecord(
        bytes(_get_array(arrays, "depth", "u1", (None,))),
        (int(rows), int(columns)),
        max_range_m,
        _get_pose(arrays, "extrinsics") if "extrinsics" in arrays else None,
    )


def _decode_motion(arrays: Arrays) -> Motion:
    view_discontinuities, stationary_since_travel = (
        _get_array(arrays, "motion", "f8", (2,)).tolist() if "motion" in arrays else (0, 0)
    )
    if "odometry" not in arrays:
        return Motion(int(view_discontinuities), stationary_since_travel)
    pose = _get_pose(arrays, "odometry")
    discontinuity_count, path_length_m, typical_step_m = _get_array(
        arrays, "odometry_run", "f8", (3,)
    ).tolist()
    return Motion(
        int(view_discontinuities),
        stationary_since_travel,
        KeyframeOdometry(pose, int(discontinuity_count), path_length_m, typical_step_m),
    )


def _get_pose(arrays: Arrays, name: str) -> np.ndarray:
    if not is_pose(pose := _get_array(arrays, name, "f8", (4, 4))):
        raise MalformedKeyframeError(f"array {name!r} is not a rigid transform")
    return pose


def _get_array(arrays: Arrays, name: str, dtype: str, shape: Shape) -> np.ndarray:
    array = arrays.get(name)
    if array is None:
        raise MalformedKeyframeError(f"array {name!r} is missing")
    has_shape = array.ndim == len(shape) and all(
        expected in (None, length) for expected, length in zip(shape, array.shape, strict=True)
    )
    if array.dtype != dtype or not has_shape:
        raise MalformedKeyframeError(
            f"array {name!r} is {array.dtype} {array.shape}, expected {np.dtype(dtype)} {shape}"
        )
    if dtype[0] == "f" and not np.isfinite(array).all():
        raise MalformedKeyframeError(f"array {name!r} has non-finite values")
    return array
