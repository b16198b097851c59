"""Derives a file's type, order and timestamp from its name."""

import os
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".dib", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pam", ".pfm"),
    *(".jp2", ".ras", ".sr", ".hdr", ".exr", ".gif"),
)
BAG_SUFFIXES = (".bag", ".bag.active", ".db3", ".mcap", ".db3.zstd", ".mcap.zstd")
# A dot is a decimal point after Unix seconds, or if the number is the whole name.
_NUMBER = re.compile(r"(^[0-9]+\.[0-9]+$|[0-9]{9,}\.[0-9]+|[0-9]+)")


def list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """List the visible files in `directory` that have one of `suffixes`, in natural order."""
    with os.scandir(directory) as entries:
        return sort_naturally(
            directory / entry.name
            for entry in entries
            if entry.name.lower().endswith(suffixes)
            and not entry.name.startswith(".")
            and not entry.is_dir()
        )


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (_split_name(path), path.name))


def parse_last_number(path: Path) -> Decimal | None:
    numbers = _NUMBER.findall(path.stem)
    return Decimal(numbers[-1]) if numbers else None


def parse_name_stamp(path: Path) -> int:
    """Return the Unix time (s, ms, µs or ns) in the file's name as nanoseconds, or 0."""
    for number in map(Decimal, _NUMBER.findall(path.stem)):
        for unit_ns in (10**9, 10**6, 10**3, 1):
            if 10**18 <= number * unit_ns < 4 * 10**18:
                return int(number * unit_ns)
    return 0


def _split_name(path: Path) -> list[str | Decimal]:
    parts = _NUMBER.split(path.stem.casefold())
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]
