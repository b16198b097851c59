import weakref
from dataclasses import replace

import numpy as np
import pytest
from io_samples import (
    ROS1,
    SECOND_NS,
    START_NS,
    make_depth_message,
    make_image_message,
    make_info_message,
    make_odometry_message,
    make_test_image,
)

from denseloop_ros.errors import BadFrame
from denseloop_ros.io.messages.camera_info import parse_camera_info
from denseloop_ros.io.messages.fields import (
    convert_pose_to_matrix,
    get_info_topic,
    is_rectified,
)
from denseloop_ros.io.messages.synchronizer import MAX_SYNC_LAG_FRAMES, FrameSynchronizer

MILLISECOND_NS = SECOND_NS // 1000


def make_stamped_image(stamp):
    return make_image_message(make_test_image(), stamp=stamp)


def assign_ids(stamps):
    synchronizer = FrameSynchronizer()
    frames = [
        synchronizer.build_frame(synchronizer.receive_image(make_stamped_image(stamp)))
        for stamp in stamps
    ]
    return [f.id for f in frames], [offset for offset, f in enumerate(frames) if f.starts_session]


@pytest.mark.parametrize(
    "stamps, ids, starts",
    [
        ([START_NS + n * SECOND_NS for n in (0, 1, 2, 0, 1)], [0, 1, 2, 0, 1], [3]),
        ([n * SECOND_NS for n in (0, 1, 2, 0, 1)], [0, 1, 2, 0, 1], [3]),  # A simulator's reset.
        (
            [
                START_NS,
                START_NS + 40 * MILLISECOND_NS,
                START_NS + 35 * MILLISECOND_NS,
                START_NS + 80 * MILLISECOND_NS,
            ],
            [0, 1, 2, 3],
            [],
        ),
        ([START_NS, 0, START_NS + SECOND_NS], [0, 1, 2], []),
        ([START_NS, START_NS + 3600 * SECOND_NS], [0, 1], []),
    ],
)
def test_only_backward_jump_starts_session(stamps, ids, starts):
    assert assign_ids(stamps) == (ids, starts)


@pytest.mark.parametrize("stamp, word", [(0, "zero"), (START_NS, "repeat")])
def test_constant_stamps_are_reported_once(stamp, word, caplog):
    assert assign_ids([stamp] * 4) == ([0, 1, 2, 3], [])
    assert len(caplog.messages) == 1 and word in caplog.text


def test_session_start_survives_dropped_and_bad_frames():
    synchronizer = FrameSynchronizer()
    synchronizer.build_frame(
        synchronizer.receive_image(make_stamped_image(START_NS + 9 * SECOND_NS))
    )
    synchronizer.receive_image(make_stamped_image(START_NS))
    with pytest.raises(BadFrame):
        synchronizer.build_frame(
            synchronizer.receive_image(replace(make_stamped_image(START_NS + SECOND_NS), data=b""))
        )
    frame = synchronizer.build_frame(
        synchronizer.receive_image(make_stamped_image(START_NS + 2 * SECOND_NS))
    )
    assert (frame.id, frame.starts_session) == (2, True)


@pytest.mark.parametrize("lag_frames", [-20, -1, 0, 1, 20])
def test_image_gets_nearest_depth_for_any_lag(lag_frames):
    synchronizer, pending_frames = (
        FrameSynchronizer(tolerance_s=0.05, auxiliary_kinds=["depth"]),
        [],
    )
    for step in range(-20, 120):
        if 0 <= step < 100:
            pending_frames.append(
                synchronizer.receive_image(
                    make_stamped_image(START_NS + step * 33 * MILLISECOND_NS)
                )
            )
        if 0 <= (depth_index := step - lag_frames) < 100:
            synchronizer.add_auxiliary_message(
                "depth",
                make_depth_message(
                    1000 + depth_index, START_NS + (depth_index * 33 + 5) * MILLISECOND_NS
                ),
            )
    assert [round(synchronizer.build_frame(a).depth[0, 0] * 1000) for a in pending_frames] == list(
        range(1000, 1100)
    )


def test_frame_is_ready_once_no_nearer_message_can_arrive():
    synchronizer = FrameSynchronizer(auxiliary_kinds=["odometry", "info"])
    pending = synchronizer.receive_image(make_stamped_image(START_NS))
    synchronizer.add_auxiliary_message(
        "odometry", make_odometry_message(1, START_NS - 4 * MILLISECOND_NS)
    )
    synchronizer.add_auxiliary_message("info", make_info_message())
    assert not synchronizer.is_ready(pending)
    synchronizer.add_auxiliary_message(
        "odometry", make_odometry_message(2, START_NS + 6 * MILLISECOND_NS)
    )
    assert synchronizer.is_ready(pending)
    assert synchronizer.build_frame(pending).odometry[0, 3] == pytest.approx(1.4)


