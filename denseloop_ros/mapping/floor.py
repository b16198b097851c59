"""Finds the floor in a map's scans, since neither the map's frame nor the extrinsics give it.

A plane is four numbers: its upward unit normal, and the height of the frame's origin above it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Track
from denseloop_ros.mapping.scans import Scan, ScanReader
from denseloop_ros.metric.rigid import T_BODY_OPTICAL, invert_transform, transform_points

_MAX_SCAN_COUNT, _POINTS_PER_SCAN = 120, 200  # The sample of each track, and of the whole map.
_HYPOTHESIS_COUNT, _REFINED_COUNT = 100, 5
_REFINEMENT_TOLERANCES_M = 0.15, 0.1, 0.05, 0.05
_INLIER_TOLERANCE_M, _BELOW_TOLERANCE_M = 0.05, 0.2
_BELOW_PENALTY = 2  # A table is horizontal too, but has points below it.
_MIN_SCORE, _MIN_CAMERA_HEIGHT_M = 0.01, 0.03
_MIN_NORMAL_COSINE = math.cos(math.radians(30))  # Between an inlier's surface and the plane.
_MIN_PRIOR_COSINE = math.cos(math.radians(55))  # Between the plane and the expected up direction.
_MIN_RIGID_SCORE_RATIO = 0.9
_RANGE_FACTOR = 1.5  # A far floor point's error lies mostly along the floor, so it is still useful.
_NORMAL_SPAN_FRACTION = 0.05  # Of the image's rows, to each side of a point.


@dataclass(frozen=True)
class Floor:
    """The floor, for each camera that keeps its height and tilt, and in the map for any other.

    A plane in the camera's own frame is immune to slopes, and to drift in height, roll and pitch.
    """

    camera_planes: dict[Track, np.ndarray]
    map_plane: np.ndarray
    is_observed: bool  # Otherwise it is the base frame's plane z = 0.

    def get_camera_plane(self, scan: Scan) -> np.ndarray:
        """Return the floor in the optical frame of `scan`."""
        return self.camera_planes.get(scan.track, self.map_plane @ scan.T_map_camera)


class _Sample(NamedTuple):
    """Surface points in one frame, each with its unit normal toward the camera."""

    points_m: np.ndarray
    normals: np.ndarray


def find_floor(reader: ScanReader) -> Floor:
    """Raises `DenseLoopError` if no scan shows the floor and no extrinsics give its height."""
    rng = np.random.default_rng(0)
    camera_samples, map_samples, priors, last_scans = {}, {}, [], {}
    for track, keys in reader.keys_by_track.items():
        scans = map(reader.read_scan, keys[:: math.ceil(len(keys) / _MAX_SCAN_COUNT)])
        samples = [(scan.T_map_camera, _sample_surfaces(scan, rng)) for scan in scans]
        last_scans[track] = reader.read_scan(keys[-1])
        camera_samples[track] = _join_samples([sample for _, sample in samples])
        map_samples[track] = _join_samples([_transform_sample(*each) for each in samples])
        priors += [pose[:3, :3] @ _get_base_plane(last_scans[track])[:3] for pose, _ in samples]
    map_sample = _join_samples(list(map_samples.values()))
    map_sample = _Sample(*(array[:: len(map_samples)] for array in map_sample))
    map_plane = _fit_floor(map_sample, np.mean(priors, axis=0), rng)

    camera_planes = {}
    for track, sample in camera_samples.items():
        plane = _fit_floor(sample, _get_base_plane(last_scans[track])[:3], rng)
        map_score = 0.0 if map_plane is None else _score_plane(map_plane, map_samples[track])
        if plane is None or plane[3] < _MIN_CAMERA_HEIGHT_M:
            continue
        if _score_plane(plane, sample) >= _MIN_RIGID_SCORE_RATIO * map_score:
            camera_planes[track] = plane
    if map_plane is not None:
        return Floor(camera_planes, map_plane, True)
    if is_observed := bool(camera_planes):
        return Floor(camera_planes, _average_planes(camera_planes, reader), is_observed)
    for track, scan in last_scans.items():
        if (plane := _get_base_plane(scan))[3] >= _MIN_CAMERA_HEIGHT_M:
            camera_planes[track] = plane
    if not camera_planes:
        raise DenseLoopError(
            "the map's depth shows no floor, and the camera's height is unknown: "
            "make the map again with --camera-pose, measured from the floor"
        )
    return Floor(camera_planes, _average_planes(camera_planes, reader), is_observed)


def _get_base_plane(scan: Scan) -> np.ndarray:
    """Return the base's plane z = 0 in the optical frame. With no extrinsics, the camera's own."""
    return (T_BODY_OPTICAL if scan.T_base_camera is None else scan.T_base_camera)[2]


def _average_planes(camera_planes: dict[Track, np.ndarray], reader: ScanReader) -> np.ndarray:
    """Return the mean of `camera_planes` over their keyframes, in the map's frame."""
    total = np.zeros(4)
    for track, plane in camera_planes.items():
        for key in reader.keys_by_track[track]:
            total += plane @ invert_transform(reader.pose_by_key[key])
    return total / np.linalg.norm(total[:3])


