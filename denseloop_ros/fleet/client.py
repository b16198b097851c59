"""One robot's fleet client: receives hashes, fetches a few keyframes, reports inter-robot loops."""

import logging
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from functools import partial

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.fleet.history import MAX_RECENT_KEYFRAMES, KeyframeHistory
from denseloop_ros.fleet.messages import (
    ROBOT_NAME_PATTERN,
    FleetHashes,
    InvalidMessageError,
    PeerTransport,
    PeerUnreachableError,
    validate_hashes,
)
from denseloop_ros.fleet.peer import KeyframeCache, Peer
from denseloop_ros.fleet.provider import KeyframeProvider
from denseloop_ros.fleet.scheduler import MatchScheduler
from denseloop_ros.fleet.settings import FleetSettings
from denseloop_ros.presets import Preset
from denseloop_ros.result import Result
from denseloop_ros.settings import Settings
from denseloop_ros.store import KeyframeStore

MAX_PEERS = 256
PEER_TIMEOUT_S = 10.0  # A peer that sends no message for this long counts as unreachable.

logger = logging.getLogger(__name__)


class FleetClient:
    """Finds the loops between this robot and its peers, and passes each to `on_loop`.

    Any thread may call `add_result`, `receive_hashes` and the methods of `provider`. Only one
    thread may call `run_step`.
    """

    def __init__(
        self,
        store: KeyframeStore,
        settings: Settings,
        preset: Preset,
        fleet_settings: FleetSettings,
        transport: PeerTransport,
        on_loop: Callable[[Result], None],
    ) -> None:
        if not ROBOT_NAME_PATTERN.fullmatch(settings.robot):
            raise DenseLoopError(
                f"setting 'fleet' needs setting 'robot': it is {settings.robot!r}, expected a "
                "unique name of letters, digits and '_' that starts with a letter"
            )
        self.provider = KeyframeProvider(store, settings.robot, fleet_settings.share_thumbnails)
        self.peers: dict[str, Peer] = {}
        self.rejection_counts: Counter[str] = Counter()  # By `InvalidMessageError.cause`.
        self.last_rejection = ""
        self.loop_count = 0
        self._transport = transport
        self._max_peer_keyframes = fleet_settings.peer_keyframes
        self._on_loop = on_loop
        self._cell_shape = store.cell_shape
        self._pending_results: deque[Result] = deque(maxlen=MAX_RECENT_KEYFRAMES)
        self._pending_messages: deque[FleetHashes] = deque(maxlen=4 * MAX_PEERS)
        self._keyframe_cache: KeyframeCache = OrderedDict()
        self._history = KeyframeHistory(store, settings.robot)
        self._scheduler = MatchScheduler(
            self._history, settings, preset, self._try_exchange, self._report_loop
        )

    def add_result(self, result: Result) -> None:
        """Queue one of the local detector's results for `run_step`."""
        if result.keyframe:
            self._pending_results.append(result)

    def receive_hashes(self, message: FleetHashes) -> None:
        """Queue a broadcast for `run_step`, unless this robot sent it."""
        if (message.robot, message.run) != (self.provider.robot, self.provider.run):
            self._pending_messages.append(message)

    def run_step(self, now_s: float | None = None) -> bool:
        """Do a bounded amount of the pending work, and return whether there was any.

        `now_s` is the time of a monotonic clock, by default `time.monotonic()`.
        """
        now_s = time.monotonic() if now_s is None else now_s
        busy = bool(self._pending_results or self._pending_messages)
        for _ in range(len(self._pending_results)):
            self._process_result(self._pending_results.popleft())
        for _ in range(len(self._pending_messages)):
            try:
                self._process_hashes(self._pending_messages.popleft(), now_s)
            except InvalidMessageError as error:
                self._record_rejection(error)
        for peer in list(self.peers.values()):
            peer.reachable &= now_s - peer.last_message_time_s < PEER_TIMEOUT_S
            if peer.reachable and peer.received_end_key < peer.announced_end_key:
                request = partial(self._request_missing_hashes, peer, now_s)
                peer.reachable = self._try_exchange(peer, request)
                busy = True
        return self._scheduler.run_step(now_s) or busy

    def _process_result(self, result: Result) -> None:
        assert result.keyframe
        if self._history.is_stale:
            self._history.rebuild_index()
            for peer in self.peers.values():
                peer.loop_positions = {
                    (track, travel)
                    for track, travel in peer.loop_positions
                    if self._history.find_positions(track, travel, travel)
                }
        position = self._history.add_keyframe(result.keyframe)
        # With a peer's map loaded, the detector finds some loops with that peer by itself.
        for loop, query, _ in result.confirmed:
            if matched_peer := self.peers.get(loop.match.track.robot):
                matched_peer.loop_positions.add((query.origin.track, query.travel))
        self._scheduler.search_remote_hashes(
            position, [peer for peer in self.peers.values() if position not in peer.loop_positions]
        )

    def _process_hashes(self, message: FleetHashes, now_s: float) -> None:
        validate_hashes(message, self.provider.model_digest)
        robot, peer = message.robot, self.peers.get(message.robot)
        previous_runs = []
        if robot == self.provider.robot:
            raise InvalidMessageError("same_name", f"another robot is also named {robot}")
        if peer is None and len(self.peers) >= MAX_PEERS:
            peer = min(self.peers.values(), key=lambda other: other.last_message_time_s)
            if now_s - peer.last_message_time_s < PEER_TIMEOUT_S:
                raise InvalidMessageError(
                    "too_many_peers", f"{robot} exceeds the limit of {MAX_PEERS} peers"
                )
        if peer and (peer.robot, peer.run) != (robot, message.run):
            if peer.robot == robot and message.run in peer.previous_runs:
                # A restarted robot never reuses a run id, so this one is from a second robot.
                raise InvalidMessageError("same_name", f"two robots are named {robot}")
            previous_runs = [*peer.previous_runs[-8:], peer.run]
            self._scheduler.remove_peer(self.peers.pop(peer.robot))
            peer = None
        if peer is None:
            peer = self.peers[robot] = Peer(
                robot,
                message.run,
                self._transport,
                self._keyframe_cache,
                self._max_peer_keyframes,
                self._cell_shape,
            )
            peer.previous_runs = previous_runs
            logger.info("Sharing with %s.", robot)
        self._scheduler.search_local_hashes(peer, peer.add_hashes(message, now_s))

    def _request_missing_hashes(self, peer: Peer, now_s: float) -> None:
        message = self._transport.get_hashes(peer.robot, peer.received_end_key)
        validate_hashes(message, self.provider.model_digest)
        if (message.robot, message.run) != (peer.robot, peer.run):
            raise PeerUnreachableError
        if not message.start <= peer.received_end_key < message.end:
            raise InvalidMessageError(
                "malformed",
                f"{peer.robot} sent the key range [{message.start}, {message.end}), expected one "
                f"that contains {peer.received_end_key}",
            )
        self._process_hashes(message, now_s)

    def _try_exchange(self, peer: Peer, exchange: Callable[[], object]) -> bool:
        """Call `exchange`, and return whether it succeeded. An error of `peer` aborts only it."""
        try:
            exchange()
            return True
        except PeerUnreachableError:
            peer.reachable = False
        except InvalidMessageError as error:
            self._record_rejection(error)
        return False

    def _record_rejection(self, error: InvalidMessageError) -> None:
        if not self.rejection_counts[error.cause]:
            logger.warning("Rejected a peer's message: %s.", error)
        self.rejection_counts[error.cause] += 1
        self.last_rejection = str(error)

    def _report_loop(self, result: Result) -> None:
        self.loop_count += len(result.loops)
        self._on_loop(result)
