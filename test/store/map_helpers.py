"""Helpers for tests that write, read or kill a map from several processes."""

import os
import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

from keyframe_factory import FINGERPRINT, make_keyframe

from denseloop_ros.store import KeyframeStore

MAPS_DIRECTORY = Path(__file__).parent / "maps"

SCRIPT_IMPORTS = f"""
import sys; sys.path[:0] = {sys.path}
from keyframe_factory import FINGERPRINT, make_keyframe
from denseloop_ros.store import KeyframeStore
"""

IDLE_WRITER_SCRIPT = """
store = KeyframeStore(FINGERPRINT, sys.argv[1])
store.add_keyframe(make_keyframe(0))
print()
import time; time.sleep(60)
"""


@contextmanager
def run_script_then_kill(script, *arguments, **environment):
    """Yield the process once `script` has printed a line, and kill it on exit."""
    command = [sys.executable, "-u", "-c", SCRIPT_IMPORTS + script, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


@contextmanager
def limit_file_size(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def load_graph(path, fingerprint=FINGERPRINT):
    with KeyframeStore(fingerprint, path, writable=False) as store:
        return store.take_graph()


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def count_keyframes(path):
    with KeyframeStore(FINGERPRINT, path, writable=False) as store:
        return len(store)


def extend_map(path, frame_ids):
    """Add one session with these keyframes, and return the store's error."""
    with KeyframeStore(FINGERPRINT, path) as store:
        for frame_id in frame_ids:
            store.add_keyframe(make_keyframe(frame_id))
    return store.error


def read_directory(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}
