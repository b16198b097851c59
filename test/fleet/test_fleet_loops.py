"""Robots on laps of the generated drive, with real descriptors."""

from dataclasses import replace

import pytest
from local_fleet import FINGERPRINT, LocalFleet, Robot
from safetensors.numpy import load

from denseloop_ros import LoopDetector
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.fleet.messages import FleetKeyframe
from denseloop_ros.fleet.peer_database import PeerKeyframeDatabase
from denseloop_ros.sim import Drive
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.codec import encode_keyframe

DRIVE = Drive()
SECOND_LAP_START = DRIVE.lap_start(1)


def extract_keyframes(frames):
    with LoopDetector(threads=1) as detector:
        return [result.keyframe for result in detector.run(frames) if result.keyframe]


@pytest.fixture(scope="module")
def laps():
    """The first 45 frames of each lap, so that neither closes a loop of its own."""
    keyframes = extract_keyframes(DRIVE)
    return [
        [k for k in keyframes if 0 <= k.origin.id - first < 45] for first in (0, SECOND_LAP_START)
    ]


@pytest.fixture(scope="module")
def expected_query_ids(laps):
    """The ids of the lap two frames that a single robot matches to lap one."""
    single_robot = Robot(LocalFleet(), "alone")
    for keyframe in [*laps[0], *laps[1]]:
        single_robot.process_keyframe(keyframe)
    assert len(single_robot.own_loops) > 25
    return {loop.query_id for loop in single_robot.own_loops}


@pytest.fixture
def fleet():
    return LocalFleet()


def assert_loops_found(robot, expected_query_ids, peer="a"):
    query_ids = [loop.query_id for loop in robot.loops]
    assert len(query_ids) == len(set(query_ids))
    assert len(expected_query_ids & set(query_ids)) >= 0.95 * len(expected_query_ids)
    for loop in robot.loops:
        assert (loop.query.track.robot, loop.match.track.robot) == (robot.name, peer)
        assert DRIVE.is_true_loop(loop.query_id, loop.match_id)
        assert loop.match.stamp_ns == DRIVE.stamp_ns(loop.match_id)


@pytest.mark.parametrize("lead_frames", [-45, -10, 0, 10, 45])
def test_fleet_finds_loops_whichever_robot_passes_first(
    fleet, laps, expected_query_ids, lead_frames
):
    a, b = Robot(fleet, "a"), Robot(fleet, "b")
    fleet.drive_routes({a: [None] * -lead_frames + laps[0], b: [None] * lead_frames + laps[1]})
    fleet.advance_clock(20)
    assert_loops_found(b, expected_query_ids)
    assert any(loop.pose for loop in b.loops)
    assert len({message.key for message in b.fetched_keyframes}) == len(b.fetched_keyframes)


def test_client_requests_hashes_of_saved_map_from_late_peer(
    fleet, laps, expected_query_ids, tmp_path, monkeypatch
):
    monkeypatch.setattr("denseloop_ros.fleet.provider.MAX_HASHES", 16)
    with KeyframeStore(FINGERPRINT, tmp_path / "a.map") as store:
        previous_fleet = LocalFleet()
        previous_fleet.drive_routes({Robot(previous_fleet, "a", store): laps[0]})
    b = Robot(fleet, "b")
    fleet.drive_routes({b: laps[1]})
    with KeyframeStore(FINGERPRINT, tmp_path / "a.map", writable=False) as store:
        Robot(fleet, "a", store)
        fleet.advance_clock(20)
    assert_loops_found(b, expected_query_ids)


@pytest.mark.parametrize("offline_steps", [range(0, 60), range(15, 35), range(5, 60, 3)])
def test_connection_outage_loses_no_loops(fleet, laps, expected_query_ids, offline_steps):
    a, b = Robot(fleet, "a"), Robot(fleet, "b")
    fleet.drive_routes({a: laps[0]})
    start = fleet.now_s
    fleet.drive_routes(
        {b: laps[1]}, lambda: setattr(b, "online", fleet.now_s - start not in offline_steps)
    )
    b.online = True
    fleet.advance_clock(20)
    assert_loops_found(b, expected_query_ids)


def test_client_replaces_state_of_restarted_peer(fleet, laps, expected_query_ids):
    b = Robot(fleet, "b")
    fleet.drive_routes({Robot(fleet, "a"): laps[0][::-1]})
    fleet.drive_routes({Robot(fleet, "a"): laps[0]})
    fleet.drive_routes({b: laps[1]})
    fleet.advance_clock(20)
    assert_loops_found(b, expected_query_ids)
    assert not b.client.rejection_counts


def test_reset_peer_yields_no_loop_and_no_rejection(fleet, laps):
    a, b = Robot(fleet, "a"), Robot(fleet, "b")
    fleet.drive_routes({a: laps[0]})
    a.store.clear_keyframes()
    fleet.drive_routes({b: laps[1]})
    assert not b.loops and not b.client.rejection_counts


