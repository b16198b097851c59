"""Selects the inference device, records why, and falls back to the CPU if the GPU fails."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from threading import Lock

from denseloop_ros.errors import DenseLoopError, InferenceError
from denseloop_ros.features import cuda
from denseloop_ros.features.engines import Arrays, CpuEngine, GpuEngine, GraphFactory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    name: str
    reason: str
    fell_back: bool = False  # A GPU was in use, and failed.


class InferenceRunner:
    """Any thread may call `run_frames`."""

    engine: GpuEngine | CpuEngine

    def __init__(self, build_graph: GraphFactory, requested_device: str, threads: int) -> None:
        self._build_graph, self._may_fall_back, self._threads = (
            build_graph,
            requested_device == "auto",
            threads,
        )
        self._fallback_lock = Lock()
        reason = "it was requested"
        if requested_device != "cpu":
            gpu = "cuda" if requested_device == "auto" else requested_device
            try:
                self.engine = _start_gpu_engine(build_graph, gpu)
                self.device = Device(
                    gpu, "a GPU was found" if requested_device == "auto" else reason
                )
                return
            except InferenceError as error:
                if requested_device != "auto":
                    raise DenseLoopError(
                        f"device: cannot use {requested_device}: {error}"
                    ) from error
                reason = str(error)
        self.engine, self.device = CpuEngine(build_graph, threads), Device("cpu", reason)

    def run_frames(self, frames: Sequence[Arrays], use_all_threads: bool) -> list[Arrays]:
        engine = self.engine
        try:
            return engine.run_frames(frames, use_all_threads)
        except InferenceError as error:
            if isinstance(engine, CpuEngine) or not self._may_fall_back:
                raise
            self._fall_back_to_cpu(error)
        return self.engine.run_frames(frames, use_all_threads)

    def _fall_back_to_cpu(self, error: InferenceError) -> None:
        """Permanent, since most CUDA errors persist until the process ends."""
        with self._fallback_lock:
            if not self.device.fell_back:
                log.warning("The GPU failed, so detection continues on the CPU: %s", error)
                self.engine = CpuEngine(self._build_graph, self._threads)
                self.device = Device("cpu", f"the GPU failed: {error}", fell_back=True)


def _start_gpu_engine(build_graph: GraphFactory, device: str) -> GpuEngine:
    cuda.load_libraries(device)
    try:
        return GpuEngine(build_graph, device)
    except InferenceError:
        if device == "tensorrt":
            cuda.check_tensorrt_libraries()
        raise
