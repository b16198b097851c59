"""Poses and covariances on real sequences, with depth, stereo or a monocular camera."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from denseloop_ros import LoopDetector
from denseloop_ros.io.source import open_source
from denseloop_ros.metric.pose import estimate_relative_pose
from denseloop_ros.metric.rigid import compute_motion_norms, compute_relative_transform
from tools.scenarios.accuracy import compute_pose_errors, simulate_odometry


def measure_pose_errors(source, frame_range, is_pair, drift=None):
    """With `drift`, depth and stereo are removed, and odometry with that drift is simulated."""
    frames = list(islice(source.frames(), *frame_range))
    truth = {frame.id: frame.odometry for frame in frames}
    if drift:
        odometry = simulate_odometry(np.array(list(truth.values())), drift)
        frames = [
            replace(frame, depth=None, right=None, odometry=pose)
            for frame, pose in zip(frames, odometry, strict=True)
        ]
    with LoopDetector(threads=1) as detector:
        landmarks = {
            result.origin.id: result.keyframe.landmarks
            for result in detector.run(frames)
            if result.keyframe
        }
    true_transforms = {
        (query, match): compute_relative_transform(truth[match], truth[query])
        for query in landmarks
        for match in landmarks
        if query > match
    }
    pairs = [
        pair
        for pair, transform in true_transforms.items()
        if is_pair(*compute_motion_norms(transform))
    ]
    return compute_pose_errors(
        (estimate_relative_pose(landmarks[query], landmarks[match]), true_transforms[query, match])
        for query, match in pairs[:: len(pairs) // 50 + 1]
    )


@pytest.mark.parametrize(
    ("name", "frame_range", "drift", "max_median_error_m"),
    [
        ("kitchen", (40, 250, 5), None, 0.04),
        ("kitchen", (40, 250, 5), 0.02, 0.06),
        ("desk_turning", (0, 160, 4), None, 0.04),
    ],
)
def test_handheld_camera_poses_are_accurate_and_within_covariance(
    dataset_directory, name, frame_range, drift, max_median_error_m
):
    truth = dataset_directory / name / "groundtruth.txt"
    camera = dataset_directory / name / "camera.yaml"
    source = open_source(dataset_directory / name, odometry=str(truth), calibrations=[camera])
    errors = measure_pose_errors(
        source,
        frame_range,
        lambda distance_m, angle_rad: distance_m < 0.5 and angle_rad < 0.5,
        drift,
    )
    assert errors.pose_fraction > 0.7 and np.median(errors.translation_m) < max_median_error_m
    assert errors.covered_fraction >= 0.85 and np.median(errors.normalized_error) > 0.35


@pytest.mark.parametrize(("drift", "max_relative_error"), [(None, 0.03), (0.005, 0.05)])
def test_vehicle_poses_at_5_m_baseline_are_accurate_and_within_covariance(
    dataset_directory, drift, max_relative_error
):
    source = open_source(
        dataset_directory / "street_stereo",
        odometry=str(dataset_directory / "street_stereo/poses.txt"),
    )
    errors = measure_pose_errors(
        source, (20, 51), lambda distance_m, _: 4.4 < distance_m < 5.6, drift
    )
    assert (
        errors.pose_fraction > 0.7
        and np.percentile(errors.relative_translation, 75) < max_relative_error
    )
    assert errors.covered_fraction >= 0.85 and np.median(errors.normalized_error) > 0.2
