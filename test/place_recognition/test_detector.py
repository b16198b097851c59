import re
import threading
import time
from collections import Counter
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest

from denseloop_ros import BadFrame, Frame, LoopDetector
from denseloop_ros.common.threads import map_in_order
from denseloop_ros.errors import InferenceError
from denseloop_ros.features.runtime import Network
from denseloop_ros.sim import Drive

DRIVE = Drive()


@cache
def get_image(index):
    return DRIVE[index].image


def make_short_loop(revisit_count=8):
    """Return 20 images, then the first `revisit_count` again, on another path and lighting."""
    return [get_image(i) for i in range(20)] + [
        get_image(DRIVE.lap_start(1) + i) for i in range(revisit_count)
    ]


def run_detector(frames, **settings):
    with LoopDetector(**{"threads": 1} | settings) as detector:
        return list(detector.run(frames))


def list_loops(results):
    return [
        (result.loop.query_id, result.loop.match_id, result.loop.score)
        for result in results
        if result.loop
    ]


def add_shake(image, rng):
    shift = np.hstack([np.eye(2), rng.uniform(-2, 2, (2, 1))])
    shifted = cv2.warpAffine(image, shift, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    return np.clip(shifted + rng.normal(0, 3, shifted.shape), 0, 255).astype(np.uint8)


def test_loops_are_independent_of_threads_and_batching():
    found = list_loops(run_detector(make_short_loop()))
    assert {query for query, _, _ in found} >= set(range(21, 28))
    assert all(abs(query - 20 - match) <= 2 and 0.5 <= score < 1 for query, match, score in found)
    assert list_loops(run_detector(make_short_loop(), threads=2)) == found
    with LoopDetector(threads=2) as detector:
        results = [detector.process(frame) for frame in make_short_loop()[:22]]
        results += detector.process_batch(map(Frame, make_short_loop()[22:]))
        assert list_loops(results) == found
    assert all(result.reason and result.seconds for result in results)


def test_repeated_shaking_frame_gives_one_keyframe():
    rng = np.random.default_rng(0)
    results = run_detector(add_shake(frame, rng) for frame in make_short_loop() for _ in range(5))
    keyframes = {result.origin.id for result in results if result.keyframe}
    assert keyframes >= set(range(0, 140, 5))
    assert len(keyframes) <= 28 + 2
    assert len(list_loops(results)) >= 6


def test_blank_frames_stop_at_blank_stage():
    wall = np.tile(np.linspace(150, 200, 320).astype(np.uint8), (240, 1))
    covered = np.random.default_rng(0).normal(8, 3, (240, 320)).clip(0).astype(np.uint8)
    noise = np.random.default_rng(1).normal(128, 32, (240, 320)).clip(0, 255).astype(np.uint8)
    blanks = [np.zeros_like(wall), np.full_like(wall, 255), wall, covered, noise]
    results = run_detector([*blanks, *make_short_loop(4), *blanks])
    assert [result.stage for result in results[:5] + results[-5:]] == ["blank"] * 10


def test_static_image_region_is_not_loop_evidence():
    bumper = np.kron(np.random.default_rng(0).integers(0, 256, (6, 40, 1)), np.ones((8, 8, 3)))

    def add_bumper(image, **frame):
        return Frame(np.vstack([image[:-48], bumper.astype(np.uint8)]), **frame)

    wall, other_site = np.full_like(get_image(0), 200), Drive(seed=1)
    frames = [
        add_bumper(image)
        for image in (*make_short_loop(6)[:8], wall, *make_short_loop(6)[8:], wall)
    ]
    frames += [add_bumper(other_site[i].image, starts_session=i == 0) for i in range(8)]
    results = run_detector(frames)
    assert results[8].stage == results[27].stage == "blank"
    assert {result.origin.id for result in results[:28] if result.loop} >= set(range(22, 27))
    assert not list_loops(results[28:])


def test_sequence_does_not_continue_into_site_with_same_floor_plan():
    site, other_site = (Drive(seed=seed, rate=2, width=168) for seed in (0, 1))
    lap, end = len(site) // 2, len(site)
    first = [site[i].image for i in (*range(24), *range(lap - 24, lap), *range(end - 16, end))]
    results = run_detector(
        image[:120, :160] for image in (*first, *(other_site[i].image for i in range(8)))
    )
    assert results[len(first) - 1].loop
    assert not list_loops(results[len(first) :])


def test_parked_robot_with_pedestrians_gives_no_loops_and_stores_few_keyframes():
    def add_pedestrian(step):
        image, left = get_image(5).copy(), step * 37 % 270
        image[60:, left : left + 50] = get_image(30 + step % 7)[60:, 100:150]
        return image

    results = run_detector([*map(get_image, range(6)), *map(add_pedestrian, range(80))])
    assert not list_loops(results)
    assert sum(result.stored for result in results) <= 6 + 10


def test_pure_rotation_gives_no_loop_and_stores_one_revolution():
    panorama = np.hstack([get_image(i) for i in range(0, 48, 8)])
    results = run_detector(np.roll(panorama, -70 * step, axis=1)[:, :320] for step in range(70))
    assert not list_loops(results)
    assert "turned on the spot" in results[-1].reason
    assert not any(result.stored for result in results[34:])


def test_repeated_trajectory_stores_no_keyframes():
    results = run_detector([get_image(i) for i in range(20)] * 3)
    assert [result.stored for result in results] == [True] * 20 + [False] * 40
    assert [(query, match) for query, match, _ in list_loops(results)] == [
        (query, query % 20) for query in range(20, 60)
    ]


def test_cooldown_and_threshold_suppress_loops():
    with LoopDetector(threads=1, cooldown=2) as detector:
        results = [detector.process(get_image(i % 20)) for i in range(27)]
        assert [result.stage for result in results[20:]] == ["loop", "cooldown", "cooldown"] * 2 + [
            "loop"
        ]
        detector.settings.cooldown, detector.settings.threshold = 0, 0.99
        assert detector.process(get_image(7)).loop is None
        detector.settings.threshold = 0.5
        assert detector.process(get_image(8)).loop.match_id == 8


def test_paper_preset_has_cooldown_of_ten_keyframes():
    found = list_loops(
        run_detector([get_image(i % 20) for i in range(32)], preset="paper", threshold=0.6)
    )
    assert [(query, match) for query, match, _ in found] == [(20, 0), (31, 11)]


def test_bad_frame_consumes_its_id_and_run_continues():
    results = run_detector([get_image(0), np.zeros((0, 0), np.uint8), get_image(1)])
    assert [result.origin.id for result in results] == [0, 2]
    with LoopDetector() as detector, pytest.raises(BadFrame):
        detector.process(np.zeros(5))


def test_frame_is_accepted_again_after_inference_error(monkeypatch):
    with LoopDetector() as detector:
        with monkeypatch.context() as patch, pytest.raises(InferenceError, match="out of memory"):
            patch.setattr(
                Network, "_run_session", lambda *_: (_ for _ in ()).throw(OSError("out of memory"))
            )
            detector.process(get_image(0))
        assert detector.process(get_image(0)).stored


def test_map_in_order_bounds_concurrency_and_yields_results_before_error():
    concurrency, lock = Counter(), threading.Lock()

    def process_item(item):
        with lock:
            concurrency["current"] += 1
            concurrency["max"] = max(concurrency["max"], concurrency["current"])
        time.sleep(0.002)
        with lock:
            concurrency["current"] -= 1
        return item

    def generate_jobs():
        yield from range(40)
        raise OSError("truncated")

    outputs = []
    with pytest.raises(OSError, match="truncated"):
        outputs.extend(
            process_item(item) for item in map_in_order(process_item, generate_jobs(), threads=3)
        )
    assert outputs == list(range(40))
    assert concurrency["max"] <= 3


def test_documented_python_example_prints_loops(tmp_path, monkeypatch, capsys):
    (tmp_path / "frames").mkdir()
    for index, image in enumerate(make_short_loop(3)):
        cv2.imwrite(str(tmp_path / "frames" / f"{index:03}.jpg"), image)
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("22 ")


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_run_copies_reused_array_and_yields_results_before_source_error(preset):
    images = [cv2.cvtColor(Drive()[n].image, cv2.COLOR_BGR2GRAY) for n in range(5)]

    def generate_frames(buffer=images[0].copy()):  # noqa: B008
        for gray in images:
            buffer[:] = gray
            yield buffer
        raise OSError("unplugged")

    with LoopDetector(preset=preset, threads=1) as detector:
        expected, results = [detector.process(gray).keyframe for gray in images], []
        detector.reset()
        with pytest.raises(OSError, match="unplugged"):
            for result in detector.run(generate_frames()):
                results.append(result.keyframe)
    assert [keyframe.hash.tobytes() for keyframe in results] == [
        keyframe.hash.tobytes() for keyframe in expected
    ]
