"""Builds a map's point cloud from its keyframes' depth and optimized poses."""

from typing import NamedTuple

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.mapping.options import MappingOptions
from denseloop_ros.mapping.scans import ScanReader
from denseloop_ros.metric.rigid import transform_points
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store import KeyframeStore

MAX_POINT_COUNT = 5_000_000
_AXIS_BITS = 21  # A voxel's three indices share one int64.
_AXIS_SHIFTS = np.arange(3) * _AXIS_BITS
_SCANS_PER_MERGE = 200


class PointCloud(NamedTuple):
    points_m: np.ndarray  # float32[n, 3], in the map's frame.
    warnings: tuple[str, ...]  # Sentences on what was left out.


def build_point_cloud(
    store: KeyframeStore, graph: PoseGraph, options: MappingOptions | None = None
) -> PointCloud:
    """Return the center of each voxel in which a keyframe of `store` saw a surface.

    Raises `NoDepthError`, or another `DenseLoopError` for more than `MAX_POINT_COUNT` points.
    """
    options = options or MappingOptions()
    reader = ScanReader(store, graph, options.session, options.max_range_m)
    resolution_m = options.resolution_m
    positions_m = np.array([pose[:3, 3] for pose in reader.pose_by_key.values()])
    first_voxel = np.round(positions_m.mean(axis=0) / resolution_m) - 2 ** (_AXIS_BITS - 1)
    chunks = []
    for scan_count, scan in enumerate(reader, 1):
        points_m = scan.points_m[np.linalg.norm(scan.points_m, axis=2) < scan.max_range_m]
        voxels = transform_points(scan.T_map_camera, points_m) / resolution_m - first_voxel
        if not ((voxels >= 0) & (voxels < 2**_AXIS_BITS)).all():
            raise _make_size_error(f"span over {2**_AXIS_BITS:,} voxels", resolution_m)
        chunks.append(voxels.astype(np.int64) @ (1 << _AXIS_SHIFTS))
        if scan_count % _SCANS_PER_MERGE == 0 or scan_count == len(reader):
            chunks = [_merge_voxels(chunks)]
            if len(chunks[0]) > MAX_POINT_COUNT:
                raise _make_size_error(f"have over {MAX_POINT_COUNT:,} points", resolution_m)
    centers_m = np.empty((len(chunks[0]), 3), np.float32)
    for axis, shift in enumerate(_AXIS_SHIFTS):
        indices = (chunks[0] >> shift) % 2**_AXIS_BITS
        centers_m[:, axis] = (indices + (first_voxel[axis] + 0.5)) * resolution_m
    return PointCloud(centers_m, tuple(reader.list_omissions()))


def _merge_voxels(chunks: list[np.ndarray]) -> np.ndarray:
    """Return the distinct values of `chunks`, sorted."""
    voxels = np.concatenate(chunks)
    voxels.sort()
    return voxels[np.diff(voxels, prepend=-1) > 0]


def _make_size_error(excess: str, resolution_m: float) -> DenseLoopError:
    return DenseLoopError(
        f"at {resolution_m:g} m the cloud would {excess}: choose larger voxels with --resolution"
    )
