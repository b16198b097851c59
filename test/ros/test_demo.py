"""Runs the demo once, with the example subscriber of docs/back-ends.md attached."""

import csv
import re
import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from denseloop_ros.msg import KeyframeMotion, LoopClosure
from diagnostic_msgs.msg import DiagnosticArray
from evo.core.metrics import PoseRelation
from evo.main_ape import ape
from evo.tools.file_interface import read_tum_trajectory_file
from geometry_msgs.msg import TransformStamped
from nav_msgs.msg import Odometry
from nav_msgs.msg import Path as PathMessage
from ros_domain import RosTestDomain
from std_srvs.srv import Trigger

from denseloop_ros.io.messages.fields import convert_pose_to_matrix, get_stamp_ns
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_quaternion,
    compute_relative_transform,
    make_transform_from_quaternion,
)
from denseloop_ros.nodes.convert import make_header, make_odometry_message
from denseloop_ros.sim.demo_results import compute_trajectory_error
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive

DRIVE = Drive()
DEMO = sys.executable, "-m", "denseloop_ros.nodes.demo"
BACK_ENDS_PAGE = (Path(__file__).parents[2] / "docs" / "back-ends.md").read_text()
SUBSCRIBER = re.search(r"```python\n(.*?)```", BACK_ENDS_PAGE, re.DOTALL)[1]
CAMERA_POSE = [*T_BASE_CAMERA[:3, 3].tolist(), *compute_quaternion(T_BASE_CAMERA).tolist()]


def test_demo_finds_true_loops_and_corrects_trajectory(tmp_path_factory, domain):
    """One test, so that parallel test runners do not each run a demo."""
    demo = run_demo(tmp_path_factory.mktemp("demo"))
    check_loops(demo)
    check_printed_errors_with_evo(demo)
    check_path_and_correction(demo)
    check_one_false_loop_in_ten(demo, domain, tmp_path_factory.mktemp("false"))
    check_documented_subscriber(demo)


def run_demo(output_directory):
    with RosTestDomain(output_directory) as domain:
        loops = domain.collect_messages(LoopClosure, "loop_closures")
        paths = domain.collect_messages(PathMessage, "pose_graph/path")
        corrections = domain.collect_messages(TransformStamped, "pose_graph/map_to_odom")
        odometry = domain.collect_messages(Odometry, "pose_graph/corrected_odometry")
        motions = domain.collect_messages(KeyframeMotion, "loop_closures/motion")
        subscriber = domain.start_process(sys.executable, "-c", SUBSCRIBER)
        process = domain.start_process(*DEMO, "--out", output_directory)
        assert process.popen.wait(300) == 0, process.log
        return SimpleNamespace(
            output_directory=output_directory,
            log=process.log,
            printed=subscriber.log,
            loops=loops,
            odometry=odometry[-1],
            motions=motions,
            path=paths[-1],
            correction=corrections[-1],
        )


def compute_evo_error(demo, path):
    truth, estimate = map(read_tum_trajectory_file, (demo.output_directory / "truth.tum", path))
    assert np.array_equal(truth.timestamps, estimate.timestamps)
    return ape(truth, estimate, PoseRelation.translation_part, align=True).stats["rmse"]


def wait_for_counts(domain, reports, **counts):
    def has_counts():
        values = reports[-1].status[0].values if reports else []
        return {(k, str(n)) for k, n in counts.items()} <= {(v.key, v.value) for v in values}

    domain.wait_until(has_counts, counts)


def check_loops(demo):
    with (demo.output_directory / "loops.csv").open() as file:
        rows = [(int(row["query_id"]), int(row["match_id"])) for row in csv.DictReader(file)]
    assert rows == [(loop.query_id, loop.match_id) for loop in demo.loops]
    assert len(rows) >= 45 and all(DRIVE.is_true_loop(*row) for row in rows)
    assert f"{len(rows)} loops, 0 false" in demo.log
    for name in ("report.html", "trajectory.png", "optimized.g2o"):
        assert (demo.output_directory / name).stat().st_size > 10_000
    vertices = np.loadtxt(demo.output_directory / "optimized_stamps.csv", delimiter=",", skiprows=1)
    assert vertices[:, 2].tolist() == list(map(get_stamp_ns, demo.motions))
    assert (demo.output_directory / "optimized.g2o").read_text().count("VERTEX") == len(vertices)


def check_printed_errors_with_evo(demo):
    before, after = (
        compute_evo_error(demo, demo.output_directory / f"{n}.tum")
        for n in ("odometry", "optimized")
    )
    assert after <= before / 5
    assert f"{before:.3f} m by odometry, {after:.3f} m optimised" in demo.log


def check_path_and_correction(demo):
    last = demo.path.poses[-1]
    truth = DRIVE.base_pose(last.header.stamp.sec - 1)
    assert last.header.stamp.sec > 80 and demo.path.header.frame_id == "map"
    assert (
        compute_motion_norms(compute_relative_transform(convert_pose_to_matrix(last.pose), truth))[
            0
        ]
        < 0.15
    )

    correction, index = demo.correction, len(DRIVE) - 1
    assert (correction.header.frame_id, correction.child_frame_id) == ("map", "odom")
    assert get_stamp_ns(correction) == DRIVE.stamp_ns(index)
    t, q = correction.transform.translation, correction.transform.rotation
    corrected = make_transform_from_quaternion(
        (t.x, t.y, t.z), (q.x, q.y, q.z, q.w)
    ) @ DRIVE.odometry(index)
    assert (
        compute_motion_norms(compute_relative_transform(corrected, DRIVE.base_pose(index)))[0]
        < 0.15
    )
    assert (demo.odometry.header, demo.odometry.child_frame_id) == (correction.header, "base_link")
    assert np.allclose(convert_pose_to_matrix(demo.odometry.pose.pose), corrected, atol=1e-6)


