"""Runs a graph with ONNX Runtime on the requested device, and never silently on another."""

import threading
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from denseloop_ros.errors import InferenceError
from denseloop_ros.features.weights import get_cache_directory

GPU_MEMORY_LIMIT_BYTES = 1 << 30  # For each graph's tensors. CUDA's own context is extra.
PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}


class _SessionWithoutFallback(ort.InferenceSession):
    """Raises a provider's error, where ONNX Runtime would print it and retry on the CPU.

    Before version 1.23, the constructor ignores `enable_fallback` and sets the attribute below just
    before it loads the model, so there is no public way to disable that first fallback.
    """

    @property
    def _enable_fallback(self) -> bool:
        return False

    @_enable_fallback.setter
    def _enable_fallback(self, _: bool) -> None:
        pass


class Network:
    """A loaded graph. On a CPU, several threads may run it at once."""

    def __init__(self, model: onnx.ModelProto, device: str, threads: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # Its failures are raised as exceptions.
        # Threads spin between the operators of one frame, and sleep between frames.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = _SessionWithoutFallback(
                model.SerializeToString(), options, _make_provider_list(device), enable_fallback=0
            )
        except Exception as error:  # ONNX Runtime's errors share no other base.
            raise InferenceError(f"the network did not load: {_format_error(error)}") from error
        if PROVIDERS[device] not in self._session.get_providers():
            libraries = "TensorRT, CUDA" if device == "tensorrt" else "CUDA"
            raise InferenceError(
                f"{PROVIDERS[device]} did not start: the driver, {libraries} or cuDNN is missing, "
                "or of another version than ONNX Runtime needs"
            )
        self._inputs = [each.name for each in model.graph.input]
        self._zero_inputs = [_make_zeros(each) for each in model.graph.input]

    def run_batch(self, *inputs: np.ndarray) -> list[np.ndarray]:
        try:
            return self._run_session(dict(zip(self._inputs, inputs, strict=True)))
        except Exception as error:
            raise InferenceError(f"the network failed: {_format_error(error)}") from error

    def warm_up(self) -> None:
        """The first run allocates memory and selects kernels, and only it proves that they work."""
        self.run_batch(*self._zero_inputs)

    def _run_session(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        return self._session.run(None, inputs)


class BoundNetwork(Network):
    """Keeps its buffers on the device, so that one launch of a CUDA graph replays every kernel.

    It belongs to the thread that made it. Another would overwrite the buffers, and ONNX Runtime
    would give it a CUDA graph and memory of its own.
    """

    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        super().__init__(model, device, threads=1)
        self._owner_thread = threading.current_thread()
        self._memory = "cpu" if PROVIDERS[device] == PROVIDERS["cpu"] else "cuda"
        self._outputs = {each.name: _make_zeros(each) for each in model.graph.output}
        self._binding = self._session.io_binding()
        self._buffers: dict[str, ort.OrtValue] = {}

    def _run_session(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        if threading.current_thread() is not self._owner_thread:
            raise RuntimeError("a bound graph was run by a thread that does not own it")
        if not self._buffers:
            self._bind_buffers(inputs)
        for name, array in inputs.items():
            self._buffers[name].update_inplace(array)
        self._session.run_with_iobinding(self._binding)
        return self._binding.copy_outputs_to_cpu()

    def _bind_buffers(self, inputs: dict[str, np.ndarray]) -> None:
        self._buffers = {
            name: ort.OrtValue.ortvalue_from_numpy(array.copy(), self._memory, 0)
            for name, array in (inputs | self._outputs).items()
        }
        for name in inputs:
            self._binding.bind_ortvalue_input(name, self._buffers[name])
        for name in self._outputs:
            self._binding.bind_ortvalue_output(name, self._buffers[name])


def _make_zeros(value: onnx.ValueInfoProto) -> np.ndarray:
    tensor = value.type.tensor_type
    shape = [axis.dim_value or 1 for axis in tensor.shape.dim]
    return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def _make_provider_list(device: str) -> list[Any]:
    if PROVIDERS[device] == PROVIDERS["cpu"]:
        return [PROVIDERS["cpu"]]
    cuda = {
        "enable_cuda_graph": str(int(device == "cuda")),
        "gpu_mem_limit": str(GPU_MEMORY_LIMIT_BYTES),
        "arena_extend_strategy": "kSameAsRequested",
        # Trying every kernel takes seconds for each graph, and finds none that is faster.
        "cudnn_conv_algo_search": "HEURISTIC",
        "cudnn_conv_use_max_workspace": "0",
        # By default, Ampere and later GPUs round float32 operands to TF32's 10-bit mantissa.
        "use_tf32": "0",
    }
    if device == "cuda":
        return [(PROVIDERS["cuda"], cuda)]
    cache_directory = get_cache_directory() / "tensorrt"
    cache_directory.mkdir(parents=True, exist_ok=True)
    tensorrt = {
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(cache_directory),
        "trt_max_workspace_size": str(GPU_MEMORY_LIMIT_BYTES),
    }
    return [(PROVIDERS["tensorrt"], tensorrt), (PROVIDERS["cuda"], cuda)]


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
