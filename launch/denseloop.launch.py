"""Starts the detector."""

from denseloop_ros.nodes.launching import make_node_description


def generate_launch_description():
    return make_node_description("denseloop_node", "denseloop")
