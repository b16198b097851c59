"""`denseloop correct` and `correct()`, from a recording to its corrected path."""

import csv
import signal
from dataclasses import replace
from functools import cache
from itertools import islice

import cv2
import numpy as np
import pytest

from denseloop_ros import LoopDetector, correct
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.source import open_source
from denseloop_ros.localization.export import read_layout
from denseloop_ros.metric.rigid import (
    compute_quaternion,
    compute_relative_transform,
    parse_pose_numbers,
)
from denseloop_ros.pose_graph.estimator import PoseEstimator
from denseloop_ros.pose_graph.files import write_tum
from denseloop_ros.pose_graph.optimizer import _Problem
from denseloop_ros.settings import Settings
from denseloop_ros.settings_parser import validate_settings
from denseloop_ros.sim.bag import write_bag, write_frames
from denseloop_ros.sim.demo_results import compute_file_error, compute_trajectory_error
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive


class CachedDrive(Drive):
    __getitem__ = cache(Drive.__getitem__)


DRIVE, SHORT_DRIVE = CachedDrive(), CachedDrive(laps=0.3)


@pytest.fixture
def run_correct(run_cli):
    return lambda *arguments: run_cli("correct", *arguments, "--threads", "1")


@pytest.mark.parametrize(("has_depth", "odometry"), [(True, "Odometry"), (False, "TF")])
def test_a_bag_gives_a_corrected_path(run_correct, tmp_path, has_depth, odometry):
    bag = write_bag(DRIVE, tmp_path / "bag", has_depth, odometry)
    status, output = run_correct(bag, "--output", directory := tmp_path / "out")
    assert status == 0 and "moved the path" in output and "warning" not in output
    before, after = (
        compute_file_error(DRIVE, directory / f"{name}.tum") for name in ("odometry", "optimized")
    )
    assert after < 0.1 * before
    assert np.array_equal(*(np.loadtxt(path)[:, 0] for path in directory.glob("*.tum")))
    assert cv2.imread(str(directory / "trajectory.png")).std() > 10
    for name in ("loops.csv", "optimized.g2o", "report.html"):
        assert (directory / name).stat().st_size > 5000
    rows = list(csv.DictReader((directory / "loops.csv").read_text().splitlines()))
    assert all(row["status"] == "accepted" and float(row["chi_squared"]) < 23 for row in rows)


@pytest.mark.parametrize("baseline", [0, 0.2])
def test_depth_or_stereo_gives_a_path_without_odometry(baseline, tmp_path):
    drive = Drive(laps=0.3, rate=2, baseline=baseline)
    bag = write_bag(drive, tmp_path / "bag", odometry=None)
    right_topic = {"right": "/camera/right/image_raw"} if baseline else {}
    source = open_source(bag, ["/camera/image_raw"], auxiliary_topics=right_topic)
    (path,) = correct(source, threads=1).paths
    indices = ((path.stamps_ns - drive.stamp_ns(0)) * drive.rate / 1e9).round().astype(int)
    truth = np.array([drive.camera_pose(index)[:3, 3] for index in indices])
    assert compute_trajectory_error(truth, path.optimized[:, :3, 3]) < 0.06


def test_ctrl_c_while_solving_stops_at_once_and_keeps_the_results(
    run_correct, tmp_path, monkeypatch
):
    take_step, optimize_session, step_counts = (
        _Problem.take_step,
        PoseEstimator.optimize_session,
        [],
    )

    def interrupt_step(problem):
        if step_counts:
            step_counts[-1] += 1
            signal.raise_signal(signal.SIGINT)  # A second one would raise KeyboardInterrupt.
        return take_step(problem)

    def start_counting(estimator):
        step_counts.append(0)
        optimize_session(estimator)

    monkeypatch.setattr(_Problem, "take_step", interrupt_step)
    monkeypatch.setattr(PoseEstimator, "optimize_session", start_counting)
    bag = write_bag(Drive(laps=1.2, rate=2), tmp_path / "bag")
    status, _ = run_correct(bag, "--output", tmp_path / "out", "--save-map", tmp_path / "site.map")
    assert status == 130 and sum(step_counts) == 1
    path_file = tmp_path / "out" / "optimized.partial.tum"
    assert len(np.loadtxt(path_file)) > len(read_layout(tmp_path / "site.map").poses) > 20


def test_one_plain_camera_gives_loops_and_says_what_a_path_needs(run_correct, tmp_path):
    status, output = run_correct(write_bag(Drive(laps=0.05), tmp_path / "bag", False, None))
    assert status == 0 and "give --odometry" in output
    assert {path.name for path in (tmp_path / "corrected").iterdir()} == {
        "loops.csv",
        "report.html",
    }


def test_mistakes_are_named_before_anything_is_written(run_correct, tmp_path):
    bag = write_bag(Drive(laps=0.05), tmp_path / "bag", odometry=None)
    (tmp_path / "mine").mkdir()
    (given := tmp_path / "mine/odometry.tum").write_text("1 0 0 0 0 0 0 1\n2 1 0 0 0 0 0 1\n")
    (tmp_path / "mm.tum").write_text("".join(f"{n} {500 * n} 0 0 0 0 0 1\n" for n in range(9)))
    for arguments, cause in [
        (("--odometry", "mm.tum"), "m/s"),
        (("--camera-pose", "0 0 0 -90 0 -90"), "radians"),
        (("--rotation-noise", "-1"), "rotation_noise"),
        (("--output", given), "expected a directory"),
        (("--output", bag), "is the source"),
        (("--odometry", given, "--output", "mine"), "would overwrite"),
    ]:
        status, output = run_correct(bag, *arguments)
        assert status == 1 and cause in output
    assert not (tmp_path / "corrected").exists() and given.read_text().startswith("1 0")


