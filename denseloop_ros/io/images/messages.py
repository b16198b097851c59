"""Decodes `sensor_msgs/Image` and `CompressedImage`, from rclpy or from a bag, into arrays."""

import struct
from typing import Any, NamedTuple

import cv2
import numpy as np

from denseloop_ros.common.pixels import check_image_size, convert_to_8bit
from denseloop_ros.errors import BadFrame
from denseloop_ros.io.images import zstd_transport
from denseloop_ros.io.images.files import decode_image_file
from denseloop_ros.io.images.rvl import decode_rvl
from denseloop_ros.io.video.decoder import DecodedVideoFrame


class _PixelLayout(NamedTuple):
    dtype: str
    channels: int
    to_bgr: int | None = None


# OpenCV names a Bayer pattern from its second row and column, ROS from the first.
_BAYER = {
    "rggb": cv2.COLOR_BayerBG2BGR,
    "bggr": cv2.COLOR_BayerRG2BGR,
    "gbrg": cv2.COLOR_BayerGR2BGR,
    "grbg": cv2.COLOR_BayerGB2BGR,
}
_COLOR_CONVERSIONS = {
    "mono": (1, None),
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    **{f"bayer_{order}": (1, code) for order, code in _BAYER.items()},
}
_PLANAR_LAYOUTS = {
    "nv12": _PixelLayout("u1", 1, cv2.COLOR_YUV2BGR_NV12),
    "nv21": _PixelLayout("u1", 1, cv2.COLOR_YUV2BGR_NV21),
}
_CAMERA_LAYOUTS = {
    **{f"{name}8": _PixelLayout("u1", *rest) for name, rest in _COLOR_CONVERSIONS.items()},
    **{f"{name}16": _PixelLayout("u2", *rest) for name, rest in _COLOR_CONVERSIONS.items()},
    **{f"8uc{channels}": _PixelLayout("u1", channels) for channels in (1, 3, 4)},
    **{f"16uc{channels}": _PixelLayout("u2", channels) for channels in (1, 3, 4)},
    **dict.fromkeys(("yuv422", "uyvy"), _PixelLayout("u1", 2, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), _PixelLayout("u1", 2, cv2.COLOR_YUV2BGR_YUY2)),
    **_PLANAR_LAYOUTS,
    "32fc3": _PixelLayout("f4", 3),
}
_DEPTH_LAYOUTS = {
    "16uc1": _PixelLayout("u2", 1),
    "mono16": _PixelLayout("u2", 1),
    "32fc1": _PixelLayout("f4", 1),
}
_COMPRESSED_DEPTH_HEADER = struct.Struct("<iff")


def get_source_encoding(message: Any) -> str:
    """Return the lower-case encoding that the image had before compression, or "" if unknown."""
    if isinstance(message, DecodedVideoFrame):
        return ""
    label = _get_format_label(message)
    if _is_zstd(message):
        return zstd_transport.get_packed_encoding(message).strip().lower()
    return "16uc1" if label.startswith("compresseddepth") else label.partition(";")[0].strip()


def decode_image(message: Any, infrared: bool = False) -> np.ndarray:
    """Return a camera's image as 8-bit grey or BGR, or raise `BadFrame`.

    With `infrared`, `16UC1` is taken for grey.
    """
    if isinstance(message, DecodedVideoFrame):
        return _convert_video_frame(message)
    message = zstd_transport.unpack_image(message) if _is_zstd(message) else message
    label, source = _get_format_label(message), get_source_encoding(message)
    if source == "32fc1" or (not infrared and (source == "16uc1" or "compresseddepth" in label)):
        raise BadFrame("depth", f"{label.upper()!r} is depth, not a camera's image")
    if "compresseddepth" in label:
        return convert_to_8bit(_decompress_depth(label, bytes(message.data)))
    if _is_compressed(message):
        image = decode_image_file(bytes(message.data))
        to_bgr = _select_bgr_conversion(label, image)
    elif label == "nv24":
        image, to_bgr = _unpack_nv24(message), cv2.COLOR_YUV2BGR
    elif label in _CAMERA_LAYOUTS:
        image, to_bgr = (
            _unpack_pixels(message, _CAMERA_LAYOUTS[label]),
            _CAMERA_LAYOUTS[label].to_bgr,
        )
    else:
        raise BadFrame("encoding", f"the encoding {message.encoding[:40]!r} is not supported")
    try:
        return convert_to_8bit(image if to_bgr is None else cv2.cvtColor(image, to_bgr))
    except cv2.error:
        raise BadFrame("encoding", f"the image's size or type does not fit {label!r}") from None


def decode_depth(message: Any) -> np.ndarray:
    """Return depth as float32 metres, 0 where it is unknown, or raise `BadFrame`."""
    if isinstance(message, DecodedVideoFrame):
        raise BadFrame("encoding", "video holds no 16-bit or float depth")
    message = zstd_transport.unpack_image(message) if _is_zstd(message) else message
    label = _get_format_label(message)
    if _is_compressed(message):
        depth = _decompress_depth(label, bytes(message.data))
    elif label in _DEPTH_LAYOUTS:
        depth = _unpack_pixels(message, _DEPTH_LAYOUTS[label])
    else:
        raise BadFrame("encoding", f"depth must be 16UC1 or 32FC1, not {message.encoding[:40]!r}")
    if depth.ndim != 2 or depth.dtype not in (np.uint16, np.float32):
        raise BadFrame("encoding", f"{label!r} holds no 16-bit or float depth")
    if depth.dtype == np.uint16:
        return depth * np.float32(0.001)
    return np.where(np.isfinite(depth) & (depth > 0), depth, np.float32(0))


