"""The keyframe store, and the map file that persists it."""

from denseloop_ros.store.store import KeyframeStore

__all__ = ["KeyframeStore"]
