"""One image's pose from generated landmarks, and each cause for which it is withheld."""

import numpy as np
import pytest

from denseloop_ros.localization.camera_pose import (
    ALIASED_REASON,
    AMBIGUOUS_REASON,
    FOCAL_LENGTH_REASON,
    PARTIAL_REASON,
    Reference,
    estimate_camera_pose,
)
from denseloop_ros.metric.landmarks import Bearings, select_landmarks
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.metric.rigid import invert_transform, make_transform, transform_points
from denseloop_ros.pose_graph.estimator import MAP_POSE_COVARIANCE

POINT_COUNT, BEARING_SIGMA_RAD = 200, 0.005
RNG = np.random.RandomState(0)
RAYS = np.column_stack([RNG.uniform(-0.5, 0.5, (POINT_COUNT, 2)), np.ones(POINT_COUNT)])
ROOM, WALL = RAYS * RNG.uniform(2, 7, (POINT_COUNT, 1)), RAYS * 4
DESCRIPTORS, OTHER_DESCRIPTORS = RNG.randint(256, size=(2, POINT_COUNT, 32)).astype(np.uint8)
T_MAP_CAMERA = make_transform((0.2, 0.05, -0.1), (0, -0.04, 0.02))


def make_landmarks(points, descriptors, has_depth, focal_factor=1.0):
    noise = np.random.RandomState(int(has_depth)).normal(0, BEARING_SIGMA_RAD / 4, (POINT_COUNT, 2))
    rays, ones = focal_factor * points[:, :2] / points[:, 2:] + noise, np.ones(POINT_COUNT)
    bearings = Bearings(RAYS[:, :2] + 0.5, rays, BEARING_SIGMA_RAD * ones, ones, descriptors)
    if has_depth:
        return select_landmarks(bearings, 1 / points[:, 2])
    return select_landmarks(bearings, np.nan * ones, np.nan * ones)


def make_reference(points=ROOM, x_m=0.0, is_aliased=False):
    pose = PoseWithCovariance(make_transform((x_m, 0, 0)), MAP_POSE_COVARIANCE)
    return Reference(pose, make_landmarks(points, DESCRIPTORS, True), lambda: is_aliased)


def locate_points(points, references, focal_factor=1.0, matching_fraction=1.0):
    is_matching = np.arange(POINT_COUNT)[:, None] < matching_fraction * POINT_COUNT
    query = make_landmarks(
        transform_points(invert_transform(T_MAP_CAMERA), points),
        np.where(is_matching, DESCRIPTORS, OTHER_DESCRIPTORS),
        False,
        focal_factor,
    )
    return estimate_camera_pose(query, references, 0)


def compute_error_m(camera):
    return np.linalg.norm((camera.pose - T_MAP_CAMERA)[:3, 3])


def test_a_calibrated_image_gets_an_accurate_and_confident_pose():
    camera = locate_points(ROOM, [make_reference()]).camera
    assert compute_error_m(camera) < 0.01 and camera.max_translation_sigma_m < 0.06


@pytest.mark.parametrize("focal_factor", [0.8, 1.2])
def test_a_wrong_focal_length_is_measured_and_gives_no_pose(focal_factor):
    estimate = locate_points(ROOM, [make_reference()], focal_factor)
    assert estimate.camera is None and estimate.reason.startswith(FOCAL_LENGTH_REASON)
    assert f"{focal_factor:.2f} times" in estimate.reason


@pytest.mark.parametrize(("points", "focal_factor"), [(ROOM, 1.06), (WALL, 1.2)])
def test_the_covariance_covers_a_small_or_unobservable_focal_error(points, focal_factor):
    camera = locate_points(points, [make_reference(points)], focal_factor).camera
    assert 0.1 < compute_error_m(camera) < 3 * camera.max_translation_sigma_m


def test_two_identical_places_give_no_pose():
    estimate = locate_points(ROOM, [make_reference(x_m=1.8), make_reference()])
    assert (estimate.camera, estimate.reason) == (None, AMBIGUOUS_REASON)


@pytest.mark.parametrize(
    ("is_aliased", "matching_fraction", "expected_reason"),
    [(True, 0.3, ALIASED_REASON), (True, 0.7, ""), (False, 0.3, ""), (False, 0.15, PARTIAL_REASON)],
)
def test_a_pose_needs_more_matches_among_identical_places(
    is_aliased, matching_fraction, expected_reason
):
    references = [make_reference(is_aliased=is_aliased)]
    estimate = locate_points(ROOM, references, matching_fraction=matching_fraction)
    assert estimate.reason == expected_reason and bool(estimate.camera) != bool(expected_reason)


def move_points(fraction):
    is_moved = RAYS[:, :1] < fraction - 0.5
    return ROOM + is_moved * (0.6, 0, 0.4)


def test_a_moved_object_that_fills_most_of_the_view_gives_no_pose():
    estimate = locate_points(move_points(0.6), [make_reference()])
    assert (estimate.camera, estimate.reason) == (None, AMBIGUOUS_REASON)


def test_a_small_moved_object_leaves_the_pose_unchanged():
    assert compute_error_m(locate_points(move_points(0.2), [make_reference()]).camera) < 0.02
