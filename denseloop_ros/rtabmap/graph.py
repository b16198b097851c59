"""RTAB-Map's graph state, links and services, as the bridge uses them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

USER_CLOSURE = 4  # RTAB-Map's type for a link from an external detector.

NodePair = tuple[int, int]  # A link's `from_id` and `to_id`: the newer node, then the older.


@dataclass(frozen=True)
class Link:
    pair: NodePair
    transform: np.ndarray  # 4×4 `T_from_to`, between the two nodes' base frames.
    information: np.ndarray  # 6×6: x, y, z, roll, pitch, yaw.


class RtabmapServices(Protocol):
    """RTAB-Map's services. Each raises `TimeoutError` if no response arrives."""

    def get_node_data(self, ids: list[int], images: bool) -> list[Any]: ...

    def get_map_data(self, global_map: bool) -> Any:
        """Return the graph and its nodes, without images. `global_map` adds long-term memory."""
        ...

    def get_parameters(self, names: list[str]) -> dict[str, str]:
        """Return the values of those of `names` that RTAB-Map has."""
        ...

    def add_link(self, link: Link) -> None: ...


@dataclass(frozen=True)
class GraphState:
    """RTAB-Map's state after one update."""

    newest_id: int
    working_ids: frozenset[int]  # Working memory.
    optimized_ids: frozenset[int]  # The nodes that have a pose in the map.
    cached_ids: frozenset[int]  # In localization mode, the last few nodes. They join no map.
    links: dict[NodePair, int]  # The type of each.

    @classmethod
    def from_messages(cls, info: Any, map_data: Any) -> "GraphState":
        return cls(
            info.ref_id,
            frozenset(info.wm_state),
            frozenset(map_data.graph.poses_id),
            frozenset(info.odom_cache.poses_id),
            get_link_types(map_data.graph) | get_link_types(info.odom_cache),
        )

    def can_link(self, pair: NodePair) -> bool:
        from_id, to_id = pair
        if to_id not in self.working_ids:
            return False
        if self.cached_ids and self.newest_id not in self.working_ids:  # Localization mode.
            return from_id in self.cached_ids and to_id in self.optimized_ids
        return from_id in self.working_ids and not self._connected_ids.isdisjoint(pair)

    @cached_property
    def _connected_ids(self) -> set[int]:
        """The nodes connected to the robot's current node. RTAB-Map links only to these."""
        adjacency = defaultdict(list)
        for from_id, to_id in self.links:
            adjacency[from_id].append(to_id)
            adjacency[to_id].append(from_id)
        connected, stack = set(), [max(self.optimized_ids & self.working_ids, default=0)]
        while stack:
            connected.add(node := stack.pop())
            stack += adjacency.pop(node, [])
        return connected


def get_link_types(graph: Any) -> dict[NodePair, int]:
    return {
        (max(link.from_id, link.to_id), min(link.from_id, link.to_id)): link.type
        for link in graph.links
    }
