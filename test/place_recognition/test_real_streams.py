"""Real streams at the default settings: no false loop, and no regression in recall."""

from itertools import islice

import pytest

from denseloop_ros import LoopDetector
from denseloop_ros.evaluate.scoring import score_loops
from denseloop_ros.evaluate.truth import read_truth
from denseloop_ros.io.source import open_source

# Below the figures in docs/recognition.md by the variation between processors and precisions.
MIN_RECALL = {
    "city_centre_left": 0.9,
    "new_college_left": 0.79,
    "new_college_right": 0.73,
    "office_loop": 0.95,
    "campus_day": 0.97,
    "campus_night": 0.95,
    "campus_night_across": 0.8,
    "corridor": 0.75,
}


@pytest.mark.parametrize("stream", MIN_RECALL)
def test_detector_reaches_min_recall_without_false_loops(dataset_directory, stream):
    with LoopDetector(threads=1) as detector:
        results = detector.run(open_source(dataset_directory / stream / "frames").frames())
        loops = [
            (loop.query_id, loop.match_id, loop.score)
            for result in results
            for loop in result.loops
        ]
    scored = score_loops(read_truth(dataset_directory / stream), loops)
    assert scored.false == []
    assert scored.too_recent == 0
    assert scored.recall >= MIN_RECALL[stream]


@pytest.mark.parametrize(
    ("stream", "frames", "unmapped"),
    [
        ("new_college_right", range(190), [*range(30), *range(60, 94)]),  # The cloister.
        ("new_college_right", range(228, 480), range(250, 300)),  # Around a lawn.
        ("office_loop", range(84), [*range(10, 20), *range(30, 40)]),
    ],
)
def test_unmapped_location_gives_no_false_loop_under_perceptual_aliasing(
    dataset_directory, stream, frames, unmapped
):
    truth, loops = read_truth(dataset_directory / stream), []
    revisits = set(truth.get_pairs()[0].tolist())
    source = islice(
        open_source(dataset_directory / stream / "frames").frames(), frames.start, frames.stop
    )
    with LoopDetector(threads=1) as detector:
        for frame in source:
            detector.mapping = frame.id not in unmapped or frame.id in revisits
            for loop in detector.process(frame).loops:
                loops.append((loop.query_id, loop.match_id, loop.score))
    scored = score_loops(truth, loops)
    assert scored.false == []
    assert len(loops) >= 10


def test_sequence_stops_at_unmarked_gap_under_perceptual_aliasing(dataset_directory):
    stream = dataset_directory / "new_college_right"
    truth = read_truth(stream)
    revisits = set(truth.get_pairs()[0].tolist())
    frames = islice(open_source(stream / "frames").frames(), 190)
    kept = [frame for frame in frames if frame.id in revisits or frame.id // 27 % 2]
    with LoopDetector(threads=1) as detector:
        results = detector.run(frame.image for frame in kept)
        found = [loop for result in results for loop in result.loops]
    loops = [(kept[loop.query_id].id, kept[loop.match_id].id, loop.score) for loop in found]
    assert score_loops(truth, loops).false == [] and len(loops) >= 10
