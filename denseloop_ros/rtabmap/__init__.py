"""The bridge to RTAB-Map. Messages are read by their fields, so that it runs without ROS."""
