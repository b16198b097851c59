"""Reads a map's poses and loops without the model that made it, and draws them from above."""

import sqlite3
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from denseloop_ros.io.outputs.top_view import Layer, compute_z_up_rotation, draw_top_view
from denseloop_ros.metric.rigid import compute_step_lengths
from denseloop_ros.store.graph_rows import MAP_COMPONENT, EdgeKind
from denseloop_ros.store.reader import read_map
from denseloop_ros.store.reading import read_graph

_LOOP_COLOR = 170, 170, 170
_SESSION_COLORS = (178, 114, 0), (0, 94, 213), (115, 158, 0), (167, 121, 204), (0, 159, 230)  # BGR
# A step above this multiple of the median splits a track's line, because a session stores no
# keyframe where the map already has the view.
_MAX_STEP_RATIO = 4.0

StampedPose = tuple[int, np.ndarray]  # The stamp in nanoseconds, and the 4×4 T_map_camera.


@dataclass(frozen=True)
class Layout:
    """The keyframes and accepted loops that are in the map frame."""

    tracks: dict[tuple[int, str], list[StampedPose]]  # By session and camera.
    # The query's session, and the 2×3 positions of the match and the query.
    loops: list[tuple[int, np.ndarray]]
    omitted_count: int  # Of keyframes with no pose in the map frame.

    @property
    def poses(self) -> list[StampedPose]:
        """The poses of all tracks, concatenated."""
        return [row for track in self.tracks.values() for row in track]


def read_layout(path: Path, session: int | None = None) -> Layout:
    """Read the layout of the map at `path`: of one `session`, or of all if it is None."""
    return read_map(path, partial(_query_layout, session))


def _query_layout(requested_session: int | None, db: sqlite3.Connection) -> Layout:
    graph = read_graph(db)
    nodes = graph.nodes[graph.nodes["component"] == MAP_COMPONENT]
    pose_by_key = dict(zip(nodes["key"].tolist(), nodes["pose"], strict=True))
    tracks, omitted_count = defaultdict(list), 0
    for key, stamp_ns, session, camera in db.execute(
        "SELECT key, stamp_ns, session, camera FROM keyframes JOIN tracks USING (track)"
        " WHERE session = coalesce(?, session) ORDER BY session, key",
        (requested_session,),
    ):
        if key in pose_by_key:
            tracks[session, camera].append((stamp_ns, pose_by_key[key]))
        else:
            omitted_count += 1
    loops = [
        loop for loop in _list_loops(nodes, graph.edges) if requested_session in (None, loop[0])
    ]
    return Layout(dict(tracks), loops, omitted_count)


def _list_loops(nodes: np.ndarray, edges: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """The accepted loops of `edges` that have both ends in `nodes`, as in `Layout.loops`."""
    is_loop = np.isin(edges["kind"], (EdgeKind.LOOP, EdgeKind.LOOP_WITHOUT_POSE))
    node_ids = np.column_stack([edges["first"], edges["second"]])[is_loop & edges["is_accepted"]]
    indices = np.searchsorted(nodes["id"], node_ids[np.isin(node_ids, nodes["id"]).all(axis=1)])
    sessions, positions = nodes["session"][indices[:, 1]], nodes["pose"][indices, :3, 3]
    return list(zip(sessions.tolist(), positions, strict=True))


def draw_layout(path: Path, layout: Layout) -> None:
    """Write an image to `path`, with each session's track segments and loop queries in a color."""
    lines: dict[int, list[np.ndarray]] = defaultdict(list)
    for (session, _), track in layout.tracks.items():
        poses = np.array([pose for _, pose in track])
        steps_m = compute_step_lengths(poses)
        max_step_m = _MAX_STEP_RATIO * np.median(steps_m) if len(steps_m) else 0.0
        lines[session] += np.split(poses[:, :3, 3], np.flatnonzero(steps_m > max_step_m) + 1)
    for session, positions in layout.loops:
        lines[session].append(positions[1:])
    layers = [Layer("loops", [positions for _, positions in layout.loops], _LOOP_COLOR)] + [
        Layer(f"session {session}", lines[session], color, 3)
        for session, color in zip(sorted(lines), cycle(_SESSION_COLORS))
    ]
    draw_top_view(path, layers, compute_z_up_rotation(np.array([pose for _, pose in layout.poses])))
