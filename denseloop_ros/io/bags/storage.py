"""One file of a bag in any storage format: its topics and records, even if it is truncated."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.bags.db3_file import Db3File, recover_db3_records
from denseloop_ros.io.bags.mcap_file import McapFile
from denseloop_ros.io.bags.records import DamagedBagError, Record
from denseloop_ros.io.bags.recovery import recover_mcap_records, recover_ros1_records
from denseloop_ros.io.bags.ros1_file import Ros1File
from denseloop_ros.io.images.zstd_transport import ZSTD_MAGIC, zstd


class _StorageFormat(NamedTuple):
    open_indexed: Callable[[Path], Any]
    recover_records: Callable[[Path, Collection[str] | None], Iterator[Record]]


_ROS1_MAGIC = b"#ROSBAG"
_FORMATS = {
    _ROS1_MAGIC: _StorageFormat(Ros1File, recover_ros1_records),
    b"\x89MCAP": _StorageFormat(McapFile, recover_mcap_records),
    b"SQLite format 3": _StorageFormat(Db3File, recover_db3_records),
}
_TYPE_ALIASES = {"tf/msg/tfMessage": "tf2_msgs/msg/TFMessage"}


@dataclass
class Topic:
    type: str
    count: int = 0


class BagFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.topics: dict[str, Topic] = {}
        self.is_damaged = False  # Truncated or corrupt. Reading may set it later.
        is_compressed = _read_magic(path).startswith(ZSTD_MAGIC)
        storage_path = self._decompress_file() if is_compressed else path
        magic = _read_magic(storage_path)
        storage_format = next((_FORMATS[key] for key in _FORMATS if magic.startswith(key)), None)
        if storage_format is None:
            raise DenseLoopError(f"{path} is empty, damaged or not a bag")
        self.is_ros1 = magic.startswith(_ROS1_MAGIC)
        self._read_records: Callable[[Any], Iterator[Record]]
        try:
            indexed_file = storage_format.open_indexed(storage_path)
            self._read_records = indexed_file.read_records
            for topic_count in indexed_file.count_messages():
                self._add_topic(*topic_count)
        except DamagedBagError:
            self.is_damaged = True
            self._read_records = partial(storage_format.recover_records, storage_path)
            with suppress(DamagedBagError):  # Raised at the truncation.
                for record in self._read_records(None):
                    self._add_topic(record.topic, record.type, 1)

    def read_records(self, topics: Collection[str]) -> Iterator[Record]:
        """Yield the records of `topics` in order, up to any damage."""
        if not (present := self.topics.keys() & set(topics)):
            return
        try:
            for record in self._read_records(present):
                if record.topic not in present:
                    raise DamagedBagError(f"the index points to a message on {record.topic}")
                yield record
        except DamagedBagError:
            self.is_damaged = True

    def _decompress_file(self) -> Path:
        self._temporary_file = tempfile.NamedTemporaryFile(prefix="denseloop-bag-")  # noqa: SIM115
        try:
            with zstd.open(self.path) as compressed:
                while block := compressed.read1(1 << 20):
                    self._temporary_file.write(block)
        except EOFError:
            # rosbag2 omits the frame's end if the size is a multiple of 128 KiB. The storage
            # format's own structure shows whether data is missing.
            pass
        except zstd.ZstdError:
            self.is_damaged = True
        self._temporary_file.flush()
        return Path(self._temporary_file.name)

    def _add_topic(self, name: str, type_name: str, count: int) -> None:
        self.topics.setdefault(name, Topic(_TYPE_ALIASES.get(type_name, type_name))).count += count


def _read_magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)
