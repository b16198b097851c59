"""The demo's output files, which replace the previous demo's only once it has finished."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from denseloop_ros.io.outputs.files import write_file_atomically
from denseloop_ros.io.outputs.loops_csv import LoopsWriter
from denseloop_ros.io.outputs.output_set import OutputSet

_RESULT_FILE_NAMES = (
    *("report.html", "trajectory.png", "optimized.g2o", "optimized_stamps.csv"),
    *("truth.tum", "odometry.tum", "optimized.tum"),
)


@contextmanager
def open_demo_outputs(
    output_directory: Path, inputs: Iterable[Path] = ()
) -> Iterator[tuple[LoopsWriter, Path]]:
    """Yield the writer of `loops.csv`, and an empty directory for the nodes' files and the plot.

    On exit those files are copied to `output_directory`. After an exception they are partial.
    """
    loops_path = output_directory / "loops.csv"
    result_paths = [output_directory / name for name in _RESULT_FILE_NAMES]
    with (
        OutputSet({"--out": [loops_path, *result_paths]}, inputs) as outputs,
        TemporaryDirectory(prefix="denseloop-demo-") as work_directory,
    ):
        try:
            yield LoopsWriter(outputs, loops_path), Path(work_directory)
        finally:
            for path in result_paths:
                if (source := Path(work_directory, path.name)).exists():
                    write_file_atomically(outputs.stage_file(path), [source.read_bytes()])
        outputs.commit()
