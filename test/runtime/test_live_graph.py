"""The pose graph node's logic, with exact measurements of the generated drive."""

from dataclasses import replace

import numpy as np
import pytest

from denseloop_ros.frame import Origin, Track
from denseloop_ros.metric.pose_with_covariance import make_isotropic_covariance
from denseloop_ros.metric.rigid import compute_relative_transform, make_transform
from denseloop_ros.motion.noise import OdometryNoise
from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.motion.visual_odometry import VisualStep
from denseloop_ros.result import Loop, RelativePose
from denseloop_ros.runtime.keyframe_motion import KeyframeMotion
from denseloop_ros.runtime.live_graph import LiveGraph
from denseloop_ros.runtime.map_transform import MapTransform
from denseloop_ros.runtime.problem_log import ProblemLog
from denseloop_ros.sim.demo_results import compute_file_error
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive

DRIVE = Drive()
LAP = DRIVE.lap_start(1)
EXTRINSICS = {
    "front": T_BASE_CAMERA,
    "rear": make_transform((-0.5, 0, 0), (0, 0, 3)) @ T_BASE_CAMERA,
}
COVARIANCE = make_isotropic_covariance(0.01, 0.003)


def make_origin(index, camera="front"):
    return Origin(Track("", 0, camera), index, DRIVE.stamp_ns(index), camera)


def measure_pose(query, match, camera="front"):
    poses = (DRIVE.base_pose(index) @ EXTRINSICS[camera] for index in (match, query))
    return RelativePose(compute_relative_transform(*poses), COVARIANCE, 100)


def make_loops(camera="front"):
    return [
        Loop(
            *(make_origin(query, camera), make_origin(query - LAP, camera), 0.9),
            pose=measure_pose(query, query - LAP, camera),
        )
        for query in range(LAP, len(DRIVE))
    ]


def make_motion(index, has_odometry=True):
    return KeyframeMotion(
        make_origin(index),
        index - 1 if index else None,
        0.5,
        VisualStep(measure_pose(index, index - 1) if index else None, has_scale=True),
        scene_depth_m=3.0,
        odometry_segment=0 if has_odometry else None,
    )


def make_graph(get_extrinsics=EXTRINSICS.get, get_odometry=DRIVE.odometry):
    buffer = OdometryBuffer()
    for index in np.arange(0, len(DRIVE) - 0.9, 0.25) if get_odometry else ():
        buffer.add_pose(DRIVE.stamp_ns(index), get_odometry(index))
    return LiveGraph(OdometryNoise(0.02, 0.01), buffer, get_extrinsics)


def add_inputs(graph, loops=(), motions=()):
    for loop in loops:
        graph.add_loop(loop)
    for motion in motions:
        graph.add_keyframe(motion)
    graph.process_inputs(expects_keyframes=bool(motions))
    return graph.get_counts()


@pytest.fixture
def compute_error(tmp_path):
    return lambda graph: compute_file_error(DRIVE, graph.save_files(tmp_path))


def test_other_publishers_loops_are_gated_on_odometry_nodes(compute_error):
    loops, clean, graph = make_loops(), make_graph(), make_graph()
    add_inputs(clean, loops)
    loops[::10] = [
        replace(loop, match=make_origin((loop.match_id + 20) % LAP)) for loop in loops[::10]
    ]
    counts = add_inputs(graph, loops)
    assert (counts["loops_used"], counts["skipped_unconfirmed"]) == (len(loops) - 6, 6)
    assert compute_error(graph) < min(2 * compute_error(clean), compute_error(make_graph()) / 5)


def test_loops_lose_their_poses_while_extrinsics_are_unknown(compute_error):
    graph = make_graph(lambda frame: None)
    crossed = replace(make_loops()[0], match=make_origin(0, "rear"))
    counts = add_inputs(graph, [crossed, *make_loops()])
    assert counts["loops_loose"] == counts["loops_used"] > 50
    assert counts["skipped_unknown_mounting"] == 1
    assert "extrinsics are unknown" in next(graph.list_problems())
    assert compute_error(graph) < compute_error(make_graph()) / 2


def test_graph_bridges_odometry_restart(compute_error):
    def get_odometry(index):
        start = DRIVE.odometry(30) if index > 30 else np.eye(4)
        return compute_relative_transform(start, DRIVE.odometry(index))

    graph = make_graph(get_odometry=get_odometry)
    counts = add_inputs(graph, make_loops())
    assert counts["odometry_resets"] == 1 and counts["loops_used"] > 50
    assert compute_error(graph) < 0.15


@pytest.mark.parametrize("has_odometry", [True, False])
def test_loop_bypasses_gate_only_if_detector_had_odometry(has_odometry):
    graph, loop = make_graph(), make_loops()[0]
    shifted = make_transform((0.7, 0, 0)) @ loop.pose.transform
    loop = replace(loop, pose=replace(loop.pose, transform=shifted))
    counts = add_inputs(graph, [loop], [make_motion(n, has_odometry) for n in range(LAP + 1)])
    assert counts["loops_used"] == has_odometry


def test_retraction_restores_path_even_before_its_loop(compute_error):
    graph, (first, second, *_) = make_graph(), make_loops()
    shifted = make_transform((0.3, 0, 0)) @ first.pose.transform
    first = replace(first, pose=replace(first.pose, transform=shifted))
    graph.loops.retract_loop(second)
    assert (
        add_inputs(graph, [first, second], list(map(make_motion, range(len(DRIVE)))))["loops_used"]
        == 1
    )
    bent_error_m = compute_error(graph)
    graph.loops.retract_loop(first)
    assert graph.get_counts()["loops_used"] == 0
    assert compute_error(graph) < bent_error_m / 2


def test_lost_keyframe_messages_and_further_cameras_use_odometry(compute_error):
    graph = make_graph()
    motions = [make_motion(n) for n in range(len(DRIVE)) if n % 7 != 3]
    counts = add_inputs(graph, make_loops("rear"), motions)
    assert counts["loops_used"] > 50 and not list(graph.list_problems())
    assert compute_error(graph) < 0.03


def test_keyframes_wait_for_odometry_until_timeout():
    graph = make_graph(get_odometry=None)
    assert add_inputs(graph, motions=list(map(make_motion, range(5))))["nodes"] == 0
    assert add_inputs(graph, motions=list(map(make_motion, range(5, 15))))["nodes"] == 4


def test_map_transform_waits_for_odometry_of_pose_stamp():
    transform, buffer, T_map_odom = MapTransform(), OdometryBuffer(), make_transform((1, 2, 0))
    buffer.add_pose(DRIVE.stamp_ns(0), DRIVE.odometry(0))
    for index in 1, 2:
        transform.add_pose(DRIVE.stamp_ns(index), T_map_odom @ DRIVE.odometry(index))
    assert transform.compute_transform(buffer) is None
    buffer.add_pose(DRIVE.stamp_ns(1), DRIVE.odometry(1))
    assert np.allclose(transform.compute_transform(buffer), T_map_odom)
    transform.clear_poses()
    assert transform.compute_transform(buffer) is None


def test_problem_is_logged_once_although_its_figures_change(caplog):
    log = ProblemLog()
    for problems in ["Scale 1.40"], [], ["Scale 1.38", "Offset -0.5 s"]:
        log.set_problems(problems)
    assert caplog.messages == ["Scale 1.40.", "Offset -0.5 s."]
    assert log.problems == ["Scale 1.38", "Offset -0.5 s"]
