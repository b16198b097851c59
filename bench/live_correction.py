"""The trajectory error of the two live nodes on the generated drive, for each kind of odometry.

tools/in-ros python bench/live_correction.py
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "test" / "ros"))
from diagnostic_msgs.msg import DiagnosticArray
from odometry_messages import get_message_type, make_odometry_of_type
from ros_domain import RosTestDomain
from running_detector import LATCHED, TOPIC, RunningDetector
from sensor_msgs.msg import CameraInfo, Image

from denseloop_ros.nodes.convert import make_camera_info_message, make_header, make_image_message
from denseloop_ros.sim.demo_results import compute_trajectory_error
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive

DRIVE = Drive()
KINDS = ["Odometry", "PoseStamped", "PoseWithCovarianceStamped", "TF"]
CAMERAS = ["depth", "one camera", "one camera, uncalibrated"]


def run_nodes(domain, frames, kind, camera):
    """Return the corrected positions and the loops, for one `kind` of odometry and `camera`."""
    topic, optical_frame = "/tf" if kind == "TF" else "/odom", frames[0].optical_frame
    static = domain.node.create_publisher(get_message_type("TF"), "/tf_static", LATCHED)
    static.publish(make_odometry_of_type("TF", T_BASE_CAMERA, 0, "base_link", optical_frame))
    if "uncalibrated" not in camera:
        info = domain.node.create_publisher(CameraInfo, "/camera/camera_info", LATCHED)
        info.publish(make_camera_info_message(DRIVE.calibration, make_header(0, optical_frame)))
    poses = domain.node.create_publisher(get_message_type(kind), topic, 1000)
    detector = RunningDetector(domain, odometry=topic, depth="/depth" if camera == "depth" else "")
    reports = domain.collect_messages(DiagnosticArray, "/graph_diagnostics")
    remap = {"/diagnostics": "/graph_diagnostics"}
    node = domain.start_node(
        "pose_graph_node",
        odometry=topic,
        output=domain.directory,
        remap=remap,
    )
    domain.wait_until(lambda: poses.get_subscription_count() >= 2 and len(reports) > 1)
    images, depths = (
        domain.create_matched_publisher(Image, TOPIC),
        domain.node.create_publisher(Image, "/depth", 10),
    )
    domain.wait_until(lambda: camera != "depth" or depths.get_subscription_count())
    for frame in frames:
        header = make_header(frame.stamp_ns, optical_frame)
        poses.publish(make_odometry_of_type(kind, frame.odometry, frame.stamp_ns))
        depths.publish(make_image_message(frame.depth, header))
        detector.send_messages(images, [make_image_message(frame.image, header)])

    def get_counts():
        return {pair.key: int(pair.value) for pair in reports[-1].status[0].values}

    domain.wait_until(lambda: get_counts()["odometry"] == len(frames))
    report_count = len(reports)
    domain.wait_until(
        lambda: len(reports) > report_count + 1 and get_counts()["loops"] == len(detector.loops)
    )
    assert node.stop_with_signal() == 0, node.log
    return np.loadtxt(domain.directory / "optimized.tum")[:, 1:4], detector.loops


def main():
    argparse.ArgumentParser(usage=__doc__).parse_args()
    frames = list(DRIVE)
    truth = np.array([DRIVE.base_pose(index)[:3, 3] for index in range(len(DRIVE))])
    odometry_error_m = compute_trajectory_error(
        truth, np.array([frame.odometry[:3, 3] for frame in frames])
    )
    print(f"The odometry alone: {odometry_error_m:.3f} m")
    for camera in CAMERAS:
        for kind in KINDS:
            with tempfile.TemporaryDirectory() as directory, RosTestDomain(directory) as domain:
                positions, loops = run_nodes(domain, frames, kind, camera)
            error = compute_trajectory_error(truth, positions)
            false_count = sum(
                not DRIVE.is_true_loop(loop.query_id, loop.match_id) for loop in loops
            )
            print(
                f"{camera}, {kind}: {error:.3f} m, {error / odometry_error_m:.2f} of it; "
                f"{len(loops)} loops, "
                f"{sum(loop.has_pose for loop in loops)} with a pose, {false_count} false",
                flush=True,
            )


if __name__ == "__main__":
    main()
