"""Extends one hash match along both robots' tracks, for as long as the tracks overlap."""

from contextlib import suppress
from math import inf

import numpy as np

from denseloop_ros.decider import LoopDecider
from denseloop_ros.fleet.hash_matches import HashMatch
from denseloop_ros.fleet.history import KeyframeHistory, TrackPosition
from denseloop_ros.fleet.peer import KeyframeCulledError, Peer
from denseloop_ros.fleet.peer_database import PeerKeyframeDatabase
from denseloop_ros.fleet.spans import SearchSpans
from denseloop_ros.presets import Preset
from denseloop_ros.result import Result
from denseloop_ros.settings import Settings

MAX_GAP_STEPS = 100.0  # The longest segment without stored keyframes that a search crosses.
PEER_MOTION_TIMEOUT_S = 5.0  # A peer with a keyframe this recent is moving, and is waited for.
# Where two tracks diverge, the peer's map may lack the true match that would outscore a distractor.
# So a loop is tracked at the robot's own threshold, but reported only at this multiple of the
# threshold's evidence.
REPORT_EVIDENCE_FACTOR = 1.2


class PeerSequenceMatcher:
    """Replays the local keyframes, in order, through its own decider against the peer's.

    It starts with a trial against the few keyframes around `initial_match`, which is cheap but
    sees no distractors from the rest of the map. So a loop in the trial is not reported: it
    restarts the replay against the peer's whole map, to be decided as the robot's own loops are.
    """

    def __init__(
        self,
        initial_match: HashMatch,
        peer: Peer,
        history: KeyframeHistory,
        settings: Settings,
        preset: Preset,
        now_s: float,
    ) -> None:
        self.peer = peer
        self.initial_match = initial_match
        self.track, travel = initial_match.local
        self.first_loop: HashMatch | None = None
        self.new_loops: list[Result] = []  # The caller removes them.
        self.decided_count = 0
        self.trial_bytes = 0  # Fetched before the first loop.
        self.is_finished = False
        self.last_progress_time_s = now_s
        self._history = history
        self._settings, self._preset = settings, preset
        self._spans = SearchSpans.from_tuning(preset.tuning)
        self._start_travel = travel - self._spans.warm_up_steps - initial_match.look_back_steps
        self._decided_travel: float = self._start_travel
        self._last_loop_travel = travel
        self._end_travel = travel + self._spans.overlap_steps
        self._database = PeerKeyframeDatabase(
            peer,
            initial_match.remote,
            self._spans.radius_steps,
            is_windowed=initial_match.margin_bits < inf,
        )
        self._restart_replay()

    @property
    def position(self) -> TrackPosition:
        """The position of the local keyframe that was last decided."""
        return self.track, self._decided_travel

    def can_reach(self, match: HashMatch) -> bool:
        """Return whether `match` lies ahead of this matcher, on the same pair of tracks."""
        track, travel = match.local
        same_tracks = (track, match.remote[0]) == (self.track, self._database.center[0])
        return same_tracks and travel > self._decided_travel and not match.look_back_steps

    def has_covered(self, match: HashMatch) -> bool:
        """Return whether the last decision makes `match`, of the same keyframe, redundant."""
        return not match.look_back_steps and (
            self.position in self.peer.loop_positions or self._database.is_in_window(match.remote)
        )

    def make_resume_match(self) -> HashMatch:
        """Return the match from which to start again if this matcher is interrupted."""
        if self.first_loop is None:
            return self.initial_match
        return HashMatch((self.track, self._last_loop_travel), self._database.center, inf)

    def make_look_back_match(self) -> HashMatch | None:
        """Return a match that searches before this matcher's start, if the overlap may too."""
        if self.first_loop is None:
            return None
        spans, travel = self._spans, self.first_loop.local[1]
        preceding = self._history.find_positions(
            self.track, travel - spans.extension_steps, np.nextafter(travel, -inf)
        )
        if (
            not preceding
            or preceding[-1] in self.peer.loop_positions
            or travel > self._start_travel + spans.warm_up_steps + spans.overlap_steps
        ):
            return None
        return HashMatch(self.first_loop.local, self.first_loop.remote, inf, spans.extension_steps)

    def decide_next_keyframe(self, now_s: float) -> bool:
        """Decide the next local keyframe. Return False at the end, or if it must wait."""
        remaining = self._history.find_positions(
            self.track, np.nextafter(self._decided_travel, inf), self._end_travel + MAX_GAP_STEPS
        )
        if not remaining or self._should_wait_for_peer(now_s):
            return False
        _, travel = position = remaining[0]
        if travel > self._end_travel or (
            travel > self.initial_match.local[1] and position in self.peer.loop_positions
        ):
            self.is_finished = True
            return False
        steps_from_last_loop = abs(travel - self._last_loop_travel)
        self._database.radius_steps = self._spans.radius_steps + steps_from_last_loop
        self._decided_travel, self.last_progress_time_s = travel, now_s
        self.decided_count += 1
        if keyframe := self._history.load_keyframe(position):
            with suppress(KeyframeCulledError):
                self._handle_result(position, self._decider.decide_keyframe(keyframe))
        return True

    def _handle_result(self, position: TrackPosition, result: Result) -> None:
        if not (result.loop and result.matched):
            return
        _, travel = position
        if self._database.is_windowed:
            self._database.is_windowed = False
            self._end_travel = max(self._end_travel, travel + self._spans.overlap_steps)
            self._restart_replay()
            return
        self._database.center = result.matched.origin.track, result.matched.travel
        self._last_loop_travel = travel
        self._end_travel = max(self._end_travel, travel + self._spans.extension_steps)
        self.first_loop = self.first_loop or HashMatch(position, self._database.center, inf)
        if position not in self.peer.loop_positions:
            self.peer.loop_positions.add(position)
            score, threshold = result.loop.score, self._settings.threshold
            if score * (1 - threshold) >= REPORT_EVIDENCE_FACTOR * threshold * (1 - score):
                self.new_loops.append(result)

    def _should_wait_for_peer(self, now_s: float) -> bool:
        """A match must outscore its distractors, so a moving peer must first map some beyond it."""
        track, travel = self._database.center
        is_moving = now_s - self.peer.last_keyframe_time_s.get(track, -inf) < PEER_MOTION_TIMEOUT_S
        return is_moving and not self.peer.index.find_keys_in_range(
            track, travel + 2 * self._spans.radius_steps, travel + MAX_GAP_STEPS
        )

    def _restart_replay(self) -> None:
        self._decided_travel = self._start_travel
        self._decider: LoopDecider = LoopDecider(self._database, self._settings, self._preset)
        for position in self._history.find_positions(
            self.track, self._start_travel - self._spans.context_steps, self._start_travel
        ):
            if keyframe := self._history.load_keyframe(position):
                self._decider.recognizer.add_context_keyframe(keyframe)
