"""The pose graph's node."""
