"""The fitted constants that turn verified keyframe pairs into evidence, and their JSON file."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from denseloop_ros.errors import DenseLoopError

FILE_SUFFIX = ".decision.json"


class MatchFeatures(NamedTuple):
    """The measurements of a keyframe pair. Counts, sums and ratios are natural logarithms.

    A map may hold one location twice. So the `deduplicated` features leave out the distractors at
    the location that is most similar to the query.
    """

    match_count: float = 0.0  # Keypoint matches whose flow is consistent with the cells.
    match_ratio: float = 0.0  # Their fraction of all keypoint matches.
    keypoint_count: float = 0.0  # In the frame that has fewer.
    # The mean Hamming distance of those matches. Under equal lighting, it is higher for an
    # identical-looking location than for the true one.
    descriptor_distance: float = 0.0
    inlier_count: float = 0.0  # Those matches that no distractor explains.
    inlier_spread: float = 0.0  # Inliers that a single object could not contain.
    descriptor_margin: float = 0.0  # The inliers' total margin over the distractors.
    deduplicated_margin: float = 0.0
    epipolar_ratio: float = 0.0  # The fraction of the matches that fit one camera motion.
    handedness: float = 0.0  # Support for the view over support for its mirror image.
    mirror_support: float = 0.0
    column_slope: float = 0.0  # Of the matched cells over the query's. A mirror lowers it.
    horizontal_flow: float = 0.0  # The magnitudes of the median flow, in image widths.
    vertical_flow: float = 0.0
    zoom: float = 0.0  # The magnitude of the logarithm of the change in scale.
    distinctness: float = 0.0  # The margin of the consistent cells over the distractors.
    deduplicated_distinctness: float = 0.0
    recent_distinctness: float = 0.0  # The same over the recent keyframes alone.
    distinctness_lead: float = 0.0  # `distinctness` over that of the best other location.
    similarity_gain: float = 0.0  # The margin of the whole view over the distractors.
    distractor_similarity: float = 0.0  # The similarity of the distractors to the query.
    deduplicated_similarity: float = 0.0
    distractor_count: float = 0.0
    agreement: float = 0.0  # How well the whole overlapping region matches.
    coverage: float = 0.0  # The consistent cells' fraction of that region.
    conflict_count: float = 0.0  # Cells of that region that show something else.
    travel_gap: float = 0.0  # The travel from the match to the query, if on the same track.


class SequenceConstants(NamedTuple):
    """The costs are in units of support, of which a good match adds about one for each step."""

    drift_cost: float  # For the squared difference between the query's travel and the map's.
    drift_tolerance: float  # Reduces that cost between matches that are far apart.
    step_cost: float  # For each step of travel, so that a sequence fades without matches.
    discontinuity_cost: float  # If either view is discontinuous between two matches.
    unshared_discontinuity_cost: float  # For each discontinuity that the other view lacks.
    # Where a sequence runs off the mapped stretch into similar views, `descriptor_distance` jumps.
    change_cost: float  # For its change between two matches, beyond the tolerance.
    change_tolerance: float
    max_match_cost: float  # The most that one poor match subtracts.
    support_gain: float  # Converts the logarithm of the support to a logit.
    support_offset: float  # Subtracted from that logit, so that a short sequence adds nothing.
    weaker_side_weight: float  # Of the side with less support, relative to the other side.


SCORE_NAMES = "uniqueness", "overlap", "support"
# A score is piecewise linear in these features, with a second slope above the given count. Many
# inliers are then convincing even in an open area, where every view shares the distant scenery.
_HINGE_COUNTS = {
    "match_count": 60,
    "inlier_count": 30,
    "inlier_spread": 6,
    "deduplicated_margin": 500,
}
_HINGE_INDICES = np.array([MatchFeatures._fields.index(name) for name in _HINGE_COUNTS])
_HINGE_KNOTS = np.log([*_HINGE_COUNTS.values()])
COLUMN_NAMES = (*MatchFeatures._fields, *(f"excess_{name}" for name in _HINGE_COUNTS), "bias")


def compute_regressors(features: np.ndarray) -> np.ndarray:
    """Return a row of `COLUMN_NAMES` for each row of `MatchFeatures` in `features`."""
    excesses = np.maximum(features[:, _HINGE_INDICES] - _HINGE_KNOTS, 0)
    return np.concatenate([features, excesses, np.ones((len(features), 1))], axis=1)


class DecisionModel(NamedTuple):
    # A row for each of `SCORE_NAMES`, with a column for each of `COLUMN_NAMES`.
    coefficients: np.ndarray
    sequence: SequenceConstants

    def encode_file(self) -> bytes:
        columns = dict(zip(COLUMN_NAMES, self.coefficients.T.round(4).tolist(), strict=True))
        constants = {name: round(value, 4) for name, value in self.sequence._asdict().items()}
        entries = {"scores": SCORE_NAMES} | columns | constants
        lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read_decision_model(path: Path) -> DecisionModel:
    try:
        entries = json.loads(path.read_bytes())
        coefficients = np.array([entries[name] for name in COLUMN_NAMES], float).T
        sequence = SequenceConstants(*(float(entries[name]) for name in SequenceConstants._fields))
        if coefficients.shape != (len(SCORE_NAMES), len(COLUMN_NAMES)):
            raise ValueError(f"expected {len(SCORE_NAMES)} coefficients for each feature")
        if not (np.isfinite(coefficients).all() and all(0 <= x < math.inf for x in sequence)):
            raise ValueError("expected finite coefficients and non-negative sequence constants")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise DenseLoopError(f"{path} is not a file from `denseloop fit` ({error!r})") from error
    return DecisionModel(coefficients, sequence)
