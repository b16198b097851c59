import numpy as np
import pytest

from denseloop_ros.metric.rigid import compute_motion_norms, make_transform
from denseloop_ros.motion.odometry_buffer import OdometryBuffer


def fill_buffer(samples):
    buffer = OdometryBuffer()
    for seconds, pose in samples:
        buffer.add_pose(round(seconds * 1e9), pose)
    return buffer


def get_pose(buffer, seconds):
    return buffer.interpolate_poses(np.array([round(seconds * 1e9)]))[0]


@pytest.mark.parametrize("gap_s", [0.1, 5, 20, 600])
@pytest.mark.parametrize(
    "restart", [np.eye(4), make_transform((0.4, 0.1, 0)), make_transform(rotation_vector=(0, 0, 2))]
)
@pytest.mark.parametrize("origin", [np.eye(4), make_transform((500, 20, 0))])
def test_a_restart_is_not_motion(gap_s, restart, origin):
    before = [(second, origin @ make_transform((second, 0, 0))) for second in range(33)]
    after = [(32 + gap_s + n, origin @ restart @ make_transform((n, 0, 0))) for n in range(3)]
    buffer = fill_buffer(before + after)
    assert len(buffer.reset_stamps_ns) == 1
    assert np.allclose(get_pose(buffer, after[-1][0]), origin @ make_transform((34, 0, 0)))


def test_a_gap_in_the_messages_is_motion():
    buffer = fill_buffer((n, make_transform((n, 0, 0))) for n in [*range(10), *range(40, 45)])
    assert not buffer.reset_stamps_ns and get_pose(buffer, 44)[0, 3] == 44


def test_one_outlier_costs_no_motion():
    buffer = fill_buffer((n, make_transform((n + 30 * (n == 20), 0, 0))) for n in range(40))
    assert not buffer.reset_stamps_ns and get_pose(buffer, 39)[0, 3] == pytest.approx(39)


def test_a_stall_that_catches_up_is_interpolated():
    seconds = np.arange(0, 8, 0.1)
    buffer = fill_buffer((t, make_transform((3 if 3 < t < 5.2 else t, 0, 0))) for t in seconds)
    assert not buffer.reset_stamps_ns and get_pose(buffer, 4.5)[0, 3] == pytest.approx(4.5, abs=0.1)


def test_a_parked_robot_takes_no_memory_and_keeps_its_pose():
    parked = [(tick / 10, make_transform((1e-4 * (tick % 2), 0, 0))) for tick in range(1000)]
    moved = [(100, make_transform((0.1, 0, 0))), (200, make_transform((5, 0, 0)))]
    buffer = fill_buffer(parked + moved)
    assert len(buffer) == 4 and compute_motion_norms(get_pose(buffer, 99))[0] < 1e-3
    assert np.isnan(get_pose(buffer, 150)).all()