def _convert_video_frame(video_frame: DecodedVideoFrame) -> np.ndarray:
    if video_frame.frame is None:
        raise BadFrame("video", video_frame.problem)
    check_image_size(video_frame.frame.width, video_frame.frame.height)
    return convert_to_8bit(video_frame.frame.to_ndarray(format="bgr24", threads=1))


def _is_zstd(message: Any) -> bool:
    return _is_compressed(message) and _get_format_label(message).endswith("zstd")


def _is_compressed(message: Any) -> bool:
    return not hasattr(message, "encoding")


def _get_format_label(message: Any) -> str:
    return (message.format if _is_compressed(message) else message.encoding)[:80].strip().lower()


def _select_bgr_conversion(label: str, image: np.ndarray) -> int | None:
    """image_transport's labels read 'rgb8; jpeg compressed bgr8': the source, then the stored."""
    source = label.partition(";")[0]
    if image.ndim == 2:
        return (
            _CAMERA_LAYOUTS[source].to_bgr
            if source.startswith("bayer") and source in _CAMERA_LAYOUTS
            else None
        )
    return cv2.COLOR_RGB2BGR if "compressed rgb" in label else None


def _decompress_depth(label: str, data: bytes) -> np.ndarray:
    if "compresseddepth" not in label:
        return decode_image_file(data)
    body = data[_COMPRESSED_DEPTH_HEADER.size :]
    if label.endswith("rvl"):
        depth = decode_rvl(body[8:], *struct.unpack("<II", body[:8].ljust(8, b"\0")))
    else:
        depth = decode_image_file(body)
    if not label.startswith("32fc1"):
        return depth
    _, scale, offset = _COMPRESSED_DEPTH_HEADER.unpack_from(data)  # It holds inverse depth.
    with np.errstate(all="ignore"):
        return np.where(depth > 0, scale / (depth.astype(np.float32) - offset), np.float32(0))


def _unpack_pixels(message: Any, layout: _PixelLayout) -> np.ndarray:
    """Return the message's pixels without row padding, in native byte order."""
    width, height, step = int(message.width), int(message.height), int(message.step)
    check_image_size(width, height)
    if layout.channels == 2 or layout in _PLANAR_LAYOUTS.values():
        if width % 2 or (layout.channels == 1 and height % 2):
            raise BadFrame("encoding", f"{message.encoding} cannot be {width}×{height}: it is odd")
        height += height // 2 if layout.channels == 1 else 0  # The colour plane's rows.
    dtype = np.dtype(layout.dtype)
    row_bytes = width * layout.channels * dtype.itemsize
    data = np.frombuffer(message.data, np.uint8)
    if data.size == row_bytes * height and (step < row_bytes or step * message.height == data.size):
        step = row_bytes  # Some drivers leave it unset, or count the colour plane in it.
    description = f"{message.width}×{message.height} {message.encoding} with a step of {step}"
    if step >= row_bytes and data.size < step * height:
        raise BadFrame(
            "truncated", f"{description} needs {step * height} bytes, but has {data.size}"
        )
    if step < row_bytes or data.size >= 2 * step * height:
        raise BadFrame(
            "encoding", f"{description} does not fit {data.size} bytes: is the label wrong?"
        )
    rows = data[: step * height].reshape(height, step)
    if step > row_bytes and step % width == 0 and _is_image_content(rows[:, row_bytes:]):
        raise BadFrame(
            "encoding", f"{description} has {step // width} bytes a pixel: a wrong label"
        )
    pixels = np.ascontiguousarray(rows[:, :row_bytes])
    pixels = pixels.view(dtype.newbyteorder(">" if message.is_bigendian else "<"))
    shape = (height, width) if layout.channels == 1 else (height, width, layout.channels)
    return pixels.astype(dtype, copy=False).view(dtype).reshape(shape)


def _unpack_nv24(message: Any) -> np.ndarray:
    """Unpack a Y plane, followed by an interleaved UV plane at full resolution."""
    width, height = int(message.width), int(message.height)
    check_image_size(width, height)
    data = np.frombuffer(message.data, np.uint8)
    step, rest = divmod(data.size, 3 * height)
    if rest or step < width or message.step not in (0, step, 3 * step):
        description = f"{width}×{height} nv24 with a step of {message.step}"
        raise BadFrame(
            "encoding", f"{description} does not fit {data.size} bytes: is the label wrong?"
        )
    luma = data[: step * height].reshape(height, step)
    chroma = data[step * height :].reshape(height, step, 2)
    return cv2.merge([luma, chroma[..., 0], chroma[..., 1]])[:, :width]


def _is_image_content(padding: np.ndarray) -> bool:
    """Whether adjacent rows of `padding` correlate. Real padding is constant or noise."""
    columns = padding[:, :: max(1, padding.shape[1] // 64) | 1].astype(np.int16)
    adjacent_difference = np.abs(columns[1:] - columns[:-1]).mean()
    distant_difference = np.abs(columns - np.roll(columns, len(columns) // 2, axis=0)).mean()
    return bool(adjacent_difference < 0.6 * distant_difference)
