"""Keyframe selection, with the per-camera static mask and frame drop detection."""
