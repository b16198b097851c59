from types import SimpleNamespace

import numpy as np
import pytest
from fake_rtabmap import FakeRtabmap
from hypothesis import given, settings
from hypothesis import strategies as st

from denseloop_ros.detector import LoopDetector
from denseloop_ros.frame import Calibration, Frame, Origin, Track
from denseloop_ros.metric.rigid import (
    compute_relative_transform,
    make_transform_from_angles,
    transform_to_vector,
)
from denseloop_ros.result import Loop, RelativePose
from denseloop_ros.rtabmap.bridge import Bridge
from denseloop_ros.rtabmap.parameters import fetch_parameters
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive


def run_until_idle(bridge):
    while bridge.run_step():
        pass


def test_bridge_processes_existing_map_then_links_in_localization_mode():
    drive, rtabmap = Drive(), FakeRtabmap(T_BASE_CAMERA)
    lap = drive.lap_start(1)
    for index in range(24):
        rtabmap.process_frame(drive[index])
    rtabmap.restart_node(localize=True)
    index_by_node = {node: node - 1 for node in rtabmap.nodes}
    with LoopDetector(threads=1) as detector:
        bridge = Bridge(detector, rtabmap)
        for index in range(lap + 2, lap + 20):
            bridge.receive_update(*rtabmap.process_frame(drive[index]))
            index_by_node[rtabmap.newest_id] = index
            run_until_idle(bridge)
        assert len(detector.store) <= len(rtabmap.nodes)
    assert bridge.counts["links_taken"] >= 10
    errors = []
    for link in rtabmap.received_links:
        expected = compute_relative_transform(
            *(drive.base_pose(index_by_node[node]) for node in link.pair)
        )
        errors.append(
            np.linalg.norm(
                transform_to_vector(compute_relative_transform(expected, link.transform))[:3]
            )
        )
    assert np.median(errors) < 0.03 and max(errors) < 0.3


class GrayLevelDetector:
    """A fake detector, for which two frames form a loop if they have the same gray level."""

    mapping = True
    delay = 0  # Frames from a loop's query to its confirmation.
    T_match_query = np.eye(4)

    def __init__(self):
        self.processed_frames, self.origin_by_location = [], {}
        self.held_loops, self.retractions = [], []

    def reset(self):
        self.__init__()

    def process_batch(self, frames):
        (frame,) = frames
        self.last_frame = frame
        self.processed_frames.append((frame.id, frame.starts_session))
        origin, location = Origin(Track("", 0, ""), frame.id), int(frame.image[0, 0])
        match = self.origin_by_location.get(location)
        if self.mapping:
            self.origin_by_location.setdefault(location, origin)
        pose = RelativePose(self.T_match_query, np.eye(6) * 1e-4, 50)
        self.held_loops += [Loop(origin, match, 0.9, pose=pose)] if match else []
        loops = [each for each in self.held_loops if each.query_id <= frame.id - self.delay]
        del self.held_loops[: len(loops)]
        retracted, self.retractions = self.retractions, []
        return [SimpleNamespace(loops=loops, retracted=retracted)]


class Robot:
    def __init__(self):
        self.rtabmap, self.detector, self.stamp_ns = FakeRtabmap(np.eye(4)), GrayLevelDetector(), 0
        self.loops, self.retractions = [], []
        self.bridge = Bridge(
            self.detector, self.rtabmap, self.loops.append, self.retractions.append
        )
        self.counts = self.bridge.counts

    def visit_locations(self, *locations, delivered=True, processed=True, weight=0):
        for location in locations:
            self.stamp_ns += 10**9
            frame = Frame(
                np.full((32, 32), location * 8, np.uint8),
                stamp_ns=self.stamp_ns,
                calibration=Calibration(32, 32, np.diag([30.0, 30, 1])),
                depth=np.ones((32, 32), np.float32),
                odometry=np.eye(4),
            )
            update = self.rtabmap.process_frame(frame, weight)
            if delivered:
                self.bridge.receive_update(*update)
            if processed:
                run_until_idle(self.bridge)

    @property
    def sent_pairs(self):
        return [link.pair for link in self.rtabmap.received_links]


@pytest.fixture
def robot():
    return Robot()


def test_link_is_confirmed_only_when_graph_contains_it(robot):
    robot.visit_locations(1, 2, 1)
    assert (robot.sent_pairs, robot.counts["links_taken"]) == ([(3, 1)], 0)
    robot.rtabmap.rejects_links = True
    robot.visit_locations(2, 3, 4)
    assert [robot.counts[f"links_{outcome}"] for outcome in ("sent", "taken", "refused")] == [
        2,
        1,
        1,
    ]