def test_aliased_site_yields_no_loop_and_few_fetches(fleet, laps):
    a, b = Robot(fleet, "a"), Robot(fleet, "b")
    fleet.drive_routes({a: laps[0], b: extract_keyframes(Drive(seed=1, laps=0.8))})
    fleet.advance_clock(20)
    assert len(a.client.peers["b"].index) == len(b.store) > 30
    assert a.loops == b.loops == []
    assert max(len(a.fetched_keyframes), len(b.fetched_keyframes)) < len(b.store) / 2


@pytest.mark.parametrize("share_thumbnails", [False, True])
def test_provider_sends_thumbnails_only_if_share_thumbnails_is_set(fleet, laps, share_thumbnails):
    a, b = (
        Robot(fleet, "a", share_thumbnails=share_thumbnails),
        Robot(fleet, "b", share_thumbnails=True),
    )
    fleet.drive_routes({a: laps[0][:20], b: laps[1][:20]})
    fleet.advance_clock(10)
    assert {"thumbnail" in load(message.details) for message in b.fetched_keyframes} == {
        share_thumbnails
    }


@pytest.mark.parametrize(
    "corrupt_keyframe",
    [
        lambda keyframe: b"not arrays",
        lambda keyframe: bytes(300_000),
        lambda keyframe: encode_keyframe(replace(keyframe, cells=None, points=None)),
        lambda keyframe: encode_keyframe(replace(keyframe, cells=keyframe.cells[:8])),
        lambda keyframe: encode_keyframe(replace(keyframe, cells=keyframe.cells.astype("f4"))),
    ],
)
def test_malformed_keyframes_are_counted_and_other_peers_still_match(
    fleet, laps, expected_query_ids, corrupt_keyframe
):
    a, b, faulty = Robot(fleet, "a"), Robot(fleet, "b"), Robot(fleet, "bad")
    fleet.drive_routes({a: laps[0], faulty: laps[0][:15]})
    faulty.client.provider.get_keyframes = lambda run, keys: [
        FleetKeyframe(key, 0, 0, "", corrupt_keyframe(laps[0][key])) for key in keys
    ]
    fleet.drive_routes({b: laps[1]})
    fleet.advance_clock(20)
    assert b.client.rejection_counts["malformed"]
    assert_loops_found(b, expected_query_ids)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model": "0123456789ab"}, "other_model"),
        ({"robot": "b"}, "same_name"),
        ({"robot": "../a"}, "malformed"),
        ({"hashes": bytes(255)}, "malformed"),
        ({"sessions": [0]}, "malformed"),
        ({"keys": [1, 0]}, "malformed"),
        ({"keys": [0, 2]}, "malformed"),
        ({"start": -1}, "malformed"),
        ({"latest": 1}, "malformed"),
        ({"travels": [0.0, float("nan")]}, "malformed"),
        ({"cameras": ["", "x" * 1000]}, "malformed"),
    ],
)
def test_invalid_hashes_are_rejected_and_counted(fleet, laps, overrides, cause):
    a, b = Robot(fleet, "a"), Robot(fleet, "b")
    a.process_keyframe(laps[0][0]), a.process_keyframe(laps[0][1])
    valid_message = a.client.provider.take_new_hashes()
    b.client.receive_hashes(replace(valid_message, **overrides))
    b.client.run_step(0)
    assert (b.client.rejection_counts, b.client.peers) == ({cause: 1}, {})
    b.client.receive_hashes(valid_message)
    b.client.run_step(0)
    assert len(b.client.peers["a"].index) == 2


def test_client_rejects_second_peer_with_same_name(fleet):
    same_name_robots, b = [Robot(LocalFleet(), "a") for _ in range(2)], Robot(fleet, "b")
    for robot in same_name_robots * 3:
        b.client.receive_hashes(robot.client.provider.take_new_hashes())
    b.client.run_step(0)
    assert b.client.rejection_counts == {"same_name": 2}


def test_provider_omits_keyframes_of_other_robots(fleet, laps):
    fleet.drive_routes({(a := Robot(fleet, "a")): laps[0][:5]})
    provider = Robot(fleet, "b", a.store).client.provider
    assert (provider.get_hashes(0).keys, provider.get_keyframes(provider.run, [0, 1])) == ([], [])


def test_peer_index_is_limited_to_peer_keyframes(fleet, laps):
    a, b = Robot(fleet, "a"), Robot(fleet, "b", peer_keyframes=100)
    a.process_keyframe(laps[0][0])
    for travel in range(2, 400):
        a.store.add_keyframe(replace(a.store.load_keyframe(0), travel=float(travel)))
    fleet.advance_clock(2)
    assert b.client.peers["a"].index.list_keys(0, 1000) == a.store.list_keys()[-100:]


@pytest.mark.parametrize("name", ["", "2nd", "my robot"])
def test_client_rejects_invalid_robot_name(fleet, name):
    with pytest.raises(DenseLoopError, match="needs setting 'robot'"):
        Robot(fleet, name)


def test_local_exception_propagates_and_is_not_counted_as_rejection(fleet, laps, monkeypatch):
    a, b = Robot(fleet, "a"), Robot(fleet, "b")
    fleet.drive_routes({a: laps[0][:20]})
    monkeypatch.setattr(PeerKeyframeDatabase, "load_keyframe", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fleet.drive_routes({b: laps[1][:20]})
    assert not b.client.rejection_counts
