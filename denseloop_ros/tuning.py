"""The constants of the loop decision. Each preset has one `Tuning`; they are not user settings."""

from dataclasses import dataclass

from denseloop_ros.decision_model import DecisionModel


@dataclass(frozen=True, eq=False)
class Tuning:
    """Names that end in `_steps` are distances along a track, in steps of travel."""

    model: DecisionModel  # Fitted by `denseloop fit`. All other constants are chosen.

    # Retrieval.
    candidate_count: int = 10
    exclusion_steps: float = 6  # A match nearer along the track is never a loop.
    full_gap_steps: float = 17  # A nearer match is penalized: it may be more of the same wall.
    # The typical period of a façade. A match this near is no evidence.
    repetition_period_steps: float = 4.5
    followed_sequence_count: int = 3
    # The keyframes this near to a followed sequence's last match are candidates too.
    sequence_radius_steps: float = 3
    max_sequence_candidates: int = 7

    # Distractors.
    # The distances behind the query at which recent keyframes are taken as distractors.
    distractor_offsets_steps: tuple[float, ...] = (3, 4, 5, 6, 7.5, 9, 11, 13)
    # Keyframes further apart along one track show different locations.
    distractor_separation_steps: float = 5
    point_distractor_count: int = 8  # Distractors whose keypoints a candidate's must outscore.
    similarity_distractor_count: int = 3  # Averaged for `distractor_similarity`.
    night_similarity: float = 0.315  # Its lower bound, which is its usual level at night.

    # Cells.
    neighborhood_radius_cells: int = 2
    min_consistent_neighbors: int = 3  # Neighbors that must have a cell's shift.

    # Keypoints.
    verified_candidate_count: int = 2  # In addition to the best candidate of each sequence.
    min_distinctness_ratio: float = 0.35  # Relative to the most distinct candidate, to be verified.
    match_ratio: float = 0.85  # Lowe's ratio: a keypoint's best distance over its second best.
    # As fractions of the image width and height: the range within which a cell supports a keypoint
    # match, and the allowed difference between their shifts.
    cell_support_radius: tuple[float, float] = (1 / 8, 1 / 6)
    flow_tolerance: tuple[float, float] = (1 / 12, 1 / 9)
    max_margin_bits: int = 40

    # A pair below any of these is implausible, and no sequence can make it a loop.
    min_overlap_matches: int = 3  # Flow-consistent keypoint matches.
    min_agreement: float = 0.2
    min_handedness: float = -0.3

    # A keyframe is stored unless one of these three applies.
    same_view_inliers: float = 40  # Its match has more inliers, weighted by the inlier ratio.
    same_view_matches: int = 140  # Its match has this many flow-consistent keypoint matches.
    min_storage_spacing_steps: float = 0.25  # The last stored keyframe is nearer than this.

    # This only selects `Result.reason`.
    min_reported_inliers: int = 8

    # The paper's decision.
    paper_cosine: float = 0.64  # Between two WVLAD vectors, at the default threshold.
    min_cooldown_keyframes: int = 0  # A lower bound on the `cooldown` setting.
