"""Maps the name of an output to the files that are written for it."""

from pathlib import Path

_PARTIAL_INFIX = ".partial"
_DESCRIPTOR_DIRECTORIES = ("/dev", "/dev/fd", "/proc/self/fd")
_MAX_SYMLINK_DEPTH = 40  # As on Linux.


def get_partial_path(path: Path) -> Path:
    """Return the name that `path` has until its run finishes, such as `loops.partial.csv`."""
    return path.with_name(f"{path.stem}{_PARTIAL_INFIX}{path.suffix}")


def is_partial_link(path: Path) -> bool:
    """Whether `path` is a symbolic link to its own partial file, and so no finished result."""
    return path.is_symlink() and path.readlink() == Path(get_partial_path(path).name)


def is_partial_result(path: Path) -> bool:
    """Whether `path` is, or links to, the output of a run that did not finish."""
    return path.resolve().stem.endswith(_PARTIAL_INFIX)


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or a file descriptor, which must be written in place."""
    if not path.exists() or path.is_dir():
        return False
    return not path.is_file() or path.parent.as_posix() in _DESCRIPTOR_DIRECTORIES


def resolve_output_path(path: Path) -> Path:
    """Follow the user's symbolic links, so that a write replaces the target and keeps the link."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        if not path.is_symlink() or is_partial_link(path) or is_stream(path):
            break
        path = path.parent / path.readlink()
    return path
