"""A map as a single file that is copied, deleted, or on a read-only disk."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from keyframe_factory import FINGERPRINT, assert_keyframes_equal, make_keyframe
from map_helpers import (
    IDLE_WRITER_SCRIPT,
    count_keyframes,
    extend_map,
    read_directory,
    run_script_then_kill,
    wait_until,
)

from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.store import KeyframeStore, schema, wal
from denseloop_ros.store.summary import summarize_map


def test_writer_that_closes_beside_a_reader_leaves_a_complete_file(tmp_path):
    extend_map(path := tmp_path / "a.map", range(39))
    with KeyframeStore(FINGERPRINT, path, writable=False) as reader:
        with KeyframeStore(FINGERPRINT, path) as writer:
            for frame_id in range(39, 99):
                writer.add_keyframe(make_keyframe(frame_id))
            wait_until(lambda: count_keyframes(path) == 99)
            reader.load_keyframe(3)
        assert writer.error is None
        copy = shutil.copy(path, tmp_path / "copy.map")
    assert summarize_map(copy, check_all=True).keyframes == 99

    # The copy is read without locks, and is in turn extended under its reader.
    with KeyframeStore(FINGERPRINT, copy, writable=False) as reader:
        reader.load_keyframe(0)
        assert extend_map(copy, range(99, 900)) is None
        for frame_id in range(99):
            assert_keyframes_equal(reader.load_keyframe(frame_id), make_keyframe(frame_id))


@pytest.mark.parametrize("count", [1, 700])
def test_copy_without_its_wal_is_reported_and_a_backup_is_not(tmp_path, caplog, count):
    with KeyframeStore(FINGERPRINT, path := tmp_path / "a.map") as store:
        for frame_id in range(count):
            store.add_keyframe(make_keyframe(frame_id))
        wait_until(lambda: count_keyframes(path) == count)
        subprocess.run(["cp", path, copy := tmp_path / "copy.map"], check=True)
        with (
            closing(sqlite3.connect(path)) as db,
            closing(sqlite3.connect(tmp_path / "b")) as backup,
        ):
            db.backup(backup)
    assert summarize_map(tmp_path / "b", check_all=True).keyframes == count and not caplog.text

    with pytest.raises(DenseLoopError, match=r"lacks its write-ahead log.*copy\.map-wal"):
        summarize_map(copy, check_all=True)
    assert count_keyframes(copy) < count and "lacks its write-ahead log" in caplog.text
    assert extend_map(copy, []) is None and not summarize_map(copy).lacks_its_log


def test_checkpoint_is_repeated_until_a_reader_stops_blocking_it(tmp_path, monkeypatch):
    monkeypatch.setattr(wal, "_BUSY_TIMEOUT_MS", 0)
    extend_map(path := tmp_path / "a.map", range(3))
    writer, attempts = wal.WalConnection(path), []

    def release_reader_at_third_attempt(statement):
        attempts.extend([statement] * ("wal_checkpoint" in statement))
        if len(attempts) == 3:
            reader.rollback()

    with closing(sqlite3.connect(path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM keyframes").fetchall()
        with writer.begin_transaction() as db:
            schema.insert_keyframe(db, 3, make_keyframe(3))
        db.set_trace_callback(release_reader_at_third_attempt)
        assert writer.checkpoint_and_close() is None
    assert len(attempts) == 3 and count_keyframes(path) == 4


def test_inconsistent_copy_is_attributed_to_its_missing_wal(tmp_path):
    extend_map(path := tmp_path / "a.map", range(3))
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(f"CREATE TABLE {schema.WAL_MARKER_TABLE} (unused)")
        db.execute("DELETE FROM details WHERE key = 2")
    for read in (count_keyframes, summarize_map):
        with pytest.raises(DenseLoopError, match="lacks its write-ahead log"):
            read(path)


def test_blocked_final_checkpoint_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(wal, "_CLOSE_TIMEOUT_S", 0)
    store = KeyframeStore(FINGERPRINT, path := tmp_path / "a.map")
    store.add_keyframe(make_keyframe(0))
    wait_until(lambda: count_keyframes(path) == 1)
    with closing(sqlite3.connect(path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM keyframes").fetchall()
        store.add_keyframe(make_keyframe(1))
        store.close()
    assert "complete only with its -wal file" in store.error
    assert count_keyframes(path) == 2


@pytest.mark.parametrize("extra_count", [0, 5])
def test_deleting_a_map_during_writing_is_an_error_and_leaves_its_replacement_intact(
    tmp_path, extra_count
):
    with KeyframeStore(FINGERPRINT, path := tmp_path / "a.map") as store:
        store.add_keyframe(make_keyframe(0))
        wait_until(lambda: count_keyframes(path) == 1)
        path.unlink()
        for frame_id in range(extra_count):
            store.add_keyframe(make_keyframe(1 + frame_id))
        wait_until(lambda: store.error or not extra_count)
        assert_keyframes_equal(store.load_keyframe(0), make_keyframe(0))
        with run_script_then_kill(IDLE_WRITER_SCRIPT, path):
            wait_until(lambda: count_keyframes(path) == 1)
    assert "was deleted" in store.error
    assert count_keyframes(path) == 1


def test_reader_of_an_overwritten_map_returns_no_keyframe_of_the_other_map(tmp_path):
    extend_map(path := tmp_path / "a.map", range(20))
    extend_map(other := tmp_path / "b.map", range(100, 140))
    with KeyframeStore(FINGERPRINT, path, writable=False) as reader:
        shutil.copy(other, path)
        with pytest.raises(BadFrame, match="overwritten"):
            reader.load_keyframe(7)


@pytest.fixture(scope="module")
def killed_writer_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("killed") / "a.map"
    KeyframeStore(FINGERPRINT, path).close()
    with run_script_then_kill(IDLE_WRITER_SCRIPT, path):
        wait_until(lambda: count_keyframes(path) == 1)
    return path.parent


@pytest.mark.parametrize("wal_state", ["with its index", "alone", "only a header", "empty"])
def test_map_with_a_wal_opens_on_a_read_only_disk(killed_writer_directory, tmp_path, wal_state):
    shutil.copytree(killed_writer_directory, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "a.map"
    if wal_state in ("alone", "empty"):
        os.remove(f"{path}-shm")
    if is_truncated := wal_state in ("only a header", "empty"):
        os.truncate(f"{path}-wal", 0 if wal_state == "empty" else 32)
    before = read_directory(tmp_path)

    mount = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && exec "$@"'
    read_only = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*read_only, "true"]).returncode:
        pytest.skip("this user cannot mount a read-only directory")
    command = [*read_only, sys.executable, "-m", "denseloop_ros.cli", "map", "info", path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert f"keyframes: {0 if is_truncated else 1} " in run.stdout, run.stderr
    assert read_directory(tmp_path) == before
