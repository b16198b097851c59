"""The one check and the one atomic write that every output file goes through."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.ownership import is_replaceable
from denseloop_ros.io.outputs.paths import is_stream, resolve_output_path

# The files that a run writes or removes, by the option that names them or their directory.
OutputPaths = Mapping[str, Path | list[Path] | None]


def list_outputs(outputs: OutputPaths) -> list[tuple[str, Path]]:
    """Return one pair of option and path for each file in `outputs`."""
    return [
        (option, path)
        for option, paths in outputs.items()
        for path in ([paths] if isinstance(paths, Path) else paths or [])
    ]


def check_outputs(
    outputs: OutputPaths,
    inputs: Iterable[Path | None],
    can_replace: Callable[[Path], bool] = is_replaceable,
) -> None:
    """Raise `DenseLoopError` unless every file in `outputs` can be written without data loss.

    No output may be one of `inputs` or another output. An existing file must satisfy
    `can_replace`, which by default accepts plain text and the files that denseloop wrote.
    """
    check_not_inputs(outputs, inputs)
    options_by_path: dict[str, str] = {}
    for option, path in list_outputs(outputs):
        if path.is_dir():
            raise DenseLoopError(f"{option} {path} is a directory, expected a file name")
        if is_stream(path):
            _check_writable(path, path)
            continue
        target = resolve_output_path(path)
        canonical_path = os.path.join(os.path.realpath(target.parent), target.name)
        if other_option := options_by_path.get(canonical_path):
            raise DenseLoopError(f"{other_option} and {option} name the same file, {path}")
        options_by_path[canonical_path] = option
        if target.is_file():
            if not can_replace(target):
                raise DenseLoopError(
                    f"{option} would overwrite {path}, an image or other data file "
                    "that denseloop did not write: move it, or choose another name"
                )
            _check_writable(path, target)
        # An atomic write creates a file in the directory, even if the output exists.
        directory = next(parent for parent in target.absolute().parents if parent.exists())
        if not directory.is_dir():
            raise DenseLoopError(f"cannot write {path}: {directory} is not a directory")
        _check_writable(path, directory)


def check_not_inputs(outputs: OutputPaths, inputs: Iterable[Path | None]) -> None:
    """The part of `check_outputs` that also applies to a map, whose contents the store checks."""
    input_paths = [path.expanduser() for path in inputs if path]
    input_ids: set[tuple[int, int] | None] = set()
    for option, path in list_outputs(outputs):
        if file_id := _get_file_id(path):
            input_ids = input_ids or set(map(_get_file_id, input_paths))
            is_input = file_id in input_ids
        else:  # A map that the run has yet to create is known only by its name.
            real_path = Path(os.path.realpath(path))
            is_input = any(
                other.name in (path.name, real_path.name)
                and Path(os.path.realpath(other)) == real_path
                for other in input_paths
            )
        if is_input:
            raise DenseLoopError(f"{option} {path} would overwrite a source, map or settings file")


def write_file_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `path`. A failed write leaves the previous file, and no temporary one."""
    with translate_write_errors(path):
        target = resolve_output_path(path)
        if is_stream(target):
            with target.open("wb") as file:
                file.writelines(chunks)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=target.parent) as directory:
            temporary_path = Path(directory, target.name)
            with temporary_path.open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            replace_file(temporary_path, target)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, and keep the permissions of an existing `target`."""
    with suppress(OSError):  # There is no `target`, or the file system has no permissions.
        shutil.copymode(target, source)
    source.replace(target)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `DenseLoopError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise DenseLoopError(f"cannot write {path}: {error.strerror or error}") from None


def _check_writable(output: Path, path: Path) -> None:
    if not os.access(path, os.W_OK):
        raise DenseLoopError(f"cannot write {output}: {path} is not writable")


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode of `path`, or None if it does not exist."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
