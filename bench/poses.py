"""Prints figures for docs/measurements.md: python bench/poses.py DATA [PRESET]."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from sequences import open_sequence

from denseloop_ros import LoopDetector
from denseloop_ros.metric.pose import estimate_relative_pose
from denseloop_ros.metric.rigid import compute_motion_norms, compute_relative_transform
from denseloop_ros.sim import Drive
from tools.scenarios.accuracy import compute_pose_errors, simulate_odometry

MAX_PAIRS = 400
SEEDS = 10, 11  # Of drives that nothing was tuned on.


def select_close_pairs(truth, ids):
    """Return the pairs of `ids` within 0.5 m and 30° that are at least ten frames apart."""
    motion_norms = {
        (query, match): compute_motion_norms(compute_relative_transform(truth[match], truth[query]))
        for query in ids
        for match in ids
        if query >= match + 10
    }
    pairs = [
        pair
        for pair, (translation_m, rotation_rad) in motion_norms.items()
        if translation_m < 0.5 and rotation_rad < np.radians(30)
    ]
    return [pairs[n] for n in np.random.RandomState(0).permutation(len(pairs))[:MAX_PAIRS]]


def make_distance_selector(min_distance_m, max_distance_m):
    def select_pairs(truth, ids):
        distances_m = {
            (query, match): np.linalg.norm((truth[query] - truth[match])[:3, 3])
            for query in ids
            for match in ids
        }
        return [
            (query, match)
            for (query, match), distance_m in distances_m.items()
            if query > match and min_distance_m <= distance_m <= max_distance_m
        ]

    return select_pairs


def select_lap_to_lap_pairs(truth, ids):
    lap = len(truth) // 2
    return [
        (query, match)
        for query in ids
        for match in ids
        if query > lap and -1 <= match - (query - lap) <= 2
    ]


def make_pose_estimator(frames, truth, odometry, is_monocular, preset):
    """Run the detector, and return a function that gives estimated and true relative poses.

    That function takes a pair selector, or None for the detected loops.
    """
    removed_fields = {"depth": None, "right": None} if is_monocular else {}
    frames = [
        replace(frame, odometry=pose, **removed_fields)
        for frame, pose in zip(frames, odometry, strict=True)
    ]
    with LoopDetector(threads=1, preset=preset) as detector:
        results = list(detector.run(frames))
    landmarks = {
        result.origin.id: result.keyframe.landmarks for result in results if result.keyframe
    }
    loops = [(result.loop.query_id, result.loop.match_id) for result in results if result.loop]

    def estimate_poses(select_pairs):
        pairs = select_pairs(truth, list(landmarks)) if select_pairs else loops
        return [
            (
                estimate_relative_pose(landmarks[query], landmarks[match]),
                compute_relative_transform(truth[match], truth[query]),
            )
            for query, match in pairs
        ]

    return estimate_poses


def print_errors(name, is_monocular, pairs):
    errors = compute_pose_errors(pairs)
    if not len(errors.translation_m):
        return
    print(
        f"| {name} | {'one camera' if is_monocular else 'depth or stereo'} "
        f"| {errors.pose_fraction:.0%} of {len(pairs)} "
        f"| {np.median(errors.translation_m) * 100:.1f} cm, {np.median(errors.rotation_deg):.2f}° "
        f"| {np.median(errors.relative_translation):.1%}, "
        f"{np.percentile(errors.relative_translation, 90):.1%} "
        f"| {errors.covered_fraction:.0%} | {np.percentile(errors.normalized_error, 85):.2f} "
        f"| {np.percentile(errors.normalized_error, 95):.2f} |",
        flush=True,
    )


PAIR_SELECTORS = {
    "kitchen": {"close pairs": select_close_pairs, "loops": None},
    "desk_turning": {"close pairs": select_close_pairs},
    "street_stereo": {
        "1 to 6 m apart": make_distance_selector(1, 6),
        "5 m apart": make_distance_selector(4.4, 5.6),
    },
}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("preset", nargs="?", default="default")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(
        "| Pairs | Sensor | With a pose | Median error | Of the distance: median, 90th percentile "
        "| Inside the 95% region | Size of region that would hold 85% | 95% |"
    )
    for name, selectors in PAIR_SELECTORS.items():
        frames, truth = open_sequence(options.data / name)
        odometry = simulate_odometry(truth, 0.005 if name == "street_stereo" else 0.02)
        for is_monocular in (False, True):
            estimate_poses = make_pose_estimator(
                frames, truth, odometry, is_monocular, options.preset
            )
            for label, select_pairs in selectors.items():
                print_errors(f"`{name}`, {label}", is_monocular, estimate_poses(select_pairs))
    for is_monocular in (False, True):
        pairs = []
        for drive in (Drive(seed=seed, depth_noise=0.002) for seed in SEEDS):
            frames = list(drive)
            truth = [drive.camera_pose(frame.id) for frame in frames]
            pairs += make_pose_estimator(
                frames, truth, [f.odometry for f in frames], is_monocular, options.preset
            )(select_lap_to_lap_pairs)
        print_errors("Generated drives, lap to lap", is_monocular, pairs)


if __name__ == "__main__":
    main()