def test_a_recording_with_no_loop_keeps_its_path_and_none_of_an_earlier_run(run_correct, tmp_path):
    (directory := tmp_path / "corrected").mkdir()
    for name in ("odometry.tum", "odometry_2.tum", "optimized_2.tum", "notes.txt"):
        (directory / name).write_text("old")
    status, output = run_correct(write_bag(Drive(laps=0.05, drift=1e-4), tmp_path / "bag"))
    assert status == 0 and "No loop could be used" in output
    assert np.allclose(*(np.loadtxt(path) for path in directory.glob("*.tum")), atol=0.015)
    assert (directory / "notes.txt").exists()


def test_each_start_of_the_clock_gets_its_own_path_in_one_frame(tmp_path):
    bags = [write_frames(SHORT_DRIVE, tmp_path / name) for name in ("first", "second")]
    first, second = correct(open_source(bags), threads=1).paths
    assert np.allclose(first.optimized, second.optimized, atol=0.05)


ODOMETRY_FAULTS = {
    "sawtooth clock": lambda t, pose: (t + (t % 1 >= 0.5), pose(t)),
    "late stamp": lambda t, pose: (t - 4 * (t == 9), pose(t)),
    "outlier stamp": lambda t, pose: (t + 3600 * (t == 9), pose(t)),
    "stall": lambda t, pose: (t, pose(10 if 10 < t < 12.2 else t)),
    "restart": lambda t, pose: (
        t,
        pose(t) if t < 8.5 else compute_relative_transform(pose(8.5), pose(t)),
    ),
}


@pytest.mark.parametrize("fault", ODOMETRY_FAULTS)
def test_an_odometry_fault_costs_no_motion(fault, tmp_path):
    end = len(SHORT_DRIVE) - 1
    samples = [ODOMETRY_FAULTS[fault](n / 10, DRIVE.base_pose) for n in range(10 * end + 1)]
    write_tum(tmp_path / "a.tum", [(DRIVE.stamp_ns(t), pose) for t, pose in samples])
    source = open_source(
        write_frames(SHORT_DRIVE, tmp_path / "bag"), odometry=str(tmp_path / "a.tum")
    )
    (path,) = correct(source, threads=1).paths
    assert np.allclose(path.optimized[-1], DRIVE.base_pose(end), atol=0.12)


def test_a_late_odometry_clock_is_corrected_with_one_plain_camera(tmp_path):
    indices = range(DRIVE.lap_start(0.8))
    times = np.arange(0, len(indices), 0.1)
    write_tum(tmp_path / "a.tum", [(DRIVE.stamp_ns(t + 5), DRIVE.base_pose(t)) for t in times])
    bag = write_frames((replace(DRIVE[index], depth=None) for index in indices), tmp_path / "bag")
    correction = correct(open_source(bag, odometry=str(tmp_path / "a.tum")), threads=1)
    (problem,), (path,) = correction.problems, correction.paths
    assert "s later than the images" in problem
    assert abs(path.stamps_ns[0] - DRIVE.stamp_ns(0)) < 0.1e9


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def generate_poses():
        yield 0, np.eye(4)
        raise OSError(28, "No space left on device")

    write_tum(tmp_path / "a.tum", [(1_700_000_000_000_000_001, T_BASE_CAMERA)])
    with pytest.raises(DenseLoopError, match="No space"):
        write_tum(tmp_path / "a.tum", generate_poses())
    assert (tmp_path / "a.tum").read_text().startswith("1700000000.000000001 0.3")


@pytest.mark.parametrize("template", ["{}", "[{}]", " {} "])
@pytest.mark.parametrize("separator", [" ", ", "])
def test_camera_pose_is_parsed_as_people_type_it(template, separator):
    for rotation in (compute_quaternion(T_BASE_CAMERA), np.radians([-93, 3, -110])):
        text = template.format(separator.join(map(str, [*T_BASE_CAMERA[:3, 3], *rotation])))
        settings = validate_settings(Settings, {"camera_pose": text})
        assert np.allclose(parse_pose_numbers(settings.camera_pose), T_BASE_CAMERA)


@pytest.mark.parametrize("text", ["1 2 3", "0 0 0 -90 0 -90", "0 0 0 0 0 0 0", "0 0 nan 0 0 0"])
def test_an_invalid_camera_pose_is_refused_by_name(text):
    with pytest.raises(DenseLoopError, match="camera_pose"):
        validate_settings(Settings, {"camera_pose": text})


def test_steps_as_long_as_the_racks_period_follow_the_odometry(dataset_directory):
    directory = dataset_directory / "warehouse_monday"
    source = open_source(directory, odometry=str(directory / "odometry.tum"))
    with LoopDetector(threads=1, camera_pose=[0.2, 0, 0.8, -1.5708, 0, -1.5708]) as detector:
        frames = list(islice(source.frames(), 0, 200, 6))  # They lie 0.9 m apart.
        list(detector.run(frames))
        positions = detector.pose_estimator.graph.nodes["pose"][:, :3, 3]
        assert list(detector.pose_estimator.list_problems()) == []
    truth = np.loadtxt(directory / "groundtruth.txt")[:200:6, 1:4]
    assert compute_trajectory_error(truth, positions) < 0.1
