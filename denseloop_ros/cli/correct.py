"""`denseloop correct`: from a recording to a corrected path."""

import logging
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from denseloop_ros.cli.options import SourceOptions, add_settings_options, add_source_options
from denseloop_ros.cli.run import DetectionRun
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.paths import get_partial_path, is_partial_link
from denseloop_ros.settings import Settings

if TYPE_CHECKING:
    from denseloop_ros.correction import Correction

logger = logging.getLogger(__name__)

_SEGMENT_FILE_NAMES = (
    "odometry{}.tum",
    "optimized{}.tum",
    "optimized{}.g2o",
    "optimized{}_stamps.csv",
)
_OUTPUT = typer.Option("--output", "-o", metavar="DIRECTORY", help="Where the results go.")
_REPORT = typer.Option(
    metavar="FILE", help="Where the HTML report goes, if not into the directory."
)
_BASE_FRAME = typer.Option(
    metavar="NAME", help="The frame that the odometry moves, if it does not name it."
)


@add_settings_options
@add_source_options
def correct_trajectory(
    settings: Settings,
    config: Path | None,
    source: SourceOptions,
    output: Annotated[Path, _OUTPUT] = Path("corrected"),
    report: Annotated[Path | None, _REPORT] = None,
    base_frame: Annotated[str, _BASE_FRAME] = "",
) -> None:
    """Correct a recording's path with its loops, and draw it before and after."""
    from denseloop_ros.correction import PathCorrector

    output_directory = output.expanduser()
    report = report.expanduser() if report else output_directory / "report.html"
    _check_output_directory(output_directory, source)
    files = _list_output_files(output_directory)
    run = DetectionRun(source, settings, config, {"--output": files, "--report": report})
    _check_previous_segments(output_directory)
    corrector = PathCorrector(run.recording)

    loops_path = output_directory / "loops.csv"
    with run.detect_loops(loops_path, report, base_frame, has_status=True) as results:
        corrector.attach_detector(run.detector)
        for result in results:
            corrector.add_result(result)
        correction = corrector.finish_paths(run.retract_loops)
        if correction.paths:
            _write_paths(run, output_directory, correction)
    for problem in correction.problems:
        logger.warning("%s.", problem)
    lines = [_format_summary(correction)] if correction.paths else []
    if run.outputs.is_committed:
        plot = f"{output_directory / 'trajectory.png'} and " if correction.paths else ""
        lines.append(f"See {plot}{report}.")
    run.finish_run(*lines)


def _check_output_directory(output_directory: Path, source: SourceOptions) -> None:
    if output_directory.exists() and not output_directory.is_dir():
        raise DenseLoopError(f"--output {output_directory} is a file, expected a directory")
    if any(output_directory.resolve() == path.expanduser().resolve() for path in source.paths):
        raise DenseLoopError(
            f"--output {output_directory} is the source: give a separate directory"
        )


def _list_output_files(output_directory: Path) -> list[Path]:
    """Return the files that every run writes, and those of a previous run's further segments."""
    segment_files = [path for paths in _list_previous_segments(output_directory) for path in paths]
    return [
        output_directory / "loops.csv",
        output_directory / "trajectory.png",
        *_get_segment_files(output_directory, 1),
        *segment_files,
    ]


def _list_previous_segments(output_directory: Path) -> list[list[Path]]:
    """Return the existing files of segments 2, 3 and so on, which this run replaces or removes."""
    segments = (_get_segment_files(output_directory, number) for number in count(2))
    return list(
        takewhile(lambda paths: paths[0].exists() or get_partial_path(paths[0]).exists(), segments)
    )


def _check_previous_segments(output_directory: Path) -> None:
    """Protect a user's own `odometry_N.tum`, which has no `optimized_N.tum` beside it."""
    for odometry_path, optimized_path, *_ in _list_previous_segments(output_directory):
        if odometry_path.exists() and not (
            optimized_path.exists() or is_partial_link(odometry_path)
        ):
            raise DenseLoopError(
                f"--output would remove {odometry_path}, which is not a result of `correct`: "
                "move it, or choose another directory"
            )


def _get_segment_files(output_directory: Path, number: int) -> list[Path]:
    return [
        output_directory / name.format(f"_{number}" if number > 1 else "")
        for name in _SEGMENT_FILE_NAMES
    ]


def _write_paths(run: DetectionRun, output_directory: Path, correction: "Correction") -> None:
    from denseloop_ros.evaluate.path_plot import add_paths_to_report, draw_paths
    from denseloop_ros.pose_graph.files import write_g2o, write_tum

    for number, path in enumerate(correction.paths, 1):
        odometry_file, optimized_file, *graph_files = map(
            run.outputs.stage_file, _get_segment_files(output_directory, number)
        )
        stamps_ns = path.stamps_ns.tolist()
        write_tum(odometry_file, zip(stamps_ns, path.odometry, strict=True))
        write_tum(optimized_file, zip(stamps_ns, path.optimized, strict=True))
        graph = run.detector.pose_estimator.graph
        write_g2o(graph_files[0], graph_files[1], graph, path.T_base_camera)
    draw_paths(run.outputs.stage_file(output_directory / "trajectory.png"), correction)
    assert run.report
    add_paths_to_report(run.report, correction)


def _format_summary(correction: "Correction") -> str:
    loops = [loop for loop, is_accepted in correction.loops if is_accepted]
    shifts = (path.optimized - path.aligned_odometry for path in correction.paths)
    max_shift_m = max((shift[:, :3, 3] ** 2).sum(axis=1).max() ** 0.5 for shift in shifts)
    if not loops:
        return f"No loop could be used. The camera moved the path by up to {max_shift_m:.2f} m."
    unposed_count = sum(loop.pose is None for loop in loops)
    unposed_note = f" ({unposed_count} of them only as 'the same place')" if unposed_count else ""
    return f"{len(loops)} loops{unposed_note} moved the path by up to {max_shift_m:.2f} m."
