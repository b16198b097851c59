"""`denseloop train`: fine-tune the network on a user's images, or train one from scratch."""

import math
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from denseloop_ros.cli.torch_extra import require_torch_extra
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.files import check_outputs
from denseloop_ros.training.config import ArchitectureName, OptimizerName, TrainingConfig

DEFAULT_DRIFT_WEIGHT = 4.0


def train_network(
    sources: Annotated[list[Path], typer.Argument(help="Image directories, videos or ROS bags.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The new .safetensors file.")],
    topic: Annotated[list[str] | None, typer.Option(help="A bag's image topic.")] = None,
    aligned: Annotated[
        Path | None,
        typer.Option(help="A directory with one source per fixed camera, under varying light."),
    ] = None,
    max_images: Annotated[
        int, typer.Option(min=40, help="More images than this are subsampled.")
    ] = 20_000,
    start: Annotated[
        Path | None, typer.Option(help="The initial weights. By default, the shipped ones.")
    ] = None,
    architecture: Annotated[
        ArchitectureName | None, typer.Option(help="Train this network from random weights.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, max=10**7, help="The number of steps.")] = 400,
    minutes: Annotated[
        float | None, typer.Option(min=0.01, help="Shorten the schedule to at most this duration.")
    ] = None,
    batch: Annotated[int, typer.Option(min=2, max=512, help="Images per step.")] = 20,
    rate: Annotated[float, typer.Option(min=1e-9, max=1, help="The learning rate.")] = 1.5e-4,
    optimizer: Annotated[
        OptimizerName, typer.Option(help="The optimizer of the convolution kernels.")
    ] = OptimizerName.ADAM,
    keep: Annotated[
        float | None,
        typer.Option(min=0, help="The weight of the penalty on drift from --start. By default, 4."),
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(help="The timm name of a vision transformer to distill.")
    ] = None,
    teacher_checkpoint: Annotated[
        Path | None, typer.Option(help="The teacher's .safetensors file, instead of a download.")
    ] = None,
    distillation: Annotated[
        float, typer.Option(min=0, help="The weight of the --teacher loss.")
    ] = 8,
    compile_step: Annotated[
        bool, typer.Option("--compile", help="On a GPU, use torch.compile and a CUDA graph.")
    ] = False,
    threads: Annotated[int, typer.Option(min=0, help="The CPU thread limit; 0 is all.")] = 0,
) -> None:
    """Train the network on your own images, which need no labels.

    If a run is interrupted, the same command resumes it.
    """
    with require_torch_extra():
        import torch
        from safetensors.torch import load_file

        from denseloop_ros.training.architectures import create_random_weights
        from denseloop_ros.training.run import TrainingRun

        if teacher:
            import denseloop_ros.training.teacher  # noqa: F401
    from denseloop_ros.common.threads import count_cores
    from denseloop_ros.io.source import open_source
    from denseloop_ros.training.images import collect_aligned_scene, collect_images

    output = output.expanduser()
    if output.exists():
        raise DenseLoopError(f"{output} exists, and maps may depend on it: give another --output")
    if output.suffix.lower() == ".onnx":
        raise DenseLoopError(f"--output is {output}, expected a .safetensors file")
    if architecture and (start or keep):
        raise DenseLoopError("--architecture uses random weights, so omit --start and --keep")
    if teacher_checkpoint and not teacher:
        raise DenseLoopError("--teacher-checkpoint requires --teacher")
    if keep is None:
        keep = 0.0 if architecture else DEFAULT_DRIFT_WEIGHT
    config = TrainingConfig(
        step_count=steps,
        batch_size=batch,
        learning_rate=rate,
        drift_weight=keep,
        optimizer=optimizer,
        max_duration_s=60 * minutes if minutes else math.inf,
        teacher=teacher,
        teacher_checkpoint=teacher_checkpoint and teacher_checkpoint.expanduser(),
        distillation_weight=distillation,
        compile_step=compile_step,
    )
    torch.set_num_threads(min(threads or count_cores(), count_cores()))
    if architecture:
        weights = create_random_weights(architecture)
    else:
        weights = load_file(resolve_initial_weights(start))

    recordings = [open_source(source, topic or (), threads) for source in sources]
    scenes = {path: open_source(path, (), threads) for path in list_aligned_scenes(aligned)}
    input_files = [file for each in (*recordings, *scenes.values()) for file in each.files]
    check_outputs({"--output": output}, input_files)
    images = collect_images((f.image for each in recordings for f in each.frames()), max_images)
    aligned_scenes = [
        collect_aligned_scene((frame.image for frame in recording.frames()), str(path))
        for path, recording in scenes.items()
    ]

    run = TrainingRun(config, weights, images, aligned_scenes, output)
    image_count = len(images) + sum(map(len, aligned_scenes))
    typer.echo(f"Training on {image_count} images, on {run.device}, from step {run.step}.")
    with Progress(console=Console(stderr=True)) as progress_bar:
        task = progress_bar.add_task("Training", total=1)
        for _ in run.run_steps():
            progress_bar.update(task, completed=run.progress)
    run.write_weights()
    before, after = run.initial_validation_loss, run.compute_validation_loss()
    typer.echo(f"In {run.step} steps, the validation loss went from {before:.3f} to {after:.3f}.")
    typer.echo(f"Written to {output}. Use it with --model, or the node's `model`.")


def resolve_initial_weights(start: Path | None) -> Path:
    """Return the path of `--start` or of the shipped weights, if the detector can load them."""
    from denseloop_ros.features.backbone import Backbone
    from denseloop_ros.features.preset_selection import choose_preset
    from denseloop_ros.features.weights import TRAINED_WEIGHTS_PATH
    from denseloop_ros.settings import Settings

    path = (start or TRAINED_WEIGHTS_PATH).expanduser()
    if path.suffix.lower() == ".onnx":
        raise DenseLoopError(f"--start is {path}, expected a .safetensors file")
    Backbone(choose_preset(Settings(model=path)), path)
    return path


def list_aligned_scenes(directory: Path | None) -> list[Path]:
    if directory is None:
        return []
    directory = directory.expanduser()
    if not directory.is_dir() or not (paths := sorted(directory.glob("[!.]*"))):
        raise DenseLoopError(f"--aligned is {directory}, expected a directory with sources in it")
    return paths
