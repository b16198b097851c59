"""Kills and failing disks. bench/map_faults.py runs the same faults on the whole detector."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from keyframe_factory import FINGERPRINT, assert_keyframes_equal, make_keyframe
from map_helpers import (
    IDLE_WRITER_SCRIPT,
    SCRIPT_IMPORTS,
    count_keyframes,
    limit_file_size,
    read_directory,
    run_script_then_kill,
    wait_until,
)

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.store import KeyframeStore, writer


def test_map_opens_after_a_kill_while_opening_writing_or_closing(tmp_path):
    script = """
while True:
    with KeyframeStore(FINGERPRINT, sys.argv[1]) as store:
        for _ in range(70):
            store.add_keyframe(make_keyframe(len(store)))
    print(len(store))
"""
    path = tmp_path / "a.map"
    for delay_s in np.random.default_rng(0).uniform(0, 0.1, 6):
        with run_script_then_kill(script, path) as child:
            saved_count = int(child.stdout.readline())
            time.sleep(delay_s)
        before = read_directory(tmp_path)
        with KeyframeStore(FINGERPRINT, path, writable=False) as store:
            assert len(store) >= saved_count
            assert_keyframes_equal(
                store.load_keyframe(len(store) - 1), make_keyframe(len(store) - 1)
            )
        without_wal_index = {"a.map-shm": None}  # Scratch space, which SQLite may have to rebuild.
        assert read_directory(tmp_path) | without_wal_index == before | without_wal_index


def test_keyframe_is_flushed_without_close_or_a_later_keyframe(tmp_path):
    with run_script_then_kill(IDLE_WRITER_SCRIPT, path := tmp_path / "a.map"):
        wait_until(lambda: count_keyframes(path) == 1)
    assert count_keyframes(path) == 1
    with KeyframeStore(FINGERPRINT, path) as store:
        assert (len(store), store.session) == (1, 1)
    assert list(read_directory(tmp_path)) == ["a.map"]


def test_map_opens_with_a_wal_truncated_at_any_size(tmp_path):
    KeyframeStore(FINGERPRINT, path := tmp_path / "a.map").close()
    with run_script_then_kill(IDLE_WRITER_SCRIPT, path):
        wait_until(lambda: count_keyframes(path) == 1)
    for size in (3000, 56, 33, 32, 10, 0):  # The header has 32 bytes.
        os.truncate(f"{path}-wal", size)
        assert count_keyframes(path) == 0


def test_wal_of_a_deleted_map_is_not_replayed_into_a_new_one(tmp_path):
    with run_script_then_kill(IDLE_WRITER_SCRIPT, path := tmp_path / "a.map"):
        wait_until(lambda: count_keyframes(path) == 1)
    path.unlink()
    with KeyframeStore(FINGERPRINT, path) as store:
        assert len(store) == 0


def test_unclosed_store_saves_its_keyframes_at_exit(tmp_path):
    script = "store = KeyframeStore(FINGERPRINT, sys.argv[1]); store.add_keyframe(make_keyframe(0))"
    subprocess.run([sys.executable, "-c", SCRIPT_IMPORTS + script, tmp_path / "a.map"], check=True)
    assert count_keyframes(tmp_path / "a.map") == 1


def test_temporary_database_is_removed_after_a_kill(tmp_path):
    script = """
store = KeyframeStore(FINGERPRINT)
for frame_id in range(1000):
    store.add_keyframe(make_keyframe(frame_id, thumbnail_bytes=20_000))
print()
import time; time.sleep(60)
"""
    with run_script_then_kill(script, TMPDIR=str(tmp_path)) as child:
        fd_directory = f"/proc/{child.pid}/fd"
        assert any(
            str(tmp_path) in os.readlink(f"{fd_directory}/{fd}") for fd in os.listdir(fd_directory)
        )
    assert not read_directory(tmp_path)


@pytest.mark.parametrize("name", ["a.map", None])
def test_writer_saves_all_keyframes_once_a_full_disk_has_space(tmp_path, monkeypatch, name):
    monkeypatch.setattr(writer, "RETRY_INTERVAL_S", 0.02)
    with KeyframeStore(FINGERPRINT, name and tmp_path / name) as store:
        with limit_file_size(3_000_000):
            for frame_id in range(600):
                store.add_keyframe(make_keyframe(frame_id, thumbnail_bytes=20_000))
            wait_until(lambda: store.error)
            assert store.error.startswith("cannot write")
            for frame_id in range(600):
                assert_keyframes_equal(
                    store.load_keyframe(frame_id), make_keyframe(frame_id, thumbnail_bytes=20_000)
                )
        wait_until(lambda: store.error is None)
    assert store.error is None
    if name:
        assert count_keyframes(tmp_path / name) == 600


def test_writer_bounds_memory_and_reports_lost_keyframes_on_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_PENDING_KEYFRAMES", 300)
    with limit_file_size(3_000_000), KeyframeStore(FINGERPRINT, tmp_path / "a.map") as store:
        keyframes = (make_keyframe(frame_id, thumbnail_bytes=20_000) for frame_id in range(1000))
        keys = list(map(store.add_keyframe, keyframes))
    assert keys == [*range(len(store)), *[None] * (1000 - len(store))]
    saved_count = count_keyframes(tmp_path / "a.map")
    assert saved_count > 0
    assert len(store) == saved_count + 300
    assert store.error.endswith(f"{1000 - saved_count} keyframes were not saved")


def test_failed_map_creation_leaves_no_file(tmp_path):
    with limit_file_size(3000), pytest.raises(DenseLoopError, match="cannot create the map"):
        KeyframeStore(FINGERPRINT, tmp_path / "a.map")
    assert not read_directory(tmp_path)
