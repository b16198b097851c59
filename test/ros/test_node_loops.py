"""The installed node publishes the same loops over DDS as the detector finds in Python."""

import dataclasses
import signal

import cv2
import numpy as np
import pytest
from denseloop_ros.msg import Keyframe
from denseloop_ros.srv import GetLoops
from geometry_msgs.msg import PoseStamped
from odometry_messages import make_odometry_of_type
from running_detector import (
    DRIVE,
    LATCHED,
    OK,
    REPLAY,
    TOPIC,
    RunningDetector,
    RunningGraph,
    get_frames,
    get_id_pairs,
    make_frame_message,
)
from sensor_msgs.msg import CameraInfo, Image
from visualization_msgs.msg import Marker, MarkerArray

from denseloop_ros import Frame, Loop, LoopDetector
from denseloop_ros.frame import Origin, Track
from denseloop_ros.io.source import open_source
from denseloop_ros.localization.export import read_layout
from denseloop_ros.metric.rigid import compute_relative_transform, transform_to_vector
from denseloop_ros.nodes.convert import (
    make_camera_info_message,
    make_header,
    make_image_message,
    parse_loop_message,
)
from denseloop_ros.nodes.loops import LoopPublisher
from denseloop_ros.sim import Drive
from denseloop_ros.sim.demo_results import compute_trajectory_error

LAP = DRIVE.lap_start(1)
# Delays every loop by one keyframe, and retracts the first loop at the last frame.
LATE_AND_RETRACTED = f"""
from dataclasses import replace
from denseloop_ros.decider import LoopDecider
decide_keyframe, held, loops = LoopDecider.decide_keyframe, [], []
def decide_late(self, query):
    result = decide_keyframe(self, query)
    late, held[:] = tuple(held), result.confirmed
    loops.extend(result.loops)
    retracted = tuple(loops[:1]) if query.origin.id == {len(DRIVE) - 1} else ()
    return replace(result, stage="sequence", late=late, retracted=retracted)
LoopDecider.decide_keyframe = decide_late
"""


def assert_loops_have_poses(loops, drive, index=lambda id: id):
    assert len(loops) >= 8
    assert all(drive.is_true_loop(index(q), index(m)) for q, m in get_id_pairs(loops))
    posed = [loop for loop in map(parse_loop_message, loops) if loop.pose]
    assert len(posed) >= 8  # Views that overlap too little give none.
    errors = []
    for loop in posed:
        truth = drive.relative_pose(index(loop.query_id), index(loop.match_id))
        errors.append(
            np.linalg.norm(
                transform_to_vector(compute_relative_transform(loop.pose.transform, truth))
            )
        )
        assert np.linalg.eigvalsh(loop.pose.covariance).min() > 0
    assert np.median(errors) < 0.05


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_node_loops_equal_python_api_loops_on_real_frames(domain, dataset_directory, preset):
    directory = dataset_directory / "office_loop" / "frames"
    node = RunningDetector(domain, preset=preset, lossless=True)
    replay = domain.start_process(*REPLAY, directory)
    with LoopDetector(preset=preset, threads=1) as detector:
        results = list(detector.run(open_source(directory).frames()))
    expected = [loop for result in results for loop in result.loops]
    assert replay.wait_for_exit() == 0, replay.log
    assert "Published 84 frames" in replay.log

    loops = node.wait_for_loops()
    assert expected and get_id_pairs(loops) == get_id_pairs(expected)
    assert [loop.score for loop in loops] == pytest.approx([loop.score for loop in expected])
    assert not any(loop.has_pose for loop in loops)
    health = node.wait_until_idle()
    assert health["keyframes"] == sum(result.keyframe is not None for result in results)
    assert health["stored_keyframes"] == sum(result.stored for result in results)
    assert health["codebook"].split()[0] == detector.codebook_name.split()[0]  # The digest.
    assert node.process.stop_with_signal() == 0
    assert "Traceback" not in node.process.log
    assert "deprecated" not in node.process.log


