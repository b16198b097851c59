"""Laps of the scene with random extrinsics, stops, spins, reversals and dropped frames."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from denseloop_ros.frame import Frame
from denseloop_ros.metric.rigid import (
    T_BODY_OPTICAL,
    compute_motion_norms,
    compute_relative_transform,
    make_transform,
    make_transform_from_angles,
)
from denseloop_ros.result import Loop
from denseloop_ros.sim.drive import MAX_LOOP_ANGLE_RAD, MAX_LOOP_DISTANCE_M, Drive
from denseloop_ros.sim.render import Renderer
from denseloop_ros.sim.scene import LAP_LENGTH_M, UP, build_scene, sample_center_line

# The second lap has this many segments of this length. Each must have a loop.
REVISIT_COUNT, REVISIT_LENGTH_M = 2, 8.0
_MEAN_EVENT_SPACING_M = 9.0


class TrajectorySample(NamedTuple):
    position_m: float  # Along the center line, from the start.
    yaw_offset_rad: float  # From the direction of the center line.
    path_length_m: float  # Driven in either direction.
    is_dropped: bool


class DetectionFaults(NamedTuple):
    false_loops: list[Loop]  # Between different locations.
    stationary_loops: list[Loop]  # With no driving between the two frames.
    missed_count: int  # Revisits without a loop.


class RandomTrajectory:
    """An iterable of frames that are `step_m` apart, by default from 0.05 to 0.9 m."""

    def __init__(self, seed: int, step_m: float | None = None) -> None:
        rng = np.random.RandomState(seed)
        self.step_m = step_m or float(np.exp(rng.uniform(np.log(0.05), np.log(0.9))))
        yaw = rng.choice([0, 0, 90, -90, 180, rng.uniform(-180, 180)])
        self.angles_deg = yaw, rng.uniform(-25, 25), rng.choice([0, 0, 0, 90, 180])
        self.has_odometry = bool(rng.rand() < 0.3)
        self._seed, self._ids_show_drops = seed, rng.rand() < 0.5
        yaw, pitch, roll = np.radians(self.angles_deg)
        T_base_body = make_transform_from_angles((0.15, 0, rng.uniform(0.5, 1.5)), 0, pitch, yaw)
        self._T_base_camera = (
            T_base_body @ T_BODY_OPTICAL @ make_transform(rotation_vector=(0, 0, roll))
        )
        samples = list(self._generate_samples(rng))
        self._samples_by_id = (
            samples
            if self._ids_show_drops
            else [sample for sample in samples if not sample.is_dropped]
        )

    def __iter__(self) -> Iterator[Frame]:
        renderer = Renderer(build_scene(self._seed, False), Drive().calibration)
        rng = np.random.RandomState(self._seed)
        noise = rng.normal(0, 2, (2, 240, 320, 3)).round().astype(np.int8)
        for id, sample in enumerate(self._samples_by_id):
            if not sample.is_dropped:
                jitter = make_transform(rotation_vector=rng.normal(0, 0.003, 3))
                image, _ = renderer.render_view(
                    self._compute_base_pose(sample) @ self._T_base_camera @ jitter
                )
                odometry = self._compute_base_pose(sample) if self.has_odometry else None
                yield Frame(cv2.add(image, noise[id % 2], dtype=cv2.CV_8U), id, odometry=odometry)

    def count_faults(self, loops: Iterable[Loop]) -> DetectionFaults:
        false_loops, stationary_loops, closed_segments = [], [], set()
        for loop in loops:
            query, match = self._samples_by_id[loop.query_id], self._samples_by_id[loop.match_id]
            cameras = (
                self._compute_base_pose(sample) @ self._T_base_camera for sample in (match, query)
            )
            translation_m, rotation_rad = compute_motion_norms(compute_relative_transform(*cameras))
            if translation_m > MAX_LOOP_DISTANCE_M or rotation_rad > MAX_LOOP_ANGLE_RAD:
                false_loops.append(loop)
            elif query.path_length_m == match.path_length_m:
                stationary_loops.append(loop)
            elif query.position_m - match.position_m > LAP_LENGTH_M / 2:
                closed_segments.add((query.position_m - LAP_LENGTH_M) // REVISIT_LENGTH_M)
        return DetectionFaults(
            false_loops, stationary_loops, len(set(range(REVISIT_COUNT)) - closed_segments)
        )

    def _generate_samples(self, rng: np.random.RandomState) -> Iterator[TrajectorySample]:
        position_m = path_length_m = 0.0
        frames_to_drop = frames_to_reverse = 0
        while position_m < LAP_LENGTH_M + REVISIT_COUNT * REVISIT_LENGTH_M:
            yield TrajectorySample(position_m, 0, path_length_m, frames_to_drop > 0)
            event = rng.randint(4) if rng.rand() < self.step_m / _MEAN_EVENT_SPACING_M else None
            if event == 0:
                yield from [TrajectorySample(position_m, 0, path_length_m, False)] * rng.randint(
                    3, 20
                )
            elif event == 1:
                angle_rad = 2 * np.pi * rng.choice([-1, 1, 2])
                frame_count = int(abs(angle_rad) / np.clip(self.step_m, 0.08, 0.3))
                yield from (
                    TrajectorySample(position_m, yaw_offset_rad, path_length_m, False)
                    for yaw_offset_rad in np.linspace(0, angle_rad, frame_count)
                )
            elif event == 2 and not frames_to_reverse:
                frames_to_reverse = int(rng.uniform(1, 4) / self.step_m)
            elif event == 3:
                frames_to_drop = max(int(rng.uniform(0.5, 3) / self.step_m), 2)
            position_m, path_length_m = (
                position_m + (-self.step_m if frames_to_reverse else self.step_m),
                path_length_m + self.step_m,
            )
            frames_to_drop, frames_to_reverse = (
                max(frames_to_drop - 1, 0),
                max(frames_to_reverse - 1, 0),
            )

    def _compute_base_pose(self, sample: TrajectorySample) -> np.ndarray:
        position, heading = sample_center_line(np.array(sample.position_m))
        # A lateral oscillation whose phase differs from lap to lap.
        position += (
            0.25j
            * np.sin(2 * np.pi * 3.45 * sample.position_m / LAP_LENGTH_M)
            * np.exp(1j * heading)
        )
        return make_transform(
            np.array([position.real, position.imag, 0]), UP * (heading + sample.yaw_offset_rad)
        )
