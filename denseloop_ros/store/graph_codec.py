"""Converts the pose graph's arrays to and from rows of the tables `nodes` and `edges`."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from denseloop_ros.store.checksums import Row, RowChanges, Table
from denseloop_ros.store.graph_rows import EDGE_DTYPE, NODE_DTYPE, GraphChanges
from denseloop_ros.store.schema import EDGES, NODES

_DTYPES = {NODES: NODE_DTYPE, EDGES: EDGE_DTYPE}
_UPPER_ROWS, _UPPER_COLUMNS = np.triu_indices(6)
# For each matrix column: the flat indices of the elements that it stores.
_STORED_ELEMENTS = {
    "pose": np.arange(12),
    "transform": np.arange(12),
    "covariance": 6 * _UPPER_ROWS + _UPPER_COLUMNS,
}
# For each element of a covariance: its index in the stored upper triangle.
_TRIANGLE_INDICES = np.empty((6, 6), int)
_TRIANGLE_INDICES[_UPPER_ROWS, _UPPER_COLUMNS] = np.arange(len(_UPPER_ROWS))
_TRIANGLE_INDICES[_UPPER_COLUMNS, _UPPER_ROWS] = np.arange(len(_UPPER_ROWS))


def encode_rows(table: Table, records: np.ndarray) -> list[Row]:
    """`records` are nodes if `table` is `NODES`, and edges if it is `EDGES`."""
    stored = np.empty(len(records), _make_stored_dtype(table))
    for name in table.columns:
        if name in _STORED_ELEMENTS:
            matrices = records[name].reshape(-1, math.prod(records.dtype[name].shape))
            elements = np.ascontiguousarray(matrices.take(_STORED_ELEMENTS[name], axis=1), "<f8")
            stored[name] = elements.view(stored.dtype[name])[:, 0]
        else:
            stored[name] = records[name]
    return stored.tolist()


def decode_rows(table: Table, rows: Iterable[Row]) -> np.ndarray:
    """The inverse of `encode_rows`."""
    stored = np.fromiter(rows, _make_stored_dtype(table))
    records = np.zeros(len(stored), _DTYPES[table])
    for name in table.columns:
        if name == "covariance":
            elements = stored[name].copy().view("<f8").reshape(-1, len(_UPPER_ROWS))
            records[name] = elements.take(_TRIANGLE_INDICES, axis=1)
        elif name in _STORED_ELEMENTS:
            records[name] = decode_transforms(stored[name].tobytes())
        else:
            records[name] = stored[name]
    return records


def decode_transforms(encoded: bytes) -> np.ndarray:
    """N×4×4 transforms from their concatenated top three rows, as little-endian doubles."""
    top_rows = np.frombuffer(encoded, "<f8").reshape(-1, 3, 4)
    transforms = np.zeros((len(top_rows), 4, 4))
    transforms[:, :3], transforms[:, 3, 3] = top_rows, 1
    return transforms


def encode_changes(changes: GraphChanges) -> dict[Table, RowChanges]:
    """The result shares no memory with `changes`, whose records may be views of an array."""
    return {
        NODES: _encode_table_changes(NODES, changes.nodes),
        EDGES: _encode_table_changes(EDGES, changes.edges),
    }


def _encode_table_changes(table: Table, changes: Mapping[int, np.void | None]) -> RowChanges:
    written = {row_id: record for row_id, record in changes.items() if record is not None}
    buffer = bytearray().join(record.tobytes() for record in written.values())
    records = np.frombuffer(buffer, _DTYPES[table])
    records["id"] = list(written)
    deleted = {(int(row_id),): None for row_id in changes.keys() - written.keys()}
    return {**deleted, **{row[:1]: row for row in encode_rows(table, records)}}


def _make_stored_dtype(table: Table) -> np.dtype:
    return np.dtype(
        [
            (name, f"V{8 * len(_STORED_ELEMENTS[name])}" if name in _STORED_ELEMENTS else "i8")
            for name in table.columns
        ]
    )
