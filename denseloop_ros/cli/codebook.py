"""`denseloop codebook`: fit a codebook to a user's own images."""

from pathlib import Path
from typing import Annotated

import typer

from denseloop_ros import settings_parser
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.files import check_outputs
from denseloop_ros.settings import Settings


def _make_setting_option(name: str) -> typer.models.OptionInfo:
    return typer.Option(help=Settings.model_fields[name].description)


def fit_codebook_file(
    source: Annotated[Path, typer.Argument(help="A directory of images, a video, or a ROS bag.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new codebook.")] = Path(
        "own.codebook"
    ),
    topic: Annotated[list[str] | None, typer.Option(help="A bag's camera.")] = None,
    preset: Annotated[str, _make_setting_option("preset")] = "default",
    model: Annotated[Path | None, _make_setting_option("model")] = None,
    threads: Annotated[int, _make_setting_option("threads")] = 0,
) -> None:
    """Fit a codebook to your own images. Only an exported network needs one."""
    from denseloop_ros.common.threads import limit_threads
    from denseloop_ros.features.backbone import Backbone
    from denseloop_ros.features.codebook_fitting import fit_codebook
    from denseloop_ros.features.preset_selection import choose_preset
    from denseloop_ros.io.source import open_source

    settings = settings_parser.validate_settings(
        Settings, dict(preset=preset, model=model, threads=threads)
    )
    recording = open_source(source, topic or (), settings.threads)
    output = output.expanduser()
    if output.exists():
        raise DenseLoopError(f"{output} exists, and maps may depend on it: give another --output")
    check_outputs({"--output": output}, recording.files)
    images = (frame.image for frame in recording.frames())
    backbone = Backbone(choose_preset(settings), settings.model)
    frame_count = recording.length or sum(1 for _ in open_source(source, topic or ()))
    fit_codebook(images, frame_count, backbone, limit_threads(settings.threads)).save_file(output)
    typer.echo(f"Written to {output}. Use it with --codebook, or the node's `codebook`.")
