"""Carries fleet messages over ROS 2: one shared topic, and two services for each robot."""

import threading
import time
from array import array
from dataclasses import fields
from typing import Any, TypeVar

from rclpy.client import Client
from rclpy.node import Node
from rclpy.serialization import serialize_message

from denseloop_ros import msg
from denseloop_ros.fleet.messages import FleetHashes, FleetKeyframe, PeerUnreachableError
from denseloop_ros.srv import GetHashes, GetKeyframes

RESPONSE_TIMEOUT_S = 5.0

Payload = TypeVar("Payload", FleetHashes, FleetKeyframe)


def make_fleet_message(payload: FleetHashes | FleetKeyframe) -> Any:
    values = {k: array("B", v) if isinstance(v, bytes) else v for k, v in vars(payload).items()}
    return getattr(msg, type(payload).__name__)(**values)


def parse_fleet_message(payload_type: type[Payload], message: Any) -> Payload:
    values: dict[str, Any] = {
        each.name: getattr(message, each.name) for each in fields(payload_type)
    }
    values.update((f.name, bytes(values[f.name])) for f in fields(payload_type) if f.type is bytes)
    return payload_type(**values)


class RosPeerTransport:
    """Calls peers' services. Calls block, so another thread must spin `node`."""

    def __init__(self, node: Node, namespace: str) -> None:
        self.sent_bytes = 0  # Serialized size, without the middleware's headers.
        self._node = node
        self._namespace = namespace
        self._clients: dict[str, Client] = {}
        self._count_lock = threading.Lock()
        self._condition = threading.Condition()
        self._closed = False

    def close(self) -> None:
        """Abort the pending call and all later ones."""
        self._closed = True
        self._notify_waiters()

    def count_sent_bytes(self, message: Any) -> Any:
        """Add the serialized size of `message` to `sent_bytes`, and return `message`."""
        with self._count_lock:
            self.sent_bytes += len(serialize_message(message))
        return message

    def get_hashes(self, robot: str, start: int) -> FleetHashes:
        response = self._call_service(GetHashes, f"{robot}/get_hashes", start=start)
        return parse_fleet_message(FleetHashes, response.hashes)

    def get_keyframes(self, robot: str, run: int, keys: list[int]) -> list[FleetKeyframe]:
        response = self._call_service(GetKeyframes, f"{robot}/get_keyframes", run=run, keys=keys)
        return [parse_fleet_message(FleetKeyframe, each) for each in response.keyframes]

    def _call_service(self, service_type: Any, service: str, **request: Any) -> Any:
        # Clients are created on demand, so robots that never match keep no connection.
        if service not in self._clients:
            self._clients[service] = self._node.create_client(
                service_type, f"{self._namespace}/{service}"
            )
        client, deadline = self._clients[service], time.monotonic() + RESPONSE_TIMEOUT_S
        while not client.service_is_ready():
            if self._closed or time.monotonic() > deadline:
                raise PeerUnreachableError
            time.sleep(0.05)
        future = client.call_async(self.count_sent_bytes(service_type.Request(**request)))
        future.add_done_callback(self._notify_waiters)
        with self._condition:
            self._condition.wait_for(lambda: future.done() or self._closed, RESPONSE_TIMEOUT_S)
        if not future.done():
            client.remove_pending_request(future)
            raise PeerUnreachableError
        return future.result()

    def _notify_waiters(self, *_: object) -> None:
        with self._condition:
            self._condition.notify_all()