def _sample_surfaces(scan: Scan, rng: np.random.Generator) -> _Sample:
    span = max(round(_NORMAL_SPAN_FRACTION * len(scan.points_m)), 1)
    corners_m = scan.points_m[:-span, :-span]
    normals = np.cross(
        scan.points_m[span:, :-span] - corners_m, scan.points_m[:-span, span:] - corners_m
    )
    points_m, normals = scan.points_m[span:, :-span].reshape(-1, 3), normals.reshape(-1, 3)
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    is_in_range = points_m[:, 2] < _RANGE_FACTOR * scan.max_range_m
    usable = np.flatnonzero(is_in_range & (lengths[:, 0] > 0))
    chosen = rng.permutation(usable)[:_POINTS_PER_SCAN]
    return _Sample(points_m[chosen], normals[chosen] / lengths[chosen])


def _transform_sample(transform: np.ndarray, sample: _Sample) -> _Sample:
    points_m, normals = sample
    return _Sample(transform_points(transform, points_m), normals @ transform[:3, :3].T)


def _join_samples(samples: list[_Sample]) -> _Sample:
    return _Sample(*map(np.vstack, zip(*samples, strict=True)))


def _fit_floor(sample: _Sample, up: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Return the lowest large plane of `sample` that faces about `up`, by RANSAC, or None."""
    min_cosine = _MIN_PRIOR_COSINE * np.linalg.norm(up)
    seeds = rng.permutation(np.flatnonzero(sample.normals @ up > min_cosine))[:_HYPOTHESIS_COUNT]
    normals = sample.normals[seeds]
    planes = list(np.column_stack([normals, -(normals * sample.points_m[seeds]).sum(axis=1)]))
    planes.sort(key=lambda plane: -_score_plane(plane, sample))
    refined = [_refine_plane(plane, sample) for plane in planes[:_REFINED_COUNT]]
    eligible = [plane for plane in refined if plane[:3] @ up > min_cosine]
    best = max(eligible, key=lambda plane: _score_plane(plane, sample), default=None)
    return best if best is not None and _score_plane(best, sample) >= _MIN_SCORE else None


def _find_inliers(plane: np.ndarray, sample: _Sample, tolerance_m: float) -> np.ndarray:
    is_near = abs(sample.points_m @ plane[:3] + plane[3]) < tolerance_m
    return is_near & (sample.normals @ plane[:3] > _MIN_NORMAL_COSINE)


def _score_plane(plane: np.ndarray, sample: _Sample) -> float:
    """Return the fraction of `sample` on `plane`, less a penalty for the fraction below it."""
    inlier_count = np.count_nonzero(_find_inliers(plane, sample, _INLIER_TOLERANCE_M))
    below_count = np.count_nonzero(sample.points_m @ plane[:3] + plane[3] < -_BELOW_TOLERANCE_M)
    return float(inlier_count - _BELOW_PENALTY * below_count) / max(len(sample.points_m), 1)


def _refine_plane(plane: np.ndarray, sample: _Sample) -> np.ndarray:
    for tolerance_m in _REFINEMENT_TOLERANCES_M:
        inliers_m = sample.points_m[_find_inliers(plane, sample, tolerance_m)]
        if len(inliers_m) < 3:
            break
        normal = np.linalg.eigh(np.cov(inliers_m.T))[1][:, 0]
        normal *= np.copysign(1, normal @ plane[:3])
        plane = np.append(normal, -normal @ inliers_m.mean(axis=0))
    return plane
