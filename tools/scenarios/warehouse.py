"""A seeded warehouse of identical aisles, as the matches that a camera would find in it."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from denseloop_ros.metric.rigid import (
    T_BODY_OPTICAL,
    compute_motion_norms,
    compute_relative_transform,
    make_transform,
)
from denseloop_ros.result import Loop, RelativePose
from tools.scenarios.graph_feed import GraphFeed

T_BASE_CAMERA = make_transform((0.2, 0, 0.8)) @ T_BODY_OPTICAL
_MATCH_DISTANCE_M, _MATCH_ANGLE_RAD, _MATCH_PROBABILITY = 0.6, 0.3, 0.8
_MAX_CANDIDATES, _EXCLUDED_KEYFRAMES = 3, 15


class Warehouse:
    """The aisles run along +x from a corridor at x = 0. The hall at x < 0 has unique views."""

    def __init__(self, seed: int, has_depth: bool, is_calibrated: bool = True) -> None:
        self._rng = rng = np.random.RandomState(seed)
        self._has_depth, self._is_calibrated = has_depth, is_calibrated
        self.spacing_m, self._aisle_length_m = rng.uniform(1.3, 3.5), rng.uniform(3, 9)
        self._aisle_count, self._step_m = rng.randint(3, 8), rng.uniform(0.3, 0.7)
        self.feed = GraphFeed(T_BASE_CAMERA, seed)
        self.cameras: list[np.ndarray] = []  # The true poses.

    def drive_session(self, aisle_count: int, has_ring: bool) -> None:
        """Start in a random aisle, visit `aisle_count`, and with `has_ring` circle the hall too."""
        rng, previous, odometry = self._rng, None, np.eye(4)
        scale, turn_scale = 1 + rng.uniform(-1, 1, 2) * (0.04, 0.06)
        heading_drift = rng.uniform(-0.004, 0.004)
        if self.cameras:
            self.feed.start_session()
        for base in self._sample_route(self._plan_route(aisle_count, has_ring)):
            camera = base @ T_BASE_CAMERA
            if previous is not None:
                step = compute_relative_transform(previous, base)
                length_m, yaw = compute_motion_norms(step)[0], np.arctan2(step[1, 0], step[0, 0])
                noise = rng.normal(0, (0.01, 0.01, 0.005)) * np.sqrt(length_m + abs(yaw) / 2)
                odometry = odometry @ make_transform(
                    (*(scale * step[:2, 3] + noise[:2]), 0),
                    (0, 0, turn_scale * yaw + heading_drift * length_m + noise[2]),
                )
            last = self.cameras[-1] if self.cameras else camera
            visual = self.feed.measure_step(last, camera, self._has_depth)
            if previous is None or rng.rand() < (0.05 if self._has_depth else 0.25):
                visual = visual._replace(pose=None, has_scale=False)
            matches = list(self._find_matches(camera))
            if self._is_calibrated:
                self.feed.add_keyframe(odometry, visual, matches)
            else:
                self.feed.add_keyframe(odometry, None, [(match, None) for match, _ in matches])
            self.cameras.append(camera)
            previous = base

    def is_false_loop(self, loop: Loop) -> bool:
        true = compute_relative_transform(self.cameras[loop.match_id], self.cameras[loop.query_id])
        if loop.pose is None:
            return compute_motion_norms(true)[0] > _MATCH_DISTANCE_M
        return bool(np.linalg.norm(true[:3, 3] - loop.pose.transform[:3, 3]) > 0.5)

    def _plan_route(self, aisle_count: int, has_ring: bool) -> list[tuple[float, float]]:
        aisles = self._rng.randint(self._aisle_count, size=aisle_count) * self.spacing_m
        parts = [[(0, y), (self._aisle_length_m, y), (0, y)] for y in aisles]
        if has_ring:
            top = self._aisle_count * self.spacing_m
            ring = [(0, top), (-6, top), (-6, -2), (0, -2)]
            parts.insert(self._rng.randint(1, len(parts) + 1), ring)
        return [point for part in parts for point in part][1:]

    def _sample_route(self, waypoints: list[tuple[float, float]]) -> Iterator[np.ndarray]:
        yaw = None
        for start, end in pairwise(np.array(waypoints)):
            if not (length_m := np.linalg.norm(end - start)):
                continue
            heading = np.arctan2(*(end - start)[::-1])
            turn = 0 if yaw is None else (heading - yaw + np.pi) % (2 * np.pi) - np.pi
            for remaining in np.linspace(turn, 0, int(abs(turn) / 0.4), endpoint=False):
                yield make_transform((*start, 0), (0, 0, heading - remaining))
            for fraction in np.arange(0, 1, self._step_m / length_m):
                position = start + fraction * (end - start) + self._rng.normal(0, 0.03, 2)
                yield make_transform((*position, 0), (0, 0, yaw := heading))

    def _find_matches(self, camera: np.ndarray) -> Iterator[tuple[int, RelativePose]]:
        """Yield the earlier keyframes that look the same, from any aisle, in random order."""
        earlier = np.array(self.cameras[:-_EXCLUDED_KEYFRAMES]).reshape(-1, 4, 4)
        sees_racks = camera[0, 3] > 0.5 or camera[0, 2] > 0.5 > abs(camera[0, 3])
        shifts = np.arange(1 - self._aisle_count, self._aisle_count) if sees_racks else [0]
        candidates = []
        for shift in self._rng.permutation(shifts):
            twin = make_transform((0, shift * self.spacing_m, 0)) @ camera
            distances = np.linalg.norm(earlier[:, :3, 3] - twin[:3, 3], axis=1)
            distances[earlier[:, :3, 2] @ twin[:3, 2] < np.cos(_MATCH_ANGLE_RAD)] = np.inf
            is_found = self._rng.rand() < _MATCH_PROBABILITY
            if is_found and distances.min(initial=np.inf) < _MATCH_DISTANCE_M:
                match = int(distances.argmin())
                candidates.append((match, self.feed.measure_pose(earlier[match], twin)))
        yield from candidates[:_MAX_CANDIDATES]
