"""Adds one camera's keyframes to the graph, joined by steps that are calibrated as they come."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import NamedTuple

import numpy as np

from denseloop_ros.frame import Origin
from denseloop_ros.keyframe import KeyframeOdometry
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance, make_isotropic_covariance
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    invert_transform,
    make_transform,
)
from denseloop_ros.motion.calibration import MIN_STEP_COUNT, calibrate_odometry, describe_deviations
from denseloop_ros.motion.noise import OdometryCalibration, OdometryNoise, predict_camera_steps
from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.motion.steps import FusedSteps, StepMeasurement, fuse_steps, get_odometry_steps
from denseloop_ros.motion.visual_odometry import VisualStep
from denseloop_ros.pose_graph.drift import fit_drift_free_extrinsics
from denseloop_ros.pose_graph.graph import BiasState
from denseloop_ros.pose_graph.loop_gate import LoopGate
from denseloop_ros.store.graph_rows import NO_ID, EdgeKind

_WINDOW_STEPS = 1500  # These are calibrated on, and fused again when the calibration changes.
_CALIBRATION_GROWTH, _MAX_CALIBRATION_INTERVAL = 0.35, 150
_CONTRADICTIONS_PER_CALIBRATION = 4
_UNMEASURED_STEP_SIGMAS = 0.3, 0.3  # Meters and radians, for a step that nothing measured.
# A kidnap replaces a view that was tracked well, and that the odometry says is still in sight.
_MIN_KIDNAP_INLIERS, _MIN_KIDNAP_VISIBLE_FRACTION = 30, 0.4
_KIDNAP_PROOF_KEYFRAMES = 2  # One of this many must then track the new view.
_MAX_STEP_DURATION_RATIO = 2.0
_PRECISE_NOISE_FACTOR = 0.25
_MIN_REPORTED_SLIP = 0.5, 0.5  # Meters or radians.


class KeyframeObservation(NamedTuple):
    """What the pose graph needs to know of a keyframe."""

    origin: Origin
    travel: float
    odometry: KeyframeOdometry | None
    visual: VisualStep
    is_view_continuous: bool = True
    scene_depth_m: float | None = None  # The median depth. None if the camera has no landmarks.
    T_base_camera: np.ndarray | None = None  # As the user gave it.
    segment: int = 0  # As `KidnapDetector` numbers them.


class ChainNode(NamedTuple):
    node: int
    observation: KeyframeObservation
    is_measured: bool  # Otherwise its pose is a guess from the motion before.


class _Step(NamedTuple):
    edge: int
    measurement: StepMeasurement
    contradiction: np.ndarray


class KeyframeChain:
    def __init__(self, gate: LoopGate, noise: OdometryNoise, buffer: OdometryBuffer) -> None:
        self.calibration = OdometryCalibration()
        self.first: ChainNode | None = None
        self.latest: ChainNode | None = None
        self._before_latest: ChainNode | None = None
        self.break_count = 0  # How often a keyframe began a new component, after the first.
        self._gate, self._graph, self._noise, self._buffer = gate, gate.graph, noise, buffer
        self._nominal_noise = noise
        self._recent_odometry: deque[tuple[int, KeyframeOdometry]] = deque(maxlen=_WINDOW_STEPS)
        self._given_extrinsics: np.ndarray | None = None
        self.is_calibrated = False  # Whether the camera has checked the odometry and extrinsics.
        self._steps: deque[_Step] = deque(maxlen=_WINDOW_STEPS)
        self._latest_by_discontinuity: dict[int, ChainNode] = {}
        self.last_step, self._last_step_duration_ns = np.eye(4), 0
        self._compared_count = self._contradiction_count = 0
        self._next_calibration = MIN_STEP_COUNT
        # The last step that may be a kidnap, and how many more keyframes may prove that it is one.
        self._suspect_edge, self._suspect_keyframes_left = NO_ID, 0
        self._bias_index = len(self._graph.biases)
        self._graph.biases.append(self._make_bias_state())

    @property
    def T_base_camera(self) -> np.ndarray | None:
        """The extrinsics in use, or None if they are neither given nor estimated."""
        is_known = self.is_calibrated or self._given_extrinsics is not None
        return self.calibration.T_base_camera if is_known else None

    @property
    def is_kidnap_suspected(self) -> bool:
        """Whether the view changed against the odometry, just now or with matches elsewhere."""
        if self._suspect_edge not in self._gate.suspect_steps:
            return False
        return self._suspect_keyframes_left > 0 or self._gate.contradicting_support > 0

    def predict_step(self, origin: Origin, odometry: KeyframeOdometry | None) -> np.ndarray | None:
        """Return the camera's step from the latest keyframe by the calibrated odometry, if any."""
        if (reference := self._find_reference(odometry)) is None or reference is not self.latest:
            return None
        step = self._measure_step(reference, origin, odometry, VisualStep(None))
        (base_step,) = get_odometry_steps([step], self.calibration.time_offset_s, self._buffer)
        if np.isnan(base_step).any():  # The buffer does not cover the shifted stamps.
            (base_step,) = get_odometry_steps([step], 0, self._buffer)
        return np.asarray(
            predict_camera_steps(base_step[None], self.calibration, self._noise)[0][0]
        )

    def predict_base_step(self, odometry_step: np.ndarray) -> PoseWithCovariance:
        """Return the base's 4×4 `odometry_step` without its biases, and its white noise."""
        calibration = replace(self.calibration, T_base_camera=np.eye(4))
        (step,), (covariance,), _ = predict_camera_steps(
            odometry_step[None], calibration, self._noise
        )
        return PoseWithCovariance(step, covariance)

    def list_motion_priors(
        self, stamp_ns: int, predicted_step: np.ndarray | None
    ) -> list[np.ndarray]:
        """Return guesses of the step to `stamp_ns`, best first. `predicted_step` is the odometry's.

        After a gap in the images, the last step says nothing, and could match repeated structure.
        """
        if predicted_step is None or not self.calibration.has_extrinsics or not self.latest:
            return [self.last_step]
        elapsed_ns = stamp_ns - self.latest.observation.origin.stamp_ns
        is_steady = 0 < elapsed_ns < _MAX_STEP_DURATION_RATIO * self._last_step_duration_ns
        return [predicted_step, self.last_step] if is_steady else [predicted_step]

    def add_keyframe(self, observation: KeyframeObservation) -> int:
        """Add a node for `observation`, with the edges that lead to it. Returns the node."""
        origin, _, odometry, visual = observation[:4]
        previous, reference = self.latest, self._find_reference(odometry)
        self._update_extrinsics(observation)
        steps, (start, visual) = [], self._find_visual_start(visual)
        if start and visual.pose:
            shared_odometry = odometry if reference is start else None
            steps.append((start, self._measure_step(start, origin, shared_odometry, visual)))
        if reference and not (steps and reference is start):
            steps.append(
                (reference, self._measure_step(reference, origin, odometry, VisualStep(None)))
            )

        if steps:
            node = self._add_measured_node(origin, steps)
            self._check_for_kidnap(observation)
        else:
            node = self._add_unmeasured_node(observation)
        if previous:
            self._last_step_duration_ns = origin.stamp_ns - previous.observation.origin.stamp_ns
        is_measured = bool(steps or odometry or observation.scene_depth_m)
        self.latest = ChainNode(node, observation, is_measured)
        self.first, self._before_latest = self.first or self.latest, previous
        if odometry:
            self._recent_odometry.append((node, odometry))
            self._latest_by_discontinuity[odometry.discontinuity_count] = self.latest
        if (
            self._compared_count >= self._next_calibration
            or self._contradiction_count >= _CONTRADICTIONS_PER_CALIBRATION
        ):
            self.calibrate_steps()
        return node

    def cut_chain(self) -> None:
        """Put the latest keyframe in a component of its own, so that it may be found anywhere."""
        assert self.latest
        self._graph.reject_edges(list(self._graph.adjacency[self.latest.node]))
        self._graph.split_components([self.latest.node])
        self._suspect_edge, self._suspect_keyframes_left = NO_ID, 0
        self.break_count += 1

    def calibrate_steps(self) -> None:
        interval = min(_CALIBRATION_GROWTH * self._compared_count, _MAX_CALIBRATION_INTERVAL)
        self._next_calibration = self._compared_count + math.ceil(interval)
        self._contradiction_count = 0
        measurements = [step.measurement for step in self._steps]
        found = calibrate_odometry(measurements, self._given_extrinsics, self._noise, self._buffer)
        if found and (not self.is_calibrated or _differs(found, self.calibration)):
            self.is_calibrated = True
            self._set_calibration(found)

    def weigh_odometry(self) -> None:
        """Give the odometry more weight than the camera while its loops show no drift."""
        calibration, noise = self.calibration, self._nominal_noise
        extrinsics = fit_drift_free_extrinsics(
            self._graph, dict(self._recent_odometry), calibration.T_base_camera
        )
        if extrinsics is not None:
            noise = OdometryNoise(*(_PRECISE_NOISE_FACTOR * sigma for sigma in astuple(noise)))
            is_significant = calibration.bias**2 > 4 * calibration.bias_covariance.diagonal()
            calibration = replace(calibration, bias=calibration.bias * is_significant)
            if self._given_extrinsics is None:
                calibration = replace(calibration, T_base_camera=extrinsics)
        if noise != self._noise:
            self._noise = noise
            self._set_calibration(calibration)

    def list_problems(self) -> Iterator[str]:
        """Yield a sentence for each fault of the odometry that the camera has shown."""
        yield from describe_deviations(self.calibration, self._given_extrinsics)
        if slips := [step for step in self._steps if step.contradiction.any()]:
            errors = np.array([step.contradiction for step in slips]).reshape(-1, 2, 3)
            distance_m, angle_rad = totals = np.linalg.norm(errors, axis=2).sum(axis=0)
            if (totals > _MIN_REPORTED_SLIP).any():
                worst = slips[np.linalg.norm(errors, axis=(1, 2)).argmax()]
                yield (
                    f"The camera contradicts the odometry in {len(slips)} steps, by "
                    f"{distance_m:.1f} m and {np.degrees(angle_rad):.0f}° in all, as in a slip or "
                    f"a stall, most at time {worst.measurement.stamps_ns[1] / 1e9:.1f}. Those "
                    "steps follow the camera"
                )

    def list_nodes_in_use(self) -> set[int]:
        edges = [step.edge for step in self._steps]
        ends = {
            node for end in ("first", "second") for node in self._graph.edges[end][edges].tolist()
        }
        held = self.first, self.latest, self._before_latest, *self._latest_by_discontinuity.values()
        return ends | {each.node for each in held if each}

    def _measure_step(
        self,
        start: ChainNode,
        origin: Origin,
        odometry: KeyframeOdometry | None,
        visual: VisualStep,
    ) -> StepMeasurement:
        before = start.observation.odometry
        base_step = (
            compute_relative_transform(before.pose, odometry.pose) if before and odometry else None
        )
        return StepMeasurement(
            (start.observation.origin.stamp_ns, origin.stamp_ns),
            base_step,
            visual,
            self.calibration.time_offset_s,
            before.typical_step_m if before else 0.0,
        )

    def _find_reference(self, odometry: KeyframeOdometry | None) -> ChainNode | None:
        """Return the last keyframe from which the odometry ran on without a discontinuity."""
        return self._latest_by_discontinuity.get(odometry.discontinuity_count) if odometry else None

    def _find_visual_start(self, visual: VisualStep) -> tuple[ChainNode | None, VisualStep]:
        """Measure from before a keyframe that nothing ties to the others, such as an occluder's."""
        latest = self.latest
        if not (latest and visual.pose and visual.skips_previous):
            return latest, visual
        if self._graph.adjacency[latest.node]:
            return latest, visual
        if (assumed_step := latest.observation.visual.assumed_step) is None:
            return None, visual
        pose = replace(visual.pose, transform=assumed_step @ visual.pose.transform)
        return self._before_latest, visual._replace(pose=pose)

    def _update_extrinsics(self, observation: KeyframeObservation) -> None:
        given = observation.T_base_camera
        if given is not None and (
            self._given_extrinsics is None or abs(given - self._given_extrinsics).max() > 1e-3
        ):
            self._given_extrinsics, self.is_calibrated = given, False
            self._set_calibration(OdometryCalibration(given, True))
            self._next_calibration = min(
                self._next_calibration, max(self._compared_count, MIN_STEP_COUNT)
            )
        elif self.T_base_camera is None:
            # A camera without landmarks measures nothing metric, so any extrinsics serve for it.
            self.calibration = OdometryCalibration(has_extrinsics=not observation.scene_depth_m)

    def _add_measured_node(
        self, origin: Origin, steps: list[tuple[ChainNode, StepMeasurement]]
    ) -> int:
        graph = self._graph
        fused = fuse_steps([step for _, step in steps], self.calibration, self._noise, self._buffer)
        start, bias = steps[0][0].node, graph.biases[self._bias_index]
        # The loops may have taught the graph a bias that the calibration does not have.
        correction = fused.bias_jacobians[0] @ (bias.mean - self.calibration.bias)
        self.last_step = fused.transforms[0]
        pose = (
            graph.get_pose(start) @ self.last_step @ make_transform(correction[:3], correction[3:])
        )
        node = graph.add_node(
            origin.track.session, origin.stamp_ns, pose, graph.get_component(start)
        )
        edges = []
        for (first, step), *measurement, _, contradiction in zip(steps, *fused, strict=True):
            kind = EdgeKind.STEP if step.visual.has_scale else EdgeKind.UNCHECKED_STEP
            edges.append(graph.add_edge(first.node, node, kind, PoseWithCovariance(*measurement)))
            self._steps.append(_Step(edges[-1], step, contradiction))
            self._compared_count += step.visual.pose is not None and step.odometry is not None
            self._contradiction_count += bool(contradiction.any())
        self._set_bias_terms(np.array(edges), fused)
        return node

    def _add_unmeasured_node(self, observation: KeyframeObservation) -> int:
        graph, origin, previous = self._graph, observation.origin, self.latest
        session, stamp_ns = origin.track.session, origin.stamp_ns
        if previous is None:
            return graph.add_node(session, stamp_ns, self._get_initial_pose(observation), None)
        pose = graph.get_pose(previous.node)
        if (
            not observation.is_view_continuous
            or observation.segment != previous.observation.segment
        ):
            self.break_count += 1
            self.last_step = np.eye(4)
            return graph.add_node(session, stamp_ns, pose, None)
        node = graph.add_node(
            session, stamp_ns, pose @ self.last_step, graph.get_component(previous.node)
        )
        sigmas = np.add(_UNMEASURED_STEP_SIGMAS, compute_motion_norms(self.last_step))
        guess = PoseWithCovariance(self.last_step, make_isotropic_covariance(*sigmas))
        graph.add_edge(previous.node, node, EdgeKind.UNCHECKED_STEP, guess)
        return node

    def _get_initial_pose(self, observation: KeyframeObservation) -> np.ndarray:
        T_odom_base = observation.odometry.pose if observation.odometry else np.eye(4)
        return np.asarray(T_odom_base @ self.calibration.T_base_camera)

    def _check_for_kidnap(self, observation: KeyframeObservation) -> None:
        """Cut a step across which one well-tracked scene became another, though wheels turned.

        An occluder fails this test, because it moves against the odometry or soon leaves.
        """
        visual, step = observation.visual, self._steps[-1]
        if self._suspect_keyframes_left and visual.pose is None:
            self._suspect_keyframes_left -= 1
        elif self._suspect_keyframes_left and visual.pose:
            edge, self._suspect_keyframes_left = self._suspect_edge, 0
            if visual.skips_previous:
                self._gate.suspect_steps.discard(edge)
            elif visual.pose.inliers >= _MIN_KIDNAP_INLIERS and not _follows_camera(step):
                self._gate.suspect_steps.discard(edge)
                self._graph.reject_edges([edge])
                self._graph.split_components([node := int(self._graph.edges["second"][edge])])
                self._gate.suspect_components.add(self._graph.get_component(node))
                self.break_count += 1
        elif (
            visual.pose is None
            and not observation.is_view_continuous
            and visual.visible_fraction > _MIN_KIDNAP_VISIBLE_FRACTION
        ):
            self._gate.suspect_steps.add(step.edge)
            self._suspect_edge = step.edge
            before = self.latest and self.latest.observation.visual.pose
            if before and before.inliers >= _MIN_KIDNAP_INLIERS:
                self._suspect_keyframes_left = _KIDNAP_PROOF_KEYFRAMES

    def _set_calibration(self, calibration: OdometryCalibration) -> None:
        graph, old_extrinsics = self._graph, self.calibration.T_base_camera
        self.calibration = calibration
        graph.biases[self._bias_index] = self._make_bias_state()
        if self.first is None:
            return
        component = graph.get_component(self.first.node)
        if graph.find_anchor(graph.list_members(component)) == self.first.node:
            # The component's frame stays the odometry's.
            pose = graph.get_pose(self.first.node)
            moved = pose @ compute_relative_transform(old_extrinsics, calibration.T_base_camera)
            graph.move_component(component, moved @ invert_transform(pose), component)
        if self._steps:
            measurements = [step.measurement for step in self._steps]
            fused = fuse_steps(measurements, calibration, self._noise, self._buffer)
            edges = np.array([step.edge for step in self._steps])
            graph.edges.update_rows(edges, transform=fused.transforms, covariance=fused.covariances)
            self._set_bias_terms(edges, fused)
            steps = map(_Step, edges.tolist(), measurements, fused.contradictions)
            self._steps = deque(steps, _WINDOW_STEPS)
            self._gate.optimize_around(graph.edges["second"][edges].tolist())

    def _set_bias_terms(self, edges: np.ndarray, fused: FusedSteps) -> None:
        terms = self._graph.bias_terms
        terms["index"][edges], terms["jacobian"][edges] = self._bias_index, fused.bias_jacobians
        terms["reference"][edges] = self.calibration.bias

    def _make_bias_state(self) -> BiasState:
        prior = self.calibration.bias, self.calibration.bias_covariance
        return BiasState(*prior, *prior)


def _follows_camera(step: _Step) -> bool:
    """Whether what the camera tracks moves with it, although the odometry says that it drives."""
    assert step.measurement.visual.pose
    seen_m = np.linalg.norm(step.measurement.visual.pose.transform[:3, 3])
    return bool(np.linalg.norm(step.contradiction[:3]) > seen_m)


def _differs(new: OdometryCalibration, old: OdometryCalibration) -> bool:
    """Whether the change is worth fusing the steps again."""
    new_sigmas, old_sigmas = (np.sqrt(each.bias_covariance.diagonal()) for each in (new, old))
    moved = compute_motion_norms(compute_relative_transform(old.T_base_camera, new.T_base_camera))
    ratios = np.append(new_sigmas / old_sigmas, new.variance_factors / old.variance_factors)
    return bool(
        (abs(new.bias - old.bias) > new_sigmas / 3).any()
        or (abs(np.log(ratios)) > 0.2).any()
        or np.greater(moved, (0.02, 0.005)).any()
        or abs(new.time_offset_s - old.time_offset_s) > 0.015
    )
