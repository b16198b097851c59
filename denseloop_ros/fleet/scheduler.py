"""Selects the hash matches to verify within a byte budget, and runs their sequence matchers."""

from collections.abc import Callable
from functools import partial
from math import inf

import numpy as np

from denseloop_ros.fleet.hash_matches import (
    HIGH_MARGIN_BITS,
    MEDIUM_MARGIN_BITS,
    MIN_MARGIN_BITS,
    HashMatch,
    evaluate_hash_match,
)
from denseloop_ros.fleet.history import KeyframeHistory, TrackPosition
from denseloop_ros.fleet.peer import Peer
from denseloop_ros.fleet.peer_sequence import PeerSequenceMatcher
from denseloop_ros.fleet.spans import SearchSpans
from denseloop_ros.presets import Preset
from denseloop_ros.result import Result
from denseloop_ros.settings import Settings

BYTE_BUDGET_PER_KEYFRAME = 300  # What each local keyframe adds to the budget for failed trials.
TRIAL_COST_BYTES = 150_000  # The typical traffic of one failed trial.
MAX_ACTIVE_MATCHERS = 8
MAX_PENDING_MATCHES = 2000  # Beyond this count, the half with the lower margins is dropped.
IDLE_TIMEOUT_S = 15.0
_KEYFRAMES_PER_TURN = 8  # Decided by one matcher before the next one runs.

# Calls a function that sends requests to a peer. Returns False if a response is missing or invalid.
ExchangeRunner = Callable[[Peer, Callable[[], object]], bool]


class MatchScheduler:
    def __init__(
        self,
        history: KeyframeHistory,
        settings: Settings,
        preset: Preset,
        try_exchange: ExchangeRunner,
        on_loop: Callable[[Result], None],
    ) -> None:
        self._history = history
        self._settings, self._preset = settings, preset
        self._spans = SearchSpans.from_tuning(preset.tuning)
        self._try_exchange = try_exchange
        self._on_loop = on_loop
        self._pending_matches: dict[tuple[Peer, TrackPosition], HashMatch] = {}
        self._matchers: list[PeerSequenceMatcher] = []
        self._budget_bytes = BYTE_BUDGET_PER_KEYFRAME * len(history.index)

    def search_remote_hashes(self, position: TrackPosition, peers: list[Peer]) -> None:
        """Search the hashes of `peers` for the new local keyframe at `position`."""
        self._budget_bytes += BYTE_BUDGET_PER_KEYFRAME
        local_index = self._history.index
        track, travel = position
        local_key = local_index.find_keys_in_range(track, travel, travel)[0]
        for peer in peers:
            for remote_key, distance in peer.index.find_nearest(local_index.get_hash(local_key), 1):
                match = evaluate_hash_match(
                    local_index, local_key, peer.index, remote_key, distance, self._spans
                )
                self._queue_match(peer, match)

    def search_local_hashes(self, peer: Peer, remote_keys: list[int]) -> None:
        """Search the local hashes for the new keyframes of `peer` that have `remote_keys`."""
        local_index = self._history.index
        for remote_key in remote_keys:
            for local_key, distance in local_index.find_nearest(peer.index.get_hash(remote_key), 2):
                if local_index.get_track_position(local_key) not in peer.loop_positions:
                    match = evaluate_hash_match(
                        local_index, local_key, peer.index, remote_key, distance, self._spans
                    )
                    self._queue_match(peer, match)

    def remove_peer(self, peer: Peer) -> None:
        self._pending_matches = {
            key: match for key, match in self._pending_matches.items() if key[0] is not peer
        }
        self._matchers = [matcher for matcher in self._matchers if matcher.peer is not peer]

    def run_step(self, now_s: float) -> bool:
        """Give each matcher a turn and start at most one more. Return whether there was work."""
        busy = False
        for matcher in self._matchers[:]:
            previous_count = matcher.decided_count
            if not self._try_exchange(matcher.peer, partial(self._advance_matcher, matcher, now_s)):
                if not matcher.peer.reachable:
                    self._queue_match(matcher.peer, matcher.make_resume_match())
                matcher.is_finished = True
            if matcher.is_finished or now_s - matcher.last_progress_time_s > IDLE_TIMEOUT_S:
                self._matchers.remove(matcher)
            busy |= matcher.is_finished or matcher.decided_count > previous_count
        return self._start_best_match(now_s) or busy

    def _advance_matcher(self, matcher: PeerSequenceMatcher, now_s: float) -> None:
        peer = matcher.peer
        for _ in range(_KEYFRAMES_PER_TURN):
            had_loop, previous_bytes = matcher.first_loop is not None, peer.fetched_bytes
            if not matcher.decide_next_keyframe(now_s):
                return
            while matcher.new_loops:
                self._on_loop(matcher.new_loops.pop())
            match = self._pending_matches.get((peer, matcher.position))
            if match and matcher.has_covered(match):
                del self._pending_matches[peer, matcher.position]
            if not matcher.first_loop and matcher.initial_match.margin_bits < inf:
                matcher.trial_bytes += peer.fetched_bytes - previous_bytes
                self._budget_bytes -= peer.fetched_bytes - previous_bytes
            elif not had_loop:
                self._budget_bytes += matcher.trial_bytes
                self._queue_match(peer, matcher.make_look_back_match())

    def _start_best_match(self, now_s: float) -> bool:
        if len(self._matchers) >= MAX_ACTIVE_MATCHERS:
            return False
        # Repeated false hash matches make the budget negative, which raises the minimum margin.
        budget_trials = self._budget_bytes / TRIAL_COST_BYTES
        min_margin_bits = (
            MIN_MARGIN_BITS
            if budget_trials >= 1
            else np.interp(budget_trials, [-3, 0], [HIGH_MARGIN_BITS, MEDIUM_MARGIN_BITS])
        )
        eligible = [
            (peer, match)
            for (peer, _), match in self._pending_matches.items()
            if match.margin_bits >= min_margin_bits
            and peer.reachable
            and not any(
                matcher.peer is peer and matcher.can_reach(match) for matcher in self._matchers
            )
        ]
        if not eligible:
            return False
        # Among high margins the earliest match wins, so that one matcher also covers the others.
        peer, match = min(
            eligible,
            key=lambda item: (-min(item[1].margin_bits, HIGH_MARGIN_BITS), item[1].local[1]),
        )
        del self._pending_matches[peer, match.local]
        settings = self._settings.model_copy(update={"cooldown": 0})
        self._matchers.append(
            PeerSequenceMatcher(match, peer, self._history, settings, self._preset, now_s)
        )
        return True

    def _queue_match(self, peer: Peer, match: HashMatch | None) -> None:
        if match is None:
            return
        existing = self._pending_matches.get((peer, match.local))
        if existing is None or match.margin_bits > existing.margin_bits:
            self._pending_matches[peer, match.local] = match
        if len(self._pending_matches) > MAX_PENDING_MATCHES:
            ranked = sorted(self._pending_matches.items(), key=lambda item: -item[1].margin_bits)
            self._pending_matches = dict(ranked[: MAX_PENDING_MATCHES // 2])