def test_late_and_retracted_loops_reach_topics_views_service_and_graph(domain, tmp_path):
    loop_images = domain.collect_messages(Image, "/denseloop/loop_image")
    markers = domain.collect_messages(MarkerArray, "/denseloop/markers")
    report = tmp_path / "run.html"
    graph = RunningGraph(domain)
    inputs = {"depth": "/camera/depth", "odometry": "/odom", "camera_pose": "0.3 0 1.1 0 0 0"}
    node = RunningDetector(domain, LATE_AND_RETRACTED, report=report, **inputs)
    graph.wait_for_diagnostics()
    loops = node.play_frames(get_frames())
    assert_loops_have_poses(loops, DRIVE)
    last = parse_loop_message(loops[-1])
    for origin in (last.query, last.match):
        assert origin.stamp_ns == DRIVE.stamp_ns(origin.id)
        assert origin.optical_frame == "camera_optical_frame"

    domain.wait_until(lambda: len(markers) - 1 == len(loop_images) == len(loops), "the views")
    assert (loop_images[-1].width, loop_images[-1].height) == (960, 360)
    assert loop_images[-1].header == loops[-1].header
    (line,) = markers[-2].markers
    ends = [DRIVE.odometry(index)[:3, 3] for index in (last.query_id, last.match_id)]
    assert np.allclose([(point.x, point.y, point.z) for point in line.points], ends, atol=1e-4)
    assert line.header.frame_id == "odom"

    assert domain.wait_until(node.retractions.copy) == loops[:1]
    (deletion,) = markers[-1].markers
    assert (deletion.action, deletion.id) == (Marker.DELETE, markers[0].markers[0].id)
    assert domain.call_service(GetLoops, "/loop_closures/get_loops").loops == loops[1:]
    graph.wait_for_counts(loops=len(loops), loops_used=len(loops) - 1, loops_retracted=1)

    health = node.wait_until_idle()
    assert (health["loops"], health["loops_retracted"]) == (len(loops), 1)
    problem = "The camera's extrinsics (camera_pose or TF)"
    assert problem in health["message"] and node.process.log.count(problem) == 1
    assert (health["device"], health["processed"]) == ("cpu", len(DRIVE))
    assert health["device_reason"] and health["latency_ms"] > 0 and health["memory_mb"] > 50
    assert LAP * 0.8 < health["stored_keyframes"] <= len(DRIVE)
    assert node.process.stop_with_signal() == 0
    assert TOPIC in report.read_text()


def test_stereo_without_odometry_yields_loop_poses_path_and_map_poses(domain, tmp_path):
    drive, map_path = Drive(laps=1.3, baseline=0.12), tmp_path / "site.map"
    graph = RunningGraph(domain, output=tmp_path)
    node = RunningDetector(domain, right="/camera/right/image_raw", save_map=map_path)
    for _ in range(4):  # Nothing shows when the nodes have discovered each other's topics.
        graph.wait_for_diagnostics()
    loops = node.play_frames(dataclasses.replace(frame, odometry=None) for frame in drive)
    assert_loops_have_poses(loops, drive)
    graph.wait_for_counts(loops_used=len(loops), level=OK)
    assert (node.process.stop_with_signal(), graph.process.stop_with_signal()) == (0, 0)

    path = [(row[0], row[1:4]) for row in np.loadtxt(tmp_path / "optimized.tum")]
    saved = [(stamp_ns / 1e9, pose[:3, 3]) for stamp_ns, pose in read_layout(map_path).poses]
    for rows in path, saved:
        truth = np.array([drive.camera_pose(stamp_s - 1)[:3, 3] for stamp_s, _ in rows])
        assert len(rows) > 0.8 * LAP
        assert compute_trajectory_error(truth, np.array([row[1] for row in rows])) < 0.15


