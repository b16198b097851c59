"""The parts of a live detector that do not use ROS: frame queue, worker, statistics and health."""
