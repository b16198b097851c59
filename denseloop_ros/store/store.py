"""One interface to all stored keyframes, with or without a map file."""

import logging
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from threading import RLock, Thread

import numpy as np

from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.frame import Calibration, Origin, Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.store import codec, schema
from denseloop_ros.store.checksums import Row, Table, index_rows
from denseloop_ros.store.culling import KeyframeCuller
from denseloop_ros.store.database import MapFile, TemporaryDatabase
from denseloop_ros.store.errors import CORRUPTION_ERRORS, is_lock_timeout, is_transient_error
from denseloop_ros.store.graph_codec import encode_changes
from denseloop_ros.store.graph_rows import NO_ID, GraphChanges, GraphRows
from denseloop_ros.store.writer import BackgroundWriter

KEYFRAME_CACHE_SIZE = 128

log = logging.getLogger(__name__)


class KeyframeStore:
    """Keeps hashes in memory and details on disk. Other threads may read while one adds.

    With no `path`, it keeps at most `max_keyframes` in a temporary file. With one, it creates or
    extends that map, or only reads it if not `writable`. Keys increase, and are never reused. A
    keyframe that is read back without cell descriptors of `cell_shape` counts as corrupt.
    """

    def __init__(
        self,
        fingerprint: dict[str, str],
        path: Path | None = None,
        writable: bool = True,
        max_keyframes: int = 100_000,
        cell_shape: tuple[int, ...] | None = None,
    ) -> None:
        self.cell_shape = cell_shape
        self.fingerprint = fingerprint
        self.path = None if path is None else Path(path).expanduser()
        self.writable = writable
        self._max_keyframes = max_keyframes
        self._lock = RLock()
        self._corruption_error: str | None = None
        self._writer: BackgroundWriter | None
        self.has_poses: bool  # Whether a node of a stored keyframe was loaded or saved.
        self._open_database()
        self.next_key = self._index.next_key
        self.session = self._database.next_session - 1
        self.start_session()

    def __enter__(self) -> "KeyframeStore":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: int) -> bool:
        with self._lock:
            return key in self._index

    @property
    def error(self) -> str | None:
        """Why keyframes are not being saved, or that some could not be read back."""
        return (
            (self._writer and self._writer.error) or self._database.error or self._corruption_error
        )

    @property
    def is_closed(self) -> bool:
        return not self._finalizer.alive

    def start_session(self) -> int:
        self.session += 1
        self._save_row(schema.SESSIONS, schema.encode_session(self.session))
        return self.session

    def add_keyframe(self, keyframe: Keyframe) -> int | None:
        """Store `keyframe`. It is searchable at once, and is written in the background.

        Returns its key, or None if the store is read-only or a failing disk has filled the queue.
        """
        if self.is_closed:
            raise DenseLoopError("the keyframe store is closed")
        if not (self._writer and self._writer.wait_for_capacity()):
            return None
        with self._lock:
            key = self.next_key
            if self._culler:
                self._culler.add_keyframe(key, keyframe.hash)
            self._index.add_keyframes(
                keyframe.origin.track, [key], [keyframe.travel], keyframe.hash.tobytes()
            )
            self._writer.put_keyframe(key, keyframe)
            self.next_key += 1
            if self._culler and len(self) > self._max_keyframes:
                self._writer.put_keyframe(self._culler.cull_keyframe(), None)
        return key

    def find_nearest(
        self, hash: np.ndarray, count: int, skip: Mapping[Track, float] = {}
    ) -> list[tuple[int, int]]:
        """The `count` nearest keys and Hamming distances. `skip` gives some tracks a maximum
        travel.
        """
        with self._lock:
            return self._index.find_nearest(hash, count, skip)

    def get_track_position(self, key: int) -> tuple[Track, float]:
        """The track and travel of keyframe `key`. Raises `KeyError` if it was culled."""
        with self._lock:
            return self._index.get_track_position(key)

    def find_keys_in_range(self, track: Track, low: float, high: float) -> list[int]:
        """The keys of a track with travel from `low` to `high` inclusive, in order."""
        with self._lock:
            return self._index.find_keys_in_range(track, low, high)

    def get_hash(self, key: int) -> np.ndarray:
        with self._lock:
            return self._index.get_hash(key)

    def list_keys(self, start: int = 0, count: int | None = None) -> list[int]:
        """Keys from `start` on, oldest first."""
        with self._lock:
            return self._index.list_keys(start, len(self) if count is None else count)

    def load_keyframe(self, key: int) -> Keyframe:
        """The complete keyframe. A corrupt one is removed from the index, and raises `BadFrame`."""
        with self._lock:
            if key not in self._index:
                raise KeyError(key)
            with self._handle_read_errors(key):
                return self._read_cached(key)

    def find_key(self, keyframe: Keyframe) -> int | None:
        """The key of `keyframe`, or None if it is not stored, as a remote robot's may not be."""
        with self._lock:
            keys = self.find_keys_in_range(keyframe.origin.track, keyframe.travel, keyframe.travel)
            return next((k for k in keys if np.array_equal(self.get_hash(k), keyframe.hash)), None)

    def take_graph(self) -> GraphRows:
        """The graph as it was when the map was opened. Any later call returns an empty one."""
        with self._lock:
            graph, self._database.graph = self._database.graph, GraphRows()
        return graph

    def save_graph(self, changes: GraphChanges) -> None:
        """Copy `changes` and queue them for one transaction, if there is a writable map file."""
        if changes and (writer := self._map_writer):
            writer.put_rows(encode_changes(changes))
            self.has_poses = self.has_poses or any(
                node is not None and node["key"] != NO_ID for node in changes.nodes.values()
            )

    def save_calibration(self, track: Track, calibration: Calibration) -> None:
        """Set the calibration of `track`, if there is a writable map file."""
        if self._map_writer:
            with self._lock:
                self.calibrations[track] = calibration
            self._save_row(schema.CALIBRATIONS, schema.encode_calibration(track, calibration))

    def save_codebook(self, content: bytes) -> None:
        """Save a custom codebook's file `content`, if there is a writable map file without one."""
        if not self._database.has_codebook:
            self._save_row(schema.CODEBOOK, (0, content))

    def clear_keyframes(self) -> None:
        """Remove all keyframes from a temporary store. A map file keeps its keyframes."""
        with self._lock:
            if self.path is None:
                self.close()
                self._open_database()

    def close(self) -> None:
        """Finish writing. If that fails, `error` says what was lost."""
        with self._lock:
            self._finalizer()

    @property
    def _map_writer(self) -> BackgroundWriter | None:
        """None unless there is a writable map file."""
        return self._writer if self.path else None

    def _save_row(self, table: Table, row: Row) -> None:
        if writer := self._map_writer:
            writer.put_rows({table: index_rows(table, [row])})

    @contextmanager
    def _handle_read_errors(self, key: int) -> Iterator[None]:
        try:
            yield
        except CORRUPTION_ERRORS as error:
            if is_lock_timeout(error) or is_transient_error(error):
                message = f"cannot read {self._database.name}: {error}"
                raise BadFrame("unavailable_map", message) from error
            if key in self._index:
                self._index.remove_key(key)
            self._corruption_error = f"{self._database.name} is damaged: {error}"
            raise BadFrame("damaged_map", self._corruption_error) from error

    def _open_database(self) -> None:
        self._database = (
            TemporaryDatabase()
            if self.path is None
            else MapFile(self.path, self.fingerprint, self.writable)
        )
        self._index = self._database.index
        self.calibrations: dict[Track, Calibration] = self._database.calibrations
        self.has_poses = bool((self._database.graph.nodes["key"] != NO_ID).any())
        self._culler = KeyframeCuller(self._index) if self.path is None else None
        self._writer = BackgroundWriter(self._database) if self.writable else None
        read = partial(_read_keyframe, self._database, self._writer, self.cell_shape)
        self._read_cached = lru_cache(KEYFRAME_CACHE_SIZE)(read)
        # A script that never calls close() still saves its last keyframes.
        self._finalizer = weakref.finalize(self, _close_database, self._writer, self._database)


def _read_keyframe(
    database: MapFile | TemporaryDatabase,
    writer: BackgroundWriter | None,
    cell_shape: tuple[int, ...] | None,
    key: int,
) -> Keyframe:
    if pending := writer and writer.get_pending_keyframe(key):
        return pending
    *frame, travel, hash, encoded = database.run_query(partial(schema.select_row, key=key))
    if hash != database.index.get_hash(key).tobytes():
        raise ValueError("it was overwritten with another map while it was open")
    origin = Origin(Track(*frame[:3]), *frame[3:])
    return codec.decode_keyframe(origin, travel, np.frombuffer(hash, np.uint8), encoded, cell_shape)


def _close_database(writer: BackgroundWriter | None, database: MapFile | TemporaryDatabase) -> None:
    if writer and writer.is_writer_thread:  # The garbage collector runs on any thread.
        Thread(target=_close_database, args=(writer, database), daemon=False).start()
        return
    if writer:
        writer.close()
    database.close()
    if error := (writer and writer.error) or database.error:
        log.error("%s", error)
