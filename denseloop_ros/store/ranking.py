"""Ranks hashes by their distance from a query, with a method that depends on their count."""

import faiss
import numpy as np

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.store.coarse_index import CoarseHashIndex

MAX_SCAN_ROWS = 10_000  # Above this, faiss's own search is faster.
MAX_EXACT_ROWS = 200_000  # Above this, only the coarse index's candidates are searched.

RankedRows = list[tuple[int, int]]  # Distances and rows, in order.


class HashRanker:
    """Rows may be added between calls, but not moved."""

    def __init__(self) -> None:
        self._coarse_index: CoarseHashIndex | None = None
        # A keyframe is searched for and then stored, which searches again.
        self._cached_query: tuple[bytes, int] | None = None
        self._cached_rows: RankedRows = []

    def rank_rows(
        self, hash: np.ndarray, count: int, hashes: np.ndarray, tracks: np.ndarray
    ) -> RankedRows:
        """Up to `count` nearest rows. Rows of equal distance are all included or all omitted."""
        query, ranked_count = (hash.tobytes(), len(hashes)), min(count + 1, len(hashes))
        if query != self._cached_query or len(self._cached_rows) < ranked_count:
            self._cached_query, self._cached_rows = (
                query,
                self._search_rows(hash, ranked_count, hashes, tracks),
            )
        cutoff_distance = self._cached_rows[count][0] if len(self._cached_rows) > count else np.inf
        return [each for each in self._cached_rows[:count] if each[0] < cutoff_distance]

    def _search_rows(
        self, hash: np.ndarray, count: int, hashes: np.ndarray, tracks: np.ndarray
    ) -> RankedRows:
        if len(hashes) <= MAX_SCAN_ROWS:
            return select_nearest(compute_all_distances(hash, hashes), count)

        faiss.omp_set_num_threads(1)  # The setting belongs to the calling thread.
        hash, candidate_rows = np.ascontiguousarray(hash), None
        if len(hashes) > MAX_EXACT_ROWS:
            self._coarse_index = self._coarse_index or CoarseHashIndex(8 * len(hash))
            self._coarse_index.add_new_rows(hashes, tracks)
            candidate_rows = self._coarse_index.find_candidate_rows(hash)
            hashes = hashes.take(candidate_rows, axis=0)
        (distances,), (rows,) = faiss.knn_hamming(hash[None], hashes, min(count, len(hashes)))
        rows = rows if candidate_rows is None else candidate_rows[rows]
        return sorted(zip(distances.tolist(), rows.tolist(), strict=True))


def compute_all_distances(hash: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """The Hamming distance from `hash` to every row of `hashes`."""
    # Both halves against all halves: twice the comparisons, but no hash is copied.
    halves = compute_hamming_distances(hash.reshape(2, -1), hashes.reshape(-1, len(hash) // 2))
    return halves[0, 0::2] + halves[1, 1::2]


def select_nearest(distances: np.ndarray, count: int) -> RankedRows:
    rows = np.flatnonzero(distances <= np.partition(distances, count - 1)[count - 1])
    rows = rows[np.argsort(distances[rows], kind="stable")[:count]]
    return list(zip(distances[rows].tolist(), rows.tolist(), strict=True))
