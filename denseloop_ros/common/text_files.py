"""The one conversion from bytes to text, for the contents of files and for their names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from denseloop_ros.errors import DenseLoopError


def read_text_file(path: Path, max_bytes: int) -> str:
    """Read `path` as UTF-8. Other bytes become surrogates, as they do in Python's file names."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(max_bytes + 1)
    except OSError as error:
        raise DenseLoopError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > max_bytes:
        raise DenseLoopError(f"{path} is larger than the limit of {max_bytes // 10**6} MB")
    if "\0" in text:
        raise DenseLoopError(f"{path} is not UTF-8 text: save it as UTF-8")
    return text


def escape_file_name(name: str | Path) -> str:
    """Escape the bytes of `name` that are not UTF-8, which maps, tables and messages require."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextmanager
def translate_memory_error(path: Path) -> Iterator[None]:
    """Turn a `MemoryError` while `path` is parsed into an error that names the file."""
    try:
        yield
    except MemoryError:
        size_mb = path.stat().st_size / 10**6
        raise DenseLoopError(
            f"there is not enough memory to read {path} ({size_mb:.0f} MB): keep fewer rows"
        ) from None
