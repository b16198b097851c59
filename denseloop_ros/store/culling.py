"""Selects the keyframe to remove when the store is at `max_keyframes`."""

import heapq

import numpy as np

from denseloop_ros.store.index import HASH_BYTES, HashIndex


class KeyframeCuller:
    """Culls the keyframe that its nearest neighbor represents best, so unique views go last."""

    def __init__(self, index: HashIndex) -> None:
        self._index = index
        # A heap of cost, key, neighbor key and Hamming distance.
        self._pairs: list[tuple[int, int, int, int]] = []
        # The Hamming radius of the culled views that each keyframe represents. Without it, a whole
        # route could be culled, each keyframe in favor of the next.
        self._coverage_radius: dict[int, int] = {}

    def add_keyframe(self, key: int, hash: np.ndarray) -> None:
        """Pair `key` with its nearest neighbor. Call it just before adding `key` to the index."""
        for neighbor, distance in self._index.find_nearest(hash, 2):
            if neighbor != key:
                heapq.heappush(
                    self._pairs, (self._compute_cost(key, distance), key, neighbor, distance)
                )
                return

    def cull_keyframe(self) -> int:
        """Remove the most redundant keyframe from the index, and return its key."""
        while True:
            cost, key, neighbor, distance = heapq.heappop(self._pairs)
            if key not in self._index:
                continue
            if neighbor not in self._index:
                self.add_keyframe(key, self._index.get_hash(key))
            elif (current_cost := self._compute_cost(key, distance)) > cost:
                heapq.heappush(self._pairs, (current_cost, key, neighbor, distance))
            else:
                self._coverage_radius[neighbor] = max(cost, self._coverage_radius.get(neighbor, 0))
                self._coverage_radius.pop(key, None)
                self._index.remove_key(key)
                return key

    def _compute_cost(self, key: int, distance: int) -> int:
        """The expected distance from the neighbor to the farthest view that it would represent."""
        radius = self._coverage_radius.get(key, 0)
        return distance + radius - 2 * distance * radius // (8 * HASH_BYTES)  # Two flips cancel.
