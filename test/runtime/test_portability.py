"""Removes what macOS and Windows lack. Nothing has been run on those systems."""

import os
import sys

import pytest

from denseloop_ros import DenseLoopError, LoopDetector
from denseloop_ros.io.source import open_source
from denseloop_ros.sim import Drive
from denseloop_ros.store import KeyframeStore


def test_detector_runs_without_sched_getaffinity(dataset_directory, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert (
        open_source(dataset_directory / "office_loop/frames", threads=0).threads == os.cpu_count()
    )
    assert LoopDetector().process(Drive()[0]).stored


def test_map_rejects_second_writer_on_macos(tmp_path, monkeypatch):
    import filelock  # noqa: F401  It reads sys.platform on import.

    monkeypatch.setattr(sys, "platform", "darwin")
    with KeyframeStore({}, tmp_path / "a.map"), pytest.raises(DenseLoopError, match="one writer"):
        KeyframeStore({}, tmp_path / "a.map")
    KeyframeStore({}, tmp_path / "a.map").close()
