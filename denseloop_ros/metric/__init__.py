"""Metric relative poses for loops, from depth, stereo, or a monocular camera with odometry."""
