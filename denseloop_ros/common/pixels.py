"""Converts any image array to 8-bit gray or BGR."""

import math

import numpy as np

from denseloop_ros.errors import BadFrame

MIN_SIDE = 16
MAX_SIDE = 16_384
MAX_PIXELS = 80_000_000  # 8K video has 35 million.
# The most that a narrow band is amplified. More would turn a blank view's noise into detail.
_MAX_GAIN = 16


def check_image_size(width: int, height: int) -> None:
    """Raise `BadFrame` for a size outside the limits. Call it before allocating memory."""
    if min(width, height) < MIN_SIDE:
        raise BadFrame("too_small", f"the image is {width}×{height}, under {MIN_SIDE} on a side")
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise BadFrame(
            "too_large",
            f"the image is {width}×{height}, over the limit of {MAX_SIDE} on a side "
            f"or {MAX_PIXELS // 10**6} million pixels",
        )


def convert_to_8bit(image: np.ndarray) -> np.ndarray:
    """Return `image` as contiguous uint8, H×W or H×W×3, or raise `BadFrame`."""
    if not isinstance(image, np.ndarray):
        raise BadFrame("format", f"the image is a {type(image).__name__}, not a NumPy array")
    channels = image.shape[2] if image.ndim == 3 else 1
    if image.ndim not in (2, 3) or not 1 <= channels <= 4 or image.dtype.kind not in "buif":
        raise BadFrame(
            "format", f"an array of {image.dtype} {image.shape} is no H×W or H×W×channels image"
        )
    check_image_size(image.shape[1], image.shape[0])
    if image.ndim == 3 and channels != 3:
        image = _remove_alpha(image)
    return np.ascontiguousarray(image if image.dtype == np.uint8 else _rescale_to_8bit(image))


def _remove_alpha(image: np.ndarray) -> np.ndarray:
    if image.shape[2] < 3:
        return image[:, :, 0]
    if image.dtype != np.uint8:
        return image[:, :, :3]
    import cv2  # Many times faster than copying a slice.

    return cv2.cvtColor(image, cv2.COLOR_BGRA2BGR)


def _rescale_to_8bit(image: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        levels = image.astype(np.float32)
        black, white = _estimate_value_range(levels, is_float=image.dtype.kind in "bf")
        levels -= black
        levels *= 255 / (white - black)
    np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)  # These also turn NaN into 0.
    return np.rint(levels, out=levels).astype(np.uint8)


def _estimate_value_range(levels: np.ndarray, is_float: bool) -> tuple[float, float]:
    """The values of black and white, which the dtype does not determine."""
    stride = max(1, math.isqrt(levels.size // 20_000))
    sample = levels[::stride, ::stride]
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return 0, 255
    low, high = map(float, np.percentile(sample, (0.1, 99.9)))  # Dead and hot pixels lie outside.
    if is_float and low >= -1 and high <= 1.001:
        return (-1 if low < -0.1 else 0), 1
    if not is_float and _is_noise(levels, stride):
        return 0, 2**16 - 1  # A covered lens. Amplified, its fixed pattern would match itself.
    if low >= 0 and high <= 255.5:
        return 0, 255
    if 0 <= low < high / 2:  # A camera with 10, 12, 14 or 16 bits.
        return 0, 2 ** math.ceil(math.log2(high + 1)) - 1
    # A thermal camera's narrow band, far above zero.
    span = max(high - low, 255, abs(high) / _MAX_GAIN)
    return (low + high - span) / 2, (low + high + span) / 2


def _is_noise(levels: np.ndarray, stride: int) -> bool:
    """Whether a pixel is no more similar to the one below it than to a distant one."""
    rows, below = levels[:-1:stride, ::stride], levels[1::stride, ::stride]
    far = np.roll(rows, len(rows) // 2, axis=0)
    return bool(np.abs(rows - below).mean() > 0.95 * np.abs(rows - far).mean())
