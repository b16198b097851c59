"""Writes keyframes and rows on a background thread, so that no frame waits for the disk."""

import logging
from collections.abc import Mapping
from threading import Condition, Thread, current_thread

from denseloop_ros.keyframe import Keyframe
from denseloop_ros.store import schema
from denseloop_ros.store.checksums import Row, RowChanges, Table, write_rows
from denseloop_ros.store.database import MapFile, TemporaryDatabase

FLUSH_INTERVAL_S = 0.2  # Keyframes within it share one flush, which reduces flash wear.
RETRY_INTERVAL_S = 1.0
BATCH_SIZE = 64
MAX_PENDING_KEYFRAMES = 4000  # About 100 MB: the queue limit while the disk is full.

log = logging.getLogger(__name__)

KeyframeChanges = list[tuple[int, Keyframe | None]]
PendingRows = dict[Table, dict[tuple, Row | None]]


class BackgroundWriter:
    def __init__(self, database: MapFile | TemporaryDatabase) -> None:
        self.error: str | None = None
        self._database = database
        self._pending_keyframes: dict[int, Keyframe | None] = {}  # None deletes the key.
        self._pending_rows: PendingRows = {}
        self._rejected_count = 0
        self._closing = False
        self._changed = Condition()
        self._thread = Thread(target=self._run_write_loop, name="map writer", daemon=True)
        self._thread.start()

    @property
    def is_writer_thread(self) -> bool:
        """Whether this is the writer's own thread, which cannot wait for itself."""
        return current_thread() is self._thread

    def wait_for_capacity(self) -> bool:
        """Block while a slow disk is behind. False if writes fail and the queue is full."""
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._pending_keyframes) < 4 * BATCH_SIZE or self.error
            )
            is_full = len(self._pending_keyframes) >= MAX_PENDING_KEYFRAMES
            self._rejected_count += is_full
            return not is_full

    def put_keyframe(self, key: int, keyframe: Keyframe | None) -> None:
        with self._changed:
            self._pending_keyframes[key] = keyframe
            if len(self._pending_keyframes) in (1, BATCH_SIZE):
                self._changed.notify_all()

    def put_rows(self, changes: Mapping[Table, RowChanges]) -> None:
        """Queue `changes`, which replace any queued changes of the same rows."""
        with self._changed:
            _merge_rows(self._pending_rows, changes)
            self._changed.notify_all()

    def get_pending_keyframe(self, key: int) -> Keyframe | None:
        return self._pending_keyframes.get(key)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()

    def _run_write_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._pending_keyframes or self._pending_rows or self._closing
                )
                self._changed.wait_for(
                    lambda: (
                        self._closing
                        or (len(self._pending_keyframes) >= BATCH_SIZE and not self.error)
                    ),
                    RETRY_INTERVAL_S if self.error else FLUSH_INTERVAL_S,
                )
                is_last_attempt = self._closing
                keyframes = list(self._pending_keyframes.items())
                rows, self._pending_rows = self._pending_rows, {}
            if not (keyframes or rows):
                break
            if not self._write_snapshot(keyframes, rows) and is_last_attempt:
                break
        if lost_count := self._rejected_count + sum(
            keyframe is not None for keyframe in self._pending_keyframes.values()
        ):
            cause = self.error or f"{self._database.name} could not be written temporarily"
            self.error = f"{cause}; {lost_count} keyframes were not saved"

    def _write_snapshot(self, keyframes: KeyframeChanges, rows: PendingRows) -> bool:
        """Write all that was queued at one moment. On failure, requeue the rest and return False.

        The graph's rows go in the last batch, so they never precede their keyframes, and never
        wait for keyframes that were queued later. All other rows go in the first.
        """
        for start in range(0, max(len(keyframes), 1), BATCH_SIZE):
            is_last = start + BATCH_SIZE >= len(keyframes)
            tables = [table for table in rows if is_last or table not in schema.GRAPH_TABLES]
            batch = keyframes[start : start + BATCH_SIZE]
            if not self._write_batch(batch, {table: rows[table] for table in tables}):
                with self._changed:
                    _merge_rows(rows, self._pending_rows)
                    self._pending_rows = rows
                return False
            for table in tables:
                del rows[table]
        return True

    def _write_batch(self, keyframes: KeyframeChanges, rows: PendingRows) -> bool:
        """Write one transaction, and return whether it was committed."""
        error = None
        try:
            with self._database.begin_transaction() as db:
                for key, keyframe in keyframes:
                    if keyframe is None:
                        schema.delete_keyframe(db, key)
                    else:
                        schema.insert_keyframe(db, key, keyframe)
                for table, changes in rows.items():
                    write_rows(db, table, changes)
        except Exception as cause:  # The thread must survive any error, and report it in `error`.
            error = f"cannot write {self._database.name}: {getattr(cause, 'strerror', cause)}"
        if error and not self.error:
            log.error("%s. Detection continues, and saving will be retried.", error)
        with self._changed:
            self.error = error
            if not error:
                for key, keyframe in keyframes:
                    if self._pending_keyframes[key] is keyframe:
                        del self._pending_keyframes[key]
            self._changed.notify_all()
        return not error


def _merge_rows(older: PendingRows, newer: Mapping[Table, RowChanges]) -> None:
    for table, changes in newer.items():
        if changes:
            older.setdefault(table, {}).update(changes)
