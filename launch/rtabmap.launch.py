"""Starts the bridge beside an RTAB-Map that you start as you always do, before or after."""

from denseloop_ros.nodes.launching import make_node_description


def generate_launch_description():
    return make_node_description("rtabmap_bridge", "rtabmap_bridge")
