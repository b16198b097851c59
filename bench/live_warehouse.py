"""The warehouse through real ROS 2: Monday is mapped, and Tuesday is localized in that map.

    tools/in-ros python bench/live_warehouse.py OUTPUT_DIRECTORY [RUN ...]

A mapping run writes `loops.csv` and the pose graph node's files, for `score_poses.py`. Tuesday runs
in a namespace, where a stand-in for an EKF owns TF while the odometry topic drifts.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "test/ros")]

from localizing_robot import LocalizingRobot  # noqa: E402
from odometry_messages import make_odometry_of_type  # noqa: E402
from ros_domain import RosTestDomain  # noqa: E402
from running_detector import LATCHED, RunningDetector, RunningGraph  # noqa: E402
from scipy.spatial.transform import Rotation  # noqa: E402
from tf2_msgs.msg import TFMessage  # noqa: E402

from denseloop_ros.io.messages.fields import get_stamp_ns  # noqa: E402
from denseloop_ros.io.messages.poses import extract_pose  # noqa: E402
from denseloop_ros.io.outputs.loops_csv import LoopsWriter  # noqa: E402
from denseloop_ros.io.outputs.output_set import OutputSet  # noqa: E402
from denseloop_ros.io.source import open_source  # noqa: E402
from denseloop_ros.localization.export import read_layout  # noqa: E402
from denseloop_ros.metric import rigid  # noqa: E402
from denseloop_ros.nodes.convert import parse_loop_message  # noqa: E402
from denseloop_ros.pose_graph.files import write_tum  # noqa: E402
from denseloop_ros.sim.demo_results import compute_trajectory_error  # noqa: E402

DATA_DIRECTORY = ROOT.parent / "shared" / "data"
CAMERA_POSE = [0.2, 0.0, 0.8, -1.5708, 0.0, -1.5708]
T_BASE_CAMERA = rigid.make_transform_from_angles(CAMERA_POSE[:3], *CAMERA_POSE[3:])
MAPPING_RUNS = "depth", "one_camera", "no_odometry"
LOCALIZING_RUNS = {"tuesday_depth": "depth", "tuesday_one_camera": "one_camera"}  # And their maps.


def read_frames(day, has_depth, has_odometry=True):
    directory = DATA_DIRECTORY / f"warehouse_{day}"
    odometry = directory / "odometry.tum" if has_odometry else None
    for frame in open_source(directory, odometry=odometry).frames():
        yield frame if has_depth else replace(frame, depth=None)


def read_truth(day):
    """Return a function from a stamp in nanoseconds to the optical frame's true pose."""
    rows = np.loadtxt(DATA_DIRECTORY / f"warehouse_{day}" / "groundtruth.txt")
    poses = [rigid.make_transform_from_quaternion(row[1:4], row[4:]) for row in rows]
    return lambda stamp_ns: poses[abs(rows[:, 0] - stamp_ns / 1e9).argmin()]


def write_loops(path, detector):
    with OutputSet({"loops": path}) as outputs:
        writer = LoopsWriter(outputs, path)
        for message in detector.loops:
            writer.write_loop(parse_loop_message(message))
        writer.retract_loops(list(map(parse_loop_message, detector.retractions)))
        outputs.commit()


def map_monday(directory, run):
    has_depth, has_odometry = run != "one_camera", run != "no_odometry"
    inputs = {"depth": "camera/depth"} if has_depth else {}
    inputs |= {"odometry": "odom"} if has_odometry else {}
    with RosTestDomain(directory) as domain:
        graph = RunningGraph(domain, output=directory)
        detector = RunningDetector(
            domain,
            lossless=True,
            save_map=directory / "site.map",
            camera_pose=CAMERA_POSE,
            **inputs,
        )
        graph.wait_for_diagnostics()
        loops = detector.play_frames(read_frames("monday", has_depth, has_odometry))
        assert detector.process.stop_with_signal() == 0, detector.process.log
        health = graph.wait_for_counts(loops=len(loops), loops_retracted=len(detector.retractions))
        assert graph.process.stop_with_signal() == 0, graph.process.log
    write_loops(directory / "loops.csv", detector)
    frames = read_frames("monday", has_depth=False)
    write_tum(directory / "odometry.tum", ((frame.stamp_ns, frame.odometry) for frame in frames))
    rows, get_truth = np.loadtxt(directory / "optimized.tum"), read_truth("monday")
    T_camera_output = rigid.invert_transform(T_BASE_CAMERA) if has_odometry else np.eye(4)
    truth = np.array([get_truth(stamp_s * 1e9) @ T_camera_output for stamp_s in rows[:, 0]])
    print(
        f"{run}: {len(loops)} loops, {len(detector.retractions)} retracted, "
        f"{health['loops_used']:.0f} in the graph node; ATE "
        f"{compute_trajectory_error(truth[:, :3, 3], rows[:, 1:4]):.3f} m over {len(rows)} poses; "
        f"{len(read_layout(directory / 'site.map').poses)} poses in the map",
        flush=True,
    )


