"""Times the pose graph on two laps of a circle, with a loop at each keyframe of the second.

    python bench/graph.py [KEYFRAME_COUNT ...]

The unit is one batch solve of the same graph by GTSAM, from the odometry's poses.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import gtsam
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from denseloop_ros.metric.rigid import T_BODY_OPTICAL, make_transform
from denseloop_ros.pose_graph.files import write_g2o
from tools.scenarios.graph_feed import GraphFeed

MAX_BATCH_KEYFRAMES = 20_000


def run_laps(keyframe_count):
    """Return the feed, the odometry's poses, and the CPU seconds of each keyframe."""
    rng, lap = np.random.default_rng(0), keyframe_count // 2
    step = make_transform((1, 0, 0), (0, 0, 2 * np.pi / lap))
    feed, poses, durations_s = GraphFeed(T_BODY_OPTICAL), [np.eye(4)], []
    for index in range(keyframe_count):
        matches = [(index - lap, feed.measure_pose(np.eye(4), np.eye(4)))] if index >= lap else []
        start_s = time.process_time()
        feed.add_keyframe(poses[-1], None, matches)
        durations_s.append(time.process_time() - start_s)
        error = make_transform((*rng.normal(0, 0.01, 2), 0), (0, 0, rng.normal(0, 0.002)))
        poses.append(poses[-1] @ step @ error)
    start_s = time.process_time()
    feed.optimize_poses()
    return feed, poses, [*durations_s, time.process_time() - start_s]


def time_batch_solve(feed, poses):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "graph.g2o")
        write_g2o(path, path.with_suffix(".csv"), feed.estimator.graph, T_BODY_OPTICAL)
        factors, _ = gtsam.readG2o(str(path), True)
    start_s, values = time.process_time(), gtsam.Values()
    factors.addPriorPose3(0, gtsam.Pose3(), gtsam.noiseModel.Isotropic.Sigma(6, 1e-4))
    for node, pose in zip(feed.nodes, poses, strict=False):
        values.insert(node, gtsam.Pose3(pose))
    gtsam.LevenbergMarquardtOptimizer(factors, values).optimize()
    return time.process_time() - start_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", type=int, nargs="*", default=[2000, 10_000, 100_000])
    for count in parser.parse_args().counts:
        feed, poses, durations_s = run_laps(count)
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        positions = feed.optimize_poses()[:, :3, 3]
        gap_m = np.linalg.norm(positions[count // 2 :] - positions[: count // 2], axis=1).max()
        print(
            f"{count} keyframes: {sum(durations_s):.1f} CPU s; "
            f"longest call {max(durations_s):.2f} s; "
            f"{len(feed.list_accepted_loops())} loops; laps within {gap_m:.2f} m; {peak_mb:.0f} MB",
            flush=True,
        )
        if count <= MAX_BATCH_KEYFRAMES:
            batch_s = time_batch_solve(feed, poses)
            print(f"  {sum(durations_s) / batch_s:.1f} batch solves of {batch_s:.2f} s")


if __name__ == "__main__":
    main()
