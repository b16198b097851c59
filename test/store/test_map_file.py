"""Sessions, rejection of invalid files, and read-only use of a map file."""

import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from keyframe_factory import FINGERPRINT, assert_keyframes_equal, make_keyframe
from map_helpers import SCRIPT_IMPORTS, execute_sql, read_directory

from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.frame import Track
from denseloop_ros.store import KeyframeStore, reading, schema
from denseloop_ros.store.summary import summarize_map


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "site.map"
    with KeyframeStore(FINGERPRINT, path) as store:
        for frame_id in range(30):
            store.add_keyframe(make_keyframe(frame_id))
    return path


def flip_first_bit(path, content):
    data = bytearray(path.read_bytes())
    data[data.index(bytes(content)[:16])] ^= 1
    path.write_bytes(data)


def test_each_open_adds_a_session_and_keeps_earlier_keyframes(path):
    with KeyframeStore(FINGERPRINT, path) as store:
        assert store.session == 1
    with KeyframeStore(FINGERPRINT, path) as store:
        assert (store.session, store.start_session()) == (2, 3)
        assert store.add_keyframe(make_keyframe(30, Track("r", 3, "rear"))) == 30
        assert_keyframes_equal(store.load_keyframe(7), make_keyframe(7))

    summary = summarize_map(path)
    assert (summary.format, summary.keyframes, summary.fingerprint) == (3, 31, FINGERPRINT)
    assert [[t.keyframes for t in s.tracks] for s in summary.sessions] == [[30], [], [], [1]]
    assert list(read_directory(path.parent)) == ["site.map"]


def test_read_only_store_changes_no_file(path):
    before, stamp = read_directory(path.parent), path.stat().st_mtime_ns
    with KeyframeStore(FINGERPRINT, path, writable=False) as store:
        assert store.add_keyframe(make_keyframe(99)) is None
        store.start_session()
        assert len(store) == 30
        assert_keyframes_equal(store.load_keyframe(29), make_keyframe(29))
        assert read_directory(path.parent) == before
    assert (read_directory(path.parent), path.stat().st_mtime_ns) == (before, stamp)


def replace_with_other_database(path):
    path.unlink()
    execute_sql(path, "CREATE TABLE Node (id)")


def replace_with_map_of_other_codebook(path):
    path.unlink()
    KeyframeStore(FINGERPRINT | {"codebook": "xyz"}, path).close()


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda p: p.write_text("query_id,match_id\n"), "not a denseloop map"),
        (replace_with_other_database, "another program's database"),
        (lambda p: execute_sql(p, "PRAGMA user_version = 99"), "format 99, newer"),
        (replace_with_map_of_other_codebook, "another model: its codebook is xyz, expected def$"),
        (lambda p: p.write_bytes(p.read_bytes()[:-5000]), "damaged"),
        (lambda p: p.write_bytes(p.read_bytes()[:50]), "damaged"),
        (lambda p: flip_first_bit(p, make_keyframe(11).thumbnail), "damaged"),
        (lambda p: flip_first_bit(p, make_keyframe(11).hash), "damaged"),
        (lambda p: execute_sql(p, "DROP TABLE details"), "damaged"),
        (lambda p: execute_sql(p, "DELETE FROM keyframes WHERE key = 3"), "damaged"),
    ],
)
def test_rejected_map_names_the_cause_and_is_unchanged(path, corrupt, cause, writable):
    corrupt(path)
    before = read_directory(path.parent)
    for _ in range(2):  # The first rejection must not keep the lock.
        with pytest.raises(DenseLoopError, match=cause) as raised:
            KeyframeStore(FINGERPRINT, path, writable)
    assert str(path) in str(raised.value)
    assert read_directory(path.parent) == before


