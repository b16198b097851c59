"""Fits a model with each site left out in turn, applies the margin, and scores the results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from denseloop_ros.decision_model import DecisionModel
from denseloop_ros.training.decision.dataset import PairDataset
from denseloop_ros.training.decision.margin import Margin, choose_margin
from denseloop_ros.training.decision.optimizer import optimize_model
from denseloop_ros.training.decision.pairs import FALSE, TRUE, RecordedRun
from denseloop_ros.training.decision.runs import WHOLE_RUN


class StreamScore(NamedTuple):
    recall: float  # In the whole stream.
    immediate_recall: float  # Counting only the loops that are published at once.
    false_count: int  # In the whole stream.
    total_false_count: int  # In all of its runs.
    max_false_logit: float  # In all of its runs.


class FitResult(NamedTuple):
    model: DecisionModel
    margin: Margin
    scores: dict[str, StreamScore]  # By stream.
    # From the fit without the stream's site, at the same margin. Ambiguous streams have none.
    held_out_scores: dict[str, StreamScore]


def fit_model(runs: Sequence[RecordedRun], step_count: int) -> FitResult:
    """`runs` must come from two sites or more that are not ambiguous."""
    held_out_models = {
        site: optimize_model(PairDataset([run for run in runs if run.site != site]), step_count)
        for site in dict.fromkeys(run.site for run in runs if not run.is_ambiguous)
    }
    streams = {
        stream: PairDataset([run for run in runs if run.stream == stream])
        for stream in dict.fromkeys(run.stream for run in runs)
    }
    stream_sites = {run.stream: run.site for run in runs if not run.is_ambiguous}

    def compute_excesses(margin: Margin) -> list[float]:
        """Return the logit of each site's strongest false pair, when the site is left out."""
        return [
            max(
                score_stream(streams[stream], margin.apply_to_model(model)).max_false_logit
                for stream in stream_sites
                if stream_sites[stream] == site
            )
            for site, model in held_out_models.items()
        ]

    margin = choose_margin(compute_excesses)
    model = margin.apply_to_model(optimize_model(PairDataset(runs), step_count))
    return FitResult(
        model,
        margin,
        {stream: score_stream(dataset, model) for stream, dataset in streams.items()},
        {
            stream: score_stream(streams[stream], margin.apply_to_model(held_out_models[site]))
            for stream, site in stream_sites.items()
        },
    )


def score_stream(dataset: PairDataset, model: DecisionModel) -> StreamScore:
    """`dataset` holds the runs of one stream.

    A query's loop is its best pair when it arrives if that passes, and otherwise its last.
    """
    logits = dataset.compute_logits(model)
    best = dataset.find_best_pairs(logits)
    values = np.take_along_axis(logits.values, best, axis=1)
    is_immediate = values[0] > 0
    labels = dataset.labels[np.where(is_immediate, *best)]
    is_true, is_false = ((labels == label) & (values[1] > 0) for label in (TRUE, FALSE))
    is_whole = dataset.expand_runs([run.name == WHOLE_RUN for run in dataset.runs])[best[0]]
    whole_run = next(run for run in dataset.runs if run.name == WHOLE_RUN)
    return StreamScore(
        np.count_nonzero(is_true & is_whole) / whole_run.revisit_count,
        np.count_nonzero(is_true & is_whole & is_immediate) / whole_run.revisit_count,
        int(np.count_nonzero(is_false & is_whole)),
        int(np.count_nonzero(is_false)),
        float(values[dataset.labels[best] == FALSE].max(initial=-np.inf)),
    )


def format_result(result: FitResult) -> str:
    width = max(map(len, result.scores))
    columns = "recall %  at once  false  in all runs  strongest"
    lines = [
        f"The margin is {result.margin.logits:.2f} logits, "
        f"and sequences have {result.margin.sequence_weight:.2f} of their fitted weight.",
        f"{'':{width}}  {'With every site':{len(columns)}} | With the stream's site left out",
        f"{'':{width}}  {columns} | {columns}",
    ]
    for stream, score in result.scores.items():
        halves = (
            f"{100 * each.recall:8.1f} {100 * each.immediate_recall:8.1f} {each.false_count:6} "
            f"{each.total_false_count:12} {each.max_false_logit:10.2f}"
            for each in (score, result.held_out_scores.get(stream))
            if each
        )
        lines.append(f"{stream:{width}}  {' | '.join(halves)}")
    return "\n".join(lines)
