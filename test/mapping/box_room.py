"""Maps of a room with boxes, whose depth is computed exactly and needs no network."""

import numpy as np

from denseloop_ros.frame import Calibration, Frame, Origin, Track
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.mapping.depth_record import attach_depth_record
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.metric.rigid import T_BODY_OPTICAL, compute_relative_transform, make_transform
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.graph_rows import MAP_COMPONENT, EdgeKind

CALIBRATION = Calibration(80, 60, np.array([[60, 0, 39.5], [0, 60, 29.5], [0, 0, 1]]))
# Each box is its least and its greatest corner, in meters. The room is seen from inside.
ROOM = (-3, -2, 0), (5, 4, 3)
LOW_BOX = (3, 0.5, 0), (3.5, 1.5, 0.3)
TABLE_TOP = (0.6, 0.6, 0.55), (1.4, 1.4, 0.6)
BEAM = (-2.2, -2, 2.1), (-2, 4, 2.3)
FURNITURE = LOW_BOX, TABLE_TOP, BEAM
_RAYS = np.dstack([*(np.indices((60, 80))[::-1] - [[[39.5]], [[29.5]]]) / 60, np.ones((60, 80))])


def make_extrinsics(height_m=0.9, pitch_deg=0.0):
    return make_transform((0.3, 0, height_m), (0, np.radians(pitch_deg), 0)) @ T_BODY_OPTICAL


def list_base_poses(count=24):
    """A circle around the table, facing inward and outward in turn."""
    return [
        make_transform(
            (1 + 1.4 * np.cos(angle), 1 + 1.4 * np.sin(angle), 0), (0, 0, angle + np.pi * index)
        )
        for index, angle in enumerate(np.linspace(0, 2 * np.pi, count, endpoint=False))
    ]


def render_depth(T_world_camera, boxes):
    directions = _RAYS @ T_world_camera[:3, :3].T + 1e-12

    def intersect_box(box):
        depths = (np.array(box)[:, None, None] - T_world_camera[:3, 3]) / directions
        return depths.min(axis=0).max(axis=2), depths.max(axis=0).min(axis=2)

    depth_m = intersect_box(ROOM)[1]
    for entry_m, exit_m in map(intersect_box, boxes):
        depth_m = np.where((entry_m > 0) & (entry_m < exit_m.clip(max=depth_m)), entry_m, depth_m)
    return depth_m.astype(np.float32)


def add_session(
    path, cameras, T_base_camera=None, T_map_world=None, boxes=FURNITURE, is_joined=True
):
    """Add a keyframe at each T_world_camera of `cameras` to the map at `path`."""
    T_map_world = np.eye(4) if T_map_world is None else T_map_world
    with KeyframeStore({}, path) as store:
        graph, track = PoseGraph(store.take_graph()), Track("", store.session, "")
        store.save_calibration(track, CALIBRATION)
        component = MAP_COMPONENT if is_joined else MAP_COMPONENT + 1
        for index, camera in enumerate(cameras):
            depth_m = render_depth(camera, boxes)
            frame = Frame(np.zeros((60, 80), np.uint8), calibration=CALIBRATION, depth=depth_m)
            keyframe = Keyframe(
                Origin(track, index), index, np.zeros(128, np.uint8), thumbnail=bytes(20_000)
            )
            key = store.add_keyframe(attach_depth_record(keyframe, frame, T_base_camera))
            node = graph.add_node(track.session, index, T_map_world @ camera, component)
            graph.set_key(node, key, is_saved=True)
            if index:
                step = compute_relative_transform(cameras[index - 1], camera)
                graph.add_edge(node - 1, node, EdgeKind.STEP, PoseWithCovariance(step, np.eye(6)))
        store.save_graph(graph.take_changes())


def add_drive(path, T_base_camera=None, **options):
    """`T_base_camera` is true and given. By default the camera is level."""
    T_base_camera = make_extrinsics() if T_base_camera is None else T_base_camera
    add_session(path, list_base_poses() @ T_base_camera, T_base_camera, **options)


def compute_surface_distances(points_m, boxes):
    """Return the distance from each of the N×2 or N×3 `points_m` to the room or to a box."""
    distances_m = []
    for box in (ROOM, *boxes):
        low, high = np.array(box)[:, : points_m.shape[1]]
        signed_m = np.maximum(low - points_m, points_m - high).max(axis=1)
        distances_m.append(abs(signed_m) if box is ROOM else signed_m.clip(min=0))
    return np.min(distances_m, axis=0)
