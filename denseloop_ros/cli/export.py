"""`denseloop export`: convert a layer of another network to an ONNX backbone."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from denseloop_ros.cli.torch_extra import require_torch_extra
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.files import check_outputs, write_file_atomically
from denseloop_ros.io.outputs.ownership import is_exported_model

MIN_SIDE_PX, MAX_SIDE_PX = 32, 1024
RgbValues = tuple[float, float, float] | None


def export_backbone(
    network: Annotated[str, typer.Argument(help="A timm name, or torchvision/NAME.")],
    layer: Annotated[str | None, typer.Argument(help="Omit it to list the layers.")] = None,
    output: Annotated[Path, typer.Option(help="The .onnx file to write.")] = Path("backbone.onnx"),
    checkpoint: Annotated[
        Path | None, typer.Option(help="Your own weights for that network (.safetensors).")
    ] = None,
    size: Annotated[str, typer.Option(help="The network's input, WIDTHxHEIGHT.")] = "224x224",
    mean: Annotated[
        RgbValues, typer.Option(help="R G B from 0 to 1, if not the network's.")
    ] = None,
    std: Annotated[RgbValues, typer.Option(help="R G B from 0 to 1, if not the network's.")] = None,
) -> None:
    """Export a layer of a torchvision or timm network as a backbone for --model."""
    height_width, output = parse_size(size), output.expanduser()
    if output.suffix.lower() != ".onnx":
        raise DenseLoopError(f"--output is {output.name}, expected an .onnx file")
    if not output.parent.is_dir():
        raise DenseLoopError(f"cannot write --output {output}: its directory does not exist")
    check_outputs({"--output": output}, [checkpoint], can_replace=is_exported_model)
    if not all(0 <= value <= 1 for value in mean or ()):
        raise DenseLoopError(f"--mean is {mean}, expected values from 0 to 1")
    if not all(0 < value <= 1 for value in std or ()):
        raise DenseLoopError(f"--std is {std}, expected values above 0 and at most 1")
    with require_torch_extra():
        from denseloop_ros.training.export import export_layers, list_layers
        from denseloop_ros.training.networks import build_network, load_network

    if layer is None:
        for name, shape in list_layers(build_network(network), height_width).items():
            typer.echo(f"{name:56} {format_shape(shape)}")
        return

    loaded_network = load_network(network, checkpoint and checkpoint.expanduser())
    loaded_network.mean, loaded_network.std = mean or loaded_network.mean, std or loaded_network.std
    model = export_layers(loaded_network, {"features": layer}, height_width)
    write_file_atomically(output, [model.SerializeToString()])
    shape = tuple(axis.dim_value for axis in model.graph.output[0].type.tensor_type.shape.dim[1:])
    typer.echo(f"{output}: {format_shape(shape)}. It needs a codebook of its own:")
    typer.echo(f"  denseloop codebook SOURCE --model {shlex.quote(str(output))} --output FILE")


def parse_size(text: str) -> tuple[int, int]:
    """Return the height and width of `text`, which is WIDTHxHEIGHT or the side of a square."""
    match = re.fullmatch(r"\s*(\d{1,6})(?:\s*[xX×, ]\s*(\d{1,6}))?\s*", text)
    width, height = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not all(MIN_SIDE_PX <= side <= MAX_SIDE_PX for side in (width, height)):
        raise DenseLoopError(
            f"--size is {text!r}, expected WIDTHxHEIGHT, each from {MIN_SIDE_PX} to {MAX_SIDE_PX}"
        )
    return height, width


def format_shape(shape: tuple[int, ...]) -> str:
    channels, rows, columns = shape
    return f"{channels} channels, {columns}×{rows} cells"
