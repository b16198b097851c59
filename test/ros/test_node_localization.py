"""The node builds a map, and then localizes a robot that starts in it and is kidnapped."""

from dataclasses import replace

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from localizing_robot import LocalizingRobot
from nav_msgs.msg import OccupancyGrid
from odometry_messages import make_odometry_of_type
from ros_domain import RosTestDomain
from running_detector import LATCHED, OK, WARN
from std_srvs.srv import SetBool, Trigger
from tf2_msgs.msg import TFMessage

from denseloop_ros import LoopDetector
from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.messages.poses import extract_pose
from denseloop_ros.metric.pose_with_covariance import PoseWithCovariance
from denseloop_ros.metric.rigid import T_BODY_OPTICAL, invert_transform, make_transform
from denseloop_ros.nodes.convert import make_stamped_pose_message
from denseloop_ros.sim import Drive
from denseloop_ros.sim.drive import T_BASE_CAMERA
from tools.scenarios.visit import Visit

DRIVE = Drive(drift=0.002)
LAP = DRIVE.lap_start(1)


def set_mapping(domain, enabled):
    return domain.call_service(SetBool, "/denseloop/mapping", SetBool.Request(data=enabled)).success


def test_node_localizes_in_saved_map_after_restart_and_kidnap(domain, tmp_path):
    mapper = LocalizingRobot(domain, save_map=tmp_path / "site.map")
    first = list(Visit(DRIVE, range(24)))
    mapper.drive_frames(first[:20])
    stored = mapper.wait_for_diagnostics()["stored_keyframes"]
    assert not domain.call_service(Trigger, "/denseloop/relocalize").success
    assert set_mapping(domain, False)
    mapper.drive_frames(first[20:])
    health = mapper.wait_for_diagnostics()
    assert (health["stored_keyframes"], health["mapping"], health["level"]) == (stored, "False", OK)
    assert mapper.process.stop_with_signal() == 0
    domain.wait_until(lambda: not domain.node.count_publishers("/denseloop/frames_done"))

    initial = domain.collect_messages(PoseWithCovarianceStamped, "/initialpose")
    robot = LocalizingRobot(domain, map=tmp_path / "site.map", initial_pose=True)
    visit = Visit(DRIVE, [35, 36, *range(LAP + 14, LAP + 18), *range(LAP + 3, LAP + 8)])
    frames = list(visit)
    robot.drive_frames(frames[:2])
    health = robot.wait_for_diagnostics()
    assert (health["localisation"], health["level"]) == ("lost", WARN)
    assert not (robot.poses or robot.corrections or initial or set_mapping(domain, True))

    robot.drive_frames(frames[2:])
    assert robot.wait_for_diagnostics()["localisation"] == "localised"
    poses, transforms = robot.compute_errors(visit, DRIVE.base_pose(0))
    assert np.nanmax(poses) < 0.15 and np.flatnonzero(np.isnan(poses)).tolist() == [0, 1]
    # Frame 6's odometry arrives before its image reveals the kidnap.
    assert np.nanmax(np.delete(transforms, 6)) < 0.15
    assert [each.header.stamp.sec - 1 for each in initial] == [2, 6]

    assert all((each.pose.covariance >= 0).all() for each in initial)  # As Nav2's AMCL requires.
    assert "initialpose" not in robot.process.log  # It ignores its own.

    late = domain.collect_messages(PoseWithCovarianceStamped, "/denseloop/pose", LATCHED)
    amcl = domain.collect_messages(PoseWithCovarianceStamped, "/initialpose")
    for received in (late, amcl):
        assert np.allclose(
            extract_pose(domain.wait_until(received.copy)[0]), extract_pose(robot.poses[-1])
        )
    assert late[0].header.frame_id == "map" and 0 < late[0].pose.covariance[0] < 0.01

    robot.drive_frames([replace(frames[-1], stamp_ns=DRIVE.stamp_ns(99), odometry=np.eye(4))])
    assert robot.corrections[-1].header.stamp.sec == len(visit)  # None for a restarted odometry.


