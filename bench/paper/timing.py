"""CPU time on one thread, which depends on the arrays' shapes and not on their values."""

import time
from collections.abc import Callable

import faiss
import numpy as np

from bench.paper import encodings
from bench.paper.stream import HASH_LENGTHS
from denseloop_ros.features import wvlad
from denseloop_ros.features.lsh import draw_random_signs

MAP_FRAMES = 1000
CELLS, CHANNELS = 49, 1024
DIMENSIONS = encodings.CENTER_COUNT * CHANNELS // wvlad.POOL


def measure_cpu_time(function: Callable[[], object], repeats: int = 20) -> float:
    """Return the CPU seconds of one call of `function`, in the best of five rounds."""
    rounds = []
    for _ in range(5):
        start = time.process_time()
        for _ in range(repeats):
            function()
        rounds.append((time.process_time() - start) / repeats)
    return min(rounds)


def measure_pca_time_ratio() -> float:
    rng = np.random.default_rng(0)
    frame = rng.random((CELLS, CHANNELS), np.float32)
    axes = rng.random((CHANNELS, CHANNELS // wvlad.POOL), np.float32)
    project = encodings.compile_step(lambda graph, cells: graph.add_op("MatMul", cells, axes), 2)
    pool = encodings.compile_step(wvlad.max_pool_channels, 2)
    return measure_cpu_time(lambda: project(frame)) / measure_cpu_time(lambda: pool(frame))


def measure_search_times() -> list[list[str]]:
    """For one query against `MAP_FRAMES`: how much faster than exact search, and bytes a frame."""
    rng = np.random.default_rng(0)
    vectors = rng.random((MAP_FRAMES, DIMENSIONS), np.float32)
    exact = measure_cpu_time(lambda: (vectors @ vectors[0]).argmax(), 2)
    signs = draw_random_signs(DIMENSIONS, rng)

    def measure_row(bits: int) -> list[str]:
        step, hashes = (
            encodings.compile_hasher(signs, bits),
            rng.integers(0, 256, (MAP_FRAMES, bits // 8), "u1"),
        )
        hashing = measure_cpu_time(lambda: np.packbits(step(vectors[0])))
        search = measure_cpu_time(lambda: faiss.knn_hamming(hashes[:1], hashes, 1))
        speedups = [f"{exact / cost:,.0f}×" for cost in (search, hashing + search)]
        return [f"{bits} bits", *speedups, f"{bits // 8:,}"]

    return [["Exact", "1×", "1×", f"{vectors[0].nbytes:,}"], *map(measure_row, HASH_LENGTHS)]
