"""Plays frames through the detector node, and shows what a subscriber receives."""

import argparse
import sys
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Frame
from denseloop_ros.io.source import DamagedFrame, Recording, open_source
from denseloop_ros.metric.rigid import compute_quaternion
from denseloop_ros.nodes.demo.outputs import open_demo_outputs
from denseloop_ros.nodes.demo.runner import DemoRunner, open_demo_runner
from denseloop_ros.result import Loop
from denseloop_ros.sim.demo_results import write_demo_results
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive

_PROBE_FRAME_COUNT = 10  # Frames that are inspected to find which topics a recording needs.


def play_drive(output_directory: Path) -> None:
    drive = Drive()

    def label_loop(loop: Loop) -> str:
        return "true" if drive.is_true_loop(loop.query_id, loop.match_id) else "FALSE"

    print(f"Driving two laps of a generated building: {len(drive)} frames with depth and odometry.")
    with open_demo_outputs(output_directory) as (writer, work_directory):
        with open_demo_runner(
            writer, lambda loop: print(f"{_format_loop(loop)}  {label_loop(loop)}")
        ) as runner:
            camera_pose = [
                *T_BASE_CAMERA[:3, 3].tolist(),
                *compute_quaternion(T_BASE_CAMERA).tolist(),
            ]
            runner.start_node("pose_graph_node", camera_pose=camera_pose, output=work_directory)
            _run_detector(runner, drive, work_directory)
            runner.wait_for_counts("pose_graph", loops=len(runner.loops), odometry=len(drive))
        odometry_error_m, optimized_error_m = write_demo_results(
            drive, runner.accepted_loops, work_directory
        )
    false_count = [label_loop(loop) for loop in runner.accepted_loops].count("FALSE")
    print(f"\n{len(runner.accepted_loops)} loops, {false_count} false.")
    print(
        f"Trajectory error (ATE): {odometry_error_m:.3f} m by odometry, "
        f"{optimized_error_m:.3f} m optimised."
    )
    print(f"See {output_directory}/: report.html, trajectory.png, loops.csv, and the .tum files.")
    if false_count or not runner.accepted_loops:
        raise DenseLoopError("the drive should give loops, and no false one")


def play_source(path: Path, topic: str | None, output_directory: Path) -> None:
    source = open_source(path, [topic] if topic else [])
    print(f"Playing {source.length} frames of {path}.")
    with open_demo_outputs(output_directory, source.files) as (writer, work_directory):
        with open_demo_runner(writer, lambda loop: print(_format_loop(loop))) as runner:
            _run_detector(runner, source, work_directory)
        if source.truncation_reason:
            raise DenseLoopError(source.truncation_reason)
    print(
        f"\n{len(runner.accepted_loops)} loops. See {output_directory}/: report.html and loops.csv."
    )


def _run_detector(
    runner: DemoRunner, items: Iterable[Frame | DamagedFrame], output_directory: Path
) -> None:
    remaining = iter(items)
    probed = list(islice(remaining, _PROBE_FRAME_COUNT))
    frames = [each for each in probed if isinstance(each, Frame)]
    topics: dict[str, Any] = {"image": "camera/image_raw"}
    for name, topic in ("depth", "camera/depth"), ("right", "camera/right/image_raw"):
        if any(getattr(frame, name) is not None for frame in frames):
            topics[name] = topic
    if any(frame.odometry is not None for frame in frames):
        topics["odometry"] = "odom"
    runner.start_node(
        "denseloop_node",
        lossless=True,
        threads=0,
        report=output_directory / "report.html",
        **topics,
    )
    runner.play_frames(chain(probed, remaining), items if isinstance(items, Recording) else None)


def _format_loop(loop: Loop) -> str:
    return f"loop: frame {loop.query_id:4} is frame {loop.match_id:4}  score {loop.score:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m denseloop_ros.nodes.demo", description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="a directory, video or bag")
    parser.add_argument("--topic", help="the camera, if a bag has several")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the results go")
    arguments = parser.parse_args()
    try:
        if arguments.source:
            play_source(arguments.source, arguments.topic, arguments.out)
        else:
            play_drive(arguments.out)
    except (DenseLoopError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