def test_late_loop_links_its_own_query_and_frames_have_extrinsics(robot):
    robot.detector.delay, robot.rtabmap.T_base_camera = 2, T_BASE_CAMERA
    robot.visit_locations(1, 2, 1, 3)
    assert robot.sent_pairs == []
    robot.visit_locations(4)
    assert robot.sent_pairs == [(3, 1)]
    assert np.allclose(robot.detector.last_frame.extrinsics, T_BASE_CAMERA)


def test_late_loop_of_node_that_left_localization_cache_expires(robot):
    robot.visit_locations(1, 2)
    robot.rtabmap.restart_node(localize=True)
    robot.detector.delay = 12
    robot.visit_locations(1, *range(10, 22))
    assert (robot.sent_pairs, robot.counts["links_expired"]) == ([], 1)


def test_retraction_cancels_pending_link_and_names_added_link(robot, caplog):
    robot.visit_locations(1, 2, delivered=False)
    robot.rtabmap.long_term_ids.add(1)
    robot.visit_locations(1, 2, 3)
    robot.detector.retractions = robot.loops[:]
    robot.visit_locations(4)
    robot.rtabmap.long_term_ids.clear()
    robot.visit_locations(5)
    assert robot.sent_pairs == [(4, 2)] and len(robot.retractions) == 2
    assert (robot.counts["links_retracted"], robot.counts["links_retracted_too_late"]) == (1, 1)
    assert "The link 4 -> 2 is false" in caplog.text


def test_bridge_fetches_earlier_runs_and_lost_updates_in_order(robot):
    robot.visit_locations(1, 2, 3, delivered=False)
    robot.rtabmap.restart_node()
    robot.visit_locations(4)
    robot.visit_locations(5, 2, delivered=False)
    robot.visit_locations(6, 7, 8)
    assert robot.detector.processed_frames == [(node, node == 4) for node in range(1, 10)]
    assert robot.sent_pairs == [(6, 2)]
    assert (robot.counts["links_taken"], robot.counts["resets"]) == (1, 0)


def test_bridge_processes_every_node_after_update_buffer_overflows(robot):
    robot.visit_locations(*range(30), *range(30), processed=False)
    run_until_idle(robot.bridge)
    assert sorted(robot.sent_pairs) == [(node + 30, node) for node in range(1, 31)]


def test_dropped_and_intermediate_nodes_are_never_linked(robot):
    robot.visit_locations(1, weight=-9)
    robot.visit_locations(2, weight=-1)
    robot.visit_locations(1, 2, 3)
    robot.rtabmap.nodes[5].weight = -1  # It became intermediate after it was published.
    robot.visit_locations(3)
    assert [node for node, _ in robot.detector.processed_frames] == [3, 4, 5, 6]
    assert robot.sent_pairs == []


def test_bridge_skips_pair_that_rtabmap_already_linked(robot):
    robot.visit_locations(1, 2)
    robot.rtabmap.links[3, 1] = 1
    robot.visit_locations(1)
    assert (robot.sent_pairs, robot.counts["already_linked"]) == ([], 1)


def test_links_of_earlier_run_wait_until_runs_are_connected(robot):
    robot.visit_locations(1, 2, 3, 1, delivered=False)
    robot.rtabmap.restart_node()
    robot.rtabmap.optimized_ids = (
        robot.rtabmap.working_ids
    )  # Its poses are loaded from the database.
    robot.visit_locations(8, 9)
    assert robot.sent_pairs == []
    robot.visit_locations(2, 7)
    assert robot.sent_pairs == [(7, 2), (4, 1)]


def test_link_waits_until_node_returns_from_long_term_memory(robot):
    robot.visit_locations(1, 2, delivered=False)
    robot.rtabmap.long_term_ids.add(1)
    robot.visit_locations(1, 3)
    assert robot.sent_pairs == []
    robot.rtabmap.long_term_ids.clear()
    robot.visit_locations(4)
    assert robot.sent_pairs == [(3, 1)]


@pytest.mark.parametrize("lost_update_count", [0, 3, 6])
def test_bridge_never_links_ids_from_before_reset(robot, lost_update_count):
    robot.visit_locations(1, 2, 3)
    robot.rtabmap.reset()
    locations = [11, 12, 13, 14, 15, 16, 1, 12]
    robot.visit_locations(*locations[:lost_update_count], delivered=False)
    robot.visit_locations(*locations[lost_update_count:])
    assert (robot.sent_pairs, robot.counts["resets"]) == ([(8, 2)], 1)


def test_restart_on_same_map_processes_no_node_twice(robot):
    robot.visit_locations(1, 2, 3)
    for _ in range(2):
        robot.rtabmap.restart_node(localize=True)
        robot.visit_locations(9, 2, 9)
    assert [node for node, _ in robot.detector.processed_frames] == [1, 2, 3, 4, 5, 6, 4, 5, 6]
    assert (robot.sent_pairs, robot.counts["links_taken"]) == ([(5, 2), (5, 2)], 2)


