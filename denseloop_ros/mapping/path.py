"""The path of the robot's base in the map's frame."""

from typing import NamedTuple

import numpy as np

from denseloop_ros.frame import Track
from denseloop_ros.mapping.scans import ScanReader
from denseloop_ros.metric.rigid import invert_transform
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store.graph_rows import MAP_COMPONENT, NO_ID, EdgeKind

_MAX_STEP_M = 2.0  # A longer step may have turned a corner on the way.


class BasePath(NamedTuple):
    positions_m: np.ndarray  # N×3
    steps_m: np.ndarray  # M×2×3: the two ends of each step.


def extract_base_paths(reader: ScanReader, graph: PoseGraph) -> dict[Track, BasePath]:
    """Return the path of each track of `reader`. With no extrinsics, it is the camera's."""
    nodes, edges = graph.nodes.rows, graph.edges.get_used_rows()
    is_step = np.isin(edges["kind"], (EdgeKind.STEP, EdgeKind.UNCHECKED_STEP))
    ends = np.column_stack([edges["first"], edges["second"]])[is_step & edges["is_accepted"]]
    is_joined = (nodes["id"] != NO_ID) & (nodes["component"] == MAP_COMPONENT)
    paths = {}
    for track, keys in reader.keys_by_track.items():
        is_member = np.isin(nodes["key"], keys)
        if reader.tracks_by_session[track.session] == {track}:  # A node does not name its camera.
            is_member |= nodes["session"] == track.session
        is_member &= is_joined
        T_base_camera = reader.read_scan(keys[-1]).T_base_camera
        T_camera_base = np.eye(4) if T_base_camera is None else invert_transform(T_base_camera)
        positions_m = nodes["pose"][:, :3] @ T_camera_base[:, 3]
        steps_m = positions_m[ends[is_member[ends].all(axis=1)]]
        is_short = np.linalg.norm(steps_m[:, 1] - steps_m[:, 0], axis=1) <= _MAX_STEP_M
        paths[track] = BasePath(positions_m[is_member], steps_m[is_short])
    return paths
