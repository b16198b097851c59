"""Replays a training step as one CUDA graph, since launching its kernels takes most of its time."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP_CALLS = 3


class CudaGraphFunction:
    """Each call has the effect of one call of `function`, which must not synchronize with the host.

    `function` must update its state in place. Each replay overwrites the previous result.
    """

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._function, self._call_count = function, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self) -> Tensor:
        self._call_count += 1
        if self._call_count <= _WARM_UP_CALLS:  # They compile, select kernels and allocate state.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function()
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if self._call_count == _WARM_UP_CALLS + 1:
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._result = self._function()
        self._graph.replay()
        return self._result
