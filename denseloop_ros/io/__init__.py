"""Reads image directories, videos, bags and ROS messages as frames. No module imports ROS."""
