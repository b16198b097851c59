"""The store's search and culling, compared with brute-force references."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keyframe_factory import FINGERPRINT, TRACK, assert_keyframes_equal, make_keyframe

from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.index import HashIndex

TRACKS = [TRACK, Track("r", 0, "rear"), Track("other", 3, "front")]


def count_differing_bits(a, b):
    return int(np.unpackbits(a ^ b).sum())


def flip_random_bits(hash, bits, rng):
    flips = np.zeros(1024, np.uint8)
    flips[rng.choice(1024, bits, replace=False)] = 1
    return hash ^ np.packbits(flips)


@pytest.mark.parametrize(
    "size, max_scan_rows", [(0, 0), (1, 0), (7, 0), (7, 99), (3000, 0), (3000, 9999)]
)
def test_search_is_exact_after_additions_and_removals(size, max_scan_rows, monkeypatch):
    monkeypatch.setattr("denseloop_ros.store.ranking.MAX_SCAN_ROWS", max_scan_rows)
    rng = np.random.default_rng(size)
    index, rows = HashIndex(), {}
    for key in range(0, 2 * size, 2):
        hash = np.zeros(128, np.uint8)
        hash[[0, 127]] = rng.integers(0, 256, 2)  # So few bits that most distances tie.
        rows[key] = TRACKS[rng.integers(3)], float(rng.integers(100)), hash
        index.add_keyframes(rows[key][0], [key], [rows[key][1]], hash.tobytes())
        if rng.random() < 0.4:
            removed_key = list(rows)[rng.integers(len(rows))]
            index.remove_key(removed_key)
            del rows[removed_key]
            with pytest.raises(KeyError):
                index.get_track_position(removed_key)

    assert len(index) == len(rows)
    assert index.list_keys(5, 9) == [key for key in rows if key >= 5][:9]
    for count in (1, 3, 20, 5000):
        query = rng.integers(0, 256, 128, np.uint8)
        skip = {TRACKS[0]: 30.0, TRACKS[1]: -1.0, Track("unknown", 0, ""): 0.0}
        expected = sorted(
            (count_differing_bits(query, hash), key)
            for key, (track, travel, hash) in rows.items()
            if travel <= skip.get(track, 100)
        )
        assert index.find_nearest(query, count, skip) == [(k, d) for d, k in expected[:count]]
    track_rows = sorted((t, key) for key, (track, t, _) in rows.items() if track == TRACK)
    assert index.find_keys_in_range(TRACK, 20, 40) == [
        key for t, key in track_rows if 20 <= t <= 40
    ]
    for key, (track, travel, hash) in rows.items():
        assert index.get_track_position(key) == (track, travel)
        assert index.get_hash(key).tobytes() == hash.tobytes()


@pytest.fixture
def grouped_hashes(monkeypatch):
    """Interleaved hashes of three cameras. An eighth of the bits flip at every keyframe."""
    monkeypatch.setattr("denseloop_ros.store.ranking.MAX_SCAN_ROWS", 0)
    monkeypatch.setattr("denseloop_ros.store.ranking.MAX_EXACT_ROWS", 0)
    monkeypatch.setattr("denseloop_ros.store.coarse_index._MIN_SEARCHED_GROUPS", 50)
    rng = np.random.default_rng(0)
    changes = np.bitwise_and.reduce(rng.integers(0, 256, (3, 2001, 3, 128), np.uint8))
    changes[0] = rng.integers(0, 256, (3, 128))
    return np.bitwise_xor.accumulate(changes).reshape(-1, 128), rng


def build_index(hashes, search_every=None):
    index = HashIndex()
    for key, hash in enumerate(hashes):
        index.add_keyframes(TRACKS[key % 3], [key], [key], hash.tobytes())
        if search_every and key % search_every == 0:
            assert index.find_nearest(hash, 1) == [(key, 0)]
    return index


def test_coarse_search_finds_revisits_and_is_independent_of_insertion_batches(grouped_hashes):
    hashes, rng = grouped_hashes
    live, opened = build_index(hashes, search_every=7), build_index(hashes)
    for key in rng.integers(len(hashes), size=50):
        query = flip_random_bits(hashes[key], 250, rng)
        assert live.find_nearest(query, 10) == opened.find_nearest(query, 10)
        exact = np.unpackbits(hashes ^ query, axis=1).sum(axis=1)
        assert [bits for _, bits in live.find_nearest(query, 3)] == sorted(exact)[:3]


def test_coarse_search_returns_no_skipped_or_removed_key(grouped_hashes):
    hashes, _ = grouped_hashes
    index = build_index(hashes)
    for key in range(0, 2400, 3):  # Enough to trigger a compaction.
        index.remove_key(key)
        if key % 60 == 0:
            assert index.find_nearest(hashes[key], 1)[0][0] == key + 3
    assert index.find_nearest(hashes[3000], 1, {TRACK: 2997.0})[0][0] == 2997
    skip = {TRACKS[0]: -1.0, TRACKS[1]: -1.0, TRACKS[2]: 11.0}
    assert {key for key, _ in index.find_nearest(hashes[3000], 9, skip)} == {2, 5, 8, 11}


int64 = st.integers(-(2**63), 2**63 - 1)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    origin=st.builds(
        Origin, st.builds(Track, st.text(), st.integers(0, 99), st.text()), int64, int64, st.text()
    ),
    travel=st.floats(allow_nan=False),
    thumbnail=st.binary(),
)
def test_any_keyframe_round_trips_through_the_file(tmp_path_factory, origin, travel, thumbnail):
    path = tmp_path_factory.mktemp("maps") / "a b?#%20é.map"
    written = Keyframe(origin, travel, make_keyframe(0).hash, thumbnail=thumbnail)
    expected = replace(written, travel=travel + 0.0)  # SQLite reads −0.0 back as 0.0.
    with KeyframeStore(FINGERPRINT, path) as store:
        store.add_keyframe(written)
        loaded = store.load_keyframe(0)  # From the queue or from the file.
        assert_keyframes_equal(replace(loaded, travel=loaded.travel + 0.0), expected)
    with KeyframeStore(FINGERPRINT, path, writable=False) as store:
        assert_keyframes_equal(store.load_keyframe(0), expected)
        assert store.get_track_position(0) == (origin.track, travel)


def test_culling_removes_duplicates_before_unique_views():
    rng = np.random.default_rng(0)
    view_hashes = [make_keyframe(frame_id).hash for frame_id in range(95)]
    # Twenty views are seen once, at the start; the others on each of twelve laps.
    visits = list(range(20)) + list(range(20, 95)) * 12
    with KeyframeStore(FINGERPRINT, max_keyframes=100) as store:
        for frame_id, view in enumerate(visits):
            store.add_keyframe(
                make_keyframe(frame_id, hash=flip_random_bits(view_hashes[view], 100, rng))
            )
            assert len(store) <= 100
        assert len(store) == 100
        for view in view_hashes:
            [(key, bits)] = store.find_nearest(view, 1)
            assert bits == 100
            assert store.load_keyframe(key).origin.id == key


def test_culling_thins_a_route_evenly():
    rng = np.random.default_rng(1)
    hash = make_keyframe(0).hash
    with KeyframeStore(FINGERPRINT, max_keyframes=100) as store:
        for frame_id in range(500):
            hash = flip_random_bits(hash, 30, rng)
            store.add_keyframe(make_keyframe(frame_id, hash=hash))
        assert np.diff([0, *store.list_keys(), 499]).max() <= 12


def test_map_file_ignores_max_keyframes(tmp_path):
    with KeyframeStore(FINGERPRINT, tmp_path / "a.map", max_keyframes=100) as store:
        for frame_id in range(150):
            store.add_keyframe(make_keyframe(frame_id))
        store.clear_keyframes()
        assert len(store) == 150


def test_clear_removes_keyframes_and_never_reuses_a_key():
    with KeyframeStore(FINGERPRINT) as store:
        store.add_keyframe(make_keyframe(0))
        store.clear_keyframes()
        assert store.find_nearest(make_keyframe(0).hash, 5) == []
        store.add_keyframe(replace(make_keyframe(1), travel=0.0))
        assert store.find_keys_in_range(TRACK, 0, 0) == [1]
        with pytest.raises(KeyError):
            store.load_keyframe(0)
