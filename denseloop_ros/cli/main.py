"""The entry point: dispatches to the subcommand, and prints a user error as one line."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

import denseloop_ros
from denseloop_ros.errors import DenseLoopError

# Each is "module:function", or "module:app" for a group of commands.
COMMANDS = {
    "detect": "detect:detect_loops",
    "correct": "correct:correct_trajectory",
    "locate": "locate:locate_images",
    "codebook": "codebook:fit_codebook_file",
    "eval": "eval:evaluate_loops",
    "map": "map:app",
    "train": "train:train_network",
    "fit": "fit:fit_decision_model",
    "export": "export:export_backbone",
    "fetch": "fetch:download_weights",
    "doctor": "doctor:check_installation",
    "replay": "replay:replay_recording",
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"denseloop {denseloop_ros.__version__}")
        raise typer.Exit


_VERSION_OPTION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    _configure_logging()
    atexit.register(gc.freeze)  # Freeing every library's objects would take a tenth of a second.
    # Import only the requested command, to keep start-up time low.
    names = [name for name in arguments[:1] if name in COMMANDS] or COMMANDS
    try:
        build_app(names)(arguments, prog_name="denseloop")
    except (DenseLoopError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )

    @app.callback()
    def parse_global_options(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
        """Find loop closures in camera images."""

    for name in names:
        module, _, attribute = COMMANDS[name].partition(":")
        command = getattr(import_module(f"{__package__}.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


class _ConsoleHandler(logging.Handler):
    """Looks up `sys.stderr` each time, because the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        print(level + record.getMessage(), file=sys.stderr)


def _configure_logging() -> None:
    logger = logging.getLogger("denseloop_ros")
    logger.handlers = [_ConsoleHandler()]
    logger.setLevel(logging.INFO)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Silence the decoders' own messages, which unlike ours do not identify the frame.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    warnings.filterwarnings("ignore", module="PIL")
