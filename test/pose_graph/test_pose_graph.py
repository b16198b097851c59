"""The pose graph on simulated measurements of the generated drive."""

from dataclasses import replace

import numpy as np
import pytest

from denseloop_ros.metric.rigid import (
    T_BODY_OPTICAL,
    compute_motion_norms,
    compute_relative_transform,
    invert_transform,
    make_transform,
    transform_to_vector,
)
from denseloop_ros.pose_graph import estimator as estimator_module
from denseloop_ros.pose_graph.files import write_g2o
from denseloop_ros.sim.demo_results import compute_trajectory_error
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive
from tools.scenarios.graph_feed import GraphFeed
from tools.scenarios.warehouse import Warehouse

DRIVE = Drive(laps=8)
LAP = DRIVE.lap_start(1)
CAMERAS = np.array([DRIVE.camera_pose(index) for index in range(len(DRIVE))])


def find_first_lap_match(index):
    distances = np.linalg.norm(CAMERAS[:LAP, :3, 3] - CAMERAS[index, :3, 3], axis=1)
    return int(distances.argmin())


def run_drive(
    get_odometry=DRIVE.odometry,
    queries=range(LAP, 2 * LAP),
    *,
    extrinsics=T_BASE_CAMERA,
    has_camera_motion=False,
    has_pose=lambda index: True,
    get_match_error=lambda index: 0,
    keyframe_count=2 * LAP,
):
    feed = GraphFeed(extrinsics)
    for index in range(keyframe_count):
        matches, visual = [], None
        if index in queries:
            match = find_first_lap_match(index)
            pose = feed.measure_pose(CAMERAS[match], CAMERAS[index]) if has_pose(index) else None
            matches = [((match + get_match_error(index)) % LAP, pose)]
        if has_camera_motion:
            visual = feed.measure_step(CAMERAS[max(index - 1, 0)], CAMERAS[index])
        feed.add_keyframe(get_odometry(index), visual, matches)
    return feed


def compute_error(feed):
    poses = feed.optimize_poses()
    return compute_trajectory_error(CAMERAS[: len(poses), :3, 3], poses[:, :3, 3])


def scale_odometry(distance_scale=1.0, turn_scale=1.0):
    poses = [np.eye(4)]
    for index in range(1, 2 * LAP):
        step = transform_to_vector(
            compute_relative_transform(DRIVE.odometry(index - 1), DRIVE.odometry(index))
        )
        poses.append(poses[-1] @ make_transform(distance_scale * step[:3], turn_scale * step[3:]))
    return poses.__getitem__


@pytest.fixture(scope="module")
def drift_m():
    return compute_error(run_drive(queries=()))


def test_loops_remove_most_of_the_drift(drift_m):
    assert compute_error(run_drive()) < drift_m / 10


def test_loops_without_a_pose_remove_much_of_the_drift(drift_m):
    feed = run_drive(has_pose=lambda _: False)
    assert compute_error(feed) < drift_m / 3 and len(feed.list_accepted_loops()) > 0.9 * LAP


def test_loops_without_a_pose_do_not_spoil_measured_ones(drift_m):
    assert compute_error(run_drive(has_pose=lambda index: index % 3 == 0)) < drift_m / 10


@pytest.mark.parametrize("first", [0, 1, 6])
@pytest.mark.parametrize("index_error", [2, 9, 28])
def test_isolated_false_loops_are_never_published(first, index_error, drift_m):
    feed = run_drive(get_match_error=lambda index: index_error * ((index - LAP) % 10 == first))
    assert not [loop for loop in feed.published if (loop.query_id - LAP) % 10 == first]
    assert len(feed.published) > 0.8 * LAP and compute_error(feed) < drift_m / 10


@pytest.mark.parametrize("has_pose", [True, False])
def test_a_run_of_consistent_false_loops_is_rejected(has_pose):
    feed = run_drive(
        get_match_error=lambda index: 28 * (index < LAP + 12), has_pose=lambda _: has_pose
    )
    assert min(loop.query_id for loop in feed.published) >= LAP + 12
    assert "odometry puts the camera" in feed.measurements[0].reason


