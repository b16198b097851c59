"""Starts the detector and the pose graph, to make a map (`save_map`) or localise in one (`map`)."""

from denseloop_ros.nodes.launching import make_launch_description


def generate_launch_description():
    nodes = {"denseloop_node": "denseloop", "pose_graph_node": "pose_graph"}
    return make_launch_description(nodes, defaults={"odometry": "odom"})
