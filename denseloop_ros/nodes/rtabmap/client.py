"""RTAB-Map's topics and services, with the types of `rtabmap_msgs`."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from rcl_interfaces.srv import GetParameters
from rclpy.node import Node
from rtabmap_msgs.msg import Info, MapData
from rtabmap_msgs.srv import AddLink, GetMap, GetNodeData

from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.metric.rigid import compute_quaternion
from denseloop_ros.rtabmap.graph import USER_CLOSURE, Link

logger = logging.getLogger(__name__)

SERVICE_TIMEOUT_S = 60.0  # RTAB-Map responds between updates, and `add_link` optimizes its graph.
DISCOVERY_TIMEOUT_S = 2.0
MAX_UNPAIRED_MESSAGES = 10


class RtabmapClient:
    """A client of the RTAB-Map node `name`. Calls block, so keep them off the executor's thread."""

    def __init__(self, node: Node, name: str, on_update: Callable[[Info, MapData], None]) -> None:
        self.closing = threading.Event()
        self._on_update = on_update
        self._unpaired: dict[int, dict[type, Any]] = {}
        namespace = name.rpartition("/")[0]
        node.create_subscription(Info, f"{namespace}/info", self._pair_message, 5)
        node.create_subscription(MapData, f"{namespace}/mapData", self._pair_message, 2)
        self._get_node_data = node.create_client(GetNodeData, f"{name}/get_node_data")
        self._get_map_data = node.create_client(GetMap, f"{name}/get_map_data")
        self._get_parameters = node.create_client(GetParameters, f"{name}/get_parameters")
        self._add_link = node.create_client(AddLink, f"{name}/add_link")

    @property
    def connected(self) -> bool:
        return bool(self._add_link.service_is_ready())

    def get_node_data(self, ids: list[int], images: bool) -> list[Any]:
        return list(
            self._call_service(
                self._get_node_data, GetNodeData.Request(ids=ids, images=images)
            ).data
        )

    def get_map_data(self, global_map: bool) -> MapData:
        request = GetMap.Request(global_map=global_map, optimized=False, graph_only=True)
        return self._call_service(self._get_map_data, request).data

    def get_parameters(self, names: list[str]) -> dict[str, str]:
        client = self._get_parameters
        if not client.wait_for_service(DISCOVERY_TIMEOUT_S) and self.connected:
            logger.warning("%s is not available; assuming RTAB-Map's defaults", client.srv_name)
            return {}
        values = self._call_service(client, GetParameters.Request(names=names)).values
        # The list is empty if any name is undeclared.
        pairs = zip(names, values, strict=False)
        return {name: value.string_value for name, value in pairs if value.string_value}

    def add_link(self, link: Link) -> None:
        request = AddLink.Request()
        message = request.link
        (message.from_id, message.to_id), message.type = link.pair, USER_CLOSURE
        translation, rotation = message.transform.translation, message.transform.rotation
        translation.x, translation.y, translation.z = link.transform[:3, 3].tolist()
        rotation.x, rotation.y, rotation.z, rotation.w = compute_quaternion(link.transform).tolist()
        message.information = link.information.ravel().tolist()
        started_at = time.monotonic()
        self._call_service(self._add_link, request)
        # Idle for as long as the call took, so that links do not starve RTAB-Map's mapping.
        self.closing.wait(time.monotonic() - started_at)

    def _pair_message(self, message: Info | MapData) -> None:
        """Pair the `Info` and `MapData` of one update by stamp. They arrive in either order."""
        stamp_ns = get_stamp_ns(message)
        messages = self._unpaired.setdefault(stamp_ns, {})
        messages[type(message)] = message
        if len(messages) == 2:
            del self._unpaired[stamp_ns]
            self._on_update(messages[Info], messages[MapData])
        elif len(self._unpaired) > MAX_UNPAIRED_MESSAGES:
            del self._unpaired[next(iter(self._unpaired))]

    def _call_service(self, client: Any, request: Any) -> Any:
        response_received = threading.Event()
        deadline = time.monotonic() + SERVICE_TIMEOUT_S
        future = client.call_async(request)
        future.add_done_callback(lambda _: response_received.set())
        while not response_received.wait(0.2):
            if (
                self.closing.is_set()
                or not client.service_is_ready()
                or time.monotonic() > deadline
            ):
                client.remove_pending_request(future)
                raise TimeoutError(f"{client.srv_name} does not answer")
        return future.result()
