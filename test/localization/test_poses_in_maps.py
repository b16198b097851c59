"""Sessions and robots are joined in one frame, and single images are found in it."""

import csv
import os
import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest

from denseloop_ros import BadFrame, Frame, LoopDetector
from denseloop_ros.cli.main import main
from denseloop_ros.frame import Track
from denseloop_ros.localization.calibrations import select_calibration
from denseloop_ros.localization.export import read_layout
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    make_transform_from_quaternion,
)
from denseloop_ros.sim import Drive
from denseloop_ros.sim.bag import write_frames
from denseloop_ros.store.summary import summarize_map
from tools.scenarios.visit import Visit


class CachedDrive(Drive):
    __getitem__ = cache(Drive.__getitem__)


DRIVE = CachedDrive(drift=0.002)
LAP = DRIVE.lap_start(1)
FIRST = Visit(DRIVE, range(2, 16))


@pytest.fixture(scope="module")
def run_denseloop():
    def run(*arguments):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as end:
            patch.setattr(os, "environ", os.environ.copy())
            threads = ["--threads", "1"] * (arguments[0] != "map")
            main([*map(str, arguments), *threads])
        return end.value.code

    return run


@pytest.fixture(scope="module")
def run_correct(run_denseloop, tmp_path_factory):
    def run(visit, *options):
        """The corrected path's positions."""
        out = tmp_path_factory.mktemp("out")
        assert run_denseloop("correct", write_frames(visit, out / "bag"), "-o", out, *options) == 0
        return np.loadtxt(out / "optimized.tum")[:, 1:4]

    return run


@pytest.fixture(scope="module")
def site_map(run_correct, tmp_path_factory):
    run_correct(FIRST, "--save-map", path := tmp_path_factory.mktemp("site") / "site.map")
    return path


def convert_to_map_frame(pose):
    return compute_relative_transform(DRIVE.base_pose(FIRST.indices[0]), pose)


def compute_path_error(visit, positions):
    truth = [convert_to_map_frame(DRIVE.base_pose(index))[:3, 3] for index in visit.indices]
    return np.linalg.norm(positions - truth, axis=1).max()


def compute_max_keyframe_error(path, visits):
    return max(
        compute_motion_norms(
            compute_relative_transform(
                convert_to_map_frame(DRIVE.camera_pose(visits[session].indices[number])), pose
            )
        )[0]
        for (session, _), track in read_layout(path).tracks.items()
        for stamp, pose in track
        for number in [(stamp - DRIVE.stamp_ns(0)) // 10**9]
    )


def test_a_robot_has_no_pose_until_another_joins_it_to_the_map(
    run_correct, site_map, tmp_path, capsys
):
    path = Path(shutil.copy(site_map, tmp_path))
    visits = [FIRST, Visit(DRIVE, range(22, 32)), Visit(DRIVE, range(LAP + 10, LAP + 28))]
    run_correct(visits[1], "--save-map", path, "--robot", "b")
    assert "No loops join some of this run" in capsys.readouterr().err
    apart = summarize_map(path).sessions[1].tracks[0]
    assert (apart.placed, apart.apart) == (0, apart.keyframes)
    with LoopDetector(map=path, threads=1) as detector:
        found = detector.locate(DRIVE[26].image)
    assert (found.match.track.robot, found.pose) == ("b", None)

    assert (
        compute_path_error(visits[2], run_correct(visits[2], "--save-map", path, "--robot", "c"))
        < 0.2
    )
    layout = read_layout(path)
    assert not layout.omitted_count and len(layout.tracks) == 3 and layout.loops
    assert compute_max_keyframe_error(path, visits) < 0.3


def test_a_robot_that_is_carried_while_it_maps_is_localized_again(run_correct, site_map, tmp_path):
    path = Path(shutil.copy(site_map, tmp_path))
    visit = Visit(DRIVE, [*range(LAP + 3, LAP + 7), *range(LAP + 11, LAP + 20)])
    assert compute_path_error(visit, run_correct(visit, "--save-map", path)) < 0.2
    assert compute_max_keyframe_error(path, [FIRST, visit]) < 0.2


def test_a_robot_that_is_carried_to_a_new_area_has_no_pose_until_it_is_back(run_correct, tmp_path):
    away = Visit(DRIVE, [*range(2, 12), *range(46, 52)])
    run_correct(away, "--save-map", path := tmp_path / "away.map")
    assert read_layout(path).omitted_count >= 5 and compute_max_keyframe_error(path, [away]) < 0.1

    back = Visit(DRIVE, [*range(2, 12), *range(50, LAP + 10)])
    assert (
        compute_path_error(back, run_correct(back, "--save-map", path := tmp_path / "back.map"))
        < 0.2
    )
    assert not read_layout(path).omitted_count and compute_max_keyframe_error(path, [back]) < 0.2


def test_a_map_of_format_1_gains_poses_when_its_route_is_driven_again(run_correct, tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "store/maps/format_1.map", tmp_path))
    run_correct(FIRST, "--save-map", path)
    assert summarize_map(path, check_all=True).sessions[0].tracks[0].placed >= 8
    assert compute_max_keyframe_error(path, {0: Visit(DRIVE, range(14)), 2: FIRST}) < 0.15


