"""Detects a truncated video file from the sizes that its container declares.

A decoder stops silently at a truncation, and its frame count is unreliable: trimmed videos,
variable frame rates and long audio tracks make it wrong for complete files too.
"""

import struct
from pathlib import Path

_TS_PACKET_BYTES = 188


def is_truncated(path: Path) -> bool:
    """For MP4, MOV, AVI, Matroska, WebM and MPEG-TS. Other containers do not show it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_TS_PACKET_BYTES + 1)
        if start[4:8] == b"ftyp":
            skip_part = _skip_mp4_box
        elif start.startswith(b"RIFF"):
            skip_part = _skip_riff_chunk
        elif start.startswith(b"\x1a\x45\xdf\xa3"):
            skip_part = _skip_ebml_element
        else:
            return start[::_TS_PACKET_BYTES] == b"GG" and size % _TS_PACKET_BYTES > 0
        offset: int | None = 0
        while offset is not None and offset < size:
            file.seek(offset)
            offset = skip_part(offset, file.read(16).ljust(16, b"\0"))
    return offset is not None and offset > size


# Each returns the offset of the next part, or None at unknown data, such as a vendor's trailer.


def _skip_mp4_box(offset: int, header: bytes) -> int | None:
    size, name, long_size = struct.unpack(">I4sQ", header)
    size = long_size if size == 1 else size
    return offset + size if size >= 8 and name.isalnum() and name.islower() else None


def _skip_riff_chunk(offset: int, header: bytes) -> int | None:
    name, size = struct.unpack_from("<4sI", header)
    # The size is filled in when the recording ends.
    return offset + 8 + (size or 2**32) if name == b"RIFF" else None


def _skip_ebml_element(offset: int, header: bytes) -> int | None:
    name_bytes = 9 - header[0].bit_length()  # Leading zeros give the length of a name or a size.
    size_bytes = 9 - header[name_bytes].bit_length()
    if name_bytes > 4 or size_bytes > 8:
        return None
    unknown = 2 ** (7 * size_bytes) - 1
    size = int.from_bytes(header[name_bytes : name_bytes + size_bytes], "big") & unknown
    # A live recording leaves sizes unknown, so descend into the child elements.
    return offset + name_bytes + size_bytes + (0 if size == unknown else size)
