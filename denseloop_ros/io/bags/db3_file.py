"""Reads rosbag2's SQLite storage, complete or truncated."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from denseloop_ros.io.bags.records import DamagedBagError, Record, TopicCount


class Db3File:
    def __init__(self, path: Path) -> None:
        self._path = path

    def count_messages(self) -> list[TopicCount]:
        """Raises `DamagedBagError` if the file is truncated."""
        with _open_database(self._path) as database:
            # SQLite pads a partial last page with zeros, and reports no error.
            if self._path.stat().st_size % database.execute("PRAGMA page_size").fetchone()[0]:
                raise DamagedBagError("the last page is incomplete")
            counts = dict(database.execute("SELECT topic_id, count(*) FROM messages GROUP BY 1"))
            return [
                TopicCount(*topic_and_type, counts.get(topic_id, 0))
                for topic_id, topic_and_type in _read_topics(database).items()
            ]

    def read_records(self, topics: Collection[str]) -> Iterator[Record]:
        return _read_rows(self._path, topics, order="timestamp, id")


def recover_db3_records(path: Path, topics: Collection[str] | None) -> Iterator[Record]:
    """Yield the records in file order, since sorting needs the rows that a truncated file lacks."""
    return _read_rows(path, topics, order="id")


@contextmanager
def _open_database(path: Path) -> Iterator[sqlite3.Connection]:
    # A killed recorder leaves its last messages in the WAL, which `immutable` would ignore.
    # Without a WAL, `immutable` lets a bag be read from a read-only disk.
    mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    uri = f"{path.absolute().as_uri()}?{mode}"
    try:
        with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as database:
            yield database
    except sqlite3.ProgrammingError:
        raise
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        raise DamagedBagError(str(error)) from error


def _read_topics(database: sqlite3.Connection) -> dict[int, tuple[str, str]]:
    rows = database.execute("SELECT id, name, type FROM topics")
    return {topic_id: (str(name), str(type_name)) for topic_id, name, type_name in rows}


def _read_rows(path: Path, topics: Collection[str] | None, order: str) -> Iterator[Record]:
    with _open_database(path) as database:
        database.execute("PRAGMA writable_schema = ON")  # Otherwise a truncated file is rejected.
        requested = {
            topic_id: (name, type_name)
            for topic_id, (name, type_name) in _read_topics(database).items()
            if topics is None or name in topics
        }
        placeholders = ",".join("?" * len(requested))
        # The data is fetched separately, to keep it out of the sort.
        query = f"SELECT id, topic_id, timestamp FROM messages WHERE topic_id IN ({placeholders})"
        rows = database.execute(f"{query} ORDER BY {order}", list(requested))
        for row_id, topic_id, log_time_ns in rows:
            row = database.execute("SELECT data FROM messages WHERE id = ?", (row_id,)).fetchone()
            if not (row and isinstance(row[0], bytes) and isinstance(log_time_ns, int)):
                raise DamagedBagError(f"message {row_id} is corrupt")
            yield Record(*requested[topic_id], log_time_ns, row[0])