def test_namespaced_node_follows_tf_initial_pose_and_relocalize(tmp_path):
    """An EKF owns TF, which repeats the camera's body frame. The global TF is another robot's."""
    with LoopDetector(threads=1, save_map=tmp_path / "site.map") as detector:
        list(detector.run(replace(DRIVE[n], extrinsics=T_BASE_CAMERA) for n in range(20)))
    visit = Visit(DRIVE, [35, 36, 37, *range(LAP + 5, LAP + 10)])
    frames = [replace(frame, optical_frame="camera_link") for frame in visit]
    truth = [DRIVE.base_pose(index) for index in visit.indices]
    ekf_poses = [make_transform((5, 0.3 * n, 0), (0, 0, 1)) @ visit.odometry[n] for n in range(8)]
    T_base_body = T_BASE_CAMERA @ invert_transform(T_BODY_OPTICAL)

    with RosTestDomain(tmp_path, namespace="robot1") as domain:
        messages, global_messages = (domain.collect_messages(TFMessage, t) for t in ("tf", "/tf"))
        robot = LocalizingRobot(domain, map=tmp_path / "site.map", camera_pose="", publish_tf=True)
        other_tf, tf = (domain.node.create_publisher(TFMessage, t, 100) for t in ("/tf", "tf"))
        domain.wait_until(lambda: {each.get_subscription_count() for each in (other_tf, tf)} == {2})
        initial = domain.create_matched_publisher(PoseWithCovarianceStamped, "initialpose")
        other_tf.publish(make_odometry_of_type("TF", np.eye(4), 0, "base_link", "camera_link"))

        def drive_frames(*frame_ids):
            for frame in (frames[frame_id] for frame_id in frame_ids):
                stamp_ns = frame.stamp_ns
                tf.publish(make_odometry_of_type("TF", T_base_body, 0, "base_link", "camera_link"))
                tf.publish(make_odometry_of_type("TF", ekf_poses[frame.id], stamp_ns))
                robot.drive_frames([frame], waits_until_idle=False)

        drive_frames(0)
        clicked = PoseWithCovariance(truth[0], np.diag([0.25, 0.25, 0, 0, 0, 0.07]))
        for frame_id, text in ("odom", "its frame is 'odom'"), ("map", "as given on initialpose"):
            assert not robot.poses
            initial.publish(make_stamped_pose_message(clicked, 0, frame_id))
            robot.wait_for_log(text)
        drive_frames(1, 2)
        domain.wait_until(lambda: len(robot.poses) == 2, "poses outside the mapped area")
        assert robot.poses[-1].pose.covariance[0] >= 0.2

        robot.call_trigger("relocalize")
        assert robot.wait_for_diagnostics()["localisation"] == "lost"
        drive_frames(*range(3, 8))
        assert robot.wait_for_diagnostics()["localisation"] == "localised"
        assert np.nanmax(robot.compute_errors(visit, np.eye(4))[0]) < 0.1
        (grid,) = domain.wait_until(domain.collect_messages(OccupancyGrid, "map", LATCHED).copy)
        assert "body frame" in robot.process.log and len(global_messages) == 1

    cells, origin = np.reshape(grid.data, (grid.info.height, -1)), grid.info.origin.position
    column, row = ((truth[4][:2, 3] - (origin.x, origin.y)) / grid.info.resolution).astype(int)
    assert (grid.header.frame_id, cells[row, column], cells.max()) == ("map", 0, 100)

    transforms = [each.transforms[0] for each in messages]
    transforms = [each for each in transforms if each.header.frame_id == "map"]
    assert len(transforms) >= 4
    for transform, correction in zip(transforms, robot.corrections, strict=True):
        assert get_stamp_ns(transform) == get_stamp_ns(correction) + 10**9
        # Each is sent with a frame's odometry, and so rests on the frame before.
        frame_id = correction.header.stamp.sec - 2
        error = extract_pose(transform) @ ekf_poses[frame_id] - truth[frame_id]
        assert np.linalg.norm(error[:3, 3]) < 0.1