def estimate_map_alignment(path):
    """Return `T_world_map`, by the best rigid fit of the keyframes in the map at `path`."""
    stamps_ns, poses = zip(*read_layout(path).poses, strict=True)
    positions = np.array(poses)[:, :3, 3]
    truth = np.array(list(map(read_truth("monday"), stamps_ns)))[:, :3, 3]
    centers = truth.mean(axis=0), positions.mean(axis=0)
    rotation = Rotation.align_vectors(truth - centers[0], positions - centers[1])[0]
    return rigid.make_transform(centers[0] - rotation.apply(centers[1]), rotation.as_rotvec())


def localize_tuesday(directory, run, map_path):
    get_truth, T_camera_base = read_truth("tuesday"), rigid.invert_transform(T_BASE_CAMERA)
    T_odom_world, has_depth = rigid.make_transform((3, -2, 0), (0, 0, 1)), run == "tuesday_depth"

    def get_ekf_pose(stamp_ns):
        return T_odom_world @ get_truth(stamp_ns) @ T_camera_base

    with RosTestDomain(directory, namespace="robot1") as domain:
        tf_messages = domain.collect_messages(TFMessage, "tf")
        static = domain.node.create_publisher(TFMessage, "tf_static", LATCHED)
        static.publish(make_odometry_of_type("TF", T_BASE_CAMERA, 0, "base_link", "camera"))
        ekf = domain.node.create_publisher(TFMessage, "tf", 1000)
        robot = LocalizingRobot(
            domain, has_depth, map=map_path, camera_pose="", publish_tf=True, lossless=True
        )

        def generate_frames():
            for frame in read_frames("tuesday", has_depth):
                pose = get_ekf_pose(frame.stamp_ns)
                ekf.publish(make_odometry_of_type("TF", pose, frame.stamp_ns))
                yield frame

        robot.play_frames(generate_frames())
        frame_count = robot.done_count
    T_world_map, offsets_m = estimate_map_alignment(map_path), []
    for transform in (each for message in tf_messages for each in message.transforms):
        if transform.header.frame_id == "map":
            stamp_ns = get_stamp_ns(transform) - 10**9
            pose = T_world_map @ extract_pose(transform) @ get_ekf_pose(stamp_ns)
            offsets_m.append((pose - get_truth(stamp_ns) @ T_camera_base)[:3, 3])
    errors_m, planar_errors_m = (np.linalg.norm(np.array(offsets_m)[:, :n], axis=1) for n in (3, 2))
    print(
        f"{run}: {len(errors_m)} transforms for {frame_count} frames; through TF the base is "
        f"{np.median(errors_m):.3f} m off in the median, and {max(errors_m):.3f} m at worst "
        f"({max(planar_errors_m):.3f} m in x and y); {(errors_m > 0.15).sum()} exceed 0.15 m",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("runs", nargs="*", default=[*MAPPING_RUNS, *LOCALIZING_RUNS])
    arguments = parser.parse_args()
    for run in arguments.runs:
        (directory := arguments.output_directory / run).mkdir(parents=True)
        if run in MAPPING_RUNS:
            map_monday(directory, run)
        else:
            map_path = arguments.output_directory / LOCALIZING_RUNS[run] / "site.map"
            localize_tuesday(directory, run, map_path)


if __name__ == "__main__":
    main()
