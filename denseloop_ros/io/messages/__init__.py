"""Converts ROS messages to stamps, calibrations, poses and synchronized frames."""
