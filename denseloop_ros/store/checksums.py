"""Reads and writes tables in which a changed, lost or outdated row is detected.

Each row ends with the CRC-32 of its other columns. The table `totals` holds each table's row count
and the sum of its checksums, and changes in the same transaction as the rows.
"""

import json
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

Row = tuple  # Column values, without the checksum.
RowChanges = Mapping[tuple, Row | None]  # By primary key. None deletes the row.

# Each statement releases the GIL, and regaining it from a busy thread takes milliseconds.
_ROWS_PER_STATEMENT = 500


def _serialize_as_json(*values: object) -> bytes:
    return json.dumps(values, separators=(",", ":"), default=bytes.hex).encode()


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]  # Without `checksum`. The primary key comes first.
    key_column_count: int = 1
    serialize: Callable[..., bytes] = _serialize_as_json  # From column values to the CRC's input.

    @property
    def primary_key(self) -> str:
        return ", ".join(self.columns[: self.key_column_count])


def read_rows(db: sqlite3.Connection, table: Table) -> Iterator[Row]:
    """Yield the rows in key order. Raises `DatabaseError`, for lost rows after the last one."""
    row_count = checksum_sum = 0
    for stored in db.execute(
        f"SELECT {', '.join(table.columns)}, checksum FROM {table.name}"
        f" ORDER BY {table.primary_key}"
    ):
        row, checksum = stored[:-1], stored[-1]
        if zlib.crc32(table.serialize(*row)) != checksum:
            key = ", ".join(map(repr, row[: table.key_column_count]))
            raise sqlite3.DatabaseError(f"row {key} of table {table.name} fails its checksum")
        row_count += 1
        checksum_sum += checksum
        yield row
    expected_count, expected_sum = read_totals(db, table.name)
    if row_count != expected_count:
        raise sqlite3.DatabaseError(
            f"table {table.name} has {row_count} rows, expected {expected_count}"
        )
    if checksum_sum != expected_sum:
        raise sqlite3.DatabaseError(
            f"the checksums of table {table.name} sum to {checksum_sum}, expected {expected_sum}"
        )


def read_totals(db: sqlite3.Connection, table_name: str) -> tuple[int, int]:
    """The row count and the checksum sum that were last written for `table_name`."""
    query = "SELECT row_count, checksum_sum FROM totals WHERE name = ?"
    if not (rows := db.execute(query, (table_name,)).fetchall()):
        raise sqlite3.DatabaseError(f"table totals has no row for table {table_name}")
    return rows[0]


def write_rows(db: sqlite3.Connection, table: Table, changes: RowChanges) -> None:
    """Apply `changes` and update the totals, in the caller's transaction."""
    all_keys = sorted(changes)
    for start in range(0, len(all_keys), _ROWS_PER_STATEMENT):
        keys = all_keys[start : start + _ROWS_PER_STATEMENT]
        rows = [
            (*row, zlib.crc32(table.serialize(*row)))
            for key in keys
            if (row := changes[key]) is not None
        ]
        matching_rows = f"FROM {table.name} WHERE ({table.primary_key}) IN ({{}})"
        [(old_count, old_sum)] = _execute_with_values(
            db, f"SELECT count(*), coalesce(sum(checksum), 0) {matching_rows}", keys
        )
        if deleted_keys := [key for key in keys if changes[key] is None]:
            _execute_with_values(db, f"DELETE {matching_rows}", deleted_keys)
        if rows:
            _execute_with_values(db, f"INSERT OR REPLACE INTO {table.name} {{}}", rows)
        db.execute(
            "UPDATE totals SET row_count = row_count + ?, checksum_sum = checksum_sum + ?"
            " WHERE name = ?",
            (len(rows) - old_count, sum(row[-1] for row in rows) - old_sum, table.name),
        )


def index_rows(table: Table, rows: Sequence[Row]) -> RowChanges:
    """The changes that insert or replace `rows`."""
    return {row[: table.key_column_count]: row for row in rows}


def _execute_with_values(db: sqlite3.Connection, template: str, rows: list[tuple]) -> list[tuple]:
    """Execute `template`, with a VALUES clause of `rows` in place of its {}."""
    placeholders = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
    statement = template.format(f"VALUES {placeholders}")
    return db.execute(statement, list(chain.from_iterable(rows))).fetchall()
