"""Decides whether the robot can be where a match says it is.

A match that lands where the graph already puts the robot is accepted at once, and one beyond the
graph's uncertainty is rejected. Any other would move the robot far, so it waits in a hypothesis
until matches that only one place explains support it, and no rival hypothesis remains.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from denseloop_ros.metric.pose_with_covariance import (
    CHI_SQUARED_GATE,
    PoseWithCovariance,
    make_isotropic_covariance,
)
from denseloop_ros.metric.rigid import compute_motion_norms, compute_relative_transform
from denseloop_ros.pose_graph.graph import PoseGraph, Prediction
from denseloop_ros.pose_graph.loop_measurement import (
    MAX_DRIFT_RATIO,
    MIN_ALIAS_DISTANCE,
    LoopMeasurement,
    is_agreeing,
    is_plausible,
    is_tracking,
)
from denseloop_ros.pose_graph.optimizer import compute_chi_squared, optimize_nodes
from denseloop_ros.store.graph_rows import NO_ID, EdgeKind

_PREDICTION_FLOOR = make_isotropic_covariance(0.04, 0.01)  # The poses are not always optimal.
# A node this near to an aliased one counts as aliased. A join has no odometry to check it.
_ALIAS_RADIUS_M, _JOINING_ALIAS_RADIUS_M = 1.0, 2.5
_CONTRADICTION_CHI_SQUARED, _CLOSE_CHI_SQUARED = 1.5 * CHI_SQUARED_GATE, 1.5
# An implausible match needs a sign of a slip that nothing saw: missed views, or a long path.
_MIN_SLIP_MISSES, _MIN_SLIP_PATH_EDGES = 2.0, 150
_ALIASED_SUPPORT = 0.4  # Of a match at an aliased place that agrees with the prediction.
# Support counts distinct views, each of which only one place explains.
_SUPPORT_TO_CLOSE, _SUPPORT_AMONG_ALIASES, _SUPPORT_IF_IMPLAUSIBLE = 1.5, 3.0, 20.0
_SUPPORT_IF_IMPRECISE, _MAX_PRECISE_SIGMA_M = 3.0, 0.15
_SUPPORT_AGAINST_ODOMETRY = 6.0  # While mapping, where a false join would be saved.
_SUPPORT_IF_UNPOSED = 6.0  # Without poses, nothing marks the twins.
_MAX_SUPPORT, _OVERRULING_MARGIN = 8.0, 3.0
_VIEW_TRAVEL = 0.5  # Steps of travel after which a view counts as new.
_HYPOTHESIS_TIMEOUT_TRAVEL = 8.0
_MAX_HYPOTHESES, _MAX_PENDING_LOOPS = 8, 200
_MAX_IMPLAUSIBLE_FRACTION = 0.25  # Of the matches of a hypothesis without a pose.
_LONG_PATH_EDGES = 30
_LOOPS_PER_OPTIMIZATION, _MIN_OPTIMIZED_NODES = 80, 200


@dataclass(eq=False)
class _Hypothesis:
    """Matches that agree with each other, and are not in the graph."""

    measurements: list[LoopMeasurement]
    required_support: float
    is_contradicted: bool = False
    support: float = 0.0
    idle_travel: float = 0.0

    @property
    def is_unposed_and_implausible(self) -> bool:
        """One match without a pose hides any offset along its view, so all of them vote."""
        if any(each.has_pose for each in self.measurements):
            return False
        implausible_count = sum(not each.is_plausible for each in self.measurements)
        return implausible_count > _MAX_IMPLAUSIBLE_FRACTION * len(self.measurements)

    def find_best_measurement(self) -> LoopMeasurement:
        """Return the most precise one with a pose, or else the one that the graph expects most."""
        if with_pose := [each for each in reversed(self.measurements) if each.has_pose]:
            return min(with_pose, key=lambda each: each.estimate.max_translation_sigma_m)
        return min(reversed(self.measurements), key=lambda each: each.chi_squared or 0)


@dataclass
class _Cluster:
    """The evidence for and against one accepted hypothesis, since this gate was created."""

    support: float = 0.0
    misses: float = 0.0  # Expected views that were not seen since its last loop.
    travel: float = field(default=-np.inf)


class LoopGate:
    def __init__(self, graph: PoseGraph) -> None:
        self.graph = graph
        self.measurement_by_edge: dict[int, LoopMeasurement] = {}
        self.suspect_steps: set[int] = set()  # Edges across which the view changed unexpectedly.
        # Components that only a change of view has cut off. The odometry may have been right.
        self.suspect_components: set[int] = set()
        self.changed: list[LoopMeasurement] = []  # Accepted or retracted. The caller empties it.
        self._hypotheses: list[_Hypothesis] = []
        self._clusters: dict[int, _Cluster] = {}
        self._current_cluster = _Cluster()
        self._unoptimized_count = 0

    @property
    def miss_count(self) -> float:
        """How many expected views have not been seen since the last accepted loop."""
        return self._current_cluster.misses

    @property
    def has_conflict(self) -> bool:
        """Whether distinct views contradict a decision that has little evidence left."""
        return any(
            each.is_contradicted and each.support > self._score_cluster(self._current_cluster)
            for each in self._hypotheses
            if self._current_cluster in self._clusters.values()
        )

    @property
    def contradicting_support(self) -> float:
        """How many distinct views put the robot where the graph says it cannot be."""
        return max((each.support for each in self._hypotheses if each.is_contradicted), default=0)

    def list_pending_measurements(self) -> list[LoopMeasurement]:
        """Return the newest match of each hypothesis that may still be accepted."""
        return [each.measurements[-1] for each in self._hypotheses if not each.is_contradicted]

    def list_nodes_in_use(self) -> set[int]:
        measurements = (each for pending in self._hypotheses for each in pending.measurements)
        return {node for each in measurements for node in (each.query, each.match)}

    def check_measurement(self, measurement: LoopMeasurement) -> None:
        """Mark `measurement` as allowed if it would move the robot to no other place."""
        prediction = self._test_measurement(measurement)
        if prediction and measurement.status != "rejected" and is_tracking(measurement, prediction):
            measurement.status = "allowed"

    def attach_node(self, measurement: LoopMeasurement) -> None:
        """Accept the first match with a node that has no edge, and so contradicts nothing."""
        measurement.is_submitted = True
        self._add_edge(measurement, NO_ID)

    def forget_edge(self, edge: int) -> None:
        self.measurement_by_edge.pop(edge, None)
        self._clusters.pop(edge, None)
        self.suspect_steps.discard(edge)

    def add_measurement(self, measurement: LoopMeasurement) -> None:
        """Set the `status` of `measurement`. A pending one may change in `resolve_hypotheses`."""
        measurement.is_submitted = True
        hypothesis, prediction = self._find_hypothesis(measurement, is_contradicted=True), None
        # The search for a path to a far twin is slow, and would only repeat the last result.
        if hypothesis and self._compute_error(measurement)[0] > 2 * MIN_ALIAS_DISTANCE[0]:
            self._reject_measurement(measurement, None)
        else:
            prediction = self._test_measurement(measurement)
        if measurement.status != "rejected":
            if prediction and is_tracking(measurement, prediction):
                self._accept_tracked(measurement, prediction)
                return
            hypothesis = self._find_hypothesis(measurement, is_contradicted=False)
        if hypothesis is None:
            if CHI_SQUARED_GATE <= (measurement.chi_squared or 0) < _CONTRADICTION_CHI_SQUARED:
                return
            required_support = self._get_required_support(measurement, prediction)
            hypothesis = _Hypothesis([], required_support, measurement.status == "rejected")
            self._hypotheses = [hypothesis, *self._hypotheses]
            for expired in self._hypotheses[_MAX_HYPOTHESES:]:
                self._remove_hypothesis(expired)
        elif prediction and (measurement.chi_squared or 0) < _CLOSE_CHI_SQUARED:
            # Its first match may have been a rough one.
            required_support = self._get_required_support(measurement, prediction)
            hypothesis.required_support = min(hypothesis.required_support, required_support)
        self._mark_rivals(hypothesis, measurement)
        previous = hypothesis.measurements[-1].travel if hypothesis.measurements else -np.inf
        novelty = min(abs(measurement.travel - previous) / _VIEW_TRAVEL, 1)
        is_joining = prediction is None and not hypothesis.is_contradicted
        alias_radius_m = _JOINING_ALIAS_RADIUS_M if is_joining else _ALIAS_RADIUS_M
        if not self._is_aliased(measurement.match, alias_radius_m):
            hypothesis.support += measurement.uniqueness * novelty
        elif is_agreeing(measurement, prediction):
            hypothesis.support += _ALIASED_SUPPORT * novelty
        hypothesis.measurements = [*hypothesis.measurements[-_MAX_PENDING_LOOPS:], measurement]
        hypothesis.idle_travel = 0.0

    def accept_measurement(self, measurement: LoopMeasurement) -> None:
        """Add `measurement` at once, because another gate has accepted it."""
        measurement.is_submitted = True
        prediction = self._test_measurement(measurement)
        if prediction and measurement.status == "rejected":
            if suspects := sorted(self.suspect_steps & {*prediction.path.tolist()}):
                self.suspect_steps.difference_update(suspects)
                self._remove_edges(suspects)
        elif prediction and is_tracking(measurement, prediction):
            self._accept_tracked(measurement, prediction)
            return
        self._hypotheses.append(hypothesis := _Hypothesis([measurement], 0.0))
        self._accept_hypothesis(hypothesis)

    def retract_measurement(self, measurement: LoopMeasurement) -> None:
        """Take `measurement` out of the graph, or out of the hypothesis in which it waits."""
        for hypothesis in self._hypotheses:
            hypothesis.measurements = [m for m in hypothesis.measurements if m is not measurement]
        self._hypotheses = [each for each in self._hypotheses if each.measurements]
        if measurement.status == "accepted":
            edges = self.graph.adjacency[measurement.query]
            self._remove_edges([e for e in edges if self.measurement_by_edge.get(e) is measurement])
        measurement.status = "rejected"

    def resolve_hypotheses(self, travel_step: float, missed_expected_view: bool) -> None:
        """End a keyframe, which is `travel_step` after the previous one."""
        self._current_cluster.misses += missed_expected_view * min(travel_step / _VIEW_TRAVEL, 1)
        for hypothesis in list(self._hypotheses):
            if hypothesis.idle_travel > _HYPOTHESIS_TIMEOUT_TRAVEL:
                self._remove_hypothesis(hypothesis)
        for hypothesis in sorted(self._hypotheses, key=lambda each: -each.support):
            if hypothesis.idle_travel == 0 and self._is_proven(hypothesis):
                self._accept_hypothesis(hypothesis)
                break
        for hypothesis in self._hypotheses:
            hypothesis.idle_travel += max(travel_step, 1e-6)

    def expire_hypotheses(self) -> None:
        """End the session. A contradiction that is left marks its places as aliased."""
        for hypothesis in list(self._hypotheses):
            self._remove_hypothesis(hypothesis)
        self.clear_hypotheses()

    def clear_hypotheses(self) -> None:
        """Start again after a kidnap, which explains every contradiction."""
        self._hypotheses, self._current_cluster = [], _Cluster()

    def is_near_alias(self, node: int) -> bool:
        """Whether a match with `node` that no odometry checks may belong to an identical place."""
        return self._is_aliased(node, _JOINING_ALIAS_RADIUS_M)

    def _is_aliased(self, node: int, radius_m: float) -> bool:
        nodes = self.graph.nodes
        aliased = np.flatnonzero(nodes["is_aliased"])
        aliased = aliased[nodes["component"][aliased] == nodes["component"][node]]
        offsets = nodes["pose"][aliased, :3, 3] - nodes["pose"][node, :3, 3]
        return bool((np.linalg.norm(offsets, axis=1) < radius_m).any())

    def optimize_around(self, seeds: list[int], new_edges: list[int] | None = None) -> None:
        """Optimize `seeds` with their surroundings, and reject the loops that do not fit."""
        graph, self._unoptimized_count = self.graph, 0
        nodes = graph.find_neighborhood(seeds, max(_MIN_OPTIMIZED_NODES, 3 * len(seeds)))
        optimize_nodes(graph, nodes, new_edges or ())
        edges = np.array(
            sorted({edge for node in nodes.tolist() for edge in graph.adjacency[node]})
        )
        edges = edges[self._is_revisable(edges)] if len(edges) else edges
        if len(edges) and len(
            outliers := edges[compute_chi_squared(graph, edges) > _CONTRADICTION_CHI_SQUARED]
        ):
            graph.reject_edges(outliers.tolist())
            ends = graph.edges.rows[outliers][["first", "second"]].tolist()
            graph.split_components(
                node
                for first, second in ends
                if not graph.predict_pose(first, second)
                for node in (first, second)
            )
            self._report_retractions(outliers.tolist())
            optimize_nodes(graph, nodes)

    def _test_measurement(self, measurement: LoopMeasurement) -> Prediction | None:
        """Set the chi-squared of `measurement`, and reject it if that is beyond the gate."""
        prediction = self.graph.predict_pose(measurement.match, measurement.query)
        measurement.chi_squared, measurement.is_plausible = None, True
        if prediction:
            pose, covariance = prediction.estimate
            widened = PoseWithCovariance(pose, covariance + _PREDICTION_FLOOR)
            measurement.chi_squared = widened.compute_chi_squared(measurement.estimate)
            measurement.is_plausible = is_plausible(measurement, prediction)
            measurement.path_edge_count = len(prediction.path)
            if measurement.chi_squared >= CHI_SQUARED_GATE:
                self._reject_measurement(measurement, prediction)
        return prediction

    def _reject_measurement(
        self, measurement: LoopMeasurement, prediction: Prediction | None
    ) -> None:
        distance_m, angle_rad = self._compute_error(measurement)
        measurement.status = "rejected"
        measurement.reason = (
            f"odometry puts the camera {distance_m:.1f} m and {np.degrees(angle_rad):.0f}° from "
            f"where the match with frame {measurement.loop.match_id} does, "
        ) + (
            f"and is good to {prediction.estimate.max_translation_sigma_m:.2f} m"
            if prediction
            else "as with the frames before"
        )

    def _compute_error(self, measurement: LoopMeasurement) -> tuple[float, float]:
        """Return the distance and angle from the query's pose to where `measurement` puts it."""
        measured = self.graph.get_pose(measurement.match) @ measurement.estimate.pose
        error = compute_relative_transform(self.graph.get_pose(measurement.query), measured)
        return compute_motion_norms(error)

    def _get_required_support(
        self, measurement: LoopMeasurement, prediction: Prediction | None
    ) -> float:
        is_suspect = self.graph.get_component(measurement.query) in self.suspect_components
        if prediction is None and is_suspect and not self.graph.first_free_session:
            required = _SUPPORT_AGAINST_ODOMETRY
        elif self.graph.nodes["is_aliased"].any():
            required = _SUPPORT_AMONG_ALIASES
        else:
            required = _SUPPORT_TO_CLOSE if prediction else 1.0 if measurement.has_pose else 2.0
        return required if measurement.is_plausible else _SUPPORT_IF_IMPLAUSIBLE

    def _find_hypothesis(
        self, measurement: LoopMeasurement, is_contradicted: bool
    ) -> _Hypothesis | None:
        alike = (each for each in self._hypotheses if each.is_contradicted == is_contradicted)
        return next((each for each in alike if self._extends(each, measurement)), None)

    def _extends(self, hypothesis: _Hypothesis, measurement: LoopMeasurement) -> bool:
        """Whether `measurement` and the last of `hypothesis` close a short cycle."""
        graph, last = self.graph, hypothesis.measurements[-1]
        if any(
            graph.get_component(a) != graph.get_component(b)
            for a, b in ((last.match, measurement.match), (last.query, measurement.query))
        ):
            return False
        query_poses = graph.get_pose(last.query), graph.get_pose(measurement.query)
        expected = (
            graph.get_pose(last.match)
            @ last.estimate.pose
            @ compute_relative_transform(*query_poses)
        )
        measured = graph.get_pose(measurement.match) @ measurement.estimate.pose
        # The graph's uncertainty between two matched places must not let a twin pass.
        sigma_m = math.hypot(
            *(each.estimate.max_translation_sigma_m for each in (last, measurement))
        )
        moved_m = np.linalg.norm(query_poses[1][:3, 3] - query_poses[0][:3, 3])
        max_error_m = MIN_ALIAS_DISTANCE[0] + 4 * sigma_m + MAX_DRIFT_RATIO * moved_m
        if np.linalg.norm(expected[:3, 3] - measured[:3, 3]) > max_error_m:
            return False
        at_match = graph.predict_pose(measurement.match, last.match)
        at_query = graph.predict_pose(last.query, measurement.query)
        if not (at_match and at_query):
            return False
        pose, covariance = at_match.estimate.compose_pose(*last.estimate).compose_pose(
            *at_query.estimate
        )
        return PoseWithCovariance(pose, covariance + _PREDICTION_FLOOR).is_consistent_with(
            measurement.estimate
        )

    def _list_rivals(self, hypothesis: _Hypothesis, match: int) -> list[_Hypothesis]:
        component = self.graph.get_component(match)
        return [
            other
            for other in self._hypotheses
            if other is not hypothesis
            and not other.is_contradicted
            and self.graph.get_component(other.measurements[-1].match) == component
        ]

    def _mark_rivals(self, hypothesis: _Hypothesis, measurement: LoopMeasurement) -> None:
        """If one view has poses at two places that the graph allows, those are aliased."""
        if hypothesis.is_contradicted or not measurement.has_pose:
            return
        for rival in self._list_rivals(hypothesis, measurement.match):
            other = rival.measurements[-1]
            if other.query == measurement.query and other.has_pose:
                poses = (
                    self.graph.get_pose(each.match) @ each.estimate.pose
                    for each in (other, measurement)
                )
                if np.greater(
                    compute_motion_norms(compute_relative_transform(*poses)), MIN_ALIAS_DISTANCE
                ).any():
                    self.graph.nodes.update_rows(
                        np.array([other.match, measurement.match]), is_aliased=True
                    )
                    rival.support = max(rival.support - other.uniqueness, 0)

    def _remove_hypothesis(self, hypothesis: _Hypothesis) -> None:
        self._hypotheses.remove(hypothesis)
        # After a short path, a long run of such matches is more likely a twin than a slip.
        is_unposed_twin = (
            hypothesis.is_unposed_and_implausible
            and hypothesis.support > _SUPPORT_IF_IMPRECISE
            and hypothesis.measurements[0].path_edge_count <= _MIN_SLIP_PATH_EDGES
        )
        for each in hypothesis.measurements:
            is_twin = is_unposed_twin or (hypothesis.is_contradicted and each.has_pose)
            if is_twin and np.greater(self._compute_error(each), MIN_ALIAS_DISTANCE).any():
                self.graph.nodes.update_rows(np.array([each.query, each.match]), is_aliased=True)

    def _is_proven(self, hypothesis: _Hypothesis) -> bool:
        if hypothesis.is_contradicted:
            return hypothesis.support > _OVERRULING_MARGIN and self._overrule_edges(hypothesis)
        rivals = self._list_rivals(hypothesis, hypothesis.measurements[-1].match)
        lead = hypothesis.support - max((rival.support for rival in rivals), default=0)
        best = hypothesis.find_best_measurement()
        is_precise = best.has_pose and best.estimate.max_translation_sigma_m < _MAX_PRECISE_SIGMA_M
        if lead < max(hypothesis.required_support, 0 if is_precise else _SUPPORT_IF_IMPRECISE):
            return False
        is_implausible = hypothesis.required_support == _SUPPORT_IF_IMPLAUSIBLE
        if not best.has_pose and self._test_measurement(best):
            # The graph may have become more certain since this match came.
            hypothesis.is_contradicted = best.status == "rejected"
            is_near = self._compute_error(best)[0] < MIN_ALIAS_DISTANCE[0]
            required = 0 if is_near else _SUPPORT_IF_UNPOSED
            if hypothesis.is_unposed_and_implausible:
                is_implausible, required = True, _SUPPORT_IF_IMPLAUSIBLE
            if hypothesis.is_contradicted or lead < required:
                return False
        prediction = self._test_measurement(last := hypothesis.measurements[-1])
        hypothesis.is_contradicted = last.status == "rejected"
        if prediction and is_implausible:
            may_have_slipped = len(prediction.path) > _MIN_SLIP_PATH_EDGES
            if not (may_have_slipped or self.miss_count >= _MIN_SLIP_MISSES):
                return False
        return not hypothesis.is_contradicted

    def _accept_hypothesis(self, hypothesis: _Hypothesis) -> None:
        """Close the loop with its best match, and then gate all pending matches again."""
        graph = self.graph
        best = hypothesis.find_best_measurement()
        prediction = graph.predict_pose(best.match, best.query)
        edge = self._add_edge(best, NO_ID)
        graph.edges.update_rows(edge, cluster=edge)
        # A loop that moved nothing is overruled only if the views that it predicts are missing.
        support = _MAX_SUPPORT if is_agreeing(best, prediction) else best.uniqueness
        self._current_cluster = self._clusters[edge] = _Cluster(support)
        if prediction:
            self.optimize_around(self._list_path_nodes(prediction, best), [edge])
        self._hypotheses.remove(hypothesis)
        rivals = self._list_rivals(hypothesis, best.match)
        for rival in rivals:
            self._hypotheses.remove(rival)
        others = [each for pending in (*rivals, hypothesis) for each in pending.measurements]
        for each in reversed(others):
            if each is not best and each.status != "accepted":
                each.status = "pending"
                self.add_measurement(each)
        if len(others) > 1:
            self.optimize_around([each.query for each in others])

    def _accept_tracked(self, measurement: LoopMeasurement, prediction: Prediction) -> None:
        graph, edges = self.graph, self.graph.edges
        loops_on_path = prediction.path[edges["kind"][prediction.path] >= EdgeKind.LOOP]
        cluster_id = int(edges["cluster"][loops_on_path[0]]) if len(loops_on_path) else NO_ID
        self.suspect_steps.difference_update(prediction.path.tolist())
        edge = self._add_edge(measurement, cluster_id)
        self._current_cluster = cluster = self._clusters.get(cluster_id, _Cluster())
        novelty = min(abs(measurement.travel - cluster.travel) / _VIEW_TRAVEL, 1)
        cluster.support += measurement.uniqueness * novelty
        cluster.misses, cluster.travel = 0.0, measurement.travel
        self._unoptimized_count += 1
        if len(prediction.path) > _LONG_PATH_EDGES:
            self.optimize_around(self._list_path_nodes(prediction, measurement), [edge])
        elif self._unoptimized_count >= _LOOPS_PER_OPTIMIZATION:
            self.optimize_around([measurement.query])
        elif len(graph.adjacency[measurement.query]) == 2:  # No later node rests on this one.
            measured = PoseWithCovariance(measurement.estimate.pose, measurement.edge_covariance)
            pose = (
                graph.get_pose(measurement.match)
                @ prediction.estimate.fuse_measurement(measured).pose
            )
            graph.nodes.update_rows(measurement.query, pose=pose)

    def _add_edge(self, measurement: LoopMeasurement, cluster: int) -> int:
        kind = EdgeKind.LOOP if measurement.has_pose else EdgeKind.LOOP_WITHOUT_POSE
        measured = PoseWithCovariance(measurement.estimate.pose, measurement.edge_covariance)
        edge = self.graph.add_edge(measurement.match, measurement.query, kind, measured, cluster)
        measurement.status = "accepted"
        self.measurement_by_edge[edge] = measurement
        self.changed.append(measurement)
        return edge

    def _remove_edges(self, edges: list[int]) -> None:
        """Reject `edges`, and optimize the cycles that they were part of."""
        graph = self.graph
        graph.reject_edges(edges)
        for first, second in graph.edges.rows[edges][["first", "second"]].tolist():
            if prediction := graph.predict_pose(first, second):
                ends = graph.edges.rows[prediction.path][["first", "second"]].tolist()
                self.optimize_around([*{node for pair in ends for node in pair}])
            else:
                graph.split_components([first, second])

    def _list_path_nodes(self, prediction: Prediction, measurement: LoopMeasurement) -> list[int]:
        ends = self.graph.edges.rows[prediction.path][["first", "second"]].tolist()
        return [measurement.query, *{node for pair in ends for node in pair}]

    def _is_revisable(self, edges: np.ndarray) -> np.ndarray:
        """Mark the loops among `edges` that do not belong to a fixed map."""
        rows = self.graph.edges.rows[edges]
        sessions = self.graph.nodes["session"][rows["second"]]
        return np.asarray(
            (rows["kind"] >= EdgeKind.LOOP) & (sessions >= self.graph.first_free_session)
        )

    def _overrule_edges(self, hypothesis: _Hypothesis) -> bool:
        """Reject the weakest decision that contradicts `hypothesis`, if it is clearly weaker."""
        graph, last = self.graph, hypothesis.measurements[-1]
        if (prediction := graph.predict_pose(last.match, last.query)) is None:
            return True
        path, clusters = prediction.path, graph.edges["cluster"]
        suspects = [
            (_MAX_SUPPORT - self.miss_count, [edge])
            for edge in self.suspect_steps & {*path.tolist()}
        ]
        is_live = graph.edges["is_accepted"] & (graph.edges["id"] != NO_ID)
        for cluster in set(clusters[path[self._is_revisable(path)]].tolist()) - {NO_ID}:
            members = np.flatnonzero(is_live & (clusters == cluster)).tolist()
            score = self._score_cluster(self._clusters.get(cluster, _Cluster(len(members))))
            suspects.append((score + _OVERRULING_MARGIN * bool(suspects), members))
        for score, edges in sorted(suspects):
            if min(hypothesis.support, _MAX_SUPPORT) < score + _OVERRULING_MARGIN:
                break
            graph.reject_edges(edges)
            last.status = "pending"
            self._test_measurement(last)
            may_be_true = last.is_plausible or self.miss_count >= _MIN_SLIP_MISSES
            if last.status == "pending" and may_be_true:
                ends = [
                    int(graph.edges[end][edge]) for edge in edges for end in ("first", "second")
                ]
                graph.split_components(ends)
                self._report_retractions(edges)
                self.suspect_steps.difference_update(edges)
                self.optimize_around(ends)
                return True
            for edge in edges:
                graph.accept_edge(edge)
        return False

    @staticmethod
    def _score_cluster(cluster: _Cluster) -> float:
        return min(cluster.support, _MAX_SUPPORT) - cluster.misses

    def _report_retractions(self, edges: list[int]) -> None:
        for edge in edges:
            if measurement := self.measurement_by_edge.get(edge):
                measurement.status, measurement.reason = "rejected", "later matches contradict it"
                self.changed.append(measurement)
