"""The in-memory part of each keyframe: its hash, its track, and its travel along that track."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from math import inf

import numpy as np

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.frame import Track
from denseloop_ros.store.ranking import (
    HashRanker,
    RankedRows,
    compute_all_distances,
    select_nearest,
)

HASH_BYTES = 128
# Rows ranked beyond the requested count: for removed or tied rows, and at most for skipped ones.
_EXTRA_RANKED_ROWS, _MAX_SKIPPED_ROWS = 20, 1000
_EXCLUDED_DISTANCE = 8 * HASH_BYTES + 1  # Farther than any two hashes can be.
# Removed rows are compacted in batches, since that moves every hash.
_MAX_REMOVED_ROWS, _MAX_REMOVED_FRACTION = 512, 1 / 256


class HashIndex:
    """A Hamming index of about 165 bytes per keyframe. Keys must be added in increasing order."""

    def __init__(self) -> None:
        # One row per keyframe. Unlike NumPy's, these arrays grow in place.
        self._keys = array("q")
        self._hashes = bytearray()
        self._travels: array = array("d")
        self._track_ids = array("i")
        self._removed_rows: set[int] = set()

        self._tracks: list[Track] = []
        self._id_by_track: dict[Track, int] = {}
        # Per track, its travels in order, and the key at each.
        self._routes: dict[Track, tuple[array, array]] = defaultdict(
            lambda: (array("d"), array("q"))
        )
        self._ranker = HashRanker()

    def __len__(self) -> int:
        return len(self._keys) - len(self._removed_rows)

    def __contains__(self, key: int) -> bool:
        row = bisect_left(self._keys, key)
        return row < len(self._keys) and self._keys[row] == key and row not in self._removed_rows

    def add_keyframes(
        self, track: Track, keys: Sequence[int], travels: Sequence[float], hashes: bytes
    ) -> None:
        """Add keyframes of one track."""
        if len(hashes) != HASH_BYTES * len(keys):
            raise ValueError(f"hashes has {len(hashes)} bytes, expected {HASH_BYTES} per key")
        if track not in self._id_by_track:
            self._id_by_track[track] = len(self._tracks)
            self._tracks.append(track)
        self._keys.extend(keys)
        self._hashes += hashes
        self._travels.extend(travels)
        self._track_ids.extend([self._id_by_track[track]] * len(keys))

        route_travels, route_keys = self._routes[track]
        if (joined := [*route_travels[-1:], *travels]) == sorted(joined):
            route_travels.extend(travels)
            route_keys.extend(keys)
            return
        for key, travel in zip(keys, travels, strict=True):
            position = bisect_right(route_travels, travel)
            route_travels.insert(position, travel)
            route_keys.insert(position, key)

    def remove_key(self, key: int) -> None:
        track, travel = self.get_track_position(key)
        travels, keys = self._routes[track]
        position = keys.index(key, bisect_left(travels, travel))
        del travels[position], keys[position]
        self._removed_rows.add(self._find_row(key))
        if len(self._removed_rows) > max(_MAX_REMOVED_ROWS, _MAX_REMOVED_FRACTION * len(self)):
            self._compact_rows()

    def find_nearest(
        self, hash: np.ndarray, count: int, skip: Mapping[Track, float] = {}
    ) -> list[tuple[int, int]]:
        """Up to `count` keys and distances, nearest and then oldest first.

        Keyframes of a track in `skip` are excluded if their travel exceeds its value.
        """
        count = min(count, len(self))
        if count <= 0:
            return []

        def is_eligible(row: int) -> bool:
            limit = skip.get(self._tracks[self._track_ids[row]], inf)
            return row not in self._removed_rows and self._travels[row] <= limit

        skipped_count = sum(self._count_keys_after(*each) for each in skip.items())
        ranked_count = count + min(skipped_count, _MAX_SKIPPED_ROWS) + _EXTRA_RANKED_ROWS
        ranked = self._ranker.rank_rows(
            hash, ranked_count, self._get_hash_matrix(), np.asarray(self._track_ids)
        )
        found = list(islice((each for each in ranked if is_eligible(each[1])), count))
        if len(found) < count:
            found = self._scan_eligible_rows(hash, count, skip)
        return [(self._keys[row], distance) for distance, row in found]

    def compute_distances(self, hash: np.ndarray, keys: Sequence[int]) -> np.ndarray:
        """The Hamming distance to each of these keyframes, which must be in the index."""
        return compute_hamming_distances(
            hash[None], self._get_hash_matrix()[np.searchsorted(self._keys, keys)]
        )[0]

    def get_track_position(self, key: int) -> tuple[Track, float]:
        row = self._find_row(key)
        return self._tracks[self._track_ids[row]], self._travels[row]

    def find_keys_in_range(self, track: Track, low: float, high: float) -> list[int]:
        """The keys of a track with travel from `low` to `high` inclusive, in order."""
        if track not in self._routes:
            return []
        travels, keys = self._routes[track]
        return keys[bisect_left(travels, low) : bisect_right(travels, high)].tolist()

    def get_hash(self, key: int) -> np.ndarray:
        start = self._find_row(key) * HASH_BYTES
        return np.frombuffer(self._hashes[start : start + HASH_BYTES], np.uint8)

    @property
    def next_key(self) -> int:
        return self._keys[-1] + 1 if self._keys else 0

    def list_keys(self, start: int, count: int) -> list[int]:
        """The first `count` keys from `start` on."""
        first = bisect_left(self._keys, start)
        rows = range(first, min(first + count + len(self._removed_rows), len(self._keys)))
        return [self._keys[row] for row in rows if row not in self._removed_rows][:count]

    def _find_row(self, key: int) -> int:
        if key not in self:
            raise KeyError(key)
        return bisect_left(self._keys, key)

    def _get_hash_matrix(self) -> np.ndarray:
        return np.frombuffer(self._hashes, np.uint8).reshape(-1, HASH_BYTES)

    def _count_keys_after(self, track: Track, travel: float) -> int:
        travels = self._routes[track][0] if track in self._routes else ()
        return len(travels) - bisect_right(travels, travel)

    def _scan_eligible_rows(
        self, hash: np.ndarray, count: int, skip: Mapping[Track, float]
    ) -> RankedRows:
        distances = compute_all_distances(hash, self._get_hash_matrix())
        distances[list(self._removed_rows)] = _EXCLUDED_DISTANCE
        for track, travel in skip.items():
            recent = self.find_keys_in_range(track, np.nextafter(travel, inf), inf)
            distances[np.searchsorted(self._keys, recent)] = _EXCLUDED_DISTANCE
        return [each for each in select_nearest(distances, count) if each[0] < _EXCLUDED_DISTANCE]

    def _compact_rows(self) -> None:
        removed_rows = sorted(self._removed_rows)
        _compact_column(self._hashes, HASH_BYTES, removed_rows)
        for column in (self._keys, self._travels, self._track_ids):
            _compact_column(column, 1, removed_rows)
        self._removed_rows.clear()
        self._ranker = HashRanker()


def _compact_column(column: bytearray | array, width: int, removed_rows: list[int]) -> None:
    """Delete `removed_rows` in place, since a copy would double a large map's memory."""
    with memoryview(column) as items:
        for shift, (removed_row, end) in enumerate(pairwise([*removed_rows, len(column) // width])):
            items[(removed_row - shift) * width : (end - shift - 1) * width] = items[
                (removed_row + 1) * width : end * width
            ]
    del column[-len(removed_rows) * width :]
