"""Reduces a frame's depth image or stereo pair to the `DepthRecord` of its keyframe."""

import math
from dataclasses import replace

import numpy as np

from denseloop_ros.errors import BadFrame
from denseloop_ros.frame import Frame
from denseloop_ros.keyframe import DepthRecord, Keyframe
from denseloop_ros.mapping.stereo import compute_stereo_depth
from denseloop_ros.metric.camera_model import InvalidGeometryError
from denseloop_ros.metric.landmarks import get_checked_depth, has_depth_sensor, prepare_stereo_pair
from denseloop_ros.metric.rigid import is_pose
from denseloop_ros.store.codec import MAX_DEPTH_SIDE, encode_keyframe
from denseloop_ros.store.depth_codec import MAX_DEPTH_M, MIN_DEPTH_M, compress_depth

MAX_GROWTH_FRACTION = 0.2  # Of the keyframe's encoded size without the record.
_SAMPLE_COUNTS = 80 * 60, 56 * 42, 40 * 30, 28 * 21, 16 * 12  # The first that fits is stored.
# A sample is the third nearest of 3×3 pixels, which keeps a thin pole and drops a stray pixel.
_BLOCK_SIDE, _BLOCK_RANK = 3, 2
_DEPTH_SENSOR_RANGE_M = 5.0


def attach_depth_record(
    keyframe: Keyframe, frame: Frame, T_base_camera: np.ndarray | None
) -> Keyframe:
    """Return `keyframe` with the depth of its `frame`, or unchanged if that has no valid depth."""
    if not (frame.calibration and has_depth_sensor(frame)):
        return keyframe
    try:
        depth_m, max_range_m = _measure_depth(frame)
    except (InvalidGeometryError, BadFrame):  # `extract_landmarks` reports the cause.
        return keyframe
    if T_base_camera is not None:  # The decoder rejects a keyframe with any other matrix.
        T_base_camera = np.array(T_base_camera, float) if is_pose(T_base_camera) else None
    max_size_bytes = (1 + MAX_GROWTH_FRACTION) * len(encode_keyframe(keyframe))
    for sample_count in _SAMPLE_COUNTS:
        samples_m = _downsample_depth(depth_m, sample_count)
        shape = len(samples_m), samples_m.shape[1]
        record = DepthRecord(compress_depth(samples_m), shape, max_range_m, T_base_camera)
        if len(encode_keyframe(extended := replace(keyframe, depth=record))) <= max_size_bytes:
            return extended
    return keyframe


def _measure_depth(frame: Frame) -> tuple[np.ndarray, float]:
    """Return a depth image of `frame`, 0 or NaN where unknown, and its range, both in meters."""
    if frame.depth is not None:
        return get_checked_depth(frame), _DEPTH_SENSOR_RANGE_M
    depth_m, max_range_m = compute_stereo_depth(*prepare_stereo_pair(frame))
    return depth_m, min(max_range_m, MAX_DEPTH_M / 2)


def _downsample_depth(depth_m: np.ndarray, sample_count: int) -> np.ndarray:
    """Return about `sample_count` samples of `depth_m`, infinite where unknown."""
    scale = math.sqrt(sample_count / depth_m.size)
    rows, columns = (min(max(round(scale * side), 1), MAX_DEPTH_SIDE) for side in depth_m.shape)
    row_indices, column_indices = (
        ((np.arange(_BLOCK_SIDE * count) + 0.5) * side / (_BLOCK_SIDE * count)).astype(int)
        for count, side in zip((rows, columns), depth_m.shape, strict=True)
    )
    pixels_m = depth_m[row_indices][:, column_indices].astype(np.float32)
    pixels_m[~(pixels_m >= MIN_DEPTH_M)] = np.inf
    blocks_m = pixels_m.reshape(rows, _BLOCK_SIDE, columns, _BLOCK_SIDE).swapaxes(1, 2)
    return np.sort(blocks_m.reshape(rows, columns, -1))[..., _BLOCK_RANK]