def test_random_corruption_is_rejected_or_harmless(path):
    rng = np.random.default_rng(0)
    original, rejected_count = path.read_bytes(), 0
    for _ in range(300):
        data = bytearray(original)
        # Pages start with their structure, where damage has the most varied effects.
        start = 2048 * rng.integers(len(data) // 2048) + rng.choice([100, 2000])
        data[rng.integers(start - 100, start + 48)] = rng.integers(256)
        path.write_bytes(data)
        try:
            with KeyframeStore(FINGERPRINT, path, writable=False) as store:
                assert store.list_keys() == list(range(30))
                assert_keyframes_equal(store.load_keyframe(17), make_keyframe(17))
        except DenseLoopError:
            rejected_count += 1
    assert rejected_count > 100


def test_corruption_found_after_opening_costs_one_frame(path, monkeypatch):
    monkeypatch.setattr(reading, "KEYFRAMES_CHECKED_AT_OPEN", 2)
    flip_first_bit(path, make_keyframe(11).thumbnail)
    with KeyframeStore(FINGERPRINT, path, writable=False) as store:
        with pytest.raises(BadFrame, match="keyframe 11 fails its checksum"):
            store.load_keyframe(11)
        assert "damaged" in store.error
        assert store.find_nearest(make_keyframe(11).hash, 1)[0][0] != 11
    with pytest.raises(DenseLoopError, match="keyframe 11"):
        summarize_map(path, check_all=True)


def test_missing_path_and_directory_are_rejected(tmp_path):
    with pytest.raises(DenseLoopError, match="No such file"):
        KeyframeStore(FINGERPRINT, tmp_path / "missing" / "a.map", writable=False)
    for writable in (False, True):
        with pytest.raises(DenseLoopError, match="Is a directory"):
            KeyframeStore(FINGERPRINT, tmp_path, writable)
    assert not read_directory(tmp_path)


def test_empty_file_is_writable_but_not_readable_as_a_map(tmp_path):
    (path := tmp_path / "from_mktemp").touch()
    with pytest.raises(DenseLoopError, match="it is empty"):
        KeyframeStore(FINGERPRINT, path, writable=False)
    KeyframeStore(FINGERPRINT, path).close()
    assert summarize_map(path).keyframes == 0


def test_second_writer_is_rejected_under_any_path(path):
    (link := path.with_name("link.map")).symlink_to(path)
    script = SCRIPT_IMPORTS + f"KeyframeStore(FINGERPRINT, {str(link)!r})"
    with KeyframeStore(FINGERPRINT, path) as first:
        other = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert "being written by another detector" in other.stderr
        with pytest.raises(DenseLoopError, match="being written by another detector"):
            KeyframeStore(FINGERPRINT, path)
        first.add_keyframe(make_keyframe(30))
    with KeyframeStore(FINGERPRINT, link) as store:
        assert len(store) == 31


def test_reader_works_while_a_writer_opens_and_closes(path):
    with KeyframeStore(FINGERPRINT, path, writable=False) as reader:
        with KeyframeStore(FINGERPRINT, path) as writer:
            for frame_id in range(30, 400):
                writer.add_keyframe(make_keyframe(frame_id))
            assert_keyframes_equal(reader.load_keyframe(1), make_keyframe(1))
        assert writer.error is None
        assert_keyframes_equal(reader.load_keyframe(2), make_keyframe(2))
    assert summarize_map(path).keyframes == 400


def test_copy_without_its_wal_opens_without_creating_sidecars(path):
    execute_sql(path, "PRAGMA journal_mode = WAL")
    copy = shutil.copy(path, path.with_name("copy.map"))
    before = read_directory(path.parent)
    with KeyframeStore(FINGERPRINT, copy, writable=False) as store:
        assert len(store) == 30
    with pytest.raises(DenseLoopError, match="another model"):
        KeyframeStore({}, copy)
    assert read_directory(path.parent) == before


def test_unclosed_store_collected_on_its_writer_thread_saves_all_keyframes(path, monkeypatch):
    stores, insert = [KeyframeStore(FINGERPRINT, path)], schema.insert_keyframe
    dropped, may_continue = threading.Event(), threading.Event()

    def drop_store_and_insert(*arguments):
        may_continue.wait()
        stores.clear()
        dropped.set()
        insert(*arguments)

    monkeypatch.setattr(schema, "insert_keyframe", drop_store_and_insert)
    before = set(threading.enumerate())
    for frame_id in range(30, 130):
        stores[0].add_keyframe(make_keyframe(frame_id))
    may_continue.set()
    dropped.wait()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    with KeyframeStore(FINGERPRINT, path) as store:  # So the writer lock was released too.
        assert len(store) == 130