def test_locate_writes_a_row_for_each_image_whatever_came_before(run_denseloop, site_map, tmp_path):
    images = {"a.png": DRIVE[LAP + 8].image, "b.png": DRIVE[35].image}
    images |= {"c.png": cv2.resize(DRIVE[LAP + 14].image, (640, 480)), "d.png": np.zeros((64, 64))}
    for name, image in images.items():
        cv2.imwrite(str(tmp_path / name), image.astype(np.uint8))
    names = [f"{tmp_path}/./{name}" for name in (*images, "missing.png", "a.png")]
    before, output = site_map.read_bytes(), tmp_path / "poses.csv"
    assert run_denseloop("locate", *names, "--map", site_map, "--output", output) == 0
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [row["image"] for row in rows] == names and rows[0] == rows[-1]
    assert [any(list(row.values())[1:]) for row in rows] == [1, 0, 1, 0, 0, 1]
    for row, index in (rows[0], LAP + 8), (rows[2], LAP + 14):
        numbers = [float(row[name]) for name in ("x", "y", "z", "qx", "qy", "qz", "qw")]
        error = compute_relative_transform(
            convert_to_map_frame(DRIVE.camera_pose(index)),
            make_transform_from_quaternion(numbers[:3], numbers[3:]),
        )
        assert (
            np.less(compute_motion_norms(error), (0.15, 0.03)).all() and row["match_session"] == "0"
        )
    assert site_map.read_bytes() == before


def test_a_picture_of_a_mapped_place_on_another_wall_gets_no_answer(site_map):
    with LoopDetector(map=site_map, threads=1) as detector:
        for index in range(3, 15, 2):
            image = DRIVE[index + 25].image.copy()
            image[60:180, 80:240] = DRIVE[index].image[60:180, 80:240]
            assert detector.locate(image) is None


def test_locate_names_a_zoomed_image_and_a_screen(run_denseloop, site_map, tmp_path, capsys):
    image, directory = DRIVE[LAP + 8].image, tmp_path / "images"
    on_screen = DRIVE[35].image.copy()
    on_screen[24:216, 32:288] = cv2.resize(image, (256, 192), interpolation=cv2.INTER_AREA)
    directory.mkdir()
    cv2.imwrite(str(directory / "1.png"), cv2.resize(image[24:216, 32:288], (640, 480)))
    cv2.imwrite(str(directory / "2.png"), on_screen)
    output = tmp_path / "poses.csv"
    assert run_denseloop("locate", directory, "--map", site_map, "--output", output) == 0
    zoomed, screen = csv.DictReader(output.read_text().splitlines())
    assert zoomed["x"] == screen["x"] == ""
    assert float(re.search(r"fits (\S+) times", zoomed["reason"])[1]) == pytest.approx(1.25, 0.04)
    warnings = capsys.readouterr().err
    assert "differ in size" in warnings and "focal length" in warnings


def test_mistakes_are_named(run_denseloop, site_map, tmp_path, capsys):
    old, out = Path(__file__).parents[1] / "store/maps/format_1.map", tmp_path / "out.tum"
    for arguments, cause in [
        (("locate", "a.png"), "give it with --map"),
        (("locate", tmp_path, "--map", site_map), "holds no images"),
        (("locate", "a.png", "--map", site_map, "-o", site_map), "would overwrite"),
        (("locate", "a.png", "--map", site_map, "-o", tmp_path / "a.csv"), "none of the images"),
        (("map", "export", old, "-o", out), "correct --save-map"),
        (("map", "export", site_map, "-o", out, "--session", "7"), "session 7"),
        (("map", "export", site_map, "-o", tmp_path / "a.png"), "names the TUM file"),
    ]:
        assert run_denseloop(*arguments) == 1 and cause in capsys.readouterr().err


def test_export_writes_each_keyframes_pose_and_a_picture(run_denseloop, site_map, tmp_path):
    assert run_denseloop("map", "export", site_map, "--output", tmp_path / "site.tum") == 0
    rows = np.loadtxt(tmp_path / "site.tum")
    truth = [
        convert_to_map_frame(DRIVE.camera_pose(FIRST.indices[round(t) - 1]))[:3, 3]
        for t in rows[:, 0]
    ]
    assert len(rows) == summarize_map(site_map).keyframes and np.allclose(
        rows[:, 1:4], truth, atol=0.1
    )
    assert cv2.imread(str(tmp_path / "site.png")).std() > 5


def test_the_maps_calibration_is_taken_only_if_it_is_clear_which():
    ours, image = DRIVE.calibration, np.zeros((240, 320), np.uint8)
    wide = replace(ours, matrix=ours.matrix * [[0.7], [1], [1]])
    known = {Track("", 0, "left"): ours, Track("", 1, "left"): ours}
    assert np.array_equal(select_calibration(Frame(image), known).matrix, ours.matrix)
    assert select_calibration(Frame(image[:, :200]), known) is None
    known[Track("", 0, "right")] = wide
    assert np.array_equal(
        select_calibration(Frame(image, camera="right"), known).matrix, wide.matrix
    )
    with pytest.raises(BadFrame, match="several cameras"):
        select_calibration(Frame(image), known)
