"""Publishes the occupancy grid of the map that the node localizes in, as `map_server` would."""

import array
import logging
import threading

from nav_msgs.msg import OccupancyGrid
from rclpy.node import Node

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.mapping.grid import build_occupancy_grid
from denseloop_ros.mapping.scans import NoDepthError
from denseloop_ros.nodes.subscription import make_latched_qos
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store import KeyframeStore

logger = logging.getLogger(__name__)


class GridPublisher:
    """A thread builds the grid from its own reader of the map file, while detection goes on."""

    def __init__(self, node: Node, store: KeyframeStore, map_frame: str) -> None:
        self._node, self._map_frame = node, map_frame
        self._store = KeyframeStore(
            store.fingerprint, store.path, writable=False, cell_shape=store.cell_shape
        )
        self._message: OccupancyGrid | None = None
        self._is_closing = False
        self._thread = threading.Thread(target=self._build_message, name="grid", daemon=True)
        self._thread.start()

    def publish_when_ready(self) -> None:
        """Call it periodically. The grid is published once, and latched."""
        if (message := self._message) is None:
            return
        self._message, topic = None, self._node.resolve_topic_name("map")
        if self._node.count_publishers(topic):
            logger.info(
                "The map's grid is not published, because another node publishes %s.", topic
            )
            return
        message.header.stamp = message.info.map_load_time = self._node.get_clock().now().to_msg()
        self._node.create_publisher(OccupancyGrid, topic, make_latched_qos()).publish(message)
        size = message.info.width, message.info.height
        logger.info("Published a grid of %d×%d cells on %s.", *size, topic)

    def close(self) -> None:
        self._is_closing = True
        self._store.close()  # The thread's next read then fails.
        self._thread.join()

    def _build_message(self) -> None:
        try:
            with self._store as store:
                grid = build_occupancy_grid(store, PoseGraph(store.take_graph()))
        except Exception as error:  # Localization does not depend on the grid.
            if not self._is_closing:
                level = logging.INFO if isinstance(error, NoDepthError) else logging.WARNING
                is_unexpected = not isinstance(error, DenseLoopError)
                logger.log(level, "No grid is published: %s.", error, exc_info=is_unexpected)
            return
        for warning in grid.warnings:
            logger.warning("%s.", warning)
        message = OccupancyGrid(data=array.array("b", grid.cells.tobytes()))
        message.header.frame_id, info = self._map_frame, message.info
        info.resolution, (info.height, info.width) = grid.resolution_m, grid.cells.shape
        info.origin.position.x, info.origin.position.y = grid.origin_m
        self._message = message
