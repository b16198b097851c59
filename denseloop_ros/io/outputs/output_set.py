"""The files of one run, which replace the previous run's only once all of them are complete."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from denseloop_ros.io.outputs.csv_writer import CsvWriter, check_not_in_use
from denseloop_ros.io.outputs.files import (
    OutputPaths,
    check_not_inputs,
    check_outputs,
    list_outputs,
    replace_file,
    translate_write_errors,
)
from denseloop_ros.io.outputs.paths import (
    get_partial_path,
    is_partial_link,
    is_stream,
    resolve_output_path,
)
from denseloop_ros.settings import Settings

logger = logging.getLogger(__name__)

_MAP_FILE_SUFFIXES = "", "-wal", "-shm", "-draft", "-lock"  # A map and its sidecar files.


class OutputSet:
    """Checks a run's outputs, collects them under partial names, and commits them together.

        with OutputSet({"--output": [tum_path, png_path]}, inputs) as outputs:
            write_tum(outputs.stage_file(tum_path), poses)
            outputs.commit()

    Without `commit`, the previous results stay and this run's remain as `NAME.partial.SUFFIX`.
    A name with no previous result becomes a symbolic link to its partial file.

    `outputs` lists every file that the run may write or remove. `inputs`, and the files that the
    detector's `settings` name, are protected. The constructor runs the check and changes no file.
    """

    def __init__(
        self,
        outputs: OutputPaths,
        inputs: Iterable[Path | None] = (),
        settings: Settings | None = None,
    ) -> None:
        self.is_committed = False
        self._inputs = list(inputs)
        if settings:
            self._inputs += [settings.model, settings.codebook]
            saved_map_files = _list_map_files(settings.save_map)
            check_not_inputs({"save_map": saved_map_files}, self._inputs)
            self._inputs += [*saved_map_files, *_list_map_files(settings.map)]
        self._checked_paths: dict[str, list[Path]] = {}  # By option, with the partial files.
        self._targets: dict[Path, Path] = {}  # The file that each output names, except streams.
        self._staged_targets: dict[Path, None] = {}  # An ordered set.
        self._csv_writers: list[CsvWriter] = []
        self._declare_outputs(outputs)

    def stage_file(self, path: Path) -> Path:
        """Return where to write the output `path`. If it was not declared, it is checked now."""
        if is_stream(resolve_output_path(path)):
            return path
        if path not in self._targets:
            self._declare_outputs({"the output": path})
        if not self._staged_targets:
            self._remove_previous_partial_files()
        self._staged_targets[self._targets[path]] = None
        return get_partial_path(self._targets[path])

    def open_csv(self, path: Path, columns: Iterable[str]) -> CsvWriter:
        """Stage `path` as a CSV file with the header `columns`, readable while the run goes on."""
        writer = CsvWriter(self.stage_file(path))
        self._csv_writers.append(writer)
        writer.write_row(columns)
        self._link_partial_files()
        return writer

    def commit(self) -> None:
        """Give the staged files their final names, and remove the declared files not staged.

        The latter are a previous run's, and would be mistaken for results of this one.
        """
        for writer in self._csv_writers:
            writer.flush_to_disk()
        self._close_csv_writers()
        for target in self._staged_targets:
            with translate_write_errors(target):
                replace_file(get_partial_path(target), target)
        for path, target in self._targets.items():
            if target not in self._staged_targets:
                with translate_write_errors(path):
                    path.unlink(missing_ok=True)
        self.is_committed = True

    def __enter__(self) -> "OutputSet":
        return self

    def __exit__(self, *_: object) -> None:
        self._close_csv_writers()
        if self.is_committed:
            return
        self._link_partial_files()
        partial_paths = map(get_partial_path, self._staged_targets)
        if names := ", ".join(str(path) for path in partial_paths if path.exists()):
            logger.warning("The run did not finish. Its partial results are in %s.", names)

    def _declare_outputs(self, outputs: OutputPaths) -> None:
        targets = {}
        for option, path in list_outputs(outputs):
            self._checked_paths.setdefault(option, []).append(path)
            target = resolve_output_path(path)
            if not (is_stream(target) or target.is_dir()):
                targets[path] = target
                self._checked_paths[option].append(get_partial_path(target))
        check_outputs(self._checked_paths, self._inputs)
        self._targets |= targets

    def _remove_previous_partial_files(self) -> None:
        """Keep the partial files of two runs from being mixed."""
        for target in self._targets.values():
            check_not_in_use(get_partial_path(target))
        for target in self._targets.values():
            with translate_write_errors(target):
                if is_partial_link(target):
                    target.unlink()
                get_partial_path(target).unlink(missing_ok=True)

    def _link_partial_files(self) -> None:
        for target in self._staged_targets:
            if (partial_path := get_partial_path(target)).exists():
                with suppress(OSError):  # `target` exists, or the file system has no links.
                    target.symlink_to(partial_path.name)

    def _close_csv_writers(self) -> None:
        while self._csv_writers:
            self._csv_writers.pop().close()


def _list_map_files(path: Path | None) -> list[Path]:
    if not path:
        return []
    return [Path(f"{path.expanduser()}{suffix}") for suffix in _MAP_FILE_SUFFIXES]
