"""Every frame's outcome, compressed, so that the page can look up any frame."""

import json
import threading
import zlib
from typing import Any, NamedTuple

ROWS_PER_PAGE = 2000


class Page(NamedTuple):
    id_ranges: dict[str, list[int]]  # The lowest and highest id of each series on this page.
    rows: bytes  # Deflated JSON.


class FrameLog:
    """Stores rows up to `budget_bytes` compressed, and only counts the rest. It is thread-safe."""

    def __init__(self, budget_bytes: int) -> None:
        self.omitted_count = 0
        self._free_bytes = budget_bytes
        self._pages: list[Page] = []
        self._rows: list[tuple[Any, ...]] = []
        self._lock = threading.Lock()

    def add_row(self, series: str, id: int, *outcome: Any) -> None:
        with self._lock:
            if self._free_bytes <= 0:
                self.omitted_count += 1
                return
            self._rows.append((series, int(id), *outcome))
            if len(self._rows) == ROWS_PER_PAGE:
                self._pages.append(_compress_page(self._rows))
                self._free_bytes -= len(self._pages[-1].rows)
                self._rows = []

    def get_pages(self) -> list[Page]:
        with self._lock:
            return [*self._pages, _compress_page(self._rows)]


def _compress_page(rows: list[tuple[Any, ...]]) -> Page:
    id_ranges: dict[str, list[int]] = {}
    for series, id, *_ in rows:
        low, high = id_ranges.get(series, (id, id))
        id_ranges[series] = [min(low, id), max(high, id)]
    return Page(id_ranges, zlib.compress(json.dumps(rows, separators=(",", ":")).encode()))
