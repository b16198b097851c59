"""Scores each match by the sequence of matches before and after it.

Two matches are linked if the camera and the map moved about equally far between them. Dynamic
programming finds the best sequence of links that ends at a match, and the best that starts there.
The second grows as keyframes arrive, so a match's evidence can rise after its query.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from denseloop_ros.decision_model import SequenceConstants
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.place_recognition.distractors import is_within_steps
from denseloop_ros.place_recognition.verification import VerifiedPair, convert_logit_to_evidence
from denseloop_ros.tuning import Tuning

MAX_DELAY_KEYFRAMES = 20  # How long after its query a loop may be published.
MAX_LINK_KEYFRAMES, MAX_LINK_STEPS = 5, 6  # How far apart two linked queries may be.
MAX_SUPPORT = 28.0  # Otherwise a long sequence would carry any match after it.
_MIN_REVISED_EVIDENCE = 0.2
_GAP_COST = 0.3  # In support for each keyframe, when choosing the sequences to follow.

Number = TypeVar("Number", float, np.ndarray)


class ScoredCandidate(NamedTuple):
    query: Keyframe
    pair: VerifiedPair
    evidence: float  # Including the sequence. It is 1 at the default threshold.


class Link(NamedTuple):
    """The motion between two matches."""

    query_steps: float
    match_steps: float  # Negative if the map's track is retraced backward.
    has_discontinuity: bool  # In either view.
    unshared_discontinuity_count: int  # A sharp corner interrupts both views, and does not count.
    distance_change: float  # The magnitude of the change in `MatchFeatures.descriptor_distance`.


def measure_link(
    earlier_query: Keyframe, earlier_pair: VerifiedPair, query: Keyframe, pair: VerifiedPair
) -> Link | None:
    """Return the link from one match of a camera to a later one, or None if there can be none."""
    earlier_match, match = earlier_pair.match, pair.match
    query_steps = query.travel - earlier_query.travel
    match_steps = match.travel - earlier_match.travel
    if (
        query_steps > MAX_LINK_STEPS
        or abs(match_steps) > query_steps + MAX_LINK_STEPS
        or match.origin.track != earlier_match.origin.track
    ):
        return None
    query_count = query.motion.discontinuity_count - earlier_query.motion.discontinuity_count
    match_count = abs(match.motion.discontinuity_count - earlier_match.motion.discontinuity_count)
    return Link(
        query_steps,
        match_steps,
        query_count + match_count > 0,
        abs(query_count - match_count),
        abs(pair.features.descriptor_distance - earlier_pair.features.descriptor_distance),
    )


def compute_link_costs(
    constants: SequenceConstants,
    query_steps: Number,
    match_steps: Number,
    has_discontinuity: Number,
    unshared_discontinuity_count: Number,
    distance_change: Number,
) -> tuple[Number, Number, Number]:
    """Return a `Link`'s cost in any direction, then its drift costs forward and backward."""
    drift_scale = constants.drift_cost / (1 + constants.drift_tolerance * query_steps**2)
    excess_change = distance_change - constants.change_tolerance
    return (
        constants.step_cost * query_steps
        + constants.change_cost * excess_change * (excess_change > 0)
        + constants.discontinuity_cost * has_discontinuity
        + constants.unshared_discontinuity_cost * unshared_discontinuity_count,
        drift_scale * (query_steps - match_steps) ** 2,
        drift_scale * (query_steps + match_steps) ** 2,
    )


@dataclass(eq=False)
class _Node:
    """One match. Each list of two is for following the map's track forward and backward."""

    query: Keyframe
    pair: VerifiedPair
    support_before: list[float] = field(default_factory=lambda: [0.0, 0.0])
    support_after: list[float] = field(default_factory=lambda: [0.0, 0.0])
    # For each linked earlier node: what this node adds to its support, and the two drift costs.
    links: list[tuple["_Node", tuple[float, float, float]]] = field(default_factory=list)
    evidence: float = 0.0
    has_new_support: bool = True


