"""Reads a table of loops from any detector."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.text.tables import Table, find_column, get_cell

QUERY_PATTERN = r"(query|current)(id|idx|index|frame)?"
MATCH_PATTERN = r"(match|matched|candidate|reference|ref)(id|idx|index|frame)?"
SCORE_PATTERN = r"score|similarity|confidence"


@dataclass(frozen=True)
class Detections:
    rows: np.ndarray  # N×3: query id, match id, score.
    runs: set[tuple[str, str]]  # Each pair of query run and match run that occurs.
    stamps_s: dict[int, float]  # By query id, where the file has them.

    def check_runs(self, two_runs: bool) -> None:
        """Reject loops from several pairs of runs, whose ids overlap because each starts at 0."""
        if len(self.runs) > 1:
            raise DenseLoopError(
                f"the loops join {len(self.runs)} different pairs of sessions, whose ids overlap; "
                "keep the rows of one query_session and one match_session"
            )
        if not two_runs and any(query != match for query, match in self.runs):
            raise DenseLoopError("the loops join two sessions; give --two-runs and their truth")


def read_loops(path: Path) -> Detections:
    table = Table(path)
    if header_and_rows := table.find_named_rows([QUERY_PATTERN, MATCH_PATTERN]):
        header, rows = header_and_rows
        if find_column(header, SCORE_PATTERN) is None:
            raise DenseLoopError(f"{path} has no `score` column (higher is more confident)")
    else:
        header = ["query", "match", "score"]
        _, first_cells = next(table.read_rows(), (0, []))
        column_count, rows = table.find_numeric_rows()
        # With a header of other names, the third column may not be a score.
        if column_count != len(header) or any(text.isidentifier() for text in first_cells):
            raise DenseLoopError(f"{path} needs the columns query_id, match_id and score")

    query_column, match_column, score_column = (
        find_column(header, name) or 0 for name in (QUERY_PATTERN, MATCH_PATTERN, SCORE_PATTERN)
    )
    stamp_column = find_column(header, "querystampns")
    query_run_columns, match_run_columns = (
        [find_column(header, side + field) for field in ("robot", "session")]
        for side in ("query", "match")
    )
    loops, runs, stamps_s = [], set(), {}
    for row in rows:
        query_id, match_id = (
            table.parse_frame_id(row, query_column),
            table.parse_frame_id(row, match_column),
        )
        if match_id < 0:  # Detectors that write a row for each frame use this for "no loop".
            continue
        if query_id < 0:
            raise table.make_error(row[0], f"the query id {query_id} is negative")
        loops.append((query_id, match_id, table.parse_number(row, score_column)))
        runs.add(
            (
                "/".join(get_cell(row, column) for column in query_run_columns),
                "/".join(get_cell(row, column) for column in match_run_columns),
            )
        )
        if stamp_column is not None and get_cell(row, stamp_column) not in ("", "0"):
            stamps_s[query_id] = table.parse_number(row, stamp_column) / 1e9
    return Detections(np.array(loops, dtype=float).reshape(-1, 3), runs, stamps_s)
