"""The real sequences with true poses, as the benchmarks of poses and of `correct` read them."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from denseloop_ros.io.source import open_source
from denseloop_ros.pose_graph.files import write_tum
from tools.scenarios.accuracy import simulate_odometry


def open_sequence(directory: Path):
    """Return the frames in `directory`, and their true poses as an N×4×4 array."""
    truth_path = directory / (
        "poses.txt" if (directory / "poses.txt").exists() else "groundtruth.txt"
    )
    calibrations = list(directory.glob("camera.yaml"))
    frames = list(
        open_source(directory, odometry=str(truth_path), calibrations=calibrations).frames()
    )
    return frames, np.array([frame.odometry for frame in frames])


def write_drifting_odometry(path: Path, frames, true_poses, drift: float, seed: int) -> Path:
    stamps = [frame.stamp_ns for frame in frames]
    write_tum(path, zip(stamps, simulate_odometry(true_poses, drift, seed), strict=True))
    return path
