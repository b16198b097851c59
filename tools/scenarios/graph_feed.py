"""Feeds a pose graph with simulated measurements instead of images."""

from collections.abc import Iterable

import numpy as np

from denseloop_ros.frame import Origin, Track
from denseloop_ros.metric.rigid import compute_relative_transform, vector_to_transform
from denseloop_ros.motion.noise import OdometryNoise
from denseloop_ros.motion.odometer import Odometer
from denseloop_ros.motion.visual_odometry import VisualStep
from denseloop_ros.pose_graph.chain import KeyframeObservation
from denseloop_ros.pose_graph.estimator import PoseEstimator
from denseloop_ros.pose_graph.loop_measurement import LoopMeasurement
from denseloop_ros.result import Loop, RelativePose
from denseloop_ros.settings import Settings

LOOP_SIGMAS = np.repeat([0.02, 0.005], 3)
_VISUAL_SIGMAS = np.repeat([0.004, 0.0015], 3)
_MONOCULAR_SIGMAS = np.array([0.02, 0.02, 0.1, 0.003, 0.003, 0.003])
_TRAVEL_PER_KEYFRAME = 0.5


class GraphFeed:
    """A keyframe's index counts over all sessions, and is its key and its stamp in seconds."""

    def __init__(self, T_base_camera: np.ndarray | None, seed: int = 0) -> None:
        settings = Settings()
        noise = OdometryNoise(settings.translation_noise, settings.rotation_noise)
        self.estimator = PoseEstimator(noise)
        self.estimator.keeps_all_nodes = True
        self.T_base_camera = T_base_camera
        self.origins: list[Origin] = []
        self.nodes: list[int] = []
        self.measurements: list[LoopMeasurement] = []
        self.published: list[Loop] = []  # Every loop that was accepted at some time.
        self._rng = np.random.RandomState(seed)
        self._track, self._odometer = Track("", 0, ""), Odometer()

    def start_session(self) -> None:
        self._track, self._odometer = Track("", self._track.session + 1, ""), Odometer()

    def measure_pose(
        self, first: np.ndarray, second: np.ndarray, sigmas: np.ndarray = LOOP_SIGMAS
    ) -> RelativePose:
        """Return the noisy pose of the camera at `second` in the frame of that at `first`."""
        error = vector_to_transform(self._rng.normal(0, sigmas))
        transform = compute_relative_transform(first, second) @ error
        return RelativePose(transform, np.diag(sigmas**2), 80)

    def measure_step(
        self, previous: np.ndarray, current: np.ndarray, has_depth: bool = True
    ) -> VisualStep:
        sigmas = _VISUAL_SIGMAS if has_depth else _MONOCULAR_SIGMAS
        return VisualStep(self.measure_pose(previous, current, sigmas), has_depth, 0.8)

    def add_keyframe(
        self,
        odometry: np.ndarray | None,
        visual: VisualStep | None = None,
        matches: Iterable[tuple[int, RelativePose | None]] = (),
        is_stored: bool = True,
    ) -> None:
        """Submit `matches`, pairs of an index and a pose, until the graph accepts one."""
        estimator, index = self.estimator, len(self.nodes)
        origin = Origin(self._track, index, (index + 1) * 10**9)
        observation = KeyframeObservation(
            origin,
            index * _TRAVEL_PER_KEYFRAME,
            self._odometer.add_pose(odometry, origin.stamp_ns, None),
            visual or VisualStep(None),
            scene_depth_m=3.0 if visual else None,
            T_base_camera=self.T_base_camera,
        )
        node, query = estimator.add_keyframe(observation), estimator.chains[self._track].latest
        assert node is not None and query
        self.origins.append(origin)
        self.nodes.append(node)
        if visual:  # As in the detector, only a camera with landmarks expects a view.
            estimator.find_expected_keys(node, lambda key: key < index - 20)
        for match, pose in matches:
            loop = Loop(origin, self.origins[match], 0.9, pose=pose)
            self.measurements.append(
                measurement := estimator.make_measurement(loop, query, self.nodes[match], 1.0)
            )
            estimator.gate.add_measurement(measurement)
            if measurement.status == "accepted":
                break
        estimator.resolve_loops()
        decisions = estimator.take_decisions()
        self.published += [each.loop for each in decisions if each.status == "accepted"]
        if is_stored:
            estimator.graph.set_key(node, index, is_saved=True)

    def list_accepted_loops(self) -> list[Loop]:
        return [each.loop for each in self.measurements if each.status == "accepted"]

    def optimize_poses(self) -> np.ndarray:
        """Return each keyframe's optical frame after the final optimization."""
        self.estimator.optimize_session()
        return self.estimator.graph.nodes["pose"][self.nodes]