def test_odometry_is_interpolated_except_across_long_gap():
    synchronizer = FrameSynchronizer(auxiliary_kinds=["odometry"])
    for x, offset in (0, -1000), (1, -500), (2, 500), (3, 9000):
        synchronizer.add_auxiliary_message(
            "odometry", make_odometry_message(x, START_NS + offset * MILLISECOND_NS)
        )
    assert synchronizer.build_frame(
        synchronizer.receive_image(make_stamped_image(START_NS))
    ).odometry[0, 3] == pytest.approx(1.5)
    assert (
        synchronizer.build_frame(
            synchronizer.receive_image(make_stamped_image(START_NS + 550 * MILLISECOND_NS))
        ).odometry[0, 3]
        == 2
    )
    assert (
        synchronizer.build_frame(
            synchronizer.receive_image(make_stamped_image(START_NS + 3000 * MILLISECOND_NS))
        ).odometry
        is None
    )


def test_silent_topic_times_out_and_is_reported_once(caplog):
    synchronizer, ready = FrameSynchronizer(auxiliary_kinds=["depth"]), []
    for step in range(3 * MAX_SYNC_LAG_FRAMES):
        pending = synchronizer.receive_image(make_stamped_image(START_NS + step * SECOND_NS))
        ready.append(synchronizer.is_ready(pending))
        assert synchronizer.build_frame(pending).depth is None
    assert all(ready[MAX_SYNC_LAG_FRAMES:]) and not ready[0]
    assert len(caplog.messages) == 1 and "depth" in caplog.text


def test_depth_outside_tolerance_is_ignored():
    synchronizer = FrameSynchronizer(auxiliary_kinds=["depth"])
    synchronizer.add_auxiliary_message(
        "depth", make_depth_message(1000, START_NS + 30 * MILLISECOND_NS)
    )
    assert (
        synchronizer.build_frame(synchronizer.receive_image(make_stamped_image(START_NS))).depth
        is None
    )


def test_repeated_stamp_gets_no_depth():
    synchronizer = FrameSynchronizer(auxiliary_kinds=["depth"])
    synchronizer.add_auxiliary_message("depth", make_depth_message(1000, 0))
    assert [
        synchronizer.build_frame(synchronizer.receive_image(make_stamped_image(0))).depth is None
        for _ in range(2)
    ] == [
        False,
        True,
    ]


def test_depth_before_time_jump_is_discarded():
    synchronizer = FrameSynchronizer(auxiliary_kinds=["depth"])
    synchronizer.add_auxiliary_message("depth", make_depth_message(1000, START_NS + SECOND_NS))
    synchronizer.add_auxiliary_message("depth", make_depth_message(2000, START_NS))
    assert (
        synchronizer.build_frame(
            synchronizer.receive_image(make_stamped_image(START_NS + SECOND_NS))
        ).depth
        is None
    )


def test_bad_auxiliary_image_does_not_drop_frame(caplog):
    synchronizer = FrameSynchronizer(auxiliary_kinds=["depth", "right"])
    synchronizer.add_auxiliary_message("depth", make_stamped_image(START_NS))
    synchronizer.add_auxiliary_message("right", replace(make_stamped_image(START_NS), data=b""))
    frame = synchronizer.build_frame(synchronizer.receive_image(make_stamped_image(START_NS)))
    assert frame.depth is None and frame.right is None
    assert "16UC1" in caplog.messages[0] and "right image" in caplog.messages[1]


def test_dropped_image_is_freed():
    synchronizer = FrameSynchronizer(auxiliary_kinds=["depth"])
    data = weakref.ref(synchronizer.receive_image(make_stamped_image(START_NS)).message.data)
    assert data() is None


def test_calibration_follows_rectification_and_roi():
    for info in (make_info_message(), make_info_message(store=ROS1)):
        raw, rectified = parse_camera_info(info), parse_camera_info(info, rectified=True)
        assert (raw.matrix[0, 0], raw.distortion[0], raw.width, raw.height) == (50, 0.1, 64, 48)
        assert (rectified.matrix[0, 0], rectified.distortion) == (40, ())
    assert parse_camera_info(replace(make_info_message(), k=np.zeros(9))) is None
    info = make_info_message()
    crop = parse_camera_info(replace(info, roi=replace(info.roi, x_offset=10, width=20, height=30)))
    assert (crop.width, crop.height, crop.matrix[0, 2]) == (20, 30, 22)


def test_swapped_stereo_pair_has_no_baseline():
    left, right = make_info_message(), make_info_message(baseline=0.12)
    assert parse_camera_info(left, right).baseline == pytest.approx(0.12)
    assert parse_camera_info(right, left).baseline == 0


def test_pose_converts_to_matrix_or_none():
    def convert_pose(x, quaternion):
        return convert_pose_to_matrix(make_odometry_message(x, quaternion=quaternion).pose.pose)

    assert np.allclose(convert_pose(3, (0, 0, 2, 2)) @ (1, 0, 0, 1), (3, 1, 0, 1))
    assert convert_pose(3, (0, 0, 0, 0)) is None and convert_pose(np.nan, (0, 0, 0, 1)) is None


def test_topic_name_gives_info_topic_and_rectification():
    assert get_info_topic("/cam/image_raw/compressed") == "/cam/camera_info"
    assert get_info_topic("image") == "camera_info"
    assert is_rectified("/cam/image_rect_color") and is_rectified("/zed/left/rect/image")
    assert not is_rectified("/direct/image_raw")
