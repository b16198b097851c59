"""Scores loops against ground truth."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.evaluate.rules import GroundTruth

PAPER_SKIPPED_FRAMES = 10  # After a detection, the paper does not search this many frames.
MAX_PAPER_THRESHOLDS = 4000


@dataclass(frozen=True)
class Curve:
    """Precision and recall of the loops that score at least each threshold, strictest first."""

    threshold: np.ndarray
    precision: np.ndarray
    recall: np.ndarray


@dataclass(frozen=True)
class Score:
    """The field names are the keys of `denseloop eval --json`."""

    loop_frames: int
    recall: float
    false_loops: int
    recall_at_full_precision: float
    average_precision: float
    unlabelled: int  # Not scored: true only for a nearby query, or not covered by the truth.
    too_recent: int
    false: list[tuple[int, int, float]]  # Query id, match id and score, highest score first.
    curve: Curve


@dataclass(frozen=True)
class _LabeledLoops:
    queries: np.ndarray
    matches: np.ndarray
    scores: np.ndarray
    is_recent: np.ndarray
    is_true: np.ndarray
    is_false: np.ndarray


def score_loops(truth: GroundTruth, loops: ArrayLike) -> Score:
    """Score `loops`, N×3 rows of query id, match id and score. Each query counts at most once."""
    rows = _label_loops(truth, loops)
    is_first_detection = np.zeros(len(rows.is_true), bool)
    true_rows = np.flatnonzero(rows.is_true)
    is_first_detection[true_rows[np.unique(rows.queries[true_rows], return_index=True)[1]]] = True
    tie_ends = np.flatnonzero(np.diff(rows.scores, append=-np.inf))  # Ties share one threshold.
    true_counts, false_counts = (
        np.cumsum(is_first_detection)[tie_ends],
        np.cumsum(rows.is_false)[tie_ends],
    )
    return _summarize_scores(
        rows,
        rows.is_false,
        rows.scores[tie_ends],
        true_counts,
        false_counts,
        len(truth.loop_frames),
    )


def score_paper_protocol(truth: GroundTruth, loops: ArrayLike) -> Score:
    """Section 4.1 of the paper: after each detection, the next ten images are not searched.

    Recall is against the detections that a perfect detector would make under that rule.
    """
    rows = _label_loops(truth, loops)
    searched = np.flatnonzero(~rows.is_recent)
    best_rows = searched[np.unique(rows.queries[searched], return_index=True)[1]]
    thresholds = np.unique(rows.scores[best_rows])[::-1]
    if len(thresholds) > MAX_PAPER_THRESHOLDS:
        thresholds = thresholds[
            np.linspace(0, len(thresholds) - 1, MAX_PAPER_THRESHOLDS).astype(int)
        ]

    # Each threshold skips different frames, so one pass simulates all thresholds in parallel.
    next_searched_frames, true_counts, false_counts = np.zeros((3, len(thresholds)), np.int64)
    is_reported = np.zeros(len(rows.is_false), bool)
    for row in best_rows:
        detected = (rows.scores[row] >= thresholds) & (next_searched_frames <= rows.queries[row])
        next_searched_frames[detected] = rows.queries[row] + PAPER_SKIPPED_FRAMES + 1
        true_counts += detected & rows.is_true[row]
        false_counts += detected & rows.is_false[row]
        is_reported[row] = detected[-1]

    ideal_count, next_frame = 0, 0
    for frame in truth.loop_frames:
        if frame >= next_frame:
            ideal_count, next_frame = ideal_count + 1, frame + PAPER_SKIPPED_FRAMES + 1
    return _summarize_scores(
        rows, rows.is_false & is_reported, thresholds, true_counts, false_counts, ideal_count
    )


def _label_loops(truth: GroundTruth, loops: ArrayLike) -> _LabeledLoops:
    """Sort `loops` by descending score, and label each as too recent, true, false or unknown."""
    if not len(truth.loop_frames):
        raise DenseLoopError(
            "the ground truth has no loop under these rules, so there is no recall"
        )
    table = np.asarray(loops, dtype=float).reshape(-1, 3)
    table = table[np.argsort(-table[:, 2], kind="stable")]
    queries, matches = table[:, :2].astype(np.int64).T
    rules = truth.rules
    is_recent = (queries - matches < rules.min_gap) & (not rules.two_runs)
    is_true = ~is_recent & truth.check_pairs(queries, matches)
    is_false = ~is_recent & ~is_true & truth.check_coverage(queries) & truth.check_coverage(matches)
    for offset in range(-rules.tolerance, rules.tolerance + 1):
        is_false[is_false] = ~truth.check_pairs(queries[is_false] + offset, matches[is_false])
    return _LabeledLoops(queries, matches, table[:, 2], is_recent, is_true, is_false)


def _summarize_scores(
    rows: _LabeledLoops,
    is_reported_false: np.ndarray,
    thresholds: np.ndarray,
    true_counts: np.ndarray,
    false_counts: np.ndarray,
    loop_frame_count: int,
) -> Score:
    recall = true_counts / loop_frame_count
    precision = np.divide(
        true_counts,
        true_counts + false_counts,
        out=np.ones(len(true_counts)),
        where=true_counts + false_counts > 0,
    )
    recall_gains = np.diff(np.maximum.accumulate(recall), prepend=0)
    columns = (rows.queries, rows.matches, rows.scores)
    return Score(
        loop_frames=loop_frame_count,
        recall=float(recall[-1]) if len(recall) else 0.0,
        false_loops=int(is_reported_false.sum()),
        recall_at_full_precision=float(recall[false_counts == 0].max(initial=0)),
        average_precision=float(recall_gains @ precision),
        unlabelled=int((~rows.is_recent & ~rows.is_true & ~rows.is_false).sum()),
        too_recent=int(rows.is_recent.sum()),
        false=list(zip(*(column[is_reported_false].tolist() for column in columns), strict=True)),
        curve=Curve(thresholds, precision, recall),
    )
