"""A small ONNX graph builder, so that each step of feature extraction reads like its equations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17
IR_VERSION = 8  # What the oldest supported ONNX Runtime reads.
FLOAT, UINT8, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.UINT8, onnx.TensorProto.BOOL
INT32 = onnx.TensorProto.INT32

TensorName = str  # The name of a tensor in the graph.
Dimension = int | str  # Along one axis. A name stands for any size.


class OnnxGraphBuilder:
    """Collects operators. Fixed input shapes fix all shapes, as a CUDA graph requires."""

    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", OPSET)]
        self.model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=opsets)
        self._graph = self.model.graph
        self._graph.name = "denseloop"

    def add_input(self, name: str, kind: int, shape: Sequence[Dimension]) -> TensorName:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def add_output(
        self, name: str, kind: int, value: TensorName, shape: Sequence[Dimension] | None = None
    ) -> None:
        """Give `shape` if a buffer is to be bound: older ONNX Runtimes cannot infer it."""
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, kind, shape))

    def add_op(self, kind: str, *inputs: Any, **attributes: Any) -> TensorName:
        """Add an operator. An input that is not a `TensorName` becomes a constant."""
        names = [
            item if isinstance(item, TensorName) else self._add_constant(item) for item in inputs
        ]
        result = f"{kind}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, names, [result], result, **attributes))
        return result

    def include_model(self, other: onnx.ModelProto, value: TensorName) -> TensorName:
        """Feed `value` to another model's only input, and return its first output."""
        inner = onnx.compose.add_prefix_graph(other.graph, "backbone/")
        self._graph.node.append(helper.make_node("Identity", [value], [inner.input[0].name]))
        self._graph.node.extend(inner.node)
        self._graph.initializer.extend(inner.initializer)
        return inner.output[0].name

    def _add_constant(self, item: Any) -> TensorName:
        array = np.asarray(item)
        if array.dtype.kind == "f":
            array = array.astype(np.float32, copy=False)
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name
