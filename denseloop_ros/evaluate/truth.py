"""Ground truth that lists which frames show the same place: a table of pairs, or a matrix."""

from pathlib import Path

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.evaluate.loops import MATCH_PATTERN, QUERY_PATTERN
from denseloop_ros.evaluate.matrices import MATRIX_READERS, parse_text_matrix
from denseloop_ros.evaluate.rules import ScoringRules, read_rules
from denseloop_ros.io.text.tables import Table, check_file_size, find_column

LABEL_PATTERN = r"label|(is)?loop"
SIDES = ("left", "right")


class PairTruth:
    def __init__(self, queries: np.ndarray, matches: np.ndarray, rules: ScoringRules) -> None:
        if not rules.two_runs:  # The query is the later frame, in whichever order it was listed.
            queries, matches = np.maximum(queries, matches), np.minimum(queries, matches)
            queries, matches = queries[queries != matches], matches[queries != matches]
        self.rules = rules
        self.loop_frames = np.unique(queries)
        self._keys = np.unique(_encode_pairs(queries, matches))

    def check_pairs(self, queries: np.ndarray, matches: np.ndarray) -> np.ndarray:
        keys, tolerance = _encode_pairs(queries, matches), self.rules.tolerance
        start = np.searchsorted(self._keys, keys - tolerance, "left")
        return start < np.searchsorted(self._keys, keys + tolerance, "right")

    def check_coverage(self, frames: np.ndarray) -> np.ndarray:
        return np.ones(len(frames), bool)

    def get_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(self._keys, 2**32)


def read_truth(
    path: Path,
    rules: ScoringRules | None = None,
    *,
    one_based: bool = False,
    side: str | None = None,
) -> PairTruth:
    """Read the file `path`, or the `truth.csv` in the directory `path`.

    `side` selects one camera from truth in which left and right frames alternate.
    """
    path = path / "truth.csv" if path.is_dir() else path
    check_file_size(path)
    rules = rules or read_rules(path.parent)
    pairs, is_matrix = _read_pairs(path, rules, one_based)
    if side:
        pairs = pairs[(pairs % 2 == SIDES.index(side)).all(axis=1)] // 2
    if is_matrix and not rules.two_runs:  # A matrix often marks each frame's own neighbors.
        pairs = pairs[np.abs(pairs[:, 0] - pairs[:, 1]) >= rules.min_gap]
    return PairTruth(pairs[:, 0], pairs[:, 1], rules)


def _read_pairs(path: Path, rules: ScoringRules, one_based: bool) -> tuple[np.ndarray, bool]:
    if reader := MATRIX_READERS.get(path.suffix.lower()):
        matrix = reader(path)
    else:
        table = Table(path)
        if (pairs := _parse_pair_table(table, one_based)) is not None:
            return pairs, False
        matrix = parse_text_matrix(table)
    if matrix.shape[0] != matrix.shape[1] and not rules.two_runs:
        raise DenseLoopError(
            f"{path} is a {matrix.shape[0]}×{matrix.shape[1]} matrix, and one run's is square; "
            "give --two-runs if its rows are queries and its columns are another run's frames"
        )
    return np.column_stack(matrix.nonzero()).astype(np.int64), True


def _parse_pair_table(table: Table, one_based: bool) -> np.ndarray | None:
    if header_and_rows := table.find_named_rows([QUERY_PATTERN, MATCH_PATTERN]):
        header, rows = header_and_rows
    else:
        header = ["query", "match"]
        column_count, rows = table.find_numeric_rows()
        if column_count != len(header):
            return None
    columns = [find_column(header, name) or 0 for name in (QUERY_PATTERN, MATCH_PATTERN)]
    label_column = find_column(header, LABEL_PATTERN)
    pairs = []
    for row in rows:
        pair = [table.parse_frame_id(row, column) for column in columns]
        if min(pair) < one_based:
            raise table.make_error(row[0], f"the id {min(pair)} is below the first, {one_based:d}")
        if label_column is None or table.parse_number(row, label_column):
            pairs.append(pair)
    return np.array(pairs, dtype=np.int64).reshape(-1, 2) - one_based


def _encode_pairs(queries: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Encode each pair as one integer, which sorts by query and then by match."""
    return queries.astype(np.int64) * 2**32 + matches
