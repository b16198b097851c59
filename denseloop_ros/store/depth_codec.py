"""Quantizes and compresses the depth image of a `DepthRecord`.

Each sample is one byte: 0 if the depth is unknown, and otherwise its logarithm, in steps of 1.9%.
The content is the zlib stream of each row's difference from the row above, modulo 256.
"""

import math
import zlib

import numpy as np

from denseloop_ros.keyframe import DepthRecord
from denseloop_ros.store.codec import MalformedKeyframeError

MIN_DEPTH_M, MAX_DEPTH_M = 0.2, 25.0  # Of the codes 1 and 255.
_LOG_STEP = math.log(MAX_DEPTH_M / MIN_DEPTH_M) / 254
_DEPTH_BY_CODE_M = np.append(np.nan, MIN_DEPTH_M * np.exp(_LOG_STEP * np.arange(255)))


def compress_depth(depth_m: np.ndarray) -> bytes:
    """Encode the image `depth_m`. A depth below `MIN_DEPTH_M` or not finite becomes unknown."""
    is_known = np.isfinite(depth_m) & (depth_m >= MIN_DEPTH_M)
    steps = np.log(np.where(is_known, depth_m, 1).clip(max=MAX_DEPTH_M) / MIN_DEPTH_M) / _LOG_STEP
    codes = ((steps.round() + 1) * is_known).astype(np.uint8)
    # On noisy rows, run lengths compress as well as the default strategy, and much faster.
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    differences = np.diff(codes, axis=0, prepend=np.uint8(0))
    return compressor.compress(differences.tobytes()) + compressor.flush()


def decompress_depth(record: DepthRecord) -> np.ndarray:
    """Return the depth of `record` in meters, NaN if unknown. Raises `MalformedKeyframeError`."""
    sample_count, decompressor = math.prod(record.shape), zlib.decompressobj()
    try:
        differences = decompressor.decompress(record.content, sample_count + 1)
    except zlib.error as error:
        raise MalformedKeyframeError(f"its depth cannot be decompressed ({error})") from error
    if len(differences) != sample_count or not decompressor.eof:
        raise MalformedKeyframeError(f"its depth is not a complete image of shape {record.shape}")
    codes = np.frombuffer(differences, np.uint8).reshape(record.shape).cumsum(0, dtype=np.uint8)
    return _DEPTH_BY_CODE_M[codes]
