"""Occupancy grids and point clouds, from the depth that a map's keyframes hold."""
