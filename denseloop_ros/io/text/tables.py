"""Reads tables in text files, as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path

import numpy as np

from denseloop_ros.common.text_files import read_text_file, translate_memory_error
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.text.numbers import is_number, parse_float

MAX_BYTES = 500_000_000
MAX_ID = 2**31 - 1
SEPARATORS = "\t;|,"  # The comma is last, since the others allow a decimal comma.
_MAX_TITLE_LINES = 50  # A header is searched for in this many lines.
_SEPARATOR_SAMPLE_LINES = 200
_MIN_NUMBERS_IN_CELL = 8  # Fewer may be the digit groups of one number.
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # But not a spreadsheet's #REF! or #DIV/0!.
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

Row = tuple[int, list[str]]  # A line number, and the line's cells.


def check_file_size(path: Path) -> None:
    if not path.is_file():
        raise DenseLoopError(f"{path} is not a file")
    if path.stat().st_size > MAX_BYTES:
        raise DenseLoopError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB")


class Table:
    """The rows of a text file. `separator` is the one that most lines use, or a space."""

    def __init__(self, path: Path) -> None:
        check_file_size(path)
        self.path = path
        with translate_memory_error(path):
            lines = read_text_file(path, MAX_BYTES).split("\n")
            self._lines = ["" if _COMMENT.match(line) else line for line in lines]
        self._first_lines = lines[:_MAX_TITLE_LINES]  # With comments, which may name the columns.
        sample = list(islice(filter(str.strip, reversed(self._lines)), _SEPARATOR_SAMPLE_LINES))
        counts = {mark: sum(mark in line.strip(" ") for line in sample) for mark in SEPARATORS}
        most_common = max(counts, key=counts.__getitem__)
        self.separator = most_common if 2 * counts[most_common] > len(sample) else " "

    def read_rows(self) -> Iterator[Row]:
        """Yield the rows that are not empty or comments."""
        reader = csv.reader(self._lines, delimiter=self.separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise self.make_error(reader.line_num, str(error)) from None

    def read_words(self) -> Iterator[Row]:
        """As `read_rows`, with the cells also split at whitespace, and empty cells dropped."""
        return ((line, " ".join(cells).split()) for line, cells in self.read_rows())

    def find_named_rows(self, required: Sequence[str]) -> tuple[list[str], Iterator[Row]] | None:
        """Return the header in which each `required` pattern names a column, and its rows."""
        rows = self.read_rows()
        for _, cells in islice(rows, _MAX_TITLE_LINES):
            header = list(map(normalize_name, cells))
            if all(find_column(header, pattern) is not None for pattern in required):
                return header, self._read_under_header(cells, rows)
        return None

    def split_titles(self) -> tuple[list[tuple[int, str]], Row, Iterator[Row]]:
        """Return the numbered lines above the numbers, the first row of numbers, and all rows.

        The lines include comments. A spreadsheet's empty left margin is dropped from both.
        """
        rows = ((line, _split_first_cell(cells)) for line, cells in self.read_rows())
        title_rows = []
        for first in rows:
            if not _is_title(first):
                break
            title_rows.append(first[1])
        else:
            raise DenseLoopError(f"{self.path} has no row of numbers")
        margin = next(index for index, cell in enumerate(first[1]) if cell)
        lines = self._first_lines[: first[0] - 1]
        titles = [line.removeprefix(self.separator * margin) for line in lines]
        del title_rows[_MAX_TITLE_LINES:]
        data_rows = (  # Concatenated files repeat the header.
            (line, cells[margin:])
            for line, cells in chain([first], rows)
            if cells not in title_rows
        )
        return list(enumerate(titles, 1)), (first[0], first[1][margin:]), data_rows

    def find_numeric_rows(self) -> tuple[int, Iterator[Row]]:
        """Return the column count, and the rows from the first that is mostly numbers."""
        trimmed = (
            (line, _split_first_cell(_trim_empty_cells(cells))) for line, cells in self.read_rows()
        )
        rows = dropwhile(_is_title, trimmed)
        first = next(rows, None)
        if first is None:
            raise DenseLoopError(f"{self.path} has no row of numbers")
        return len(first[1]), self.require_width(chain([first], rows), len(first[1]))

    def parse_numbers(self, row: Row, columns: Iterable[int] | None = None) -> np.ndarray:
        """Parse `columns` of `row`, or all of them."""
        indices = range(len(row[1])) if columns is None else columns
        return np.array([self.parse_number(row, column) for column in indices])

    def parse_number(self, row: Row, column: int) -> float:
        text = get_cell(row, column)
        if (value := parse_float(text)) is None:
            raise self.make_error(row[0], f"column {column + 1} holds {text[:40]!r}, not a number")
        return value

    def parse_frame_id(self, row: Row, column: int) -> int:
        text, value = get_cell(row, column), self.parse_number(row, column)
        if _THOUSANDS_OR_DECIMALS.fullmatch(text) or not value.is_integer() or abs(value) > MAX_ID:
            raise self.make_error(
                row[0], f"{text[:40]!r} is not a frame id; write it in plain digits"
            )
        return int(value)

    def require_width(self, rows: Iterator[Row], width: int) -> Iterator[Row]:
        """Yield `rows`, each of which must have `width` cells before any empty ones."""
        for line, cells in rows:
            if len(cells) < width or not cells[width - 1] or any(cells[width:]):
                count = len(_trim_empty_cells(cells))
                raise self.make_error(line, f"{count} columns, where the first row has {width}")
            yield line, cells

    def make_error(self, line: int, cause: str) -> DenseLoopError:
        return DenseLoopError(f"{self.path}, line {line}: {cause}")

    def _read_under_header(self, header: list[str], rows: Iterator[Row]) -> Iterator[Row]:
        for line, cells in rows:
            if any(cells[len(header) :]):  # As when a comma also marks the decimals.
                raise self.make_error(
                    line, f"{len(cells)} columns, where the header has {len(header)}"
                )
            if cells != header:  # Concatenated files repeat the header.
                yield line, cells


def find_column(header: list[str], pattern: str) -> int | None:
    return next((i for i, name in enumerate(header) if re.fullmatch(pattern, name)), None)


def get_cell(row: Row, column: int | None) -> str:
    return row[1][column] if column is not None and column < len(row[1]) else ""


def normalize_name(name: str) -> str:
    """Reduce a column's `name` to its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", name.casefold())


def _is_title(row: Row) -> bool:
    cells = _trim_empty_cells(row[1])
    return 2 * sum(map(is_number, cells)) <= len(cells)


def _split_first_cell(cells: list[str]) -> list[str]:
    """A spreadsheet that did not split a row at its spaces saves all of it in the first cell."""
    parts = cells[0].split()
    is_row = len(parts) >= _MIN_NUMBERS_IN_CELL and is_number(parts[0]) and is_number(parts[-1])
    return parts if is_row else cells


def _trim_empty_cells(cells: list[str]) -> list[str]:
    """Drop the empty columns that a spreadsheet leaves on either side."""
    filled = [index for index, text in enumerate(cells) if text] or [0]
    return cells[filled[0] : filled[-1] + 1]
