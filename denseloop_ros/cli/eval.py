"""`denseloop eval`: scores any detector's loops against ground truth."""

import json
import logging
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.files import check_outputs
from denseloop_ros.io.outputs.paths import is_partial_result

if TYPE_CHECKING:
    from denseloop_ros.evaluate.rules import GroundTruth, ScoringRules
    from denseloop_ros.evaluate.scoring import Score

logger = logging.getLogger(__name__)

MAX_LISTED_FALSE_LOOPS = 5


class Protocol(str, Enum):
    frames = "frames"
    paper = "paper"


class Side(str, Enum):
    left = "left"
    right = "right"


def evaluate_loops(
    loops: Annotated[Path, Argument(help="A table of query_id, match_id and score.")],
    truth: Annotated[
        Path,
        Argument(
            help="Pairs (CSV), a matrix (.mat, text, image), a trajectory (TUM, KITTI, EuRoC), "
            "or a directory with truth.csv."
        ),
    ],
    tolerance: Annotated[
        int | None, Option(help="Frames by which a match may be off. Default: stream.json's, or 0.")
    ] = None,
    min_gap: Annotated[
        int | None, Option(help="Nearer matches are not scored. Default: stream.json's, or 50.")
    ] = None,
    protocol: Annotated[
        Protocol, Option(help="`paper` skips ten images after each detection.")
    ] = Protocol.frames,
    radius: Annotated[
        float | None, Option(help="TRUTH is a trajectory; poses within this many metres match.")
    ] = None,
    angle: Annotated[float, Option(help="With --radius: the maximum rotation, in degrees.")] = 180,
    frames: Annotated[
        Path | None, Option(help="With --radius: the frames' source, or a file of their stamps.")
    ] = None,
    side: Annotated[
        Side | None, Option(help="One camera, where TRUTH alternates left and right frames.")
    ] = None,
    one_based: Annotated[bool, Option("--one-based", help="TRUTH's pairs count from 1.")] = False,
    two_runs: Annotated[
        bool, Option("--two-runs", help="Matches are frames of another run, as with --map.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print every figure, and the curve.")] = False,
    plot: Annotated[Path | None, Option(help="Draw the PR curve (.png, .svg or .pdf).")] = None,
) -> None:
    """Score any detector's loops against ground truth."""
    from denseloop_ros.evaluate.loops import read_loops
    from denseloop_ros.evaluate.rules import read_rules
    from denseloop_ros.evaluate.scoring import score_loops, score_paper_protocol

    if plot:
        plot = plot.expanduser()
        plot = plot if plot.suffix or plot.is_dir() else plot.with_suffix(".png")
        check_outputs({"--plot": plot}, [loops, truth, frames])
    if is_partial_result(loops):
        logger.warning("%s is the partial result of a run that did not finish.", loops)
    truth_directory = truth if truth.is_dir() else truth.parent
    rules = read_rules(truth_directory, tolerance=tolerance, min_gap=min_gap, two_runs=two_runs)
    detections = read_loops(loops)
    detections.check_runs(rules.two_runs)

    ground_truth: GroundTruth
    if radius is None:
        from denseloop_ros.evaluate.truth import read_truth

        if frames or angle != 180:
            raise DenseLoopError("--frames and --angle are for a trajectory, which needs --radius")
        ground_truth = read_truth(truth, rules, one_based=one_based, side=side and side.value)
    else:
        from denseloop_ros.evaluate.trajectory import TrajectoryTruth, read_stamps, read_trajectory

        if side or one_based:
            raise DenseLoopError("--side and --one-based are not for a trajectory")
        poses = read_trajectory(truth)
        poses = poses.sample_at_stamps(read_stamps(frames)) if frames else poses
        poses.check_covers(detections.rows[:, :2], detections.stamps_s)
        ground_truth = TrajectoryTruth(poses, radius, angle, rules)

    result = (score_paper_protocol if protocol is Protocol.paper else score_loops)(
        ground_truth, detections.rows
    )
    if plot:
        from denseloop_ros.evaluate.plot import plot_curves

        plot_curves({loops.name: result}, plot)
    if as_json:
        metrics = {"protocol": protocol.value, **rules.model_dump(), **asdict(result)}
        typer.echo(json.dumps(metrics, default=lambda array: array.tolist()))
    else:
        typer.echo(_format_table(result, rules, protocol))


def _format_table(result: "Score", rules: "ScoringRules", protocol: Protocol) -> str:
    unit = "loops, by the paper's protocol" if protocol is Protocol.paper else "loop frames"
    gap = "two runs" if rules.two_runs else f"min gap {rules.min_gap}"
    rows = [
        ("Recall", f"{result.recall:.1%} of {result.loop_frames} {unit}"),
        ("False loops", str(result.false_loops)),
        ("Recall at 100% precision", f"{result.recall_at_full_precision:.1%}"),
        ("Average precision", f"{result.average_precision:.1%}"),
        ("Not scored", f"{result.too_recent} too recent, {result.unlabelled} beside the labels"),
        ("Rules", f"tolerance {rules.tolerance}, {gap}"),
    ]
    for index, (query, match, value) in enumerate(result.false[:MAX_LISTED_FALSE_LOOPS]):
        rows.append(("" if index else "Surest false loops", f"{query} -> {match} ({value:.4g})"))
    return "\n".join(f"{name:<26}{value}" for name, value in rows)
