import numpy as np
from io_samples import (
    SECOND_NS,
    START_NS,
    make_image_message,
    make_pose_message,
    make_test_image,
    make_tf_message,
    write_bag,
    write_images,
)
from nav_msgs.msg import Odometry
from rclpy.qos import DurabilityPolicy, QoSProfile
from running_detector import REPLAY
from sensor_msgs.msg import Image
from test_node_transport import discovery_server  # noqa: F401
from tf2_msgs.msg import TFMessage

from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.poses import StaticTransformTree
from denseloop_ros.io.source import open_source
from denseloop_ros.metric.rigid import make_transform_from_quaternion
from denseloop_ros.nodes.replay_motion import MotionReplay


def test_replay_publishes_all_odometry_in_order(domain, tmp_path):
    """The bag plays twice, and its poses start before its frames and end after them."""
    stamps = [START_NS + n * SECOND_NS // 100 for n in range(150)] * 2
    messages = []
    for n, stamp in enumerate(stamps):
        messages.append(("/tf", make_pose_message("TF", n, stamp, ("wheel_odom", "chassis"))))
        if n % 150 in (40, 80, 120):
            messages.append(("/image", make_image_message(make_test_image(n), stamp=stamp)))
    bag = write_bag(tmp_path / "run", "mcap", messages)
    poses, images = (
        domain.collect_messages(Odometry, "/odom"),
        domain.collect_messages(Image, "/camera/image_raw"),
    )
    replay = domain.start_process(*REPLAY, bag, "--rate", 50)
    assert replay.wait_for_exit() == 0, replay.log
    domain.wait_until(lambda: len(poses) == 300 and len(images) == 6, "every message")
    assert [(get_stamp_ns(pose), pose.pose.pose.position.x) for pose in poses] == [
        (stamp, n) for n, stamp in enumerate(stamps)
    ]
    assert (poses[0].header.frame_id, poses[0].child_frame_id) == ("wheel_odom", "chassis")


def test_outlier_stamp_does_not_delay_replayed_odometry(tmp_path):
    messages, faults = [], {15: 3600 * SECOND_NS, 45: -2 * SECOND_NS}
    for n in range(60):
        stamp = START_NS + n * SECOND_NS // 10
        messages.append(("/odom", make_pose_message("Odometry", n, stamp + faults.get(n, 0))))
        if n % 10 == 9:
            messages.append(("/image", make_image_message(make_test_image(n), stamp=stamp)))
    recording = open_source(write_bag(tmp_path / "run", "mcap", messages))
    frames = list(recording)
    motion = MotionReplay(recording, frames[0])
    assert [len(list(motion.take_poses_until(frame))) for frame in frames] == [10] * 6


def test_replay_finds_detector_through_discovery_server(domain, discovery_server, tmp_path):  # noqa: F811
    directory = write_images(tmp_path / "frames", ["0.png", "1.png"])
    domain.start_node(image="/camera/image_raw", threads=1, env=discovery_server)
    replay = domain.start_process(*REPLAY, directory, env=discovery_server)
    assert replay.wait_for_exit() == 0 and "Published 2 frames" in replay.log, replay.log


def test_replay_publishes_static_transforms(domain, tmp_path):
    links = {
        ("base_link", "mast"): (0, 0, 1, 0, 0, 0, 1),
        ("mast", "optical"): (2, 0, 0, 1, 0, 0, 0),
    }
    messages = [("/tf_static", make_tf_message({link: pose})) for link, pose in links.items()]
    bag = write_bag(
        tmp_path / "run", "db3", [*messages, ("/image", make_image_message(make_test_image()))]
    )
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    received, _ = (
        domain.collect_messages(TFMessage, "/tf_static", latched),
        domain.collect_messages(Image, "/camera/image_raw"),
    )
    domain.start_process(*REPLAY, bag, "--rate", 50)
    tree = StaticTransformTree()
    tree.add_message(domain.wait_until(lambda: received, "the transforms")[0])
    assert np.allclose(
        tree.lookup_transform("base_link", "optical"),
        make_transform_from_quaternion((2, 0, 1), (1, 0, 0, 0)),
    )
