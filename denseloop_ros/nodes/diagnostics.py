"""Publishes a node's health on /diagnostics."""

from collections.abc import Mapping

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from denseloop_ros.runtime.status import Status


class DiagnosticsPublisher:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)

    def publish_statuses(self, statuses: Mapping[str, Status]) -> None:
        """Publish each status as "<node>: <key>", or under the node's name if its key is empty."""
        message, node_name = DiagnosticArray(), self._node.get_fully_qualified_name()
        message.header.stamp = self._node.get_clock().now().to_msg()
        message.status = [
            DiagnosticStatus(
                level=bytes([status.level]),
                name=f"{node_name[1:]}: {component}" if component else node_name,
                message=status.message,
                hardware_id=status.hardware_id,
                values=[KeyValue(key=key, value=str(v)) for key, v in status.values.items()],
            )
            for component, status in statuses.items()
        ]
        self._publisher.publish(message)
