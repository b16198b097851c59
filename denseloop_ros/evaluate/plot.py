"""Precision-recall curves as an image."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from denseloop_ros.evaluate.scoring import Score
from denseloop_ros.io.outputs.figures import write_figure


@rc_context({"text.parse_math": False})  # Names are text, even with a $ in them.
def plot_curves(scores: Mapping[str, Score], path: Path, title: str = "") -> None:
    figure = Figure(figsize=(6.4, 4.8), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(score.curve.recall, score.curve.precision)[0] for score in scores.values()]
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02), title=title)
    axes.grid(alpha=0.3)
    labels = [f"{name} (AP {score.average_precision:.1%})" for name, score in scores.items()]
    axes.legend(lines, labels, loc="lower left", fontsize="small")
    write_figure(path, figure, dpi=130)
