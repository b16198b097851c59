"""Reads ROS 1 and MCAP files sequentially, for when their trailing index was never written.

Each reader yields the complete messages before the truncation, and may then raise
`DamagedBagError`.
"""

import bz2
import io
import struct
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from lz4.frame import LZ4FrameDecompressor
from rosbags.rosbag1 import ReaderError
from rosbags.rosbag1.reader import Header, RecordType
from rosbags.typesys.msg import normalize_msgtype

from denseloop_ros.io.bags.records import DamagedBagError, Record, translate_parser_errors
from denseloop_ros.io.images.files import MAX_BYTES
from denseloop_ros.io.images.zstd_transport import zstd

_DECOMPRESSORS: dict[str, Any] = {
    "bz2": bz2.BZ2Decompressor,
    "lz4": LZ4FrameDecompressor,
    "zstd": zstd.ZstdDecompressor,
}
_MCAP_SCHEMA, _MCAP_CHANNEL, _MCAP_MESSAGE, _MCAP_CHUNK = 3, 4, 5, 6


@lru_cache(maxsize=1024)
def normalize_type_name(name: str, encoding: str) -> str:
    """Return an MCAP schema `name` as ROS 2 spells it. `encoding` may also be JSON or Protobuf."""
    if encoding not in ("cdr", "ros1"):
        return f"{name} as {encoding}"
    parts = name.replace("::", "/").split("/")
    return f"{parts[0]}/msg/{parts[-1]}"


def decompress_chunk(compression: str, data: bytes) -> bytes:
    """Decompress as much as `data` holds, even if it is truncated."""
    if compression in ("", "none"):
        return data
    if compression not in _DECOMPRESSORS:
        raise DamagedBagError(f"the compression {compression[:20]!r} is unknown")
    with translate_parser_errors():
        return _DECOMPRESSORS[compression]().decompress(data, MAX_BYTES)


def recover_ros1_records(path: Path, topics: Collection[str] | None) -> Iterator[Record]:
    connections: dict[int, tuple[str, str]] = {}

    def scan_records(stream: BinaryIO, in_chunk: bool) -> Iterator[Record]:
        while stream.read(1):
            stream.seek(-1, io.SEEK_CUR)
            header = _parse_ros1_header(_read_exactly(stream, _read_integer(stream, "<I")))
            opcode, size = header.get_uint8("op"), _read_integer(stream, "<I")
            if opcode == RecordType.CHUNK and not in_chunk:
                # The recorder writes a chunk's size only when it closes the chunk.
                compressed = _read_at_most(stream, size or None)
                chunk = decompress_chunk(header.get_string("compression"), compressed)
                yield from scan_records(io.BytesIO(chunk), True)
                continue
            data = _read_exactly(stream, size)
            if opcode == RecordType.CONNECTION:
                with translate_parser_errors():
                    type_name = normalize_msgtype(_parse_ros1_header(data).get_string("type"))
                connections[header.get_uint32("conn")] = header.get_string("topic"), type_name
            elif opcode == RecordType.MSGDATA:
                topic, type_name = _get_channel(connections, header.get_uint32("conn"))
                if topics is None or topic in topics:
                    yield Record(topic, type_name, header.get_time("time"), data, is_ros1=True)

    with path.open("rb") as file:
        file.readline(32)
        try:
            yield from scan_records(file, False)
        except ReaderError as error:  # A header field is missing or malformed.
            raise DamagedBagError(str(error)) from error


def recover_mcap_records(path: Path, topics: Collection[str] | None) -> Iterator[Record]:
    schemas: dict[int, str] = {}
    channels: dict[int, tuple[str, str, bool]] = {}

    def scan_records(stream: BinaryIO, in_chunk: bool) -> Iterator[Record]:
        while first := stream.read(1):
            opcode, size = first[0], _read_integer(stream, "<Q")
            if opcode == _MCAP_CHUNK and not in_chunk:
                body = io.BytesIO(_read_at_most(stream, size))
                body.seek(28)  # Skip the times, the size and the checksum.
                compression = _read_string(body)
                compressed = _read_at_most(body, _read_integer(body, "<Q"))
                yield from scan_records(io.BytesIO(decompress_chunk(compression, compressed)), True)
                continue
            body = io.BytesIO(_read_exactly(stream, size))
            if opcode == _MCAP_SCHEMA:
                schema_id = _read_integer(body, "<H")
                schemas[schema_id] = _read_string(body)
            elif opcode == _MCAP_CHANNEL:
                channel_id, schema_id = _read_integer(body, "<H"), _read_integer(body, "<H")
                topic, encoding = _read_string(body), _read_string(body)
                type_name = normalize_type_name(schemas.get(schema_id, ""), encoding)
                channels[channel_id] = topic, type_name, encoding == "ros1"
            elif opcode == _MCAP_MESSAGE:
                topic, type_name, is_ros1 = _get_channel(channels, _read_integer(body, "<H"))
                log_time_ns = _read_integer(body, "<4xQ8x")  # Between sequence and publish time.
                if topics is None or topic in topics:
                    yield Record(topic, type_name, log_time_ns, body.read(), is_ros1)
            elif not opcode:
                return  # Zero bytes, as a file system leaves after a power failure.

    with path.open("rb") as file:
        file.seek(8)
        yield from scan_records(file, False)


def _parse_ros1_header(data: bytes) -> Header:
    with translate_parser_errors():
        return Header.read(io.BytesIO(struct.pack("<I", len(data)) + data))


def _get_channel(channels: dict[int, Any], channel_id: int) -> Any:
    if channel_id not in channels:
        raise DamagedBagError(f"a message is on the undeclared channel {channel_id}")
    return channels[channel_id]


def _read_at_most(stream: BinaryIO, size: int | None) -> bytes:
    return stream.read(MAX_BYTES if size is None else min(size, MAX_BYTES))


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := _read_at_most(stream, size)) < size:
        raise DamagedBagError(f"a record has {len(data)} of its {size} bytes")
    return data


def _read_integer(stream: BinaryIO, layout: str) -> int:
    return struct.unpack(layout, _read_exactly(stream, struct.calcsize(layout)))[0]


def _read_string(stream: BinaryIO) -> str:
    return _read_exactly(stream, _read_integer(stream, "<I")).decode(errors="replace")
