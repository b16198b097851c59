"""Fits a codebook to images."""

from collections.abc import Iterable, Iterator

import numpy as np

from denseloop_ros.common.view import make_gray_view, normalize_exposure
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.features import lsh, wvlad
from denseloop_ros.features.backbone import Backbone
from denseloop_ros.features.cell_descriptors import apply_root_normalization, compute_principal_axes
from denseloop_ros.features.codebook import Codebook, fit_kmeans
from denseloop_ros.features.onnx_builder import FLOAT, OnnxGraphBuilder
from denseloop_ros.features.runtime import Network

CROP_COUNT = 512  # In total, over all images.
MIN_IMAGE_COUNT = 10


def fit_codebook(
    images: Iterable[np.ndarray], image_count: int, backbone: Backbone, threads: int = 1
) -> Codebook:
    """Fit to random crops of about `image_count` images. The result is deterministic."""
    graph = OnnxGraphBuilder()
    # In floats, which suits every device.
    cells = backbone.build_blocks(graph, batch=1, on_cpu=False)[-1].flatten_cells(graph)
    graph.add_output(
        "weighted", FLOAT, wvlad.build_cell_weighting(graph, wvlad.max_pool_channels(graph, cells))
    )
    graph.add_output("rooted", FLOAT, apply_root_normalization(graph, cells))
    network = Network(graph.model, "cpu", threads)

    rng = np.random.default_rng(0)
    outputs = [
        network.run_batch(
            backbone.prepare_input(crop, normalize_exposure(make_gray_view(crop)))[None]
        )
        for crop in _sample_crops(images, image_count, rng)
    ]
    weighted, normalized = (np.concatenate(part, axis=1)[0] for part in zip(*outputs, strict=True))
    # Half precision halves the shipped files, with no relevant loss.
    centers = fit_kmeans(weighted, backbone.preset.center_count).astype(np.float16)
    needs_axes = backbone.preset.verifies_candidates and not backbone.preset.is_trained
    mean, axes = compute_principal_axes(normalized) if needs_axes else np.empty((2, 0), "f")
    signs = lsh.draw_random_signs(centers.size, rng)
    return Codebook(backbone.identity, centers, signs, mean, axes.astype(np.float16))


def _sample_crops(
    images: Iterable[np.ndarray], image_count: int, rng: np.random.Generator
) -> Iterator:
    read_count = 0
    for read_count, image in enumerate(images, start=1):
        height, width = image.shape[:2]
        for _ in range(
            CROP_COUNT * (read_count - 1) // image_count, CROP_COUNT * read_count // image_count
        ):
            rows, columns = (rng.uniform(0.4, 1) * np.array([height, width])).astype(int)
            top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
            crop = image[top : top + rows, left : left + columns]
            yield np.ascontiguousarray(crop[:, :: rng.choice([-1, 1])])
    if read_count < MIN_IMAGE_COUNT:
        raise DenseLoopError(
            f"a codebook needs {MIN_IMAGE_COUNT} images, and there are only {read_count}"
        )
