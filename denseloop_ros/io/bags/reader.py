"""Reads the files of one recording, split or recorded in parallel, as one message sequence."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.bags.metadata import select_storage_files
from denseloop_ros.io.bags.records import DamagedBagError, Record, translate_parser_errors
from denseloop_ros.io.bags.recovery import decompress_chunk
from denseloop_ros.io.bags.storage import BagFile, Topic
from denseloop_ros.io.images.zstd_transport import ZSTD_MAGIC
from denseloop_ros.io.messages.transports import IMAGE_TYPES

_MAX_FIRST_MESSAGES = 5
_DEFINITIONS = {
    "tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms",
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": "std_msgs/Header header\nint32 width\n"
    "int32 height\nstring encoding\nuint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data",
    "foxglove_msgs/msg/CompressedVideo": "builtin_interfaces/Time timestamp\nstring frame_id\n"
    "uint8[] data\nstring format",
}


@cache
def _load_typestore(release: Stores) -> Any:
    store = get_typestore(release)
    for name in _DEFINITIONS.keys() - store.types.keys():
        store.register(get_types_from_msg(_DEFINITIONS[name], name))
    return store


class BagReader:
    """`sources` are the bag directories and storage files of one recording, in order."""

    def __init__(self, sources: Sequence[Path]) -> None:
        self.name = str(sources[0])
        self.paths, self._missing_data_reason = select_storage_files(sources)
        self._files: list[BagFile] = []
        for path in self.paths:
            try:
                self._files.append(BagFile(path))
            except DenseLoopError as error:
                if not self._files:
                    raise
                # The recorder was killed as it started a new file.
                self._missing_data_reason = f"the recording is cut off: {error}"
        if len({file.is_ros1 for file in self._files}) > 1:
            raise DenseLoopError("ROS 1 and ROS 2 bags cannot be parts of one recording")
        self.topics: dict[str, Topic] = {}
        for file in self._files:
            for name, topic in file.topics.items():
                self.topics.setdefault(name, Topic(topic.type)).count += topic.count

    @property
    def truncation_reason(self) -> str | None:
        reasons = (f"{file.path} is cut off or damaged" for file in self._files if file.is_damaged)
        return next(reasons, self._missing_data_reason)

    def find_topics(self, *types: str) -> list[str]:
        """Return the topics of `types` that have any message."""
        return sorted(
            name for name, topic in self.topics.items() if topic.type in types and topic.count
        )

    def read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, Any]]:
        """Yield (topic, message) in the order of recording. A damaged message is None."""
        streams = [_read_in_sequence(files, topics) for files in _group_by_recorder(self._files)]
        for record in heapq.merge(*streams, key=lambda record: record.log_time_ns):
            yield record.topic, self._decode_record(record)

    def read_first_message(self, topic: str) -> Any:
        """Return one of the first messages of `topic`, or None if they are all damaged."""
        first = islice(self.read_messages([topic]), _MAX_FIRST_MESSAGES)
        return next((message for _, message in first if message is not None), None)

    def _decode_record(self, record: Record) -> Any:
        # The few types that are read here are the same in every release.
        store = _load_typestore(Stores.ROS1_NOETIC if record.is_ros1 else Stores.ROS2_HUMBLE)
        deserialize = store.deserialize_ros1 if record.is_ros1 else store.deserialize_cdr
        type_name = self.topics[record.topic].type
        is_compressed = not record.is_ros1 and record.data[:4] == ZSTD_MAGIC
        try:
            data = decompress_chunk("zstd", record.data) if is_compressed else record.data
            with translate_parser_errors():
                return deserialize(data, type_name)
        except DamagedBagError:
            return None


def _group_by_recorder(files: list[BagFile]) -> list[list[BagFile]]:
    """Group the files that have the same image topics, or without images the same topics.

    A group is read in file order, even if its clock restarts. Groups are merged by time.
    """
    groups: dict[frozenset[str], list[BagFile]] = defaultdict(list)
    for file in files:
        images = {name for name, topic in file.topics.items() if topic.type in IMAGE_TYPES}
        groups[frozenset(images or file.topics)].append(file)
    return list(groups.values())


def _read_in_sequence(files: list[BagFile], topics: Collection[str]) -> Iterator[Record]:
    for file in files:
        yield from file.read_records(topics)
