"""One HTML file that shows a run, and opens offline."""

from denseloop_ros.evaluate.report.collector import Report

__all__ = ["Report"]
