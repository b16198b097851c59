"""A generated drive with known truth, for the demo and the tests."""

from denseloop_ros.sim.drive import Drive

__all__ = ["Drive"]
