"""Upgrades a map file of an earlier format."""

import sqlite3

from denseloop_ros.store import reading, schema
from denseloop_ros.store.checksums import index_rows, write_rows
from denseloop_ros.store.graph_codec import encode_rows

_REPLACED_TABLES = "fingerprint", "sessions", "calibrations", "poses", "loops", "ties"


def migrate_map(db: sqlite3.Connection) -> None:
    """Upgrade to `VERSION` in one transaction, so a kill leaves the old map or the new one."""
    if schema.read_format_version(db) == schema.VERSION:
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        graph = reading.read_graph(db)
        rows_by_table = {table: reading.read_table(db, table) for table in schema.METADATA_TABLES}
        rows_by_table[schema.NODES] = encode_rows(schema.NODES, graph.nodes)
        rows_by_table[schema.EDGES] = encode_rows(schema.EDGES, graph.edges)
        for name in _REPLACED_TABLES:
            db.execute(f"DROP TABLE IF EXISTS {name}")
        schema.create_checksummed_tables(db)
        for table, rows in rows_by_table.items():
            write_rows(db, table, index_rows(table, rows))
