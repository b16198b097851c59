"""One run of the detector over a recording, shared by `detect` and `correct`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from denseloop_ros.cli.options import SourceOptions
from denseloop_ros.cli.progress import capture_stop_signals, show_progress
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.files import OutputPaths
from denseloop_ros.io.outputs.output_set import OutputSet
from denseloop_ros.settings import Settings

if TYPE_CHECKING:
    from denseloop_ros.evaluate.report import Report
    from denseloop_ros.io.recording import DamagedFrame
    from denseloop_ros.result import Loop, Result


class DetectionRun:
    """Opens `source` and checks `outputs`. Then call `detect_loops`, and then `finish_run`."""

    def __init__(
        self, source: SourceOptions, settings: Settings, config: Path | None, outputs: OutputPaths
    ) -> None:
        self.recording = source.open_recording(settings.threads)
        self.outputs = OutputSet(outputs, [*self.recording.files, config], settings)
        self.report: Report | None = None  # Set by `detect_loops`, if it has a `report_path`.
        self._source, self._settings = source, settings
        self._counts: Counter[str] = Counter()
        self._elapsed_s = 0.0
        self._stop_signals: list[int] = []

    @contextmanager
    def detect_loops(
        self,
        loops_path: Path,
        report_path: Path | None,
        base_frame: str = "",
        has_status: bool = False,
    ) -> Iterator[Iterator["Result"]]:
        """Yield an iterator over each frame's result, which the caller must exhaust.

        Loops are written as they are found, and the report on exit. Within the block, write any
        other file to `self.outputs.stage_file(path)`. The outputs are committed on exit, unless
        there was an exception, a stop signal, or an error of the source or the map.
        """
        from denseloop_ros.correction import attach_extrinsics
        from denseloop_ros.detector import LoopDetector
        from denseloop_ros.io.outputs.loops_csv import LoopsWriter

        if report_path:
            from denseloop_ros.evaluate.report import Report

            self.report = Report(title=self._source.title, threshold=self._settings.threshold)
        # No file changes until the source has produced a frame.
        frames = self.recording.frames(self._on_damaged_frame)
        if (first_frame := next(frames, None)) is None:
            raise DenseLoopError(
                self._get_source_error() or f"{self._source.paths[0]} has no usable image"
            )
        self._loops_path = loops_path
        is_complete = False

        def write_report(report: "Report", path: Path) -> None:
            report.write(self.outputs.stage_file(path), is_partial=not is_complete)

        with self.outputs, ExitStack() as at_exit:
            with LoopDetector(self._settings) as self.detector:
                self._loops_writer = LoopsWriter(self.outputs, loops_path, has_status)
                if self.report and report_path:
                    at_exit.callback(write_report, self.report, report_path)
                with (
                    show_progress(self.recording.length) as update_progress,
                    capture_stop_signals() as self._stop_signals,
                ):
                    inputs = takewhile(
                        lambda _: not self._stop_signals, chain([first_frame], frames)
                    )
                    self.detector.pose_estimator.graph.should_stop = lambda: bool(
                        self._stop_signals
                    )
                    results = self.detector.run(
                        attach_extrinsics(inputs, self.recording, base_frame)
                    )
                    yield self._record_results(results, update_progress)
                    self.detector.close()  # A stop signal also ends its last optimization.
            # Closing the detector saves the map, which may fail.
            is_complete = not (
                self._stop_signals or self.detector.store.error or self._get_source_error()
            )
            at_exit.close()
            if is_complete:
                self.outputs.commit()

    def retract_loops(self, loops: Sequence["Loop"]) -> None:
        """Record the `loops` that were retracted after the last frame."""
        self._count_retractions(loops)
        if self.report:
            self.report.retract_loops(loops)

    def _count_retractions(self, loops: Sequence["Loop"]) -> None:
        self._counts["retracted"] += len(loops)
        self._loops_writer.retract_loops(loops)

    def finish_run(self, *extra_lines: str) -> None:
        """Print the summary and `extra_lines`, then raise if the results are partial."""
        typer.echo("\n".join([self._format_summary(), *extra_lines]))
        if self.detector.store.error:
            raise DenseLoopError(self.detector.store.error)
        if self._stop_signals:
            raise typer.Exit(128 + self._stop_signals[0])
        if error := self._get_source_error():
            raise DenseLoopError(error)

    def _get_source_error(self) -> str | None:
        """Return why valid frames of the source were not read, or None."""
        from denseloop_ros.io.images.files import OUT_OF_MEMORY

        if image_count := self.recording.damaged[OUT_OF_MEMORY]:
            return (
                f"there was not enough memory for {image_count} of the images: "
                "free some, lower --threads, or shrink the images"
            )
        return self.recording.truncation_reason

    def _on_damaged_frame(self, frame: "DamagedFrame") -> None:
        if self.report:
            self.report.add_skipped_frame(frame.camera, frame.id, str(frame.error))

    def _record_results(
        self, results: Iterator["Result"], update_progress: Callable[[int, str], None]
    ) -> Iterator["Result"]:
        counts, start_s = self._counts, time.perf_counter()
        for result in results:
            counts["frames"] += 1
            counts["keyframes"] += result.keyframe is not None
            for loop in result.loops:
                counts["loops"] += 1
                self._loops_writer.write_loop(loop)
            self._count_retractions(result.retracted)
            if self.report:
                self.report.add(result)
            read_count = counts["frames"] + self.recording.damaged.total()
            update_progress(read_count, f"{counts['loops']} loops")
            yield result
        self._elapsed_s = time.perf_counter() - start_s

    def _format_summary(self) -> str:
        counts, damaged = self._counts, self.recording.damaged
        causes = ", ".join(f"{count} {cause.replace('_', ' ')}" for cause, count in damaged.items())
        return (
            f"{counts['loops']} loops in {counts['frames']} frames "
            f"({counts['keyframes']} keyframes), {counts['frames'] / self._elapsed_s:.1f} frames/s "
            f"on {self.detector.device.name}."
            + (f" Written to {self._loops_path}." if self.outputs.is_committed else "")
            + (
                f"\n{counts['retracted']} of the loops were retracted."
                if counts["retracted"]
                else ""
            )
            + (f"\nFrames skipped: {causes}." if damaged else "")
        )
