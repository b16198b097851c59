"""`denseloop replay`: publish a recording on ROS 2 topics."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from denseloop_ros.cli.options import SourceOptions, add_source_options
from denseloop_ros.cli.progress import show_progress
from denseloop_ros.errors import DenseLoopError


@add_source_options
def replay_recording(
    source: SourceOptions,
    rate: Annotated[
        float,
        typer.Option(
            metavar="HZ",
            min=0,
            max=10_000,
            help="Frames a second. With 0, each goes as soon as a detector node can take it.",
        ),
    ] = 0,
    namespace: Annotated[
        str, typer.Option(metavar="NAME", help="Images are published on NAME/image_raw.")
    ] = "/camera",
) -> None:
    """Publish a directory of images, a video or a bag on ROS 2 topics."""
    recording = source.open_recording()
    if not find_spec("rclpy"):
        raise DenseLoopError("replay needs ROS 2: source its setup.bash and the workspace's")
    from denseloop_ros.nodes.replay import Player, open_spinning_node

    with (
        open_spinning_node("denseloop_replay") as node,
        show_progress(recording.length) as update_progress,
    ):

        def iterate_frames() -> Iterator[Any]:
            for count, frame in enumerate(recording, 1):
                yield frame
                update_progress(count, "")

        count = Player(node, namespace, recording).play_frames(iterate_frames(), rate)
    typer.echo(f"Published {count} frames.")
    if recording.truncation_reason:
        raise DenseLoopError(recording.truncation_reason)