def check_documented_subscriber(demo):
    """Its factors, with the keyframes' steps, must survive a false loop and give the true path."""
    gtsam = pytest.importorskip("gtsam")
    posed = [loop for loop in demo.loops if loop.has_pose]
    assert demo.printed.splitlines()[-1] == f"{len(posed)} factors" and len(posed) >= 40
    example = SimpleNamespace()
    exec(SUBSCRIBER.partition("rclpy.init()")[0], vars(example))
    false_loop, other_session = deepcopy(posed[20]), deepcopy(posed[0])
    false_loop.match_id, other_session.match_session = posed[0].match_id, 7
    example.on_retraction(posed[1])
    for loop in *posed, false_loop, other_session:
        example.on_loop(loop)
    assert len(example.factors) == len(posed) + 1
    example.on_retraction(other_session)
    assert len(example.factors) == len(posed)

    graph, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
    for factor in example.factors.values():
        graph.add(factor)
    keys = [example.keys.setdefault(("", 0, "", n), len(example.keys)) for n in range(len(DRIVE))]
    poses = [gtsam.Pose3(DRIVE.odometry(n) @ T_BASE_CAMERA) for n in range(len(DRIVE))]
    noise = gtsam.noiseModel.Diagonal.Sigmas(np.repeat([0.01, 0.02], 3))
    graph.add(gtsam.PriorFactorPose3(keys[0], poses[0], noise))
    for index, (key, pose) in enumerate(zip(keys, poses, strict=True)):
        values.insert(key, pose)
        if index:
            step = poses[index - 1].between(pose)
            graph.add(gtsam.BetweenFactorPose3(keys[index - 1], key, step, noise))
    solution = gtsam.LevenbergMarquardtOptimizer(graph, values).optimize()
    truth = np.array([DRIVE.camera_pose(n)[:3, 3] for n in range(len(DRIVE))])
    positions = np.array([solution.atPose3(key).translation() for key in keys])
    assert compute_trajectory_error(truth, positions) < 0.1
    residuals = [
        compute_relative_transform(
            convert_pose_to_matrix(loop.pose.pose),
            DRIVE.relative_pose(loop.query_id, loop.match_id),
        )
        for loop in posed
    ]
    assert np.median([compute_motion_norms(residual)[0] for residual in residuals]) < 0.02


def check_one_false_loop_in_ten(demo, domain, tmp_path):
    reports = domain.collect_messages(DiagnosticArray, "/diagnostics")
    node = domain.start_node("pose_graph_node", camera_pose=CAMERA_POSE, output=tmp_path)
    odometry, loops = (
        domain.create_matched_publisher(Odometry, "odom"),
        domain.create_matched_publisher(LoopClosure, "loop_closures"),
    )
    motions = domain.create_matched_publisher(KeyframeMotion, "loop_closures/motion")
    for index in range(len(DRIVE)):
        odometry.publish(make_odometry_message(DRIVE.odometry(index), DRIVE.stamp_ns(index)))
    wait_for_counts(domain, reports, odometry=len(DRIVE))
    for motion in deepcopy(demo.motions):
        motion.has_odometry = False  # So that the node's own gate decides.
        motions.publish(motion)
    random = np.random.RandomState(0)
    for number, loop in enumerate(deepcopy(demo.loops)):
        if number % 10 == 0:
            other = (loop.match_id + random.randint(8, 48)) % 56
            loop.match_id = other
            loop.match_header = make_header(DRIVE.stamp_ns(other), loop.match_header.frame_id)
        loops.publish(loop)
    loop.match_header = make_header(5, loop.match_header.frame_id)  # From before the node started.
    loop.has_pose = True
    loops.publish(loop)
    wait_for_counts(domain, reports, odometry=len(DRIVE), loops=len(demo.loops) + 1)
    wait_for_counts(domain, reports, skipped_unknown_place=1)
    assert domain.call_service(Trigger, "pose_graph/save").success
    error = compute_evo_error(demo, tmp_path / "optimized.tum")
    print(f"ATE with one false loop in ten: {error:.3f} m")
    assert error <= 2 * compute_evo_error(demo, demo.output_directory / "optimized.tum")

    # Time jumps back: the finished graph is saved, and a new one starts.
    odometry.publish(make_odometry_message(np.eye(4), DRIVE.stamp_ns(0)))
    wait_for_counts(domain, reports, odometry=len(DRIVE) + 1, loops_used=0)
    assert node.stop_with_signal() == 0
    assert compute_evo_error(demo, tmp_path / "optimized.tum") == error
    assert np.loadtxt(tmp_path / "optimized_2.tum").shape == (8,)


def test_invalid_parameter_or_demo_source_exits_with_one_line(domain, tmp_path):
    node = domain.start_node("pose_graph_node", camera_pose="0 0 1 -90 0 -90")
    demo = domain.start_process(*DEMO, tmp_path / "missing", "--out", tmp_path / "out")
    for process, cause in (node, "camera_pose"), (demo, "missing"):
        assert process.wait_for_exit() == 1
        assert cause in process.log and len(process.log.splitlines()) == 1
    assert not (tmp_path / "out").exists()
