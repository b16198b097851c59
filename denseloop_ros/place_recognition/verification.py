"""Scores a single pair of keyframes, without sequence context.

The pair's logit is the minimum of two scores. The uniqueness score requires the match to outscore
its distractors, which an identical corridor fails. The overlap score requires the whole view to
agree, which a poster fails. A third score is the support that the pair gives to a sequence. Each is
piecewise linear in the pair's features.
"""

import math
from dataclasses import dataclass

import numpy as np

from denseloop_ros.decision_model import MatchFeatures, compute_regressors
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.place_recognition.cells import CellMatch
from denseloop_ros.place_recognition.overlap import Overlap, measure_overlap
from denseloop_ros.place_recognition.point_geometry import count_epipolar_inliers, measure_flow
from denseloop_ros.place_recognition.points import PointMatch, compare_points
from denseloop_ros.result import Stage
from denseloop_ros.tuning import Tuning

_LOGITS_PER_EVIDENCE = 4.0
_MAX_IMPLAUSIBLE_LOGIT = -8.0
_HANDEDNESS_PRIOR_VOTES, _MAX_HANDEDNESS = 3, 2.0
_MIN_SCENE_AGREEMENT, _MIN_SCENE_MATCHES, _MIN_SCENE_HANDEDNESS = 0.75, 25, 0.7
_MIN_REPORTED_AGREEMENT = 0.6


@dataclass(frozen=True)
class VerifiedPair:
    match: Keyframe
    features: MatchFeatures
    logit: float  # Of this pair alone. It is 0 at the default threshold.
    support: float  # What it adds to a sequence for each step of travel.
    points: np.ndarray  # The inliers, as rows of x, y, x', y'.
    is_same_view: bool  # Storing the query would add nothing to the map.
    # The views match as a whole, distinct from the distractors or not, so a relative pose with
    # enough inliers confirms the match. A poster gives as many inliers, but fails this.
    is_same_scene: bool
    is_linkable: bool = True  # It can be part of a sequence.

    @property
    def pair_score(self) -> float:
        """The evidence from this pair alone."""
        return convert_logit_to_evidence(self.logit)

    def describe_match(self, evidence: float, tuning: Tuning) -> str:
        """Return why this pair is a loop, given its `evidence` with the sequence."""
        sequence_note = ", in a sequence that agrees" if evidence > self.pair_score else ""
        return (
            f"frame {self.match.origin.id} stands out from similar places, with "
            f"{len(self.points)} inliers{sequence_note}"
        )

    def get_rejection_reason(self, tuning: Tuning) -> tuple[Stage, str]:
        """Return the stage at which this pair fails to be a loop, and the reason."""
        frame_label = f"frame {self.match.origin.id}"
        if self.features.handedness < tuning.min_handedness:
            return "geometry", f"the view is a mirror image of {frame_label}"
        if self.features.similarity_gain <= 0:
            return "rerank", f"{frame_label} is no more alike than other places are"
        if len(self.points) < tuning.min_reported_inliers:
            return "geometry", f"only {len(self.points)} keypoints agree with {frame_label}"
        if self.features.agreement < math.log(_MIN_REPORTED_AGREEMENT):
            return "geometry", f"part of the view agrees with {frame_label}, but the rest does not"
        return "sequence", f"the match with {frame_label} is weak, and no sequence supports it yet"


def convert_logit_to_evidence(logit: float) -> float:
    """Return a positive number that is 1 at a `logit` of 0, and rises linearly above it."""
    scaled = logit / _LOGITS_PER_EVIDENCE
    return 1 + scaled if scaled > 0 else math.exp(scaled)


def bound_support(scores: np.ndarray, max_match_cost: float) -> np.ndarray:
    """Return `scores`, with a smooth lower bound at `-max_match_cost`."""
    return np.asarray(np.logaddexp(2 * scores, -2 * max_match_cost) / 2)


