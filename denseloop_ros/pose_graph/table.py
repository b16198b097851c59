"""A growing structured array whose row index is the row's id, and which tracks its changes."""

from typing import Any

import numpy as np

from denseloop_ros.store.graph_rows import NO_ID


class Table:
    def __init__(self, rows: np.ndarray) -> None:
        """`rows` must have an `id` field first. The ids need not be consecutive."""
        self.rows: np.ndarray = np.zeros(0, rows.dtype)
        self._end = int(rows["id"].max(initial=-1)) + 1
        self._resize(self._end)
        self.rows[rows["id"]] = rows
        self._free_ids: list[int] = np.flatnonzero(self["id"] == NO_ID).tolist()
        self._changed_ids: set[int] = set()

    def __len__(self) -> int:
        return self._end - len(self._free_ids)

    def __getitem__(self, name: str) -> np.ndarray:
        """Return one column, which includes unused rows."""
        return self.rows[name][: self._end]

    def get_used_rows(self) -> np.ndarray:
        return self.rows[self.rows["id"] != NO_ID]

    def add_row(self, *values: Any) -> int:
        """Add a row with every field but the id, which is returned."""
        if not self._free_ids:
            if self._end == len(self.rows):
                self._resize(self._end + self._end // 2 + 16)
            self._free_ids.append(self._end)
            self._end += 1
        row_id = self._free_ids.pop()
        self.rows[row_id] = row_id, *values
        self._changed_ids.add(row_id)
        return row_id

    def update_rows(self, ids: int | np.ndarray, **columns: Any) -> None:
        for name, values in columns.items():
            self.rows[name][ids] = values
        self._changed_ids.update(ids.tolist() if isinstance(ids, np.ndarray) else [ids])

    def remove_row(self, row_id: int) -> None:
        self.update_rows(row_id, id=NO_ID)
        self._free_ids.append(row_id)

    def take_changes(self) -> dict[int, np.void | None]:
        """Return copies of the rows that changed since the last call. A removed one is None."""
        ids, self._changed_ids = sorted(self._changed_ids), set()
        rows = zip(ids, self.rows[ids], strict=True)
        return {row_id: None if row["id"] == NO_ID else row for row_id, row in rows}

    def _resize(self, capacity: int) -> None:
        grown: np.ndarray = np.zeros(capacity, self.rows.dtype)
        grown[: len(self.rows)], grown["id"][len(self.rows) :] = self.rows, NO_ID
        self.rows = grown
