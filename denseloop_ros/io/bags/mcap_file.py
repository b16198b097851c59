"""Reads a complete MCAP file with the `mcap` library."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from mcap.reader import SeekingReader

from denseloop_ros.io.bags.records import Record, TopicCount, translate_parser_errors
from denseloop_ros.io.bags.recovery import normalize_type_name
from denseloop_ros.io.images.files import MAX_BYTES


class McapFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def count_messages(self) -> list[TopicCount]:
        """Raises `DamagedBagError` if the footer is missing."""
        with self._path.open("rb") as file, translate_parser_errors():
            summary = SeekingReader(file, record_size_limit=MAX_BYTES).get_summary()
        if not (summary and summary.channels and summary.statistics):  # These are optional.
            counts = Counter((record.topic, record.type) for record in self.read_records(None))
            return [TopicCount(*topic_and_type, count) for topic_and_type, count in counts.items()]
        message_counts = summary.statistics.channel_message_counts
        return [
            TopicCount(
                channel.topic,
                _get_type_name(summary.schemas.get(channel.schema_id), channel),
                message_counts[channel_id],
            )
            for channel_id, channel in summary.channels.items()
            if channel_id in message_counts
        ]

    def read_records(self, topics: Collection[str] | None) -> Iterator[Record]:
        for schema, channel, message in self._read_messages(topics):
            type_name, is_ros1 = _get_type_name(schema, channel), channel.message_encoding == "ros1"
            yield Record(channel.topic, type_name, message.log_time, message.data, is_ros1)

    def _read_messages(self, topics: Collection[str] | None) -> Iterator[tuple[Any, Any, Any]]:
        with self._path.open("rb") as file, translate_parser_errors():
            reader = SeekingReader(file, record_size_limit=MAX_BYTES)
            summary = reader.get_summary()
            # Without an index, sorting would load the whole file. ROS also plays it in file order.
            has_index = bool(summary and summary.chunk_indexes)
            yield from reader.iter_messages(topics, log_time_order=has_index)


def _get_type_name(schema: Any, channel: Any) -> str:
    return normalize_type_name(schema.name if schema else "", channel.message_encoding)
