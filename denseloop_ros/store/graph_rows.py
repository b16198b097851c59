"""The pose graph's nodes and edges, as a map stores them."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

MAP_COMPONENT = 0  # The component whose frame is the map's. No loop has joined any other to it.
NO_ID = -1


class EdgeKind(IntEnum):
    STEP = 0  # Motion between two keyframes, which the camera confirmed.
    UNCHECKED_STEP = 1  # Motion whose distance only the odometry measured, so it may hold a slip.
    LOOP = 2
    LOOP_WITHOUT_POSE = 3


# A node is one keyframe's optical frame, whether or not the keyframe is stored.
NODE_DTYPE = np.dtype(
    [
        ("id", "i8"),  # NO_ID in an unused row.
        ("key", "i8"),  # Of the stored keyframe, or NO_ID.
        ("session", "i8"),
        ("stamp_ns", "i8"),
        ("component", "i8"),  # Nodes of one component share a frame.
        ("is_aliased", "?"),  # Another place is known to look the same.
        ("pose", "f8", (4, 4)),  # T_component_camera, as the edges last gave it.
    ],
    align=True,
)
EDGE_DTYPE = np.dtype(
    [
        ("id", "i8"),  # NO_ID in an unused row.
        ("first", "i8"),  # A node's id. For a loop, it is the match.
        ("second", "i8"),
        ("kind", "u1"),
        ("is_accepted", "?"),  # A rejected edge is kept, and constrains nothing.
        # Loops that depend on one decision share the id of the first. NO_ID if odometry alone
        # already placed the loop.
        ("cluster", "i8"),
        ("transform", "f8", (4, 4)),  # T_first_second, as measured.
        ("covariance", "f8", (6, 6)),  # Of an error on the right.
    ],
    align=True,
)


@dataclass
class GraphRows:
    """A whole graph, in the order of the ids."""

    nodes: np.ndarray = field(default_factory=lambda: np.empty(0, NODE_DTYPE))
    edges: np.ndarray = field(default_factory=lambda: np.empty(0, EDGE_DTYPE))


@dataclass
class GraphChanges:
    """Rows to write in one transaction, by id. None deletes the row."""

    nodes: dict[int, np.void | None] = field(default_factory=dict)
    edges: dict[int, np.void | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.nodes or self.edges)
