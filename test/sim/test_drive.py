import cv2
import numpy as np
import pytest

from denseloop_ros.metric.camera_model import unproject_pixels
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    transform_points,
)
from denseloop_ros.sim import Drive
from denseloop_ros.sim.drive import LENSES
from denseloop_ros.sim.scene import ROOM_HEIGHT_M


def compute_mean_difference(first, second):
    return cv2.absdiff(first.image, second.image).mean()


def test_frame_depends_only_on_seed_and_index():
    assert np.array_equal(Drive()[7].image, Drive(laps=1)[7].image)
    assert compute_mean_difference(Drive()[7], Drive(seed=1)[7]) > 20


def test_route_is_independent_of_rate():
    slow, fast = Drive(), Drive(rate=30)
    assert np.allclose(slow.base_pose(80), fast.base_pose(2400))
    assert np.allclose(slow.odometry(80), fast.odometry(2400))
    assert slow.stamp_ns(80) == fast.stamp_ns(2400)


@pytest.mark.parametrize("seed", range(5))
def test_odometry_drifts_by_one_to_three_percent(seed):
    drive = Drive(seed=seed)
    last = len(drive) - 1
    path_length_m = sum(compute_motion_norms(drive.relative_pose(i + 1, i))[0] for i in range(last))
    assert (
        0.01
        < compute_motion_norms(
            compute_relative_transform(drive.base_pose(last), drive.odometry(last))
        )[0]
        / path_length_m
        < 0.03
    )


@pytest.mark.parametrize("lens", ["", *LENSES])
def test_depth_and_pose_reconstruct_floor_and_ceiling(lens):
    drive = Drive(lens=lens)
    frame, pixels = drive[1], np.array([[160, 235], [20, 230], [300, 230]])
    rays = np.insert(unproject_pixels(pixels, drive.calibration), 2, 1, axis=1)
    points = transform_points(
        drive.camera_pose(1), rays * frame.depth[pixels[:, 1], pixels[:, 0], None]
    )
    assert abs(points[:, 2]).max() < 0.005
    ray = np.append(unproject_pixels(np.array([[160, 2]]), drive.calibration), 1)
    assert transform_points(drive.camera_pose(1), ray * frame.depth[2, 160])[2] == pytest.approx(
        ROOM_HEIGHT_M, 0.01
    )


def test_second_lap_differs_in_path_and_lighting():
    drive = Drive()
    nearest = [
        min(compute_motion_norms(drive.relative_pose(q, m))[0] for m in range(56))
        for q in range(56, 112)
    ]
    assert 0.3 < np.median(nearest) < 1
    assert drive[66].image.mean() < 0.8 * drive[10].image.mean()


def test_true_loop_needs_nearby_pose_on_another_lap():
    drive = Drive(twin_rooms=True)
    assert drive.is_true_loop(66, 10)
    assert not drive.is_true_loop(11, 10)
    assert not drive.is_true_loop(38, 10)


def test_twin_rooms_render_identically():
    def compare_opposite_views(drive):
        pose = drive.camera_pose(8)
        views = (drive._renderer.render_view(p)[0] for p in (pose, np.diag([-1, -1, 1, 1]) @ pose))
        return cv2.absdiff(*views).mean()

    assert compare_opposite_views(Drive(twin_rooms=True)) < 1 < 20 < compare_opposite_views(Drive())
