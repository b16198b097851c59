"""Landmarks from a monocular camera and its odometry."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from denseloop_ros import LoopDetector
from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe, Motion
from denseloop_ros.metric import triangulation
from denseloop_ros.metric.landmarks import UNKNOWN_INVERSE_DEPTH_SIGMA, extract_landmarks
from denseloop_ros.metric.pose import estimate_relative_pose
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    make_transform,
    transform_points,
)
from denseloop_ros.metric.triangulation import Triangulator
from denseloop_ros.metric.two_views import triangulate_inverse_depths
from denseloop_ros.motion.odometer import Odometer
from denseloop_ros.sim import Drive

DRIVE = Drive()


@cache
def get_monocular_frame(index):
    return replace(DRIVE[index], depth=None)


def triangulate_last_frame(frames):
    triangulator, odometer = Triangulator(uses_trained_keypoints=False), Odometer()
    previous = None
    for frame in frames:
        odometry = odometer.add_pose(frame.odometry, frame.stamp_ns, None)
        step = None
        if previous and odometry and previous.discontinuity_count == odometry.discontinuity_count:
            step = compute_relative_transform(previous.pose, odometry.pose)
        origin, previous = Origin(Track("", 0, ""), frame.id), odometry
        keyframe = Keyframe(origin, 0, np.empty(0), Motion(odometry=odometry))
        landmarks = triangulator.add_landmarks(keyframe, frame, step, np.eye(4)).landmarks
    return landmarks


def compute_translation_error(query, match):
    pose = estimate_relative_pose(query, match)
    return compute_motion_norms(
        compute_relative_transform(pose.transform, DRIVE.relative_pose(63, 7))
    )[0]


@pytest.mark.parametrize("seed", range(20))
def test_triangulation_recovers_inverse_depth_for_random_motion(seed):
    rng = np.random.RandomState(seed)
    rays, inverse_depth = rng.uniform(-0.6, 0.6, (120, 2)), rng.uniform(0.1, 0.5, 120)
    direction = rng.normal(size=3)
    motion = make_transform(0.5 * direction / np.linalg.norm(direction), rng.normal(0, 0.1, 3))
    reference_points = transform_points(
        motion, np.insert(rays, 2, 1, axis=1) / inverse_depth[:, None]
    )
    reference_rays = reference_points[:, :2] / reference_points[:, 2:] + rng.normal(
        0, 0.001, rays.shape
    )
    reference_rays[:30] = rng.uniform(-0.6, 0.6, (30, 2))
    depths = triangulate_inverse_depths(
        rays, reference_rays, np.full(120, 0.003), *compute_motion_norms(motion)
    )
    assert np.isnan(depths.inverse_depth[:30]).sum() >= 25
    assert (
        np.mean(
            abs(depths.inverse_depth - inverse_depth)[30:] < 3 * depths.inverse_depth_sigma[30:]
        )
        > 0.85
    )


@pytest.mark.parametrize("rotation_vector", [(0, 0, 0), (2, 0.5, -1)])
def test_triangulation_is_independent_of_camera_extrinsics(rotation_vector):
    def triangulate_up_to(last_index):
        frames = map(get_monocular_frame, range(last_index - 2, last_index + 1))
        return triangulate_last_frame(
            replace(frame, odometry=frame.odometry @ make_transform((0, 0, 0), rotation_vector))
            for frame in frames
        )

    assert compute_translation_error(triangulate_up_to(63), triangulate_up_to(7)) < 0.06


def test_bearing_only_landmarks_give_pose_as_query_or_match():
    first = {index: triangulate_last_frame([get_monocular_frame(index)]) for index in (63, 7)}
    assert (
        first[7].inverse_depth_sigma == UNKNOWN_INVERSE_DEPTH_SIGMA
    ).all() and estimate_relative_pose(first[63], first[7]) is None
    assert compute_translation_error(first[63], extract_landmarks(DRIVE[7])) < 0.05
    assert compute_translation_error(extract_landmarks(DRIVE[63]), first[7]) < 0.05


@pytest.mark.parametrize(
    "fault",
    [
        lambda frame: replace(frame, odometry=np.eye(4)),
        lambda frame: replace(
            frame, odometry=frame.odometry @ make_transform((0, 0, 0), (0, 0, 0.5))
        ),
        lambda frame: replace(frame, image=get_monocular_frame(30).image),
    ],
    ids=["reset", "slipped", "another location"],
)
def test_odometry_inconsistent_with_images_gives_no_depth(fault):
    assert (
        triangulate_last_frame(
            [get_monocular_frame(5), get_monocular_frame(6), fault(get_monocular_frame(7))]
        ).inverse_depth_sigma
        == UNKNOWN_INVERSE_DEPTH_SIGMA
    ).all()


def test_wheel_slip_without_motion_gives_no_pose():
    spinning = [
        replace(get_monocular_frame(index), image=get_monocular_frame(7).image)
        for index in (5, 6, 7)
    ]
    assert (
        estimate_relative_pose(
            triangulate_last_frame([get_monocular_frame(63)]), triangulate_last_frame(spinning)
        )
        is None
    )


@pytest.mark.parametrize("missing_field", ["calibration", "odometry"])
def test_triangulator_skips_frames_without_calibration_or_odometry(missing_field, monkeypatch):
    monkeypatch.setattr("denseloop_ros.metric.landmarks._make_gray_image", None)
    monkeypatch.setattr(triangulation, "triangulate_inverse_depths", None)
    assert (
        triangulate_last_frame(
            replace(get_monocular_frame(index), **{missing_field: None}) for index in (6, 7)
        )
        is None
    )


def test_monocular_map_gives_poses_to_camera_with_constant_odometry(tmp_path):
    with LoopDetector(threads=1, save_map=tmp_path / "a.map") as detector:
        list(detector.run(map(get_monocular_frame, range(14))))
    with LoopDetector(threads=1, map=tmp_path / "a.map") as detector:
        parked = (
            replace(get_monocular_frame(index), odometry=np.eye(4)) for index in range(60, 68)
        )
        loops = [result.loop for result in detector.run(parked) if result.loop and result.loop.pose]
    truths = (DRIVE.relative_pose(loop.query_id, loop.match_id) for loop in loops)
    errors_m = [
        compute_motion_norms(compute_relative_transform(loop.pose.transform, truth))[0]
        for loop, truth in zip(loops, truths, strict=True)
    ]
    assert len(errors_m) >= 3 and np.median(errors_m) < 0.1
