"""Reads a complete ROS 1 bag with the `rosbags` library."""

import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rosbags.rosbag1 import Reader

from denseloop_ros.io.bags.records import Record, TopicCount, translate_parser_errors


class Ros1File:
    """Raises `DamagedBagError` if the index is missing."""

    def __init__(self, path: Path) -> None:
        with translate_parser_errors():
            self._reader = Reader(path)
            self._reader.open()
        weakref.finalize(self, self._reader.close)

    def count_messages(self) -> list[TopicCount]:
        return [
            TopicCount(connection.topic, connection.msgtype, connection.msgcount)
            for connection in self._reader.connections
        ]

    def read_records(self, topics: Collection[str]) -> Iterator[Record]:
        connections = [entry for entry in self._reader.connections if entry.topic in topics]
        for connection, log_time_ns, data in self._read_messages(connections):
            yield Record(connection.topic, connection.msgtype, log_time_ns, data, is_ros1=True)

    def _read_messages(self, connections: list[Any]) -> Iterator[tuple[Any, int, bytes]]:
        with translate_parser_errors():
            yield from self._reader.messages(connections)
