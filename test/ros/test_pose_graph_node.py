"""The pose graph node: each odometry type, and when its frame may be called the map frame."""

import numpy as np
from denseloop_ros.msg import LoopClosure, MapInUse
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import TransformStamped
from localizing_robot import CAMERA_POSE
from nav_msgs.msg import Odometry
from odometry_messages import get_message_type, make_odometry_of_type
from running_detector import (
    DRIVE,
    LATCHED,
    RunningGraph,
    get_frames,
)

from denseloop_ros import LoopDetector
from denseloop_ros.metric.rigid import invert_transform, make_transform
from denseloop_ros.nodes.convert import make_header


def wait_for_status(domain, reports, node, condition):
    def find_status():
        for status in (report.status[0] for report in reports[::-1]):
            if status.name.startswith(node):
                values = {each.key: each.value for each in status.values}
                values["message"] = status.message
                return condition(values) and values

    return domain.wait_until(find_status, f"a matching report of {node}")


def make_odometry(type_name, index, parent="odom"):
    return make_odometry_of_type(type_name, DRIVE.odometry(index), DRIVE.stamp_ns(index), parent)


def test_pose_graph_node_accepts_each_odometry_type(domain, tmp_path):
    reports = domain.collect_messages(DiagnosticArray, "/diagnostics")
    domain.node.create_publisher(Odometry, "/wheels", 1)
    node = domain.start_node("pose_graph_node", odometry="/pose", output=tmp_path)
    wait_for_status(
        domain, reports, "pose_graph", lambda values: "to one of /wheels" in values["message"]
    )
    type_names = ["PoseStamped", "PoseWithCovarianceStamped", "Odometry", "TF"]
    for index, type_name in enumerate(type_names):
        publisher = domain.create_matched_publisher(get_message_type(type_name), "/pose")
        publisher.publish(make_odometry(type_name, index))
        wait_for_status(
            domain, reports, "pose_graph", lambda values, n=index: values["odometry"] == str(n + 1)
        )
        domain.node.destroy_publisher(publisher)
        domain.wait_until(lambda: not domain.node.count_publishers("/pose"))
    assert node.stop_with_signal() == 0
    expected = [DRIVE.odometry(index)[:3, 3] for index in range(len(type_names))]
    assert np.allclose(np.loadtxt(tmp_path / "optimized.tum")[:, 1:4], expected)


def test_pose_graph_node_keeps_graph_after_timestamp_faults(domain, tmp_path):
    reports = domain.collect_messages(DiagnosticArray, "/diagnostics")
    node = domain.start_node("pose_graph_node", output=tmp_path)
    publisher, offsets_s = domain.create_matched_publisher(Odometry, "/odom"), {6: -3, 9: 3600}
    for index in range(12):
        stamp = DRIVE.stamp_ns(index + offsets_s.get(index, 0))
        publisher.publish(make_odometry_of_type("Odometry", DRIVE.odometry(index), stamp, "odom"))
    wait_for_status(domain, reports, "pose_graph", lambda values: values["odometry"] == "12")
    assert node.stop_with_signal() == 0 and not (tmp_path / "optimized_2.tum").exists()
    expected = [DRIVE.odometry(index)[:3, 3] for index in range(12) if index not in offsets_s]
    assert np.allclose(np.loadtxt(tmp_path / "optimized.tum")[:, 1:4], expected)


def test_tf_odometry_lists_ambiguous_pairs_and_accepts_named_pair(domain):
    reports = domain.collect_messages(DiagnosticArray, "/diagnostics")
    domain.start_node("pose_graph_node", odometry="/robot/tf", namespace="unsure")
    domain.start_node("pose_graph_node", odometry="/robot/tf:b/odom.base_link", namespace="told")
    publisher = domain.create_matched_publisher(get_message_type("TF"), "/robot/tf")
    domain.wait_until(lambda: publisher.get_subscription_count() == 2 and len(reports) > 2)
    for parent in ("a/odom", "b/odom"):
        publisher.publish(make_odometry("TF", 0, parent))
    names = "/robot/tf:a/odom.base_link, /robot/tf:b/odom.base_link"
    assert (
        wait_for_status(domain, reports, "unsure", lambda values: names in values["message"])[
            "odometry"
        ]
        == "0"
    )
    wait_for_status(domain, reports, "told", lambda values: values["odometry"] == "1")


