import numpy as np

from denseloop_ros.evaluate.report.paths import (
    Correction,
    build_corrected_paths,
    build_odometry_paths,
)
from denseloop_ros.evaluate.report.records import KeyframeRecord
from denseloop_ros.frame import Origin, Track
from denseloop_ros.metric.rigid import make_transform


def make_keyframe_records(*poses):
    return [
        KeyframeRecord(Origin(Track("", 0, ""), index, index), "loop", 1.0, b"", pose)
        for index, pose in enumerate(poses)
    ]


def test_odometry_path_is_projected_along_vertical_axis():
    for end in (3, 2, 0.5), (3, -1.5, 2):  # Of a base, and of a camera that climbs.
        (path,) = build_odometry_paths(
            make_keyframe_records(make_transform(), None, make_transform(end))
        )
        assert path["positions"] == [[0, 0], None, [3, 2]]


def test_corrected_path_is_not_rotated():
    climb = np.array([[0.0, 0, 0], [3, 2, 9]])
    for path in build_corrected_paths(
        make_keyframe_records(None, None), Correction(np.arange(2.0), climb, climb)
    ):
        assert path["polyline"] == path["positions"] == [[0, 0], [3, 2]]