def test_bridge_resumes_after_service_timeout(robot, monkeypatch):
    def raise_timeout(ids, images):
        raise TimeoutError

    robot.visit_locations(1, 2, delivered=False)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(robot.rtabmap, "get_node_data", raise_timeout)
        robot.visit_locations(1)
    robot.visit_locations(3)
    assert robot.sent_pairs == [(3, 1)]


def test_damaged_node_is_counted_and_skipped(robot, caplog):
    robot.visit_locations(1, 2, 3, 4, delivered=False)
    robot.rtabmap.nodes[1].data.left_compressed = b""
    robot.rtabmap.nodes[2].data.right_compressed = b"invalid"
    robot.visit_locations(3)
    assert (robot.sent_pairs, robot.counts["nodes_unusable"]) == ([(5, 3)], 2)
    assert "Mem/BinDataKept" in caplog.text


@pytest.mark.parametrize("force_3dof", ["true", "false"])
def test_link_is_planar_only_under_force_3dof(robot, force_3dof):
    T_query_match = make_transform_from_angles((0.4, -0.2, 0.1), 0.05, -0.06, 0.7)
    robot.detector.T_match_query = np.linalg.inv(T_query_match)
    robot.rtabmap.parameters["Reg/Force3DoF"] = force_3dof
    robot.visit_locations(1, 2, 1, 3)
    planar = make_transform_from_angles((0.4, -0.2, 0), 0, 0, 0.7)
    (link,) = robot.rtabmap.received_links
    assert np.allclose(link.transform, planar if force_3dof == "true" else T_query_match)
    assert robot.counts["links_taken"] == 1


@pytest.mark.parametrize("localize", [False, True])
def test_bridge_fetches_parameters_again_after_restart(robot, localize):
    robot.detector.T_match_query = make_transform_from_angles((0, 0, 0.1), 0, 0, 0)
    robot.visit_locations(1, 2)
    robot.rtabmap.parameters["Reg/Force3DoF"] = "true"
    robot.rtabmap.restart_node(localize)
    robot.visit_locations(1, 3)
    assert [link.transform[2, 3] for link in robot.rtabmap.received_links] == [0]


@pytest.mark.parametrize(
    ("already_rectified", "only_features", "expected"),
    [
        ("false", "true", True),
        ("False", "TRUE", True),
        ("0", "1", True),
        ("true", "true", False),
        ("false", "false", False),
    ],
)
def test_images_are_raw_only_if_rtabmap_rectifies_only_features(
    robot, already_rectified, only_features, expected
):
    robot.rtabmap.parameters = {
        "Rtabmap/ImagesAlreadyRectified": already_rectified,
        "Rtabmap/RectifyOnlyFeatures": only_features,
    }
    assert fetch_parameters(robot.rtabmap).stores_raw_images == expected


def test_raw_image_without_distortion_is_uncalibrated_and_remedy_is_logged(robot, caplog):
    robot.rtabmap.parameters = {
        "Rtabmap/ImagesAlreadyRectified": "false",
        "Rtabmap/RectifyOnlyFeatures": "true",
    }
    robot.visit_locations(1)
    assert robot.detector.last_frame.calibration is None
    assert robot.counts["nodes_unrectified"] == 1
    assert "Rtabmap/RectifyOnlyFeatures=false" in caplog.text


visits = st.tuples(st.integers(0, 4), st.booleans(), st.booleans(), st.sampled_from([0, 0, -1, -9]))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(visits | visits | st.sampled_from(["reset", "map", "localize"]), max_size=40))
def test_bridge_sends_only_true_links_and_recovers_after_any_event_sequence(events):
    robot, location_by_node = Robot(), {}
    add_link = robot.rtabmap.add_link

    def check_and_add_link(link):
        existing_ids = {*robot.rtabmap.nodes, *robot.rtabmap.cached_ids}
        assert len({location_by_node[node] for node in link.pair if node in existing_ids}) <= 1
        add_link(link)

    robot.rtabmap.add_link = check_and_add_link
    for event in events:
        if event == "reset":
            robot.rtabmap.reset()
        elif isinstance(event, str):
            robot.rtabmap.restart_node(localize=event == "localize")
        else:
            location, delivered, processed, weight = event
            location_by_node[robot.rtabmap.newest_id + 1] = location
            robot.visit_locations(location, delivered=delivered, processed=processed, weight=weight)

    robot.rtabmap.add_link = add_link
    robot.rtabmap.restart_node()
    robot.visit_locations(20, 21, 22, 21)
    assert robot.sent_pairs[-1] == (robot.rtabmap.newest_id, robot.rtabmap.newest_id - 2)