def test_get_loops_returns_newest_loops_in_pages(domain, monkeypatch):
    monkeypatch.setattr("denseloop_ros.nodes.loops.MAX_KEPT_LOOPS", 5)
    monkeypatch.setattr("denseloop_ros.nodes.loops.LOOPS_PER_RESPONSE", 3)
    publisher, track = LoopPublisher(domain.node), Track("", 0, "")
    loops = [Loop(Origin(track, 100 + index), Origin(track, index), 0.9) for index in range(7)]
    for loop in loops:
        publisher.publish_loop(loop)
    publisher.publish_retraction(loops[3])
    pages, request = [], GetLoops.Request()
    for _ in range(3):
        response = domain.call_service(GetLoops, "loop_closures/get_loops", request)
        pages.append([loop.match_id for loop in response.loops])
        request.start = response.next_start
    assert pages == [[2, 4, 5], [6], []]


def test_keyframe_input_yields_loops_with_sender_ids(domain):
    node = RunningDetector(domain, keyframes="/slam/keyframes")
    publisher = domain.create_matched_publisher(Keyframe, "/slam/keyframes")

    def make_keyframe(frame, id):
        header = make_header(frame.stamp_ns + id)
        depth_mm = (frame.depth * 1000).round().astype(np.uint16)
        return Keyframe(
            id=id,
            image=make_image_message(frame.image, header),
            depth=make_image_message(depth_mm, header, "16UC1"),
            camera_info=make_camera_info_message(frame.calibration, header),
        )

    for frame in get_frames():  # All at once: a back end's keyframes are never dropped.
        publisher.publish(make_keyframe(frame, 1000 + 7 * frame.id))
    domain.wait_until(lambda: node.done_count == len(DRIVE))
    assert_loops_have_poses(node.wait_for_loops(), DRIVE, index=lambda id: (id - 1000) // 7)

    repeated = dataclasses.replace(get_frames()[5], stamp_ns=10**12)
    node.send_messages(publisher, [make_keyframe(repeated, 0)])  # The back end restarts its ids.
    assert node.wait_until_idle()["session"] == 1


def test_one_camera_with_stamped_poses_rejects_identical_rooms_and_yields_poses(domain):
    drive = Drive(laps=1.3, twin_rooms=True)
    info = domain.node.create_publisher(CameraInfo, "/camera/camera_info", LATCHED)
    info.publish(make_camera_info_message(drive.calibration, make_header(0)))
    node = RunningDetector(domain, odometry="/pose")
    poses = domain.create_matched_publisher(PoseStamped, "/pose")
    images = domain.create_matched_publisher(Image, TOPIC)
    for frame in drive:
        poses.publish(make_odometry_of_type("PoseStamped", frame.odometry, frame.stamp_ns))
        node.send_messages(images, [make_image_message(frame.image, make_header(frame.stamp_ns))])
    loops = node.wait_for_loops()
    assert all(drive.is_true_loop(*pair) for pair in get_id_pairs(loops))
    assert sum(loop.has_pose for loop in loops) >= 3


def test_unsynchronized_depth_and_invalid_odometry_are_reported_and_do_not_stall(domain):
    inputs = {"depth": "/camera/depth", "camera_info": "/nowhere", "odometry": "/pose"}
    node = RunningDetector(domain, lossless=True, **inputs)
    poses, pose = domain.create_matched_publisher(PoseStamped, "/pose"), PoseStamped()
    pose.pose.orientation.w = 0.0
    images, depths = (
        domain.create_matched_publisher(Image, topic) for topic in (TOPIC, "/camera/depth")
    )
    for frame in get_frames():
        pose.header = make_header(frame.stamp_ns)
        poses.publish(pose)
        depths.publish(make_image_message(frame.depth, make_header(frame.stamp_ns + 400_000_000)))
        images.publish(make_frame_message(frame.id))
    domain.wait_until(lambda: node.done_count == len(DRIVE))
    loops = node.wait_for_loops()
    assert len(loops) >= 8 and not any(loop.has_pose for loop in loops)
    node.wait_for_log("without the depth: none came within 0.02 s")
    node.wait_for_log("without the CameraInfo")
    assert "orientations are all zero" in node.wait_for_diagnostics()["message"]
    assert node.process.log.count("orientations are all zero") == 1


def test_multi_camera_node_matches_across_cameras(domain):
    node = RunningDetector(domain, image=["/camera/front/image_raw", "/camera/rear/image_raw"])
    elsewhere = Drive(seed=5, laps=1.3)

    def generate_rig_frames():
        for frame in get_frames():
            # The cameras swap sides for the second lap, as if the robot drove the other way.
            views = [frame.image, elsewhere[frame.id].image][:: 1 if frame.id < LAP else -1]
            for name, image in zip(("front", "rear"), views, strict=True):
                yield Frame(image, frame.id, frame.stamp_ns, name)

    loops = node.play_frames(generate_rig_frames())
    assert all(DRIVE.is_true_loop(*pair) for pair in get_id_pairs(loops))
    assert len(loops) >= 12
    assert {(loop.query_camera, loop.match_camera) for loop in loops} >= {
        ("/camera/front/image_raw", "/camera/rear/image_raw"),
        ("/camera/rear/image_raw", "/camera/front/image_raw"),
    }


def test_saved_map_matches_next_run_and_stays_unmodified(domain, tmp_path):
    path = tmp_path / "site.map"
    first = RunningDetector(domain, save_map=path)
    first.play_frames(get_frames()[: LAP - 10])
    assert first.process.stop_with_signal(signal.SIGTERM) == 0
    saved = path.read_bytes()

    second = RunningDetector(domain, map=path)
    loops = second.play_frames(get_frames()[LAP:])
    assert second.process.stop_with_signal() == 0
    assert len(loops) >= 8
    assert all(DRIVE.is_true_loop(LAP + query, match) for query, match in get_id_pairs(loops))
    assert {(loop.query_session, loop.match_session) for loop in loops} == {(1, 0)}
    assert path.read_bytes() == saved

    other = domain.start_node(map=path, preset="paper")
    assert other.wait_for_exit() == 1
    assert "codebook" in other.log and "Traceback" not in other.log


def test_stationary_blank_or_occluded_camera_yields_no_loop(domain):
    node = RunningDetector(domain)
    random = np.random.default_rng(0)
    bumper = cv2.resize(random.integers(0, 256, (12, 80, 3), np.uint8), (320, 48))

    def add_noise(image):
        return np.clip(image + random.normal(0, 2, image.shape), 0, 255).astype(np.uint8)

    def play_images(images):
        start = node.done_count
        node.play_frames(Frame(image, index) for index, image in enumerate(images, start))
        return node.wait_until_idle()

    views = [np.vstack([frame.image[:-48], bumper]) for frame in get_frames()[:40]]
    blank = [add_noise(np.full((240, 320, 3), level)) for level in (0, 255, 128)] * 2
    driven = play_images([*blank, *views[:20], *blank, *views[20:]])
    parked = play_images(add_noise(views[-1]) for _ in range(100))
    assert parked["stored_keyframes"] == driven["stored_keyframes"]
    assert (parked["loops"], parked["level"]) == (0, OK)


def test_pure_rotation_yields_no_loop_and_no_map_growth(domain):
    node = RunningDetector(domain)
    panorama = np.hstack([frame.image for frame in get_frames()[:48:8]])

    def play_rotation(steps):
        node.play_frames(
            Frame(np.roll(panorama, -70 * step, axis=1)[:, :320], step) for step in steps
        )
        return node.wait_until_idle()

    one_turn, later = play_rotation(range(34)), play_rotation(range(34, 70))
    assert one_turn["stored_keyframes"] == later["stored_keyframes"] > 10
    assert (later["processed"], later["loops"]) == (70, 0)