def test_a_wrong_join_is_retracted_when_later_views_contradict_it():
    feed = run_drive(queries=(), keyframe_count=LAP)
    feed.start_session()
    for index in range(LAP + 2, LAP + 24):
        match = find_first_lap_match(index)
        pose = feed.measure_pose(CAMERAS[match], CAMERAS[index])
        feed.add_keyframe(DRIVE.odometry(index), None, [(match + 28 * (index < LAP + 5), pose)])
    is_false = [loop.match_id >= 28 for loop in feed.published]
    assert any(is_false) and all(loop.match_id < 28 for loop in feed.list_accepted_loops())
    offset = compute_relative_transform(feed.optimize_poses()[-1], DRIVE.odometry(23))
    assert compute_motion_norms(offset)[0] < 2


@pytest.mark.parametrize(
    ("given", "expected_problem"),
    [
        (T_BASE_CAMERA @ invert_transform(T_BODY_OPTICAL), "body frame"),
        (invert_transform(T_BASE_CAMERA), "not the reverse"),
        (make_transform(rotation_vector=(0, 0, 2)) @ T_BASE_CAMERA, "are wrong"),
        (T_BASE_CAMERA, ""),
        (None, ""),
    ],
)
def test_wrong_or_missing_extrinsics_are_estimated(given, expected_problem, drift_m):
    feed = run_drive(extrinsics=given, has_camera_motion=True)
    assert compute_error(feed) < drift_m / 10
    problems = " ".join(feed.estimator.list_problems())
    assert expected_problem in problems and bool(expected_problem) == bool(problems)
    (chain,) = feed.estimator.chains.values()
    offset = compute_relative_transform(chain.T_base_camera, T_BASE_CAMERA)
    assert compute_motion_norms(offset)[1] < 0.03


def slip_odometry(index):
    slip = make_transform((1.5, 0, 0), (0, 0, 0.6))
    since = compute_relative_transform(DRIVE.odometry(30), DRIVE.odometry(index))
    return DRIVE.odometry(index) if index <= 30 else DRIVE.odometry(30) @ slip @ since


@pytest.mark.parametrize(
    ("get_odometry", "expected_problem"),
    [
        (scale_odometry(distance_scale=0.5), "distances are 0.5"),
        (scale_odometry(turn_scale=1.4), "turns are 1.4"),
        (slip_odometry, "slip"),
        (lambda index: DRIVE.odometry(max(index - 2, 0)), "later than"),
    ],
)
def test_the_camera_repairs_and_names_faulty_odometry(get_odometry, expected_problem):
    feed = run_drive(get_odometry, has_camera_motion=True)
    assert compute_error(feed) < 0.1 and len(feed.list_accepted_loops()) > 0.8 * LAP
    assert expected_problem in " ".join(feed.estimator.list_problems())


def test_the_camera_alone_gives_a_path():
    assert compute_error(run_drive(lambda _: None, has_camera_motion=True)) < 0.05


@pytest.mark.parametrize("gap", [0, 10])
def test_loops_bridge_an_odometry_restart(gap):
    def get_odometry(index):
        if 30 <= index < 30 + gap:
            return None
        start = np.eye(4) if index < 30 else DRIVE.odometry(30 + gap)
        return compute_relative_transform(start, DRIVE.odometry(index))

    poses = run_drive(get_odometry).optimize_poses()
    is_measured = np.isin(range(2 * LAP), range(30, 30 + gap), invert=True)
    truth = CAMERAS[: 2 * LAP][is_measured]
    assert compute_trajectory_error(truth[:, :3, 3], poses[is_measured, :3, 3]) < 0.15


def test_a_later_session_that_closes_a_ring_removes_the_first_ones_drift():
    feed = run_drive(queries=(), keyframe_count=45)
    drifted_m = compute_error(feed)
    feed.start_session()
    for index in range(LAP + 35, 2 * LAP + 15):
        match = find_first_lap_match(index)
        matches = [(match, feed.measure_pose(CAMERAS[match], CAMERAS[index]))] * (match < 45)
        feed.add_keyframe(DRIVE.odometry(index), None, matches)
    poses = feed.optimize_poses()[:45]
    assert compute_trajectory_error(CAMERAS[:45, :3, 3], poses[:, :3, 3]) < drifted_m / 2
    assert np.allclose(poses[0], CAMERAS[0], atol=1e-4)