def test_pose_graph_node_withholds_correction_for_saved_map(domain, tmp_path):
    with LoopDetector(threads=1, save_map=tmp_path / "site.map") as detector:
        list(detector.run(frame.image for frame in get_frames()[:3]))
    reports = domain.collect_messages(DiagnosticArray, "/diagnostics")
    corrections = domain.collect_messages(TransformStamped, "/pose_graph/map_to_odom")
    domain.start_node("pose_graph_node")
    publisher = domain.create_matched_publisher(Odometry, "/odom")

    def publish_step(index, text):
        wait_for_status(
            domain, reports, "pose_graph", lambda values: not index or text in values["message"]
        )
        publisher.publish(make_odometry("Odometry", index))
        wait_for_status(
            domain, reports, "pose_graph", lambda values: values["odometry"] == str(index + 1)
        )

    publish_step(0, "")
    detector = domain.start_node(threads=1, map=tmp_path / "site.map")
    publish_step(1, "site.map is not known")
    assert detector.stop_with_signal() == 0 and not corrections

    detector = domain.start_node(threads=1, save_map=tmp_path / "new.map")
    publish_step(2, "Optimising")
    assert [each.header.frame_id for each in domain.wait_until(lambda: corrections)] == ["map"]

    # A detector that localizes owns the transform, even in a map that it has just begun.
    assert detector.stop_with_signal() == 0
    maps = domain.node.create_publisher(MapInUse, "/loop_closures/map", LATCHED)
    maps.publish(MapInUse(path="new.map", has_earlier_runs=True))
    wait_for_status(domain, reports, "pose_graph", lambda values: "new.map" in values["message"])
    reports.clear()
    maps.publish(MapInUse(path="new.map", localises=True))
    publish_step(3, "Optimising")
    assert len(corrections) == 1


def test_pose_graph_node_reads_inverted_tf_chain_and_survives_invalid_loops(domain, tmp_path):
    static = domain.node.create_publisher(get_message_type("TF"), "/tf_static", LATCHED)
    T_base_footprint = make_transform((0, 0, -0.1))
    static.publish(make_odometry_of_type("TF", T_base_footprint, 0, "base_link", "base_footprint"))
    graph = RunningGraph(
        domain, odometry="/tf:odom.base_link", output=tmp_path, camera_pose=CAMERA_POSE
    )
    tf = domain.create_matched_publisher(get_message_type("TF"), "/tf")
    loops = domain.create_matched_publisher(LoopClosure, "/loop_closures")
    graph.wait_for_diagnostics()
    for index in range(len(DRIVE)):
        inverse = invert_transform(DRIVE.odometry(index) @ T_base_footprint)
        stamp_ns = DRIVE.stamp_ns(index)
        tf.publish(make_odometry_of_type("TF", inverse, stamp_ns, "base_footprint", "odom"))
    for index, variance in enumerate([np.nan, 0.0, -1.0, np.inf, 1e-300]):
        loop = LoopClosure(has_pose=True, query_id=index)
        loop.header = make_header(DRIVE.stamp_ns(DRIVE.lap_start(1) + index))
        loop.match_header = make_header(DRIVE.stamp_ns(index))
        loop.pose.covariance = np.diag(np.full(6, variance)).ravel()
        loops.publish(loop)
    graph.wait_for_counts(odometry=len(DRIVE), loops_used=5, loops_loose=5)
    assert graph.process.stop_with_signal() == 0
    assert np.allclose(np.loadtxt(tmp_path / "optimized.tum")[0, 1:4], DRIVE.odometry(0)[:3, 3])
