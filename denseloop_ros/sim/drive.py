"""A simulated robot that drives laps of the scene, with a camera and drifting odometry."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from denseloop_ros.frame import Calibration, Frame
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    make_transform,
    make_transform_from_angles,
)
from denseloop_ros.sim.render import Renderer
from denseloop_ros.sim.scene import LAP_LENGTH_M, build_scene, sample_center_line

SPEED_MPS = 0.9  # A lap is not an integer number of frames, so no view repeats exactly.
START_NS = 1_000_000_000
# The optical frame in the base frame: off-center, yawed 20° right, pitched down, slightly rolled.
T_BASE_CAMERA = make_transform_from_angles((0.3, -0.15, 1.1), *np.radians([-93, 3, -110]))
MAX_LOOP_DISTANCE_M, MAX_LOOP_ANGLE_RAD = 5.0, np.radians(75)
LENSES = {
    "plumb_bob": (-0.22, 0.06, 0.002, -0.003, 0.0),
    "rational_polynomial": (0.4, -0.05, 0.002, -0.001, 0.01, 0.65, 0.02, 0.01),
    "equidistant": (0.03, -0.02, 0.01, -0.002),
}


@dataclass(frozen=True)
class Drive:
    """A sequence of Frames, each rendered on access. A frame's id is its index."""

    seed: int = 0
    rate: float = 1.0  # In Hz. The route and the odometry are the same at every rate.
    laps: float = 2
    width: int = 320  # In pixels. The height is three quarters of it.
    baseline: float = 0.0  # In meters. Above 0, frames have a rectified right image and no depth.
    lens: str = ""  # A key of LENSES, or empty for no distortion.
    depth_noise: float = 0.0  # Standard deviation of 1 / depth. A Kinect has about 0.002 per meter.
    drift: float = 0.02  # The odometry's error after two laps, as a fraction of the path length.
    twin_rooms: bool = False  # Two adjacent rooms have exact copies half a lap later.

    def __len__(self) -> int:
        return self.lap_start(self.laps)

    def __iter__(self) -> Iterator[Frame]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Frame:
        index = range(len(self))[index]
        rng = np.random.RandomState([self.seed, index])
        pose = self.camera_pose(index)
        image, depth = self._renderer.render_view(pose)
        frame = Frame(
            self._apply_lighting_and_noise(image, index, rng),
            id=index,
            stamp_ns=self.stamp_ns(index),
            optical_frame="camera_optical_frame",
            calibration=self.calibration,
            odometry=self.odometry(index),
        )
        if self.baseline:
            right, _ = self._renderer.render_view(pose @ make_transform((self.baseline, 0, 0)))
            frame.right = self._apply_lighting_and_noise(right, index, rng)
        elif self.depth_noise:
            noise = rng.normal(0, self.depth_noise, depth.shape)
            frame.depth = (1 / (1 / depth + noise)).astype(np.float32)
        else:
            frame.depth = depth
        return frame

    def lap_start(self, lap: float) -> int:
        """Return the index of the first frame after `lap` laps."""
        return int(np.ceil(lap * LAP_LENGTH_M / SPEED_MPS * self.rate))

    def stamp_ns(self, index: int) -> int:
        return START_NS + round(index / self.rate * 1e9)

    def base_pose(self, index: float) -> np.ndarray:
        """Return the true 4×4 `T_world_base` at frame `index`, which may be fractional."""
        return self._interpolate_pose(index, *self._route)

    def camera_pose(self, index: int) -> np.ndarray:
        """Return the true 4×4 `T_world_camera` of the optical frame at frame `index`."""
        return self.base_pose(index) @ T_BASE_CAMERA

    def odometry(self, index: int) -> np.ndarray:
        """Return the odometry's estimate of `T_world_base`, which is exact at frame 0."""
        return self._interpolate_pose(index, *self._odometry_route)

    def relative_pose(self, query: int, match: int) -> np.ndarray:
        """Return the true `T_match_query`, the expected value of `RelativePose.transform`."""
        return compute_relative_transform(self.camera_pose(match), self.camera_pose(query))

    def is_true_loop(self, query: int, match: int) -> bool:
        """Whether frames `query` and `match` have nearby poses, on different laps."""
        distance_m, angle_rad = compute_motion_norms(self.relative_pose(query, match))
        return (
            abs(query - match) > self.lap_start(0.5)
            and distance_m < MAX_LOOP_DISTANCE_M
            and angle_rad < MAX_LOOP_ANGLE_RAD
        )

    @cached_property
    def calibration(self) -> Calibration:
        width, height, focal_px = self.width, self.width * 3 // 4, self.width * 0.72
        matrix = np.array(
            [[focal_px, 0, width * 0.51], [0, focal_px * 1.01, height * 0.48], [0, 0, 1]]
        )
        distortion = LENSES[self.lens] if self.lens else ()
        return Calibration(
            width, height, matrix, self.lens or "plumb_bob", distortion, self.baseline
        )

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(build_scene(self.seed, self.twin_rooms), self.calibration)

    @cached_property
    def _distances_m(self) -> np.ndarray:
        return np.arange(0, max(self.laps, 2) * LAP_LENGTH_M + 1, 0.05)

    @cached_property
    def _route(self) -> tuple[np.ndarray, np.ndarray]:
        """True positions (x + iy, in m) and headings (rad). The lateral offset differs by lap."""
        position, heading = sample_center_line(self._distances_m)
        lateral_offset_m = 0.3 * np.sin(
            2 * np.pi * 3.45 * self._distances_m / LAP_LENGTH_M + self.seed
        )
        position = position + 1j * lateral_offset_m * np.exp(1j * heading)
        return position, np.unwrap(np.angle(np.gradient(position)))

    @cached_property
    def _odometry_route(self) -> tuple[np.ndarray, np.ndarray]:
        """The route by dead reckoning, with a gyro bias, a wheel scale error and noise."""
        position, heading = self._route
        noise = [np.random.RandomState([self.seed, n]).randn(len(position)) for n in (100, 101)]
        # On a closed route, a heading error gives a position error of about angle × radius.
        gyro_bias_rad_per_m = self.drift * 2 * np.pi / LAP_LENGTH_M
        heading_error_rad = gyro_bias_rad_per_m * (self._distances_m + 0.2 * noise[0].cumsum())
        scale = 1 + self.drift * (0.15 + noise[1])
        steps = np.diff(position, prepend=position[0]) * scale * np.exp(1j * heading_error_rad)
        return position[0] + steps.cumsum(), heading + heading_error_rad

    def _interpolate_pose(
        self, index: float, positions: np.ndarray, headings: np.ndarray
    ) -> np.ndarray:
        distance_m = index / self.rate * SPEED_MPS
        position = complex(np.interp(distance_m, self._distances_m, positions))
        heading = float(np.interp(distance_m, self._distances_m, headings))
        return make_transform((position.real, position.imag, 0), (0, 0, heading))

    @cached_property
    def _sensor_noise(self) -> np.ndarray:
        shape = self.calibration.height + 64, self.width + 64, 3
        return np.random.RandomState(self.seed).normal(0, 2, shape).round().astype(np.int8)

    def _apply_lighting_and_noise(
        self, image: np.ndarray, index: int, rng: np.random.RandomState
    ) -> np.ndarray:
        """Add sensor noise to `image`, and dim, warm lighting from the end of the first lap."""
        dimming = np.clip((index / self.rate * SPEED_MPS - LAP_LENGTH_M) / 3 + 1, 0, 1)
        dimmed = cv2.transform(image, np.diag(1 - dimming * np.array([0.45, 0.33, 0.2])))
        x, y = rng.randint(64, size=2)
        noise = self._sensor_noise[y : y + image.shape[0], x : x + image.shape[1]]
        return cv2.add(dimmed, noise, dtype=cv2.CV_8U)
