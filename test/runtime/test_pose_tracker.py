"""A robot's pose in a map, frame by frame, with no ROS."""

import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from test_poses_in_maps import CachedDrive

from denseloop_ros import LoopDetector
from denseloop_ros.localization.export import read_layout
from denseloop_ros.metric.rigid import (
    T_BODY_OPTICAL,
    compute_motion_norms,
    compute_pose_sigmas,
    compute_relative_transform,
    make_transform,
)
from denseloop_ros.runtime.pose_tracker import PoseTracker, TrackingState
from denseloop_ros.sim.drive import T_BASE_CAMERA
from tools.scenarios.visit import Visit

MAP = Path(__file__).parents[1] / "store/maps/format_2.map"  # Frames 0 to 13 of this drive.
DRIVE = CachedDrive()


def compute_distance(first, second):
    return compute_motion_norms(compute_relative_transform(first, second))[0]


class Robot:
    def __init__(self, detector, has_odometry, extrinsics):
        self.detector, self.extrinsics = detector, extrinsics
        self.tracker = PoseTracker(detector, has_odometry)

    def add_frame(self, frame, index):
        """Return the distance from the map's own odometry at `index`, or None while lost."""
        frame = replace(frame, extrinsics=self.extrinsics)
        pose = self.tracker.add_frame(frame, self.detector.process(frame))
        return pose and compute_distance(DRIVE.odometry(index), pose.base.pose)

    def drive_route(self, indices):
        return list(map(self.add_frame, Visit(DRIVE, indices), indices))


@contextmanager
def start_robot(has_odometry=True, extrinsics=T_BASE_CAMERA, **settings):
    with LoopDetector(threads=1, **settings) as detector:
        yield Robot(detector, has_odometry, extrinsics)


@pytest.mark.parametrize("mode", ["map", "save_map"])
def test_a_kidnapped_robot_that_stands_still_is_found(mode, tmp_path):
    with start_robot(**{mode: shutil.copy(MAP, tmp_path)}) as robot:
        errors = robot.drive_route([2, 3, 4, 11, 11, 11])
    assert errors[2] < 0.1 and errors[-1] < 0.1 and max(filter(None, errors)) < 0.1


def test_a_robot_that_is_carried_out_of_the_map_is_lost_at_once():
    with start_robot(map=MAP) as robot:
        errors = robot.drive_route([2, 3, 4, 30, 4, 5, 40, 41])
    assert [error is None for error in errors] == [0, 0, 0, 1, 0, 0, 1, 1]


def test_a_kidnap_with_turning_wheels_gives_no_wrong_pose_and_marks_no_twin():
    indices = [1, 2, 3, 10, 11, 12, 13]
    frames, slip = list(Visit(DRIVE, indices)), make_transform((0.5, 0, 0))
    frames[3:] = [replace(frame, odometry=slip @ frame.odometry) for frame in frames[3:]]
    with start_robot(map=MAP) as robot:
        errors = list(map(robot.add_frame, frames, indices))
        assert not robot.detector.pose_estimator.graph.nodes["is_aliased"].any()
    assert errors[-1] < 0.1 and max(filter(None, errors)) < 0.1


def test_with_one_plain_camera_each_keyframe_is_located_alone():
    with start_robot(has_odometry=False, map=MAP) as robot:
        errors = [
            robot.add_frame(replace(DRIVE[n], odometry=None, depth=None), n) for n in (5, 40, 9)
        ]
    assert errors[0] < 0.1 and errors[1] is None and errors[2] < 0.1


def test_missing_extrinsics_are_named():
    with start_robot(extrinsics=None, map=MAP) as robot:
        assert robot.drive_route([5, 6]) == [None, None]
        assert robot.tracker.state is TrackingState.NO_EXTRINSICS


def test_spinning_wheels_do_not_move_the_pose():
    with start_robot(map=MAP) as robot:
        indices = range(2, 7)
        assert robot.drive_route(indices)[-1] < 0.1
        *_, last = Visit(DRIVE, indices)
        errors = [
            robot.add_frame(
                replace(
                    last,
                    stamp_ns=last.stamp_ns + n * 10**9,
                    odometry=last.odometry @ make_transform((0.25 * n, 0, 0)),
                ),
                6,
            )
            for n in range(1, 30)
        ]
        assert robot.tracker.state is TrackingState.WHEELS_SPINNING
    assert max(filter(None, errors), default=0) < 0.5


def scale_focal_length(frame, factor):
    matrix = frame.calibration.matrix @ np.diag([factor, factor, 1])
    return replace(frame, calibration=replace(frame.calibration, matrix=matrix))


