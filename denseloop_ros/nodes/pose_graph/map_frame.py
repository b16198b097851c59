"""Whether the graph's frame, which starts at this run's odometry origin, is the map's frame."""

from rclpy.node import Node

from denseloop_ros.msg import MapInUse
from denseloop_ros.nodes.subscription import make_latched_qos


class MapFrame:
    def __init__(self, node: Node, loops_topic: str) -> None:
        self._map: MapInUse | None = None
        node.create_subscription(
            MapInUse, f"{loops_topic}/map", self._on_message, make_latched_qos()
        )

    @property
    def is_owned_by_detector(self) -> bool:
        return bool(self._map and self._map.localises)

    def describe_conflict(self, has_loops: bool) -> str:
        """Return why the graph's frame cannot be called the map's, or ""."""
        if self._map is None:  # A detector of another kind shows it by a loop within this run.
            return "" if has_loops else "no detector has said yet whether it uses a saved map"
        if self._map.localises or self._map.has_earlier_runs:
            return f"where this run lies in the saved map {self._map.path} is not known"
        return ""

    def _on_message(self, message: MapInUse) -> None:
        self._map = message
