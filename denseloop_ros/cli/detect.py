"""`denseloop detect`: find the loops in a recording."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from denseloop_ros.cli.options import SourceOptions, add_settings_options, add_source_options
from denseloop_ros.cli.run import DetectionRun
from denseloop_ros.settings import Settings

logger = logging.getLogger(__name__)


@add_settings_options
@add_source_options
def detect_loops(
    settings: Settings,
    config: Path | None,
    source: SourceOptions,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where the loops go.")
    ] = Path("loops.csv"),
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write an HTML report.")
    ] = None,
) -> None:
    """Find the loops in a directory of images, a video, or a ROS 1 or ROS 2 bag."""
    output, report = output.expanduser(), report and report.expanduser()
    run = DetectionRun(source, settings, config, {"--output": output, "--report": report})
    with run.detect_loops(output, report) as results:
        for _ in results:
            pass
        for problem in run.detector.pose_estimator.list_problems():
            logger.warning("%s.", problem)
    run.finish_run()
