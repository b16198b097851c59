"""Cell, keypoint and overlap checks, on keyframes whose common regions are known."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_keyframes import make_keyframe, paste_region

from denseloop_ros.frame import Track
from denseloop_ros.place_recognition.cells import CellComparison
from denseloop_ros.place_recognition.distractors import find_distractors
from denseloop_ros.place_recognition.overlap import find_textured_cells, measure_overlap
from denseloop_ros.place_recognition.points import compare_points
from denseloop_ros.place_recognition.verification import verify_candidate
from denseloop_ros.presets import DEFAULT

TUNING = DEFAULT.tuning
MAPPED, OTHERS = make_keyframe(1), [make_keyframe(seed) for seed in range(2, 10)]
REVISIT = paste_region(make_keyframe(50), MAPPED, columns=slice(0, 10), shift_cells=2)
POSTER = paste_region(make_keyframe(50), MAPPED, slice(2, 7), slice(3, 9))


def compare_cells(query, others=OTHERS, recent_distractors=()):
    return list(
        CellComparison(query, dict(enumerate([MAPPED, *others])), recent_distractors, TUNING)
    )


def test_cell_comparison_finds_common_cells_and_their_shift():
    match, *others = compare_cells(REVISIT)
    assert match.consistent_mask.reshape(9, 12)[:, 2:].all()
    assert (match.shifts.reshape(9, 12, 2)[:, 2:] == (-2, 0)).all()
    assert match.distinctness > 0.5 > 0.01 > max(other.distinctness for other in others)


def test_shuffled_cells_are_not_consistent():
    shuffled = np.random.default_rng(0).permutation(MAPPED.cells.reshape(-1, 32)).reshape(9, 12, 32)
    assert compare_cells(replace(make_keyframe(50), cells=shuffled))[0].consistent_mask.sum() < 10


@pytest.mark.parametrize("is_recent", [False, True])
def test_content_shared_with_distractor_is_not_evidence(is_recent):
    duplicate = paste_region(make_keyframe(40), MAPPED)
    match = (
        compare_cells(REVISIT, recent_distractors=[duplicate])[0]
        if is_recent
        else compare_cells(REVISIT, [duplicate, *OTHERS])[0]
    )
    assert match.distinctness == 0 and match.distractors[0] is duplicate
    points = compare_points(REVISIT, match, TUNING)
    assert len(points.inliers) == 0 and len(points.matches) > 150


def test_distractors_include_other_sessions_but_not_neighbors_or_other_cameras():
    candidates = {
        0: MAPPED,
        1: make_keyframe(2, MAPPED.travel + 2),
        2: make_keyframe(3, 0, Track("", 1, "")),  # Continues the previous session.
        20: make_keyframe(4, MAPPED.travel + 20),
        30: make_keyframe(5, 0, Track("", 2, "")),
        40: make_keyframe(6, 99, Track("", 0, "rear")),
    }
    assert np.flatnonzero(find_distractors(candidates, [], TUNING)[0]).tolist() == [3, 4]


def test_point_inliers_require_flow_consistent_with_cells():
    points = compare_points(REVISIT, compare_cells(REVISIT)[0], TUNING)
    assert len(points.inliers) > 150 and points.outside_object_count > 50
    np.testing.assert_allclose(points.inliers[:, 0] - points.inliers[:, 2], 26 / 160)
    mirrored = np.uint8([159, 119]) - REVISIT.points.positions
    inconsistent = replace(REVISIT, points=REVISIT.points._replace(positions=mirrored))
    assert len(compare_points(inconsistent, compare_cells(inconsistent)[0], TUNING).inliers) < 10


def test_overlap_rejects_match_confined_to_one_object():
    def verify_query(query):
        match, textured_mask = compare_cells(query)[0], find_textured_cells(query)
        overlap = measure_overlap(query, textured_mask, match)
        return (
            overlap,
            compare_points(query, match, TUNING),
            verify_candidate(query, textured_mask, match, TUNING),
        )

    overlap, points, pair = verify_query(REVISIT)
    assert (
        overlap.agreement > 0.99
        and overlap.conflict_count == 0
        and pair.pair_score > 1.5
        and pair.is_same_scene
    )
    overlap, points, pair = verify_query(POSTER)
    assert len(points.inliers) > 50 and points.outside_object_count == 0
    assert overlap.agreement < 0.4 and overlap.conflict_count > 50 and pair.pair_score < 0.2
    assert not pair.is_same_scene
