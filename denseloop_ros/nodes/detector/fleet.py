"""Connects the detector node to a fleet of robots."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy

from denseloop_ros import msg
from denseloop_ros.detector import LoopDetector
from denseloop_ros.fleet.client import FleetClient
from denseloop_ros.fleet.messages import FleetHashes
from denseloop_ros.fleet.settings import FleetSettings
from denseloop_ros.nodes.detector.fleet_transport import (
    RESPONSE_TIMEOUT_S,
    RosPeerTransport,
    make_fleet_message,
    parse_fleet_message,
)
from denseloop_ros.nodes.subscription import resolve_topic
from denseloop_ros.result import Result
from denseloop_ros.runtime.status import Level, Status
from denseloop_ros.srv import GetHashes, GetKeyframes

logger = logging.getLogger(__name__)

BROADCAST_PERIOD_S = 1.0
HEARTBEAT_PERIOD_S = 3.0  # Broadcast period while there are no new hashes.
# Best effort, so that a poor connection blocks no robot. A lost broadcast leaves a gap in the keys,
# which the receiver then requests.
BROADCAST_QOS = QoSProfile(depth=256, reliability=ReliabilityPolicy.BEST_EFFORT)


class FleetInterface:
    def __init__(
        self,
        node: Node,
        detector: LoopDetector,
        fleet_settings: FleetSettings,
        on_loop: Callable[[Result], None],
    ) -> None:
        namespace = resolve_topic(node, "fleet", fleet_settings.fleet)
        self._transport = RosPeerTransport(node, namespace)
        self._client = FleetClient(
            detector.store,
            detector.settings,
            detector.preset,
            fleet_settings,
            self._transport,
            on_loop,
        )
        self._last_broadcast_at = 0.0
        self._refused_counts = deque([0], maxlen=6)  # The total at each recent status report.
        self._work_available, self._closing = threading.Event(), False
        self._failure = ""

        robot_namespace = f"{namespace}/{detector.settings.robot}"
        node.create_service(GetHashes, f"{robot_namespace}/get_hashes", self._on_get_hashes)
        node.create_service(
            GetKeyframes, f"{robot_namespace}/get_keyframes", self._on_get_keyframes
        )
        self._hash_publisher = node.create_publisher(
            msg.FleetHashes, f"{namespace}/hashes", BROADCAST_QOS
        )
        node.create_subscription(
            msg.FleetHashes, f"{namespace}/hashes", self._on_hashes, BROADCAST_QOS
        )
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        node.create_timer(BROADCAST_PERIOD_S, self._broadcast_hashes, clock=steady_clock)
        self._thread = threading.Thread(target=self._run_client, name="fleet", daemon=True)
        self._thread.start()

    def add_result(self, result: Result) -> None:
        self._client.add_result(result)
        self._work_available.set()

    def get_status(self) -> Status:
        client = self._client
        peers, refused = list(client.peers.values()), dict(client.rejection_counts)
        self._refused_counts.append(sum(refused.values()))
        values = {
            "peers": len(peers),
            "out_of_range": " ".join(peer.robot for peer in peers if not peer.reachable),
            "peer_keyframes": sum(len(peer.index) for peer in peers),
            "loops": client.loop_count,
            "sent_bytes": self._transport.sent_bytes,
            "refused": self._refused_counts[-1],
            **{f"refused_{cause}": count for cause, count in refused.items()},
        }
        level, message = Level.OK, "Sharing"
        if self._failure:
            level, message = Level.ERROR, f"Sharing fails: {self._failure}"
        elif self._refused_counts[-1] > self._refused_counts[0]:
            level, message = Level.WARN, f"Refused: {client.last_rejection}"
        return Status(level, message, values)

    def close(self) -> None:
        self._closing = True
        self._transport.close()
        self._work_available.set()
        self._thread.join(RESPONSE_TIMEOUT_S)

    def _run_client(self) -> None:
        while self._work_available.wait() and not self._closing:
            self._work_available.clear()
            try:
                while not self._closing and self._client.run_step():
                    pass
                self._failure = ""
            # Local detection must continue, and the next step may succeed.
            except Exception as error:
                if not self._failure:
                    logger.exception("Sharing failed")
                self._failure = repr(error)

    def _broadcast_hashes(self) -> None:
        new_hashes, now = self._client.provider.take_new_hashes(), time.monotonic()
        if (
            new_hashes.end > new_hashes.start
            or now - self._last_broadcast_at > HEARTBEAT_PERIOD_S - BROADCAST_PERIOD_S / 2
        ):
            self._last_broadcast_at = now
            self._hash_publisher.publish(
                self._transport.count_sent_bytes(make_fleet_message(new_hashes))
            )
        self._work_available.set()

    def _on_hashes(self, message: Any) -> None:
        self._client.receive_hashes(parse_fleet_message(FleetHashes, message))
        self._work_available.set()

    def _on_get_hashes(self, request: Any, response: Any) -> Any:
        response.hashes = make_fleet_message(self._client.provider.get_hashes(request.start))
        return self._transport.count_sent_bytes(response)

    def _on_get_keyframes(self, request: Any, response: Any) -> Any:
        response.keyframes = list(
            map(make_fleet_message, self._client.provider.get_keyframes(request.run, request.keys))
        )
        return self._transport.count_sent_bytes(response)
