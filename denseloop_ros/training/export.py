"""Exports a layer of a torch network as an ONNX backbone, which the detector runs without torch.

The input `image` is N×3×H×W float32, RGB from 0 to 1, and only N may vary. The output `features`
is N×C×h×w and non-negative, with C a multiple of 4.
"""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import onnx
import onnxruntime
import torch

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.features.backbone import MAX_CELLS
from denseloop_ros.features.onnx_builder import IR_VERSION, OPSET
from denseloop_ros.training.layers import InputSize, LayerExtractor
from denseloop_ros.training.networks import Network

RELATIVE_TOLERANCE = 1e-3  # A fraction of the largest feature value.


def list_layers(network: Network, input_size: InputSize) -> dict[str, tuple[int, ...]]:
    """Return the C, h and w of every exportable layer of `network`, in execution order."""
    names = [name for name, _ in network.module.named_modules() if name]
    with torch.no_grad(), translate_input_errors(network, input_size):
        feature_maps = LayerExtractor(network, names, input_size).extract_feature_maps(
            create_random_images(1, input_size)
        )
    return {
        name: tuple(feature_map.shape[1:])
        for name, feature_map in feature_maps.items()
        if feature_map[0, 0].numel() <= MAX_CELLS
    }


def export_layers(
    network: Network, outputs: Mapping[str, str], input_size: InputSize
) -> onnx.ModelProto:
    """Return a graph with `outputs` (output name: layer name), verified against torch."""
    image = create_random_images(1, input_size)
    with torch.no_grad(), translate_input_errors(network, input_size):
        extractor = LayerExtractor(network, list(outputs.values()), input_size)
        expected = [feature_map.numpy() for feature_map in extractor(image)]
    for layer, feature_map in zip(outputs.values(), expected, strict=True):
        check_feature_map(network, layer, feature_map)

    with translate_errors(f"{network.name} cannot be exported to ONNX"):
        # Tracing and verifying at different batch sizes proves that N is dynamic.
        model = trace_to_onnx(extractor, create_random_images(2, input_size), list(outputs))
        for output, feature_map in zip(model.graph.output, expected, strict=True):
            shape = ["N", *feature_map.shape[1:]]
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        actual = session.run(None, {"image": image.numpy()})
    for onnx_map, feature_map in zip(actual, expected, strict=True):
        tolerance = RELATIVE_TOLERANCE * feature_map.max()
        if (
            onnx_map.shape != feature_map.shape
            or not np.abs(onnx_map - feature_map).max() <= tolerance
        ):
            raise DenseLoopError(
                f"the ONNX and torch features of {network.name} differ by over {tolerance:.2g}"
            )
    return model


def check_feature_map(network: Network, layer: str, feature_map: np.ndarray) -> None:
    if not np.isfinite(feature_map).all():
        cause = "its weights are not finite"
        if network.missing_keys:
            cause = (
                f"{len(network.missing_keys)} tensors are missing or of another shape, "
                f"starting with {network.missing_keys[0]}"
            )
        raise DenseLoopError(f"the checkpoint does not fit {network.name} up to {layer}: {cause}")
    if (cell_count := feature_map[0, 0].size) > MAX_CELLS:
        raise DenseLoopError(
            f"layer '{layer}' has {cell_count} cells, expected at most {MAX_CELLS}; "
            "choose a later layer or a smaller --size"
        )
    if not feature_map.any():
        raise DenseLoopError(f"layer '{layer}' has no positive output; choose another layer")


def trace_to_onnx(
    extractor: LayerExtractor, images: torch.Tensor, outputs: list[str]
) -> onnx.ModelProto:
    file = io.BytesIO()
    # With gradients on, torchvision's attention avoids a fused operator that ONNX lacks.
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")  # They warn of static image sizes, which are intended.
        torch.onnx.export(
            extractor,
            (images,),
            file,  # type: ignore[arg-type,unused-ignore]
            input_names=["image"],
            output_names=outputs,
            dynamic_axes={name: {0: "N"} for name in ["image", *outputs]},
            opset_version=OPSET,
            dynamo=False,  # The newer exporter starts at opset 18.
        )
    model = onnx.load_from_string(file.getvalue())
    model.ir_version = IR_VERSION
    return model


def create_random_images(count: int, input_size: InputSize) -> torch.Tensor:
    return torch.rand(count, 3, *input_size, generator=torch.Generator().manual_seed(0))


def translate_input_errors(network: Network, input_size: InputSize) -> AbstractContextManager[None]:
    return translate_errors(
        f"{network.name} does not accept {input_size[1]}×{input_size[0]} images"
    )


@contextmanager
def translate_errors(problem: str) -> Iterator[None]:
    """Convert any third-party exception to a `DenseLoopError` of `problem` and its first line."""
    try:
        yield
    except DenseLoopError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DenseLoopError(f"{problem}: {cause}") from error
