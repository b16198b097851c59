"""Publishes loops and their retractions, and serves the loops so far."""

import threading
from dataclasses import replace
from itertools import count, islice
from typing import Any

from rclpy.duration import Duration
from rclpy.node import Node

from denseloop_ros.frame import Origin
from denseloop_ros.msg import LoopClosure
from denseloop_ros.nodes.convert import make_loop_message
from denseloop_ros.result import Loop
from denseloop_ros.srv import GetLoops

MAX_KEPT_LOOPS = 20_000  # About 30 MB.
LOOPS_PER_RESPONSE = 200  # A larger response would stall the executor.


class LoopPublisher:
    """Any thread may publish."""

    def __init__(self, node: Node) -> None:
        self.retracted_count = 0
        self._loop_publisher = node.create_publisher(LoopClosure, "loop_closures", 100)
        self.topic: str = self._loop_publisher.topic_name
        self._retraction_publisher = node.create_publisher(
            LoopClosure, f"{self.topic}/retracted", 1000
        )
        node.create_service(GetLoops, f"{self.topic}/get_loops", self._on_get_loops)
        # By query and match: each loop with its number in the order of publication.
        self._kept_loops: dict[tuple[Origin, Origin], tuple[int, Loop]] = {}
        self._loop_numbers = count()
        self._lock = threading.Lock()

    def publish_loop(self, loop: Loop) -> None:
        with self._lock:
            kept, light = self._kept_loops, replace(loop, points=loop.points[:0].copy())
            kept.pop((loop.query, loop.match), None)
            kept[loop.query, loop.match] = next(self._loop_numbers), light
            if len(kept) > MAX_KEPT_LOOPS:
                del kept[next(iter(kept))]
        self._loop_publisher.publish(make_loop_message(loop))

    def publish_retraction(self, loop: Loop) -> None:
        with self._lock:
            self._kept_loops.pop((loop.query, loop.match), None)
            self.retracted_count += 1
        self._retraction_publisher.publish(make_loop_message(loop))

    def wait_for_delivery(self) -> None:
        for publisher in self._loop_publisher, self._retraction_publisher:
            publisher.wait_for_all_acked(Duration(seconds=1))

    def _on_get_loops(self, request: Any, response: Any) -> Any:
        with self._lock:
            remaining = (each for each in self._kept_loops.values() if each[0] >= request.start)
            page = list(islice(remaining, LOOPS_PER_RESPONSE))
        response.loops = [make_loop_message(loop) for _, loop in page]
        response.next_start = page[-1][0] + 1 if page else request.start
        return response