def test_the_graph_grows_with_the_map_and_not_with_the_laps(monkeypatch):
    monkeypatch.setattr(estimator_module, "_MAX_TRANSIENT_NODES", 30)
    monkeypatch.setattr("denseloop_ros.pose_graph.chain._WINDOW_STEPS", 20)
    feed, node_counts = GraphFeed(T_BASE_CAMERA), []
    feed.estimator.keeps_all_nodes = False
    for index in range(len(DRIVE)):
        match = find_first_lap_match(index)
        matches = [(match, feed.measure_pose(CAMERAS[match], CAMERAS[index]))] * (index >= LAP)
        feed.add_keyframe(DRIVE.odometry(index), None, matches, is_stored=index < LAP)
        node_counts.append(len(feed.estimator.graph.nodes))
    poses = feed.optimize_poses()[:LAP]
    assert max(node_counts) < 2.2 * LAP and len(feed.published) > 6.9 * LAP
    assert compute_trajectory_error(CAMERAS[:LAP, :3, 3], poses[:, :3, 3]) < 0.05


def test_a_loop_constrains_only_the_directions_that_its_covariance_does():
    feed = GraphFeed(T_BASE_CAMERA)
    for index in range(LAP + 6):
        pose = feed.measure_pose(CAMERAS[0], CAMERAS[index], np.full(6, 1e-3))
        pose = replace(pose, covariance=pose.covariance + np.diag([0, 0, 400.0, 0, 0, 0]))
        feed.add_keyframe(DRIVE.odometry(index), None, [(0, pose)] * (index >= LAP))
    poses = feed.optimize_poses()
    error = compute_relative_transform(pose.transform, invert_transform(poses[0]) @ poses[-1])
    assert abs(error[:2, 3]).max() < 0.02 < abs(error[2, 3])


def test_gtsam_reads_the_g2o_file_at_its_optimum(tmp_path):
    gtsam = pytest.importorskip("gtsam")
    feed = run_drive()
    bases = feed.optimize_poses() @ invert_transform(T_BASE_CAMERA)
    write_g2o(tmp_path / "a.g2o", tmp_path / "a.csv", feed.estimator.graph, T_BASE_CAMERA)
    factors, values = gtsam.readG2o(str(tmp_path / "a.g2o"), True)
    assert factors.size() == 2 * LAP - 1 + len(feed.list_accepted_loops())
    factors.add(gtsam.NonlinearEqualityPose3(0, values.atPose3(0)))
    solution = gtsam.LevenbergMarquardtOptimizer(factors, values).optimize()
    for vertex, _, stamp_ns in np.loadtxt(tmp_path / "a.csv", int, delimiter=",", skiprows=1):
        position = solution.atPose3(vertex).translation()
        assert np.allclose(position, bases[stamp_ns // 10**9 - 1, :3, 3], atol=0.01)


@pytest.mark.parametrize(("seed", "has_depth"), [(2, 1), (7, 1), (0, 0), (7, 0), (11, 0)])
def test_no_false_loop_is_published_among_identical_aisles(seed, has_depth):
    warehouse = Warehouse(seed, has_depth)
    warehouse.drive_session(aisle_count=5, has_ring=seed % 2)
    warehouse.drive_session(aisle_count=2, has_ring=True)
    feed = warehouse.feed
    assert sum(warehouse.is_false_loop(each.loop) for each in feed.measurements) > 30
    assert len(feed.published) > 10 and not any(map(warehouse.is_false_loop, feed.published))
    poses = feed.optimize_poses()
    is_joined = feed.estimator.graph.nodes["component"][feed.nodes] == 0
    truth = np.array(warehouse.cameras)[is_joined]
    assert compute_trajectory_error(truth[:, :3, 3], poses[is_joined, :3, 3]) < 0.2


@pytest.mark.parametrize("seed", [4, 9])
def test_an_unmeasured_bias_does_not_join_neighboring_aisles_without_a_calibration(seed):
    warehouse = Warehouse(seed, has_depth=False, is_calibrated=False)
    warehouse.drive_session(aisle_count=4, has_ring=True)
    feed = warehouse.feed
    assert sum(warehouse.is_false_loop(each.loop) for each in feed.measurements) > 30
    assert feed.published and not any(map(warehouse.is_false_loop, feed.published))