def verify_candidate(
    query: Keyframe, textured_mask: np.ndarray, cells: CellMatch, tuning: Tuning
) -> VerifiedPair:
    """Score `query` against `cells.match`. `textured_mask` is from `find_textured_cells`."""
    points = compare_points(query, cells, tuning)
    match_count = len(points.matches)
    overlap = (
        measure_overlap(query, textured_mask, cells)
        if match_count >= tuning.min_overlap_matches
        else Overlap()
    )
    features = _compute_features(query, cells, points, overlap, tuning)
    (regressors,) = compute_regressors(np.array([features]))
    uniqueness, overlap_score, support = tuning.model.coefficients.dot(regressors)
    logit = float(min(uniqueness, overlap_score))
    is_mirrored = features.handedness < tuning.min_handedness
    is_plausible = overlap.agreement > tuning.min_agreement and not is_mirrored
    # A view that is stored twice has no inliers, because each copy is the other's distractor. It
    # must not be stored a third time.
    is_same_view = len(points.inliers) ** 2 > tuning.same_view_inliers * match_count
    is_same_view |= match_count >= tuning.same_view_matches
    return VerifiedPair(
        cells.match,
        features,
        logit if is_plausible else min(logit, _MAX_IMPLAUSIBLE_LOGIT),
        float(bound_support(support, tuning.model.sequence.max_match_cost)),
        points.inliers,
        is_same_view and not is_mirrored,
        is_same_scene=overlap.agreement >= _MIN_SCENE_AGREEMENT
        and match_count >= _MIN_SCENE_MATCHES
        and features.handedness >= _MIN_SCENE_HANDEDNESS,
        is_linkable=is_plausible,
    )


def _compute_features(
    query: Keyframe, cells: CellMatch, points: PointMatch, overlap: Overlap, tuning: Tuning
) -> MatchFeatures:
    """The added constants keep the logarithms of small counts from dominating."""
    match, match_count, log = cells.match, len(points.matches), math.log
    assert query.points and match.points
    gap_steps = (
        query.travel - match.travel if query.origin.track == match.origin.track else math.inf
    )
    gap_steps = min(max(gap_steps, tuning.exclusion_steps), tuning.full_gap_steps)
    direct_votes, mirror_votes = (
        count + _HANDEDNESS_PRIOR_VOTES for count in points.handedness_votes
    )
    flow = measure_flow(points.matches)
    return MatchFeatures(
        match_count=log(match_count + 4),
        match_ratio=log((match_count + 2) / (points.unfiltered_count + 4)),
        keypoint_count=log(min(len(query.points.positions), len(match.points.positions)) + 10),
        descriptor_distance=log((points.total_distance_bits + 210) / (match_count + 3)),
        inlier_count=log(len(points.inliers) + 1),
        inlier_spread=log(points.outside_object_count + 0.7),
        descriptor_margin=log(points.margin_bits + 15),
        deduplicated_margin=log(points.deduplicated_margin_bits + 15),
        epipolar_ratio=log((count_epipolar_inliers(points.matches) + 2) / (match_count + 6)),
        handedness=min(log(direct_votes / mirror_votes), _MAX_HANDEDNESS),
        mirror_support=log(mirror_votes),
        column_slope=cells.column_slope,
        horizontal_flow=math.hypot(flow.x_widths, 0.05),
        vertical_flow=math.hypot(flow.y_widths, 0.02),
        zoom=abs(flow.log_zoom),
        distinctness=log(cells.distinctness + 0.002),
        deduplicated_distinctness=log(cells.deduplicated_distinctness + 0.002),
        recent_distinctness=log(cells.recent_distinctness + 0.002),
        distinctness_lead=log((cells.distinctness + 0.002) / (cells.other_distinctness + 0.002)),
        similarity_gain=cells.similarity - cells.distractor_similarity,
        distractor_similarity=log(max(cells.distractor_similarity, tuning.night_similarity)),
        deduplicated_similarity=log(max(cells.deduplicated_similarity, tuning.night_similarity)),
        distractor_count=log(min(len(cells.distractors), tuning.point_distractor_count) + 1),
        agreement=log(overlap.agreement + 0.01),
        coverage=log(overlap.coverage + 0.1),
        conflict_count=log(overlap.conflict_count + 3),
        travel_gap=log(gap_steps - tuning.repetition_period_steps),
    )
