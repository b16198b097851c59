"""No false loop and no missed revisit, for any camera motion."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest

from denseloop_ros import Frame, LoopDetector
from denseloop_ros.evaluate.scoring import score_loops
from denseloop_ros.evaluate.truth import read_truth
from denseloop_ros.io.source import open_source
from denseloop_ros.metric.rigid import make_transform
from denseloop_ros.sim import Drive
from tools.scenarios.random_trajectory import RandomTrajectory


def run_detector(frames, **settings):
    with LoopDetector(threads=1, **settings) as detector:
        return list(detector.run(frames))


def list_loops(results):
    return [(loop.query_id, loop.match_id, loop.score) for each in results for loop in each.loops]


@pytest.fixture(scope="module")
def read_image(dataset_directory):
    list_files = cache(lambda stream: sorted((dataset_directory / stream / "frames").iterdir()))
    return lambda stream, index: cv2.imread(str(list_files(stream)[index]))


@pytest.fixture(scope="module")
def poster(dataset_directory):
    return cv2.imread(str(min((dataset_directory / "rgbd_room/color").iterdir())))


@pytest.mark.parametrize("seed", range(3))
def test_random_trajectory_closes_every_revisit_without_false_loops(seed):
    trajectory = RandomTrajectory(seed, step_m=(0.8, 0.7, 0.6)[seed])
    assert trajectory.count_faults(
        result.loop for result in run_detector(trajectory) if result.loop
    ) == ([], [], 0)


def test_travel_is_independent_of_frame_rate():
    slow, fast = (run_detector(Drive(rate=rate, laps=0.2)) for rate in (1, 10))
    slow, fast = (
        [result.keyframe.travel for result in results if result.keyframe][-1]
        for results in (slow, fast)
    )
    assert 0.7 < fast / slow < 1.4


def test_sequence_does_not_continue_across_gap_in_map(dataset_directory, read_image):
    ids = [*range(26), *range(34, 84)]
    found = list_loops(run_detector(read_image("office_loop", index) for index in ids))
    scored = score_loops(
        read_truth(dataset_directory / "office_loop"),
        [(ids[query], ids[match], score) for query, match, score in found],
    )
    assert scored.false == [] and len(found) >= 32


def test_poster_at_two_locations_gives_no_loop(read_image, poster):
    frames = [read_image("city_centre_left", index) for index in range(170, 220)]
    for start in 5, 40:
        for step in range(3):
            frames[start + step][60:180, 20 + 55 * step :][:, :160] = cv2.resize(poster, (160, 120))
    assert not list_loops(run_detector(frames))


def test_bumper_gives_no_loop_when_session_starts_elsewhere(read_image, poster, tmp_path):
    def add_bumper(stream, index, shift_px=0):
        image = read_image(stream, index)
        image[-48:] = cv2.resize(poster[150:330], (320, 48), interpolation=cv2.INTER_AREA)
        return np.roll(image, shift_px, axis=1)

    run_detector(
        (add_bumper("city_centre_left", frame_index) for frame_index in range(160, 185)),
        save_map=tmp_path / "site",
    )
    frames = [
        Frame(
            add_bumper("new_college_right", start + frame_index, 4), starts_session=frame_index == 0
        )
        for start in range(0, 1000, 250)
        for frame_index in range(4)
    ]
    assert not list_loops(run_detector(frames, map=tmp_path / "site"))


def test_repeated_occlusion_gives_no_loop(read_image):
    bus, rng = read_image("new_college_left", 300), np.random.default_rng(0)
    frames = [read_image("city_centre_left", index) for index in range(170, 180)]
    for edge in [*range(0, 720, 120)] * 8:
        image = np.roll(frames[9], rng.integers(-2, 3), axis=1)
        image[:, max(edge - 320, 0) : edge] = bus[:, max(320 - edge, 0) : max(640 - edge, 0)]
        frames.append(image)
    results = run_detector(frames)
    assert not list_loops(results)
    assert sum(result.stored for result in results[28:]) <= 4


def test_translation_along_planar_wall_closes_loop(read_image):
    wall = np.hstack([read_image("city_centre_left", index) for index in range(160, 600, 24)])
    found = list_loops(
        run_detector(np.roll(wall, -130 * step, axis=1)[:, :320] for step in range(56))
    )
    assert {query for query, _, _ in found} >= set(range(48, 56))


@pytest.mark.parametrize(("step_m", "expects_loop"), [(0, False), (0.4, True)])
def test_odometry_distinguishes_short_planar_circuit_from_pure_rotation(
    read_image, step_m, expects_loop
):
    wall = np.hstack([read_image("city_centre_left", index) for index in range(160, 600, 55)])
    frames = []
    for step in range(32):
        heading = make_transform(rotation_vector=(0, 0, 2 * np.pi * step * 100 / wall.shape[1]))
        odometry = heading @ make_transform((0, -4 * step_m, 0))
        frames.append(Frame(np.roll(wall, -100 * step, axis=1)[:, :320], odometry=odometry))
    assert bool(list_loops(run_detector(frames))) == expects_loop


def test_map_of_single_frame_sessions_matches_single_images(
    dataset_directory, read_image, tmp_path
):
    def make_single_frame_sessions(ids):
        return (
            Frame(read_image("office_loop", frame_index), frame_index, starts_session=True)
            for frame_index in ids
        )

    run_detector(make_single_frame_sessions(range(40)), save_map=tmp_path / "site")
    scored = score_loops(
        read_truth(dataset_directory / "office_loop"),
        list_loops(run_detector(make_single_frame_sessions(range(40, 84)), map=tmp_path / "site")),
    )
    assert scored.false == [] and scored.recall >= 0.5


def test_handheld_camera_closes_both_revisits_in_room(dataset_directory):
    frames = (
        replace(frame, depth=None) for frame in open_source(dataset_directory / "kitchen").frames()
    )
    results = run_detector(frames)
    found = [query for query, match, _ in list_loops(results) if query - match > 100]
    last_keyframe_count = sum(bool(each.keyframe) for each in results if each.origin.id > 300)
    assert sum(query < 270 for query in found) >= 10
    assert sum(query > 300 for query in found) > last_keyframe_count / 2 > 1
