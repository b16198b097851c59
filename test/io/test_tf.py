import numpy as np
import pytest
from io_samples import (
    SECOND_NS,
    START_NS,
    make_image_message,
    make_odometry_message,
    make_pose_message,
    make_test_image,
    make_tf_message,
    write_bag,
)

from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.poses import FramePair, extract_pose, get_frame_pair
from denseloop_ros.io.messages.tf import TfExtrinsics, TfOdometry
from denseloop_ros.io.source import open_source
from denseloop_ros.metric.rigid import T_BODY_OPTICAL, compute_quaternion, make_transform

PATH = [make_transform((n, n * n / 10, 0), (0, 0, n / 3)) for n in range(4)]
T_FOOTPRINT_BASE = make_transform((0.1, 0, 0.2))
T_BASE_BODY = make_transform((0.3, 0, 1), (0, 0.3, 0))


def make_links(poses_by_frames, stamp_ns=START_NS):
    values = {frames: (*T[:3, 3], *compute_quaternion(T)) for frames, T in poses_by_frames.items()}
    return make_tf_message(values, stamp_ns)


def write_tf_bag(tmp_path, make_dynamic_links, static_links=None, make_others=lambda *_: []):
    messages = [("/tf_static", make_links(static_links))] if static_links else []
    for index, pose in enumerate(PATH):
        stamp_ns = START_NS + index * SECOND_NS
        messages.append(("/tf", make_links(make_dynamic_links(pose), stamp_ns)))
        messages += make_others(index, stamp_ns)
        messages.append(("/image", make_image_message(make_test_image(), stamp=stamp_ns)))
    return write_bag(tmp_path / "run", "db3", messages)


def assert_path(source, base_frame="base_link"):
    odometry = source.read_checked_odometry()
    assert (odometry.frame, odometry.base_frame) == ("odom", base_frame)
    assert np.allclose(odometry.poses, PATH)
    assert np.allclose([frame.odometry for frame in source], PATH)


@pytest.mark.parametrize("requested", [None, "/tf", "/tf:odom.body", "/tf:body.odom"])
def test_inverted_odometry_link_is_inverted(tmp_path, requested, caplog):
    bag = write_tf_bag(tmp_path, lambda pose: {("body", "odom"): np.linalg.inv(pose)})
    assert_path(open_source(bag, odometry=requested), "body")
    assert len(caplog.messages) == (requested == "/tf:body.odom")


def test_odometry_is_composed_through_static_link(tmp_path):
    bag = write_tf_bag(
        tmp_path,
        lambda pose: {("odom", "base_footprint"): pose @ np.linalg.inv(T_FOOTPRINT_BASE)},
        {("base_footprint", "base_link"): T_FOOTPRINT_BASE},
    )
    assert_path(open_source(bag, odometry="/tf:odom.base_link"))


def test_chain_is_stamped_by_its_odometry_link():
    odometry, T_map_odom = TfOdometry(FramePair("map", "base_link")), make_transform((5, 0, 0))
    assert odometry.add_message(make_links({("odom", "base_link"): PATH[0]})) == []
    assert odometry.add_message(make_links({("map", "odom"): np.eye(4)})) == []
    links = {("odom", "base_link"): PATH[1], ("map", "odom"): T_map_odom}
    (message,) = odometry.add_message(make_links(links, START_NS + 7))
    assert (get_stamp_ns(message), get_frame_pair(message)) == (START_NS + 7, ("map", "base_link"))
    assert np.allclose(extract_pose(message), T_map_odom @ PATH[1])


def test_two_base_frames_are_one_odometry(tmp_path):
    bag = write_tf_bag(
        tmp_path, lambda T: {("odom", "base_footprint"): T, ("odom", "base_link"): T}
    )
    assert_path(open_source(bag))


def test_odometry_topic_is_preferred_to_its_tf_copies_and_a_localizer(tmp_path, caplog):
    def make_others(index, stamp_ns):
        localized = make_pose_message("PoseWithCovarianceStamped", 9, stamp_ns)
        localized.header.frame_id = "map"
        return [("/odom", make_odometry_message(-index, stamp_ns)), ("/amcl_pose", localized)]

    bag = write_tf_bag(tmp_path, lambda T: {("odom", "base_footprint"): T}, make_others=make_others)
    assert open_source(bag).read_checked_odometry().poses[:, 0, 3].tolist() == [0, -1, -2, -3]
    assert not caplog.text


def test_extrinsics_on_tf_are_known_until_they_move():
    tf = TfExtrinsics()
    for _ in range(2):
        tf.add_message(make_links({("base_link", "mount"): T_BASE_BODY}))
    tf.add_message(make_links({("mount", "optical"): T_BODY_OPTICAL}), is_static=True)
    assert np.allclose(tf.lookup_extrinsics("optical"), T_BASE_BODY @ T_BODY_OPTICAL)
    for pose in PATH[1], T_BASE_BODY:
        tf.add_message(make_links({("base_link", "mount"): pose}))
        assert tf.lookup_extrinsics("optical", "base_link") is None


@pytest.mark.parametrize(
    "base_frame, camera_frame, pose, is_body",
    [
        ("robot/base_link", "camera_link", T_BASE_BODY, True),
        ("base_link", "camera_link", T_BASE_BODY @ T_BODY_OPTICAL, False),
        ("base_link", "ceiling_optical_frame", T_BASE_BODY, False),
        ("imu", "cam0", T_BASE_BODY, False),
    ],
)
def test_body_frame_is_converted_to_optical_frame(base_frame, camera_frame, pose, is_body, caplog):
    tf = TfExtrinsics()
    tf.add_message(make_links({(base_frame, camera_frame): pose}), is_static=True)
    for _ in range(2):
        assert np.allclose(
            tf.lookup_extrinsics(camera_frame), pose @ T_BODY_OPTICAL if is_body else pose
        )
    assert len(caplog.messages) == is_body