class SequenceMatcher:
    """Takes the verified matches of one camera's keyframes, in order."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning, self._constants = tuning, tuning.model.sequence
        # The nodes of each recent query, newest first.
        self._queries: deque[list[_Node]] = deque(maxlen=MAX_DELAY_KEYFRAMES + 1)

    def get_leading_matches(self) -> list[Keyframe]:
        """Return the last match of each of the strongest sequences, which may have a gap since.

        If the latest query has a loop, its match is first.
        """
        nodes = [
            (max(node.support_before) + node.pair.support - _GAP_COST * age, node.pair.match)
            for age, query_nodes in enumerate(islice(self._queries, MAX_LINK_KEYFRAMES))
            for node in query_nodes
            if node.pair.is_linkable
        ]
        latest = self._queries[0][0] if self._queries and self._queries[0] else None
        if latest and latest.pair.is_linkable and latest.evidence >= 1:
            nodes.append((math.inf, latest.pair.match))
        matches: list[Keyframe] = []
        for _, match in sorted(nodes, key=lambda entry: -entry[0]):
            radius_steps = self._tuning.sequence_radius_steps
            if not any(is_within_steps(match, other, radius_steps) for other in matches):
                matches.append(match)
                if len(matches) == self._tuning.followed_sequence_count:
                    break
        return matches

    def add_matches(
        self, query: Keyframe, pairs: Sequence[VerifiedPair]
    ) -> tuple[list[ScoredCandidate], list[ScoredCandidate]]:
        """Return the `pairs` of `query`, strongest first, and the revised earlier matches.

        The second list has the best match of each recent query if its evidence has risen.
        """
        nodes = [self._link_pair(query, pair) for pair in pairs]
        self._queries.appendleft(nodes)
        for node in self._queries[-1] if len(self._queries) > MAX_DELAY_KEYFRAMES else ():
            node.links.clear()  # Otherwise the links would keep every earlier keyframe in memory.
        revised = []
        for age, query_nodes in enumerate(self._queries):
            best = self._update_nodes(query_nodes)
            if age and best and best.evidence > _MIN_REVISED_EVIDENCE:
                revised.append(ScoredCandidate(best.query, best.pair, best.evidence))
        return [ScoredCandidate(query, node.pair, node.evidence) for node in nodes], revised

    def _link_pair(self, query: Keyframe, pair: VerifiedPair) -> _Node:
        node = _Node(query, pair)
        for earlier_nodes in islice(self._queries, MAX_LINK_KEYFRAMES if pair.is_linkable else 0):
            for earlier in earlier_nodes:
                link = measure_link(earlier.query, earlier.pair, query, pair)
                if link is None or not earlier.pair.is_linkable:
                    continue
                cost, forward_cost, backward_cost = compute_link_costs(self._constants, *link)
                novelty = min(link.query_steps, 1)  # A repeated view adds no support.
                gain = novelty * earlier.pair.support - cost
                _extend_support(
                    node.support_before, earlier.support_before, (gain, forward_cost, backward_cost)
                )
                node.links.append(
                    (earlier, (novelty * pair.support - cost, forward_cost, backward_cost))
                )
        return node

    def _update_nodes(self, nodes: list[_Node]) -> _Node | None:
        """Rescore and sort one query's `nodes`, and pass their new support to earlier nodes.

        Returns the best node if its support is new.
        """
        if not (updated := [node for node in nodes if node.has_new_support]):
            return None
        for node in updated:
            node.has_new_support = False
            node.evidence = convert_logit_to_evidence(self._compute_logit(node))
            for earlier, terms in node.links:
                earlier.has_new_support |= _extend_support(
                    earlier.support_after, node.support_after, terms
                )
        nodes.sort(key=lambda node: -node.evidence)
        return nodes[0] if nodes[0] in updated else None

    def _compute_logit(self, node: _Node) -> float:
        constants = self._constants
        log_support = max(
            math.log1p(max(sides)) + constants.weaker_side_weight * math.log1p(min(sides))
            for sides in zip(node.support_before, node.support_after, strict=True)
        )
        sequence_logit = constants.support_gain * log_support - constants.support_offset
        return node.pair.logit + max(sequence_logit, 0)


def _extend_support(
    target: list[float], source: list[float], terms: tuple[float, float, float]
) -> bool:
    """Raise `target` to the `source` support across one link. Returns whether it rose.

    `terms` are the link's gain, and its drift costs forward and backward.
    """
    gain, forward_cost, backward_cost = terms
    forward = min(source[0] + gain, MAX_SUPPORT) - forward_cost
    backward = min(source[1] + gain, MAX_SUPPORT) - backward_cost
    if forward <= target[0] and backward <= target[1]:
        return False
    target[:] = max(forward, target[0]), max(backward, target[1])
    return True
