"""Limits a map to one writer, with locks that are released when the process ends."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from denseloop_ros.store.reader import has_writer_in_process
from denseloop_ros.store.sidecars import get_sidecar_path


@contextmanager
def acquire_writer_lock(path: Path, create: Callable[[], None]) -> Iterator[None]:
    """Lock the map at `path`, after calling `create` with other writers excluded.

    Raises `BlockingIOError` if the map already has a writer.
    """
    if has_writer_in_process(path):  # Opening and closing the file would release its SQLite locks.
        raise BlockingIOError
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as writer_lock:
        if sys.platform == "linux":
            import fcntl

            def lock_path(stack: ExitStack, target: Path, mode: int, flags: int) -> int:
                descriptor = os.open(target, mode)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
                return descriptor

            with ExitStack() as creation_lock:
                directory_descriptor = lock_path(creation_lock, path.parent, os.O_RDONLY, 0)
                create()
                os.fsync(directory_descriptor)
            lock_path(writer_lock, path, os.O_RDWR, fcntl.LOCK_NB)
        else:
            # On other systems, a lock on the map file would also block SQLite.
            from filelock import FileLock, Timeout

            try:
                writer_lock.enter_context(
                    FileLock(get_sidecar_path(path, "lock"), 0, thread_local=False)
                )
            except Timeout:
                raise BlockingIOError from None
            create()
        yield
