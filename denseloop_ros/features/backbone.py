"""The network that computes feature maps: a DenseNet, or an exported ONNX model."""

from pathlib import Path

import cv2
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from safetensors import SafetensorError
from safetensors.numpy import load_file

from denseloop_ros.common.view import resize_image
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.features import weights
from denseloop_ros.features.densenet import (
    BlockFeatures,
    DenseNet,
    FloatFeatures,
    Weights,
    build_float_densenet,
    build_rgb_planes,
    read_densenet,
)
from denseloop_ros.features.int8 import build_int8_densenet
from denseloop_ros.features.onnx_builder import UINT8, Dimension, OnnxGraphBuilder
from denseloop_ros.keyframe import MAX_CELLS
from denseloop_ros.presets import Preset

HEAD_TENSOR_NAMES = [
    f"{head}.{part}" for head in ("head", "p1", "p2", "p3.1") for part in ("weight", "bias")
]


class Backbone:
    def __init__(self, preset: Preset, model: Path | None = None) -> None:
        self.preset = preset
        shipped_path = weights.TRAINED_WEIGHTS_PATH if preset.is_trained else None
        self.path = (model and model.expanduser()) or shipped_path or weights.fetch_weights()
        if not self.path.is_file():
            raise DenseLoopError(f"model: there is no file {self.path}")
        self._is_exported = self.path.suffix.lower() == ".onnx" and not preset.is_trained
        self.heads: Weights = {}  # A trained network's heads and VLAD centers.
        if self._is_exported:
            self.size, self.grid, self._channels = _read_exported_shapes(self.path)
        else:
            stride, self.size = 2 ** (preset.block_count + 1), preset.input_size
            self.grid = (self.size[1] // stride, self.size[0] // stride)
        if model or shipped_path:
            self._read_network()  # Report an invalid model before its codebook.
        self.identity = {
            "preset": preset.stored_name,
            "weights": (
                weights.compute_file_digest(self.path) if model or shipped_path else weights.SHA256
            )[:12],
            "layer": "exported" if self._is_exported else f"block {preset.block_count}",
            "input size": "{}x{}".format(*self.size),
        }

    def prepare_input(self, image: np.ndarray, normalized_view: np.ndarray) -> np.ndarray:
        """One frame as the graph takes it: H×W×3 RGB, or H×W×1 gray."""
        if not self.preset.uses_color:
            return resize_image(normalized_view, self.size)[..., None]
        to_rgb = cv2.COLOR_BGR2RGB if image.ndim == 3 else cv2.COLOR_GRAY2RGB
        return cv2.cvtColor(resize_image(image, self.size), to_rgb)

    def get_input_shape(self, batch: Dimension) -> list[Dimension]:
        return [batch, self.size[1], self.size[0], 3 if self.preset.uses_color else 1]

    def build_blocks(
        self, graph: OnnxGraphBuilder, batch: Dimension, on_cpu: bool
    ) -> list[BlockFeatures]:
        """Add the input "pixels" and the network to a graph. The last features are the cells."""
        pixels = graph.add_input("pixels", UINT8, self.get_input_shape(batch))
        if (net := self._read_network()) is None:
            features = graph.include_model(onnx.load(self.path), build_rgb_planes(graph, pixels))
            return [FloatFeatures(features, self._channels)]
        if on_cpu and self.preset.int8:
            return build_int8_densenet(graph, net, pixels, self.size)
        return build_float_densenet(graph, net, pixels)

    def _read_network(self) -> DenseNet | None:
        """Read anew for each graph, since keeping the weights takes more memory than a graph."""
        if self._is_exported:
            return None
        try:
            arrays = load_file(self.path)
            if self.preset.is_trained:
                self.heads = {
                    name: arrays[name].astype("f4") for name in (*HEAD_TENSOR_NAMES, "centres")
                }
            return read_densenet(arrays, self.preset.block_count)
        except (SafetensorError, LookupError, ValueError, TypeError) as error:
            raise DenseLoopError(
                f"model: {self.path} is not from `denseloop train`, nor DenseNet-121's weights "
                f"as .safetensors, nor an .onnx from `denseloop export` ({error})"
            ) from error


def _read_exported_shapes(path: Path) -> tuple[tuple[int, int], tuple[int, int], int]:
    """The input's width and height, the output's rows and columns, and its channels."""
    try:
        graph = onnx.load(path).graph
        (_, color_count, height, width), (_, channels, rows, columns) = (
            [size.dim_value for size in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.output)
        )
        if color_count != 3 or not all((height, width, channels, rows, columns)):
            raise ValueError(
                "expected an N×3×H×W input and an N×C×h×w output, with only N variable"
            )
        if rows * columns > MAX_CELLS:
            raise ValueError(f"its feature map has more than {MAX_CELLS} cells")
    except (DecodeError, ValueError) as error:
        raise DenseLoopError(
            f"model: {path} is not a backbone from `denseloop export` ({error})"
        ) from error
    return (width, height), (rows, columns), channels
