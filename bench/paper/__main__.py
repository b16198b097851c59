"""The paper's experiments, as tables and PR curves: python -m bench.paper DATA"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer
from threadpoolctl import threadpool_limits

from bench.paper import encodings, timing
from bench.paper.figures import plot_matrices, plot_panels
from bench.paper.networks import DENSENET, NETWORKS
from bench.paper.scoring import (
    Evaluation,
    evaluate_similarities,
    format_markdown_table,
    format_mean_percent,
)
from bench.paper.stream import Stream
from denseloop_ros.errors import DenseLoopError

STREAMS = ("new_college_left", "new_college_right", "city_centre_left")
MEASURES: dict[str, Callable[[Evaluation], float]] = {
    "Average precision": lambda evaluation: evaluation.score.average_precision,
    "Recall at 100% precision": lambda evaluation: evaluation.score.recall_at_full_precision,
    "Average precision, the paper's protocol": lambda evaluation: (
        evaluation.paper.average_precision
    ),
    "A true match among the nearest ten": lambda evaluation: evaluation.candidate_recall,
}
DISTANCES = {
    "euclidean": encodings.compute_euclidean_similarity,  # The paper's.
    "cosine": encodings.compute_cosine_similarity,  # The same, of normalized vectors.
}
Matrices = dict[str, np.ndarray]


def compare_decouplings(stream: Stream, seed: int) -> Matrices:
    return {
        "DBF, VLAD": stream.compute_encoded_products("DenseNet", "VLAD", seed),
        "DBC, VLAD": stream.compute_encoded_products("DenseNet DBC", "VLAD", seed),
    }


def compare_reductions(stream: Stream, _: int) -> Matrices:
    return {
        f"{name}, {distance_name}": distance(stream.compute_reduced_products(name))
        for distance_name, distance in DISTANCES.items()
        for name in ("No reduction", "4-max-pooling", "PCA-256")
    }


def compare_encodings(stream: Stream, seed: int) -> Matrices:
    return {"DenseNet, WVLAD": stream.compute_wvlad_matrices(seed)["Exact"]} | {
        f"{features}, {encoding}": stream.compute_encoded_products(features, encoding, seed)
        for features in ("DenseNet", "SIFT", "ORB")
        for encoding in ("VLAD", "BoW")
    }


def compare_weights(stream: Stream, seed: int) -> Matrices:
    return {
        "WVLAD": stream.compute_wvlad_matrices(seed)["Exact"],
        "VLAD": stream.compute_encoded_products("DenseNet", "VLAD", seed),
    }


def run_experiment(
    experiment: Callable[[Stream, int], Matrices], streams: list[Stream], seeds: int, plot: Path
) -> str:
    """One table a measure. The curves are those of the first seed."""
    results: dict[str, dict[str, list[Evaluation]]] = {stream.name: {} for stream in streams}
    for stream in streams:
        for seed in range(seeds):
            print(f"{plot.stem}: {stream.name}, seed {seed}", file=sys.stderr)
            for method, matrix in experiment(stream, seed).items():
                results[stream.name].setdefault(method, []).append(
                    evaluate_similarities(stream.truth, matrix)
                )
    curves = {name: {m: runs[0].score for m, runs in row.items()} for name, row in results.items()}
    plot_panels(curves, plot)
    tables = []
    for title, measure in MEASURES.items():
        rows = [
            [
                method,
                *(format_mean_percent(list(map(measure, row[method]))) for row in results.values()),
            ]
            for method in results[streams[0].name]
        ]
        tables.append(format_markdown_table([title, *results], rows))
    return "\n".join(tables)


def compare_networks(stream: Stream, titles: list[str], output: Path) -> str:
    products, not_run = {}, []
    for title in NETWORKS:
        try:
            if title not in titles:
                raise DenseLoopError("not requested")
            print(f"networks: {title}", file=sys.stderr)
            products[title] = stream.compute_layer_products(title)
        except DenseLoopError as error:
            not_run.append(f"- Not run: {title} ({error})\n")

    rows, panels = [], {}
    for distance_name, distance in DISTANCES.items():
        best = panels[f"{stream.name}, {distance_name}"] = {}
        for title, layers in products.items():
            evaluations = {
                name: evaluate_similarities(stream.truth, distance(dots))
                for name, dots in layers.items()
            }
            scores = [evaluation.score for evaluation in evaluations.values()]
            best[title] = max(scores, key=lambda score: score.average_precision)
            for layer, evaluation in evaluations.items():
                figures = [
                    format_mean_percent([measure(evaluation)]) for measure in MEASURES.values()
                ]
                rows.append([distance_name, title, layer, *figures])
    plot_panels(panels, output / "networks.png")

    # Figure 6 sets DenseNet against Xception, whose nearest relative here is Inception v3.
    matrices = {
        "WVLAD": stream.compute_wvlad_matrices(0)["Exact"],
        "DenseNet-121, last layer": encodings.compute_euclidean_similarity(
            stream.compute_reduced_products("No reduction")
        ),
    }
    for other_network in [title for title in ("Xception", "Inception v3") if title in products][:1]:
        matrices[f"{other_network}, last layer"] = encodings.compute_euclidean_similarity(
            [*products[other_network].values()][-1]
        )
    plot_matrices(stream.truth.get_pairs(), matrices, output / "matrices.png")
    return (
        format_markdown_table(["Distance", "Network", "Layer", *MEASURES], rows)
        + "\n"
        + "".join(not_run)
    )


def main(
    data: Annotated[Path, typer.Argument(help=f"The directory with {', '.join(STREAMS)}.")],
    output: Annotated[Path, typer.Option(help="For the curves and tables.")] = Path("out/paper"),
    cache: Annotated[Path, typer.Option(help="Empty it if the code changes.")] = Path("out/cache"),
    network: Annotated[list[str] | None, typer.Option(help="Only these; repeat it.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Draws, for WVLAD, VLAD and LSH.")] = 3,
) -> None:
    if unknown := set(network or ()) - set(NETWORKS):
        raise typer.BadParameter(f"{', '.join(unknown)} is not one of {', '.join(NETWORKS)}")
    if missing := [name for name in STREAMS if not (data / name / "frames").is_dir()]:
        raise typer.BadParameter(f"{data / missing[0]} has no directory named frames")
    output.mkdir(parents=True, exist_ok=True)
    streams = [Stream(data / name, cache) for name in STREAMS]
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        header = ["Speed against exact search", "Search", "Hashing and search", "Bytes a frame"]
        sections = {
            "DBF and DBC": run_experiment(
                compare_decouplings, streams, 1, output / "decoupling.png"
            ),
            "Reduction": run_experiment(compare_reductions, streams, 1, output / "reduction.png"),
            "Encodings": run_experiment(compare_encodings, streams, 1, output / "encodings.png"),
            "Weights": run_experiment(compare_weights, streams, seeds, output / "weights.png"),
            "LSH": run_experiment(
                Stream.compute_wvlad_matrices, streams, seeds, output / "lsh.png"
            ),
            "Networks": compare_networks(streams[0], [DENSENET, *(network or NETWORKS)], output),
            "Time": format_markdown_table(header, timing.measure_search_times())
            + f"\nPCA takes {timing.measure_pca_time_ratio():.1f}× the time of 4-max-pooling.\n",
        }
    report = "\n".join(f"## {title}\n\n{text}" for title, text in sections.items())
    (output / "tables.md").write_text(report, encoding="utf-8")
    print(report)


if __name__ == "__main__":
    typer.run(main)
