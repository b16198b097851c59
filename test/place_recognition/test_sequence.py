"""The sequence matcher, on pairs whose scores are given."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from synthetic_keyframes import TRACK

from denseloop_ros.decision_model import MatchFeatures
from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe, Motion
from denseloop_ros.place_recognition.sequence import MAX_DELAY_KEYFRAMES, SequenceMatcher
from denseloop_ros.place_recognition.verification import VerifiedPair
from denseloop_ros.presets import DEFAULT

WEAK_LOGIT = -8.0


def make_keyframe(travel, discontinuity_count=0, track=TRACK):
    origin = Origin(track, round(1000 * travel))
    return Keyframe(origin, travel, np.zeros(128, np.uint8), Motion(discontinuity_count))


def make_pair(match, logit=WEAK_LOGIT, **fields):
    pair = VerifiedPair(match, MatchFeatures(), logit, 1.0, np.empty((0, 4)), False, False)
    return replace(pair, **fields)


def add_match(matcher, query, match, **fields):
    """Return the evidence of the one match of `query`."""
    return matcher.add_matches(query, [make_pair(match, **fields)])[0][0].evidence


def start_sequence(direction=1):
    matcher = SequenceMatcher(DEFAULT.tuning)
    for step in range(-4, 1):
        add_match(matcher, make_keyframe(100 + step), make_keyframe(50 + direction * step))
    return matcher


@pytest.mark.parametrize("direction", [1, -1])
def test_sequence_supports_only_the_match_that_continues_it(direction):
    def continue_sequence(query_travel, match, **fields):
        return add_match(start_sequence(direction), make_keyframe(query_travel), match, **fields)

    unsupported = make_pair(None).pair_score
    assert continue_sequence(101, make_keyframe(50 + direction)) > 1 > unsupported
    assert continue_sequence(101, make_keyframe(80)) == unsupported
    assert continue_sequence(101, make_keyframe(50 + direction, 0, Track("", 1, ""))) == unsupported
    assert continue_sequence(110, make_keyframe(50 + 10 * direction)) == unsupported
    assert continue_sequence(101, make_keyframe(50 + direction), is_linkable=False) == unsupported


def test_sequence_of_strong_matches_does_not_carry_a_weak_one():
    matcher = SequenceMatcher(DEFAULT.tuning)
    strong = {"logit": 8.0, "features": MatchFeatures(descriptor_distance=np.log(0.6))}
    for step in range(-4, 1):
        add_match(matcher, make_keyframe(100 + step), make_keyframe(50 + step), **strong)
    query, match = make_keyframe(101), make_keyframe(51)
    assert add_match(matcher, query, match) < 1 < add_match(start_sequence(), query, match)


def test_later_matches_confirm_the_first_one():
    matcher, first = SequenceMatcher(DEFAULT.tuning), make_keyframe(100)
    matcher.add_matches(make_keyframe(99), [])
    evidences = [add_match(matcher, first, make_keyframe(50))]
    for step in range(1, MAX_DELAY_KEYFRAMES + 5):
        pair = make_pair(make_keyframe(50 + step / 2))
        _, revised = matcher.add_matches(make_keyframe(100 + step / 2), [pair])
        new_evidences = [each.evidence for each in revised if each.query is first]
        assert step < 8 or len(new_evidences) == (step <= MAX_DELAY_KEYFRAMES)
        evidences += new_evidences
    assert evidences == sorted(set(evidences))
    assert evidences[0] < 1 < evidences[-1]


def test_later_matches_choose_between_two_similar_locations():
    matcher, first = SequenceMatcher(DEFAULT.tuning), make_keyframe(100)
    pairs = [make_pair(make_keyframe(20), WEAK_LOGIT + 2), make_pair(make_keyframe(50))]
    assert matcher.add_matches(first, pairs)[0][0].pair is pairs[0]
    for step in range(1, 5):
        pair = make_pair(make_keyframe(50 + step))
        _, revised = matcher.add_matches(make_keyframe(100 + step), [pair])
    assert revised[-1].query is first and revised[-1].pair is pairs[1]


@pytest.mark.parametrize("counts", [(1, 0), (0, 1), (1, 1)])
def test_discontinuity_in_either_view_costs_support(counts):
    continuous = add_match(start_sequence(), make_keyframe(101), make_keyframe(51))
    query, match = make_keyframe(101, counts[0]), make_keyframe(51, counts[1])
    assert add_match(start_sequence(), query, match) < continuous


def test_sequence_ends_at_the_end_of_the_map():
    matcher, last = start_sequence(), make_keyframe(50)
    assert [add_match(matcher, make_keyframe(100 + step), last) for step in range(1, 8)][-1] < 1


def test_followed_sequence_survives_a_keyframe_that_matches_elsewhere():
    matcher = start_sequence()
    add_match(matcher, make_keyframe(101), make_keyframe(20))
    assert [match.travel for match in matcher.get_leading_matches()] == [50, 20]


def test_support_grows_with_travel_and_not_with_frames():
    def follow_sequence(spacing_steps, length_steps):
        matcher = SequenceMatcher(DEFAULT.tuning)
        for travel in np.arange(0, length_steps + 1e-9, spacing_steps):
            evidence = add_match(matcher, make_keyframe(100 + travel), make_keyframe(50 + travel))
        return evidence

    assert follow_sequence(0.1, 8) == pytest.approx(follow_sequence(1, 8))
    assert follow_sequence(0.001, 0.2) < 1 < follow_sequence(1, 8)


def test_old_keyframes_are_released():
    matcher, first = SequenceMatcher(DEFAULT.tuning), make_keyframe(100)
    add_match(matcher, first, make_keyframe(50))
    reference = weakref.ref(first)
    del first
    for step in range(1, 2 * MAX_DELAY_KEYFRAMES):
        add_match(matcher, make_keyframe(100 + step), make_keyframe(50 + step))
    gc.collect()
    assert reference() is None
