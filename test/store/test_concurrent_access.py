"""A writer starts, checkpoints or closes while a reader opens or reads the same map."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from keyframe_factory import FINGERPRINT, assert_keyframes_equal, make_keyframe
from map_helpers import count_keyframes, extend_map, run_script_then_kill, wait_until

from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.store import KeyframeStore, reading, schema
from denseloop_ros.store.summary import summarize_map

# Each line of input is a map's path and some commands. It prints a line when they are done.
WRITER_SCRIPT = """
import time
from denseloop_ros.store import writer
writer.FLUSH_INTERVAL_S = 0
print()
for line in sys.stdin:
    path, *commands = line.strip().split("\\t")
    for command in commands:
        if command == "open":
            store = KeyframeStore(FINGERPRINT, path)
            for _ in range(3):
                store.add_keyframe(make_keyframe(len(store)))
            while store._writer.get_pending_keyframe(len(store) - 1):
                time.sleep(0.001)
        else:
            store.close()
    print(store.error)
"""


@pytest.fixture(scope="module")
def run_writer():
    """A function that runs "open" and "close" commands on a map in another process."""
    with run_script_then_kill(WRITER_SCRIPT) as child:

        def run_commands(path, *commands):
            child.stdin.write("\t".join([str(path), *commands]).encode() + b"\n")
            assert child.stdout.readline() == b"None\n"

        yield run_commands


def create_map(path, journal_mode):
    """In WAL mode it has no -wal file, as after a writer that closed just before a reader did."""
    extend_map(path, range(5))
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA journal_mode = {journal_mode}")
    return path


def load_all_keyframes(path):
    with KeyframeStore(FINGERPRINT, path, writable=False) as store:
        for key in range(len(store)):
            assert_keyframes_equal(store.load_keyframe(key), make_keyframe(key))
        return len(store)


def count_verified_keyframes(path):
    summary = summarize_map(path, check_all=True)
    assert summary.checked == summary.keyframes
    return summary.keyframes


@pytest.mark.parametrize("read", [load_all_keyframes, count_verified_keyframes])
@pytest.mark.parametrize("commands", [["open"], ["open", "close"], ["open", "close", "open"]])
def test_read_without_locks_is_repeated_after_a_concurrent_write(
    tmp_path, monkeypatch, caplog, run_writer, read, commands
):
    path, pending = create_map(tmp_path / "a.map", "WAL"), [commands]
    check_keyframes = reading.check_keyframes

    def write_then_check(*arguments):
        if pending:
            run_writer(path, *pending.pop())
        return check_keyframes(*arguments)

    monkeypatch.setattr(reading, "check_keyframes", write_then_check)
    assert read(path) == 5 + 3 * commands.count("open")
    assert not caplog.text
    run_writer(path, "close")


@pytest.mark.parametrize(
    ("journal_mode", "command"), [("DELETE", "open"), ("WAL", "open"), ("WAL", "close")]
)
def test_map_opens_when_a_writer_acts_after_any_file_check(
    tmp_path, monkeypatch, caplog, run_writer, journal_mode, command
):
    stat = Path.stat

    def stat_then_write(file, **options):
        nonlocal remaining_checks
        try:
            return stat(file, **options)
        finally:
            if file.name.endswith(("-wal", "-shm")):
                remaining_checks -= 1
                if remaining_checks == 0:
                    run_writer(path, command)

    for check_number in count(1):
        path = create_map(tmp_path / f"{check_number}.map", journal_mode)
        if command == "close":
            run_writer(path, "open")
        remaining_checks = check_number
        with monkeypatch.context() as patch:
            patch.setattr(Path, "stat", stat_then_write)
            store = KeyframeStore(FINGERPRINT, path, writable=False)
        with store:
            assert len(store) in ((8,) if command == "close" else (5, 8))
            assert_keyframes_equal(store.load_keyframe(4), make_keyframe(4))
        run_writer(path, *["close"] * (command == "close" or remaining_checks <= 0))
        if remaining_checks > 0:
            break
    assert check_number > 1 and not caplog.text


@pytest.mark.parametrize("same_process", [False, True])
def test_reader_that_opens_in_a_loop_never_fails(tmp_path, caplog, run_writer, same_process):
    path, counts = create_map(tmp_path / "a.map", "WAL"), []

    def write_sessions():
        for first_id in range(5, 35, 3):
            if same_process:
                assert extend_map(path, range(first_id, first_id + 3)) is None
            else:
                run_writer(path, "open", "close")

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write_sessions)
        while not writing.done():
            counts += [load_all_keyframes(path), count_verified_keyframes(path)]
        writing.result()
    assert counts == sorted(counts) and load_all_keyframes(path) == 35
    assert not caplog.text


def test_reader_does_not_make_a_writer_in_its_process_read_only(tmp_path, run_writer):
    run_writer(path := create_map(tmp_path / "a.map", "DELETE"), "open")
    with KeyframeStore(FINGERPRINT, path, writable=False) as reader:
        run_writer(path, "close")
        assert extend_map(path, range(8, 10)) is None
        assert_keyframes_equal(reader.load_keyframe(7), make_keyframe(7))
    assert load_all_keyframes(path) == 10


def test_rejected_second_writer_leaves_the_first_writers_locks(tmp_path):
    # SQLite deletes the WAL when it closes a database on which no other process holds a lock.
    script = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); "
    script += "db.execute('SELECT * FROM sessions').fetchall(); db.close()"
    with KeyframeStore(FINGERPRINT, path := tmp_path / "a.map") as store:
        store.add_keyframe(make_keyframe(0))
        wait_until(lambda: count_keyframes(path) == 1)
        with pytest.raises(DenseLoopError, match="one writer"):
            KeyframeStore(FINGERPRINT, path)
        subprocess.run([sys.executable, "-c", script, path], check=True)
        assert Path(f"{path}-wal").exists()


def test_lock_timeout_is_not_reported_as_damage(tmp_path, monkeypatch):
    def raise_lock_timeout(db, key):
        raise sqlite3.OperationalError("database is locked")

    with KeyframeStore(FINGERPRINT, create_map(tmp_path / "a.map", "DELETE"), False) as store:
        with monkeypatch.context() as patch, pytest.raises(BadFrame, match=r"cannot read.*locked"):
            patch.setattr(schema, "select_row", raise_lock_timeout)
            store.load_keyframe(0)
        assert store.error is None
        assert_keyframes_equal(store.load_keyframe(0), make_keyframe(0))
