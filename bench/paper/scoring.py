"""Scores a similarity matrix against the ground truth, and formats the tables."""

from dataclasses import dataclass

import numpy as np

from denseloop_ros.evaluate.rules import GroundTruth
from denseloop_ros.evaluate.scoring import Score, score_loops, score_paper_protocol

CANDIDATE_COUNT = 10


@dataclass
class Evaluation:
    score: Score
    paper: Score  # Under the protocol of section 4.1.
    candidate_recall: float  # The fraction of loop frames with a true match among their nearest.


def evaluate_similarities(truth: GroundTruth, similarity: np.ndarray) -> Evaluation:
    """Each frame proposes the most similar one that is old enough."""
    gap = truth.rules.min_gap
    is_eligible = np.tri(len(similarity), k=-gap, dtype=bool)
    queries = np.arange(gap, len(similarity))
    allowed = np.where(is_eligible, similarity, -np.inf)[queries]
    matches = np.argsort(-allowed, axis=1, kind="stable")[:, :CANDIDATE_COUNT].ravel()
    queries = queries.repeat(CANDIDATE_COUNT)
    candidates = np.column_stack([queries, matches, similarity[queries, matches]])
    loops = candidates[::CANDIDATE_COUNT]
    return Evaluation(
        score_loops(truth, loops),
        score_paper_protocol(truth, loops),
        score_loops(truth, candidates).recall,
    )


def format_mean_percent(values: list[float]) -> str:
    """Format the mean of `values` in percent, with half their range if there are several."""
    spread = f" ±{50 * np.ptp(values):.1f}" if len(values) > 1 else ""
    return f"{100 * np.mean(values):.1f}{spread}"


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) + "\n"
