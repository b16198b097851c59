"""Adds the loops that the pose graph node receives to its path, and removes retracted ones."""

from collections import Counter
from dataclasses import replace

import numpy as np

from denseloop_ros.frame import Origin
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.metric.rigid import compute_relative_transform, invert_transform
from denseloop_ros.pose_graph.loop_measurement import LoopMeasurement
from denseloop_ros.result import Loop
from denseloop_ros.runtime.live_path import ExtrinsicsLookup, LivePath

LoopKey = tuple[Origin, Origin]  # The query and the match.
# Another detector publishes fewer loops than ours has matches, so each counts as two views.
_UNPOSED_LOOP_SUPPORT = 2.0


class LiveLoops:
    def __init__(self, path: LivePath, get_extrinsics: ExtrinsicsLookup) -> None:
        self.skipped_counts: Counter[str] = Counter()  # Loops that reach no gate, by cause.
        self.lacks_extrinsics = False  # The latest loop's pose was ignored for that reason.
        self.measurements: dict[LoopKey, LoopMeasurement] = {}
        self._path, self._get_extrinsics = path, get_extrinsics
        self._retracted_keys: set[LoopKey] = set()  # A retraction can overtake its loop.

    def add_loop(self, loop: Loop, is_verified: bool) -> None:
        """`is_verified` says that a gate with at least this graph's data has accepted `loop`."""
        key, gate = (loop.query, loop.match), self._path.estimator.gate
        if key in self._retracted_keys or key in self.measurements:
            return
        if isinstance(measurement := self._make_measurement(loop), str):
            self.skipped_counts[measurement] += 1
            return
        self.measurements[key] = measurement
        if is_verified:
            gate.accept_measurement(measurement)
        else:
            gate.add_measurement(measurement)
            gate.resolve_hypotheses(0.0, missed_expected_view=False)

    def retract_loop(self, loop: Loop) -> None:
        self._retracted_keys.add(key := (loop.query, loop.match))
        if measurement := self.measurements.pop(key, None):
            self._path.estimator.gate.retract_measurement(measurement)

    def get_counts(self) -> dict[str, int]:
        used = [each for each in self.measurements.values() if each.status == "accepted"]
        return {
            "loops_used": len(used),
            "loops_loose": sum(not each.has_pose for each in used),
            "loops_retracted": len(self._retracted_keys),
            "skipped_unconfirmed": len(self.measurements) - len(used),
            **{f"skipped_{cause}": count for cause, count in self.skipped_counts.items()},
        }

    def _make_measurement(self, loop: Loop) -> LoopMeasurement | str:
        """Return `loop` as a measurement between two nodes, or the cause for skipping it."""
        path = self._path
        query, match = path.find_node(loop.query.stamp_ns), path.find_node(loop.match.stamp_ns)
        if not (query and match) or query.node is match.node:
            return "unknown_place"
        T_base_node = path.chain.calibration.T_base_camera
        T_base_query, T_base_match = map(self._find_extrinsics, (loop.query, loop.match))
        if T_base_query is None or T_base_match is None:
            if loop.query.optical_frame != loop.match.optical_frame:
                return "unknown_mounting"
            self.lacks_extrinsics = loop.pose is not None
            loop, T_base_query, T_base_match = replace(loop, pose=None), T_base_node, T_base_node
        else:
            self.lacks_extrinsics = False
        T_node_query = compute_relative_transform(T_base_node, query.base_step @ T_base_query)
        T_node_match = compute_relative_transform(T_base_node, match.base_step @ T_base_match)
        support = 1.0 if loop.pose else _UNPOSED_LOOP_SUPPORT
        measurement = path.estimator.make_measurement(loop, query.node, match.node.node, support)

        def move_to_nodes(covariance: np.ndarray) -> PoseWithCovariance:
            moved = PoseWithCovariance(T_node_match @ measurement.estimate.pose, covariance)
            return moved.compose_pose(invert_transform(T_node_query))

        return replace(
            measurement,
            estimate=move_to_nodes(measurement.estimate.covariance),
            edge_covariance=move_to_nodes(measurement.edge_covariance).covariance,
        )

    def _find_extrinsics(self, origin: Origin) -> np.ndarray | None:
        if origin.optical_frame == self._path.camera_frame:
            # A loop between two nodes of this camera does not depend on the extrinsics.
            return self._path.chain.calibration.T_base_camera
        return self._get_extrinsics(origin.optical_frame)
