"""Each node's settings model, by executable name."""

from pydantic import BaseModel

from denseloop_ros.pose_graph.settings import GraphSettings
from denseloop_ros.rtabmap.settings import BridgeSettings
from denseloop_ros.runtime.settings import NodeSettings

SETTINGS: dict[str, type[BaseModel]] = {
    "denseloop_node": NodeSettings,
    "pose_graph_node": GraphSettings,
    "rtabmap_bridge": BridgeSettings,
}
