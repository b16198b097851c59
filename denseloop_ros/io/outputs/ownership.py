"""Marks the images that denseloop writes, and decides which existing files it may replace."""

import struct
import zlib
from pathlib import Path

OWNER_MARK = "Written by denseloop"

_SCANNED_BYTES = 65_536  # At each end of a file: PNG and SVG have metadata first, and PDF last.
_TEXT_PROBE_BYTES = 4096
# A file in one of these formats may contain no NUL byte, as an occupancy grid often does.
_TEXT_LIKE_IMAGE_SUFFIXES = (".svg", ".pdf", ".eps", ".ps", ".pgm", ".ppm", ".pbm", ".pnm")
# A calibration, a settings file, a lidar map or a scan may be text with one of these suffixes.
_MARKED_TEXT_SUFFIXES = (".yaml", ".yml", ".ply")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER_BYTES = 33  # The signature and the IHDR chunk.

# Earlier versions wrote PNG files without the mark. Sizes are width and height in pixels.
_LEGACY_TOP_VIEW_SIZE = 1000, 800
_LEGACY_SCALE_BAR_PIXEL = 765, 70  # Row and column of its left end, which is dark gray.
_LEGACY_MATPLOTLIB_SIZES = (
    (800, 459),
    (800, 460),
    (832, 624),
)  # The demo's figure, and `eval --plot`.


def mark_png(png: bytes) -> bytes:
    """Return the encoded image `png` with `OWNER_MARK` in a text chunk."""
    text = b"Software\0" + OWNER_MARK.encode()
    chunk = struct.pack(">I", len(text)) + b"tEXt" + text
    checksum = struct.pack(">I", zlib.crc32(chunk[4:]))
    return png[:_PNG_HEADER_BYTES] + chunk + checksum + png[_PNG_HEADER_BYTES:]


def is_replaceable(path: Path) -> bool:
    """Whether the regular file `path` is empty, is plain text, or was written by denseloop."""
    with path.open("rb") as file:
        head = file.read(_SCANNED_BYTES)
        file.seek(max(path.stat().st_size - _SCANNED_BYTES, 0))
        tail = file.read()
    is_binary = b"\0" in head[:_TEXT_PROBE_BYTES]
    needs_mark = path.suffix.lower() in (*_TEXT_LIKE_IMAGE_SUFFIXES, *_MARKED_TEXT_SUFFIXES)
    if not head or not (is_binary or needs_mark):
        return True
    return OWNER_MARK.encode() in head + tail or _is_legacy_png(path, head)


def is_exported_model(path: Path) -> bool:
    """Whether the regular file `path` is empty, or has the form that `denseloop export` writes."""
    import onnx

    try:
        model = onnx.load_model_from_string(content := path.read_bytes())
    except Exception:  # Protobuf raises its own class for a file that is not a model.
        return False
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    return not content or (model.producer_name == "pytorch" and names == ["image", "features"])


def _is_legacy_png(path: Path, head: bytes) -> bool:
    if not head.startswith(_PNG_SIGNATURE) or len(head) < _PNG_HEADER_BYTES:
        return False
    size = struct.unpack(">II", head[16:24])
    if size != _LEGACY_TOP_VIEW_SIZE:
        return size in _LEGACY_MATPLOTLIB_SIZES and b"Software\0Matplotlib" in head

    import cv2
    import numpy as np

    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    if image is None:
        return False
    return bool((image[-1] == 255).all() and (image[_LEGACY_SCALE_BAR_PIXEL] == 50).all())
