"""Narrows the search of a very large map to the route segments that resemble the query.

Successive keyframes of a track overlap, so the bitwise majority of their hashes represents the
group. Unlike an inverted file or a graph index, this needs no training, and accepts new keyframes
at once.
"""

import math
from array import array

import faiss
import numpy as np

GROUP_SIZE = 5  # Keyframes. Odd, so that no vote is tied.
# Of n groups, 500 + 0.85 n^(2/3) are searched. That finds 99% of the ten nearest (bench/search.py).
_MIN_SEARCHED_GROUPS, _SEARCH_FACTOR, _SEARCH_EXPONENT = 500, 0.85, 2 / 3
_SAMPLE_STRIDE = 61  # Every such group is sampled, to estimate the search radius.
_VOTE_BATCH_GROUPS = 1024  # So that the vote stays in the CPU cache.


class CoarseHashIndex:
    def __init__(self, bits: int) -> None:
        self._majorities, self._sample = faiss.IndexBinaryFlat(bits), faiss.IndexBinaryFlat(bits)
        self._members = array("i")  # `GROUP_SIZE` rows for each group.
        self._ungrouped_rows = np.empty(0, np.intc)  # Each track's incomplete last group.

    def add_new_rows(self, hashes: np.ndarray, tracks: np.ndarray) -> None:
        """Group the new rows. The groups do not depend on when this is called."""
        indexed_count = len(self._members) + len(self._ungrouped_rows)
        if indexed_count == len(hashes):
            return
        rows = np.concatenate(
            [self._ungrouped_rows, np.arange(indexed_count, len(hashes), dtype=np.intc)]
        )
        rows = rows[np.argsort(tracks[rows], kind="stable")]
        runs = np.split(rows, np.flatnonzero(np.diff(tracks[rows])) + 1)
        self._ungrouped_rows = np.concatenate(
            [run[len(run) // GROUP_SIZE * GROUP_SIZE :] for run in runs]
        )
        members = np.concatenate(
            [run[: len(run) // GROUP_SIZE * GROUP_SIZE] for run in runs]
        ).reshape(-1, GROUP_SIZE)
        members = members[np.argsort(members[:, -1])]
        self._members.frombytes(members.tobytes())
        for start in range(0, len(members), _VOTE_BATCH_GROUPS):
            majorities = _compute_majority(
                hashes.take(members[start : start + _VOTE_BATCH_GROUPS].T, axis=0)
            )
            self._sample.add(
                majorities[-self._majorities.ntotal % _SAMPLE_STRIDE :: _SAMPLE_STRIDE]
            )
            self._majorities.add(majorities)

    def find_candidate_rows(self, hash: np.ndarray) -> np.ndarray:
        if not self._members:
            return self._ungrouped_rows
        group_count = (
            _MIN_SEARCHED_GROUPS + _SEARCH_FACTOR * self._majorities.ntotal**_SEARCH_EXPONENT
        )
        distances, _ = self._sample.search(
            hash[None], min(math.ceil(group_count / _SAMPLE_STRIDE), self._sample.ntotal)
        )
        *_, near_groups = self._majorities.range_search(hash[None], int(distances[0, -1]) + 1)
        members = np.frombuffer(self._members, np.intc).reshape(-1, GROUP_SIZE)
        return np.concatenate([members.take(near_groups, axis=0).ravel(), self._ungrouped_rows])


def _compute_majority(voters: np.ndarray) -> np.ndarray:
    """The bitwise majority along the first axis."""
    more_than = np.zeros_like(voters[: len(voters) // 2 + 1])  # Row n: more than n votes.
    for bits in voters:
        more_than[1:] |= more_than[:-1] & bits
        more_than[0] |= bits
    return more_than[-1]
