"""RVL, the lossless code for 16-bit depth (Wilson, "Fast Lossless Depth Image Compression").

The stream repeats: a count of empty pixels, a count of filled ones, and for each filled one its
difference from the last. Every number takes three bits from each of as many nibbles as it needs.
"""

import numpy as np

from denseloop_ros.common.pixels import MAX_PIXELS
from denseloop_ros.errors import BadFrame


def decode_rvl(data: bytes, width: int, height: int) -> np.ndarray:
    if not 0 < width * height <= MAX_PIXELS:
        raise BadFrame("damaged", f"the RVL depth image claims a size of {width}×{height}")
    numbers = _decode_varints(data)
    # `count_indices` locates each pair of run lengths in `numbers`.
    count_indices, pixel_count, index = [], 0, 0
    view = numbers.data  # Much faster than the array for single items.
    while pixel_count < width * height and index + 2 <= len(view):
        count_indices.append(index)
        pixel_count += view[index] + view[index + 1]
        index += 2 + view[index + 1]
    if pixel_count != width * height or index > len(view):
        raise BadFrame("damaged", "the RVL depth image is damaged or cut off")

    run_length_indices = np.add.outer(count_indices, (0, 1)).ravel()
    filled = np.repeat(np.tile([False, True], len(count_indices)), numbers[run_length_indices])
    zigzag = np.delete(numbers[:index], run_length_indices)
    depth = np.zeros(width * height, np.uint16)
    depth[filled] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1))
    return depth.reshape(height, width)


def _decode_varints(data: bytes) -> np.ndarray:
    """Decode nibbles from the top of each little-endian word. Bit 3 is the continuation flag."""
    octets = np.frombuffer(data, "<u4", len(data) // 4).byteswap().view(np.uint8)
    nibbles = np.column_stack([octets >> 4, octets & 15]).ravel()
    last = np.flatnonzero(nibbles < 8)
    numbers = nibbles[last].astype(np.int32)
    lengths = np.diff(last, prepend=-1)
    longer = np.flatnonzero(lengths > 1)
    for nibble_offset in range(1, 10):  # Ten nibbles hold the largest count of pixels.
        numbers[longer] = numbers[longer] << 3 | nibbles[last[longer] - nibble_offset] & 7
        longer = longer[lengths[longer] > nibble_offset + 1]
    return numbers
