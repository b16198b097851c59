"""Batches frames for inference: large batches on a GPU, and small ones on a CPU."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import numpy as np
import onnx

from denseloop_ros.features.onnx_builder import Dimension
from denseloop_ros.features.runtime import BoundNetwork, Network

GPU_BATCH_SIZES = (1, 4, 16)  # Other numbers of frames are padded to the next of these.
CPU_BATCH_SIZE = 2  # It amortizes the overhead of each operator. More would only take memory.

Arrays = Sequence[np.ndarray]  # One frame's inputs, or its outputs.
GraphFactory = Callable[[Dimension, bool], onnx.ModelProto]  # Given the batch size and `on_cpu`.


class GpuEngine:
    """One thread owns every graph, so memory does not grow with the number of calling threads."""

    def __init__(self, build_graph: GraphFactory, device: str) -> None:
        def load_network(size: int) -> BoundNetwork:
            network = BoundNetwork(build_graph(size, False), device)
            network.warm_up()
            return network

        self._gpu_thread = ThreadPoolExecutor(1, "gpu")
        self._networks = dict(
            zip(GPU_BATCH_SIZES, self._gpu_thread.map(load_network, GPU_BATCH_SIZES), strict=True)
        )

    def run_frames(self, frames: Sequence[Arrays], use_all_threads: bool) -> list[Arrays]:
        return _run_in_batches(self._run_padded, frames, GPU_BATCH_SIZES[-1])

    def _run_padded(self, *inputs: np.ndarray) -> list[np.ndarray]:
        count = len(inputs[0])
        size = min(size for size in GPU_BATCH_SIZES if size >= count)
        padded = (each.take(range(size), axis=0, mode="clip") for each in inputs)
        outputs = self._gpu_thread.submit(self._networks[size].run_batch, *padded).result()
        return [each[:count] for each in outputs]


class CpuEngine:
    def __init__(self, build_graph: GraphFactory, threads: int) -> None:
        self._build_graph, self._threads = build_graph, threads
        self._networks: dict[int, Network] = {}
        self._load_lock = Lock()
        self._get_network(threads).warm_up()

    def run_frames(self, frames: Sequence[Arrays], use_all_threads: bool) -> list[Arrays]:
        """Without `use_all_threads`, it runs on the calling thread only."""
        return _run_in_batches(
            self._get_network(self._threads if use_all_threads else 1).run_batch,
            frames,
            CPU_BATCH_SIZE,
        )

    def _get_network(self, threads: int) -> Network:
        with self._load_lock:
            if threads not in self._networks:
                self._networks[threads] = Network(self._build_graph("frames", True), "cpu", threads)
            return self._networks[threads]


def _run_in_batches(
    run: Callable[..., Arrays], frames: Sequence[Arrays], batch_size: int
) -> list[Arrays]:
    outputs: list[Arrays] = []
    for first in range(0, len(frames), batch_size):
        inputs = map(np.array, zip(*frames[first : first + batch_size], strict=True))
        outputs += zip(*run(*inputs), strict=True)
    return outputs
