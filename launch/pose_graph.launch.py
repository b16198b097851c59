"""Starts the pose graph, which corrects the odometry with a detector's loops."""

from denseloop_ros.nodes.launching import make_node_description


def generate_launch_description():
    return make_node_description("pose_graph_node", "pose_graph")
