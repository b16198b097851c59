"""The view changes while the odometry reports no motion."""

import numpy as np
import pytest

from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe, KeyframeOdometry, Keypoints, Motion
from denseloop_ros.metric.rigid import make_transform
from denseloop_ros.motion.kidnap import KidnapDetector

RANDOM = np.random.RandomState(0)
WALL = RANDOM.randint(0, (2000, 120), (3000, 2)), RANDOM.randint(0, 256, (3000, 32), np.uint8)


def assign_segments(moments):
    """Each moment has seconds, the odometry in meters, and the view along a wall in meters."""
    detector, segments = KidnapDetector(), []
    for seconds, odometry_m, view_m in moments:
        positions = WALL[0] - (round(160 * view_m), 0)
        seen = (positions[:, 0] >= 0) & (positions[:, 0] < 160)
        keyframe = Keyframe(
            Origin(Track("", 0, ""), 0, round(seconds * 1e9)),
            0.0,
            np.zeros(128, np.uint8),
            Motion(odometry=KeyframeOdometry(make_transform((odometry_m, 0, 0)), 0, 0.0, 0.0)),
            points=Keypoints(positions[seen].astype(np.uint8), WALL[1][seen]),
        )
        segments.append(detector.assign_segment(keyframe).motion.segment)
    return segments


@pytest.mark.parametrize("speed", [0.01, 0.09, 0.11, 2])
def test_no_speed_is_a_kidnap_even_if_the_view_is_hidden_for_a_moment(speed):
    moments = [(n / 10 / speed, n / 10, 10 if n == 20 else n / 10) for n in range(40)]
    assert set(np.delete(assign_segments(moments), 20)) == {0}


def test_a_slow_kidnap_is_detected_though_each_view_runs_on_from_the_last():
    carried = [(1 + n / 30, 1, 1 + n / 100) for n in range(100)]
    *_, put_down, driving_on = assign_segments([(0, 0.5, 0.5), *carried, (9, 1.3, 2.3)])
    assert put_down == driving_on != 0


def test_a_view_that_comes_back_only_as_the_robot_drives_on_was_only_hidden():
    assert assign_segments([(0, 1, 1), (5, 1, 7), (6, 1, 9), (7, 1.3, 1.3)]) == [0, 1, 2, 0]
