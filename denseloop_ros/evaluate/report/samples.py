"""Collections whose size is bounded, however long the run is."""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")


class EvenSample(Generic[T]):
    """Keeps every `stride`-th item of each series, and doubles `stride` above `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.stride = 1
        self._capacity = capacity
        self._counts_by_series: Counter[Hashable] = Counter()
        self._items: list[tuple[int, T]] = []

    def add_item(self, series: Hashable, item: T) -> None:
        self._counts_by_series[series] += 1
        if self._counts_by_series[series] % self.stride == 0:
            self._items.append((self._counts_by_series[series], item))
        while len(self._items) > self._capacity:
            self.stride *= 2
            self._items = [entry for entry in self._items if entry[0] % self.stride == 0]

    def __iter__(self) -> Iterator[T]:
        return (item for _, item in self._items)


class BudgetedHeap(Generic[T]):
    """Keeps the items of highest priority whose total size is within `budget_bytes`."""

    def __init__(self, budget_bytes: int) -> None:
        self._free_bytes = budget_bytes
        self._insertion_counter = count()
        self._heap: list[tuple[float, int, int, T]] = []

    def add_item(self, item: T, priority: float, size_bytes: int) -> None:
        heapq.heappush(self._heap, (priority, next(self._insertion_counter), size_bytes, item))
        self._free_bytes -= size_bytes
        while self._free_bytes < 0:
            self._free_bytes += heapq.heappop(self._heap)[2]

    def __iter__(self) -> Iterator[T]:
        return (entry[3] for entry in self._heap)
