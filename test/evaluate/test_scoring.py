import json
import runpy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.evaluate.rules import ScoringRules
from denseloop_ros.evaluate.scoring import score_loops, score_paper_protocol
from denseloop_ros.evaluate.truth import PairTruth, read_truth


def make_second_lap_truth(frame_count, **rules):
    """Frame 100 + i revisits frame i."""
    return PairTruth(np.arange(frame_count) + 100, np.arange(frame_count), ScoringRules(**rules))


@pytest.mark.parametrize("stream", ["city_centre_left", "new_college_left", "office_loop"])
def test_score_loops_agrees_with_reference_scorer(dataset_directory, stream):
    reference = runpy.run_path(str(dataset_directory.parent / "score.py"))["score"]
    truth = read_truth(dataset_directory / stream)
    rng = np.random.default_rng(0)
    pairs = np.column_stack(truth.get_pairs())
    max_offset = 3 * truth.rules.tolerance
    near = pairs[rng.integers(len(pairs), size=400)] + rng.integers(
        -max_offset, max_offset + 1, (400, 2)
    )
    ids = np.abs(np.vstack([near, rng.integers(pairs.max(), size=(60, 2))]))
    scores = np.round(np.r_[rng.uniform(0.3, 1, 400), rng.uniform(0, 0.6, 60)], 2)  # With ties.
    loops = [(int(q), int(m), float(s)) for (q, m), s in zip(ids, scores, strict=True)]

    expected, actual = reference(dataset_directory / stream, loops), score_loops(truth, loops)

    assert min(expected[key] for key in ("false_loops", "unlabelled", "too_recent")) > 0
    for key in expected.keys() - {"stream"}:
        assert getattr(actual, key) == expected[key], key
    assert truth.rules.model_dump().items() >= (
        json.loads((dataset_directory / stream / "stream.json").read_text()).items()
    )


def test_score_loops_matches_worked_example():
    loops = [(100, 0, 0.9), (100, 0, 0.85), (300, 7, 0.8), (101, 1, 0.7), (102, 101, 0.99)]
    result = score_loops(make_second_lap_truth(4), loops)
    assert result.curve.recall.tolist() == [0, 0.25, 0.25, 0.25, 0.5]
    assert result.curve.precision == pytest.approx([1, 1, 1, 1 / 2, 2 / 3])
    assert result.average_precision == pytest.approx(0.25 + 0.25 * 2 / 3)
    assert (result.recall_at_full_precision, result.too_recent) == (0.25, 1)
    assert result.false == [(300, 7, 0.8)]


def test_true_loop_tied_with_false_loop_is_not_at_full_precision():
    assert (
        score_loops(
            make_second_lap_truth(4), [(100, 0, 0.5), (300, 7, 0.5)]
        ).recall_at_full_precision
        == 0
    )


@pytest.mark.parametrize("protocol", [score_loops, score_paper_protocol])
def test_empty_loops_score_zero_and_empty_truth_is_rejected(protocol):
    result = protocol(make_second_lap_truth(4), [])
    assert (result.recall, result.false_loops, result.average_precision) == (0, 0, 0)
    with pytest.raises(DenseLoopError, match="no loop"):
        protocol(make_second_lap_truth(0), [(100, 0, 1)])


def test_paper_protocol_expects_one_detection_per_skip_window():
    truth = make_second_lap_truth(33)
    loops = [(100, 0, 1), (110, 50, 1), (111, 11, 1), (122, 22, 1)]
    assert (score_loops(truth, loops).recall, score_loops(truth, loops).false_loops) == (3 / 33, 1)
    paper = score_paper_protocol(truth, loops)
    assert (paper.loop_frames, paper.recall, paper.false_loops) == (3, 1, 0)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(100, 170), st.tuples(st.booleans(), st.integers(1, 6))))
def test_paper_curve_equals_separate_run_for_each_threshold(detections):
    loops = [(q, q - 100 + (not is_true), s) for q, (is_true, s) in detections.items()]
    curve = score_paper_protocol(make_second_lap_truth(71), loops).curve
    assert curve.threshold.tolist() == sorted({s for _, s in detections.values()}, reverse=True)
    for threshold, precision, recall in zip(*vars(curve).values(), strict=True):
        outcomes, frame = [], 0
        while frame <= 170:
            if frame in detections and detections[frame][1] >= threshold:
                outcomes.append(detections[frame][0])
                frame += 10
            frame += 1
        assert (precision, recall) == pytest.approx((np.mean(outcomes), sum(outcomes) / 7))
