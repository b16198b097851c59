"""The figures, as files small enough to be committed with the docs."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from denseloop_ros.evaluate.scoring import Score

PANEL_SIZE_INCHES = 3.6


def plot_panels(panels: dict[str, dict[str, Score]], path: Path) -> None:
    """PR curves side by side, with one legend for all."""
    figure = Figure(
        figsize=(PANEL_SIZE_INCHES * len(panels) + 1.8, PANEL_SIZE_INCHES), layout="constrained"
    )
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, scores) in zip(row, panels.items(), strict=True):
        for name, score in scores.items():
            axes.plot(score.curve.recall, score.curve.precision, label=name, linewidth=1.2)
        axes.set(title=title, xlabel="Recall", xlim=(0, 1), ylim=(0.5, 1.01))
        axes.grid(alpha=0.3)
    row[0].set_ylabel("Precision")
    row[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
    save_figure(figure, path)


def plot_matrices(
    pairs: tuple[np.ndarray, np.ndarray], matrices: dict[str, np.ndarray], path: Path
) -> None:
    """The ground truth, then each matrix, from white at its median to black in its top 0.5%."""
    truth = np.zeros_like(next(iter(matrices.values())))
    truth[pairs] = truth[pairs[::-1]] = 1
    panels = {"Ground truth": truth, **matrices}
    figure = Figure(figsize=(3 * len(panels), 3.2), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, matrix) in zip(row, panels.items(), strict=True):
        low, high = (0, 1) if matrix is truth else np.percentile(matrix, [50, 99.5])
        axes.imshow(matrix, cmap="Greys", vmin=low, vmax=high)
        axes.set_title(title, fontsize="medium")
    save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=90)
    palette = Image.open(path).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE)
    palette.save(path, optimize=True)
