"""Unpacks image_transport's `/zstd`, which despite its name mostly holds gzip."""

import struct
import sys
import zlib
from types import SimpleNamespace
from typing import Any

from denseloop_ros.common.pixels import check_image_size
from denseloop_ros.errors import BadFrame
from denseloop_ros.io.images.files import MAX_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_HEADER = struct.Struct("<IIBII")  # Height, width, byte order, step, and the encoding's length.
_MAX_BYTES_PER_PIXEL = 16


def get_packed_encoding(message: Any) -> str:
    head = bytes(message.data[: _HEADER.size + 80]).ljust(_HEADER.size, b"\0")
    return head[_HEADER.size :][: _HEADER.unpack_from(head)[4]].decode(errors="replace")


def unpack_image(message: Any) -> Any:
    """Return an object with the fields of the uncompressed `Image`. Raises `BadFrame`."""
    data = bytes(message.data)
    if len(data) <= _HEADER.size:
        raise BadFrame("damaged", "the zstd image is empty")
    height, width, is_bigendian, step, encoding_length = _HEADER.unpack_from(data)
    check_image_size(width, height)
    body = data[_HEADER.size + encoding_length :]
    decompressor: Any = (
        zstd.ZstdDecompressor() if body[:4] == ZSTD_MAGIC else zlib.decompressobj(32 + 15)
    )
    try:
        pixels = decompressor.decompress(
            body, min(width * height * _MAX_BYTES_PER_PIXEL, MAX_BYTES)
        )
    except (zlib.error, zstd.ZstdError):
        raise BadFrame("damaged", "the zstd image is damaged") from None
    encoding = get_packed_encoding(message)
    return SimpleNamespace(
        height=height,
        width=width,
        is_bigendian=is_bigendian,
        step=step,
        encoding=encoding,
        data=pixels,
    )
