"""Decodes image files into arrays."""

import io
import stat
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from denseloop_ros.common.pixels import MAX_PIXELS, check_image_size
from denseloop_ros.errors import BadFrame

# Radiance, PAM, PFM, OpenEXR and TIFF: OpenCV reads kinds of these that Pillow cannot identify.
_OPENCV_ONLY_MAGIC = (b"#?R", b"P7", b"PF", b"v/1\x01", b"II*\0", b"MM\0*")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1")
_JPEG_END = b"\xff\xd9"
_DECODER_BYTES_PER_PIXEL = 9  # A progressive JPEG needs 2 more bytes per sample.
OUT_OF_MEMORY = "out_of_memory"
MAX_BYTES = 700_000_000  # The largest image allowed, with four channels of 16 bits, is less.


def read_image_file(path: Path) -> np.ndarray:
    """Read `path` and decode it with `decode_image_file`."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadFrame("unreadable", "it is not a regular file")
        if status.st_size > MAX_BYTES:
            raise BadFrame("too_large", f"the file is over the limit of {MAX_BYTES // 10**6} MB")
        data = path.read_bytes()
    except (OSError, ValueError) as error:  # An index file can name an invalid path.
        raise BadFrame("unreadable", getattr(error, "strerror", None) or str(error)) from None
    return decode_image_file(data)


def decode_image_file(data: bytes) -> np.ndarray:
    """Return grey or BGR, upright, at the file's own bit depth, or raise `BadFrame`."""
    width, height = _read_validated_size(data)
    try:
        flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        image = None
    if image is not None:
        return image
    try:  # The decoders do not say why they failed.
        np.empty((height, width, _DECODER_BYTES_PER_PIXEL), np.uint8)
    except MemoryError:
        raise make_out_of_memory_error(f"an image of {width}×{height}") from None
    raise BadFrame("damaged", "the image is damaged or cut off")


def make_out_of_memory_error(subject: str) -> BadFrame:
    return BadFrame(OUT_OF_MEMORY, f"there is not enough memory left for {subject}")


def _read_validated_size(data: bytes) -> tuple[int, int]:
    """Return the header's width and height, after checking the size and the JPEG end marker.

    OpenCV allocates any size that a header claims, and fills a truncated JPEG with grey.
    """
    stream = io.BytesIO(data)
    try:
        header = Image.open(stream)
    except Image.DecompressionBombError:
        raise BadFrame(
            "too_large", f"the image is over the limit of {MAX_PIXELS // 10**6} million pixels"
        ) from None
    except Exception:  # Pillow's parsers raise many kinds on damaged bytes.
        if data.startswith(_OPENCV_ONLY_MAGIC):
            return 0, 0
        if data[4:12] in _HEIF_BRANDS:
            raise BadFrame("encoding", "the image is HEIC: convert it to JPEG") from None
        problem = "is damaged or of no known format" if data else "is empty"
        raise BadFrame("damaged", f"the image {problem}") from None
    check_image_size(*header.size)
    if header.format in ("JPEG", "MPO") and data.find(_JPEG_END, _find_jpeg_scan(data)) < 0:
        raise BadFrame("truncated", "the JPEG is cut off")
    return header.size


def _find_jpeg_scan(data: bytes) -> int:
    """Return the offset after the header segments, whose thumbnail has its own end marker."""
    offset = 2
    while data[offset : offset + 1] == b"\xff" and data[offset + 1 : offset + 2] not in (
        b"\xda",
        b"\xff",
    ):
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4], "big")
    return offset