@pytest.mark.parametrize(
    ("extrinsics", "focal_factor"),
    [(T_BASE_CAMERA @ T_BODY_OPTICAL.T, 1), (T_BASE_CAMERA, 1.05), (T_BASE_CAMERA, 1.2)],
)
def test_a_wrong_calibration_gives_no_pose_beyond_three_sigmas(extrinsics, focal_factor):
    indices = range(DRIVE.lap_start(1) + 2, DRIVE.lap_start(1) + 11)
    with start_robot(extrinsics=extrinsics, map=MAP) as robot:
        for frame, index in zip(Visit(DRIVE, indices), indices, strict=True):
            robot.add_frame(scale_focal_length(frame, focal_factor), index)
            if pose := robot.tracker.pose:
                error = compute_relative_transform(DRIVE.base_pose(index), pose.base.pose)
                bounds = 3 * np.array(compute_pose_sigmas(pose.base.covariance))
                assert (compute_motion_norms(error) < np.add(bounds, (0.05, 0.02))).all()
            else:
                assert robot.tracker.state.value


@pytest.mark.parametrize("has_depth", [True, False])
@pytest.mark.parametrize("focal_factor", [0.8, 1.2])
def test_a_wrong_focal_length_is_named_until_it_is_fixed(focal_factor, has_depth):
    indices = range(DRIVE.lap_start(1) + 2, DRIVE.lap_start(1) + 11)
    states = []
    with start_robot(map=MAP) as robot:
        for frame, index in zip(Visit(DRIVE, indices), indices, strict=True):
            frame = frame if has_depth else replace(frame, depth=None)
            is_wrong = index < indices[5]
            robot.add_frame(scale_focal_length(frame, focal_factor if is_wrong else 1), index)
            states.append(robot.tracker.state)
    assert states[4] is TrackingState.WRONG_FOCAL_LENGTH
    assert TrackingState.WRONG_FOCAL_LENGTH not in states[5:]


@pytest.mark.parametrize("yaw_rad", [np.pi / 2, np.pi])
def test_extrinsics_with_a_wrong_yaw_are_named_after_the_first_step(yaw_rad):
    extrinsics = make_transform(rotation_vector=(0, 0, yaw_rad)) @ T_BASE_CAMERA
    with start_robot(extrinsics=extrinsics, map=MAP) as robot:
        assert robot.drive_route(range(2, 6))[1:] == [None] * 3
        assert robot.tracker.state is TrackingState.WRONG_EXTRINSICS


def test_a_slightly_wrong_pitch_widens_the_covariance():
    extrinsics = make_transform(rotation_vector=(0, 0.2, 0)) @ T_BASE_CAMERA
    with start_robot(extrinsics=extrinsics, map=MAP) as robot:
        robot.drive_route([5, 5])
        assert 0.2 / 3 < compute_pose_sigmas(robot.tracker.pose.base.covariance)[1] < 0.2


def test_mapping_continues_in_the_map_frame_after_a_pause(tmp_path):
    indices, errors = range(9, 21), []
    with start_robot(save_map=(path := Path(shutil.copy(MAP, tmp_path)))) as robot:
        for frame, index in zip(Visit(DRIVE, indices), indices, strict=True):
            robot.detector.mapping = index not in (15, 16)
            errors.append(robot.add_frame(frame, index))
    assert max(errors[2:]) < 0.15
    layout = read_layout(path, session=2)
    stored = {9 + (stamp - DRIVE.stamp_ns(0)) // 10**9: pose for stamp, pose in layout.poses}
    assert not layout.omitted_count and max(stored) > 17 and not stored.keys() & {15, 16}
    for index, pose in stored.items():
        assert compute_distance(DRIVE.odometry(index) @ T_BASE_CAMERA, pose) < 0.15


def test_a_mapping_robot_is_lost_while_its_view_contradicts_its_odometry(tmp_path):
    indices = [20, 0, 1, 2, 3, 30, 3, 4, 5, 40, 41]  # It is switched on, and then carried.
    with start_robot(save_map=tmp_path / "map") as robot:
        errors = [
            robot.add_frame(replace(frame, odometry=DRIVE.odometry(0) @ frame.odometry), index)
            for frame, index in zip(Visit(DRIVE, indices), indices, strict=True)
        ]
    assert [n for n, error in zip(indices, errors, strict=True) if error is None] == [30, 40, 41]
    assert max(filter(None, errors[1:])) < 0.05
    assert read_layout(tmp_path / "map").omitted_count == 4


@pytest.mark.parametrize("get_shift_s", [lambda n: 3600 * (n == 5), lambda n: -3 * (n >= 6)])
def test_a_map_gets_right_poses_although_the_clock_jumps(get_shift_s, tmp_path):
    with start_robot(save_map=tmp_path / "map") as robot:
        for index in range(11):
            stamp_ns = DRIVE.stamp_ns(index + get_shift_s(index))
            assert robot.add_frame(replace(DRIVE[index], stamp_ns=stamp_ns), index) is not None
    layout = read_layout(tmp_path / "map")
    assert len(layout.poses) == 11
    for index, (_, pose) in enumerate(layout.poses):
        assert compute_distance(DRIVE.camera_pose(index), pose) < 0.1
