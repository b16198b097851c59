"""Times each feature against plain detection of the same frames, in CPU time on one thread.

    python bench/features.py DATA [--parts python command node] [--sizes small long wide]

Poses, `correct` and `locate` get a generated drive. The others get `new_college_right`, which a rig
shares among its cameras. A long input has ten times the frames of a small one, and a wide one has
twelve times the pixels. `node` needs `make build` and `tools/in-ros`, so it runs only if named.
"""

import argparse
import logging
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "test/io"), str(ROOT / "test/ros")]

import io_samples as samples  # noqa: E402
from maps import list_frame_files, read_images  # noqa: E402

from denseloop_ros import LoopDetector  # noqa: E402
from denseloop_ros.evaluate.report import Report  # noqa: E402
from denseloop_ros.frame import Frame  # noqa: E402
from denseloop_ros.io.source import open_source  # noqa: E402
from denseloop_ros.sim import Drive  # noqa: E402
from denseloop_ros.sim.bag import write_bag  # noqa: E402

SIZES = {"small": (80, 320), "long": (800, 320), "wide": (80, 1120)}  # Frame count and width.
RIG_CAMERA_COUNTS = 4, 16
SEED = 21  # Of a drive that nothing was tuned on.
PERIOD_NS = 10**8


class Inputs:
    """The frames of one size, and the files that hold them."""

    def __init__(self, data, count, width, directory):
        self.directory = directory
        self.drive = Drive(SEED, laps=count / Drive().lap_start(1), width=width, depth_noise=0.002)
        self.depth_frames = list(self.drive)
        self.monocular_frames = [replace(frame, depth=None) for frame in self.depth_frames]
        self.plain_frames = [
            Frame(frame.image, frame.id, frame.stamp_ns) for frame in self.depth_frames
        ]
        self.bag = write_bag(self.drive, directory / "drive")
        self.image_directory = samples.write_images(
            directory / "views",
            [f"{frame.id}.jpg" for frame in self.plain_frames],
            [frame.image for frame in self.plain_frames],
        )
        self.map = directory / "drive.map"
        run_cli("correct", self.bag, "--save-map", self.map, "-o", directory / "out")

        street_images = read_images(list_frame_files(data / "new_college_right")[:count])
        self.street_images = [cv2.resize(image, (width, width * 3 // 4)) for image in street_images]
        encoded = samples.encode_video_packets(self.street_images, "h264", "bframes=0:qp=26")
        self.packets = {
            "jpeg": [samples.encode_image_file(image, ".jpg") for image in self.street_images],
            "h264": [packet for _, packet in encoded],
        }

    def make_rig_frames(self, camera_count):
        frames_per_camera = len(self.street_images) // camera_count
        return [
            Frame(
                self.street_images[camera * frames_per_camera + index],
                index,
                samples.START_NS + index * PERIOD_NS,
                f"c{camera}",
            )
            for index in range(frames_per_camera)
            for camera in range(camera_count)
        ]

    def write_street_bag(self, codec, camera_count=1):
        path, frames_per_camera = (
            self.directory / f"{codec}_{camera_count}",
            len(self.street_images) // camera_count,
        )
        messages = (
            (
                f"/c{camera}/image_raw/compressed",
                samples.make_compressed_message(
                    self.packets[codec][camera * frames_per_camera + index],
                    codec,
                    samples.START_NS + index * PERIOD_NS,
                ),
            )
            for index in range(frames_per_camera)
            for camera in range(camera_count)
        )
        return path if path.exists() else samples.write_bag(path, "mcap", messages)


def print_ratios(seconds):
    """Print each time in `seconds` as a ratio to the first, which is plain detection."""
    baseline, *others = seconds
    print("  " + ", ".join(f"{name} {seconds[name] / seconds[baseline]:.2f}×" for name in others))


def time_interleaved(runs):
    """Return the CPU seconds of each generator. They alternate every 16 frames, for equal load."""
    seconds, active_runs = dict.fromkeys(runs, 0.0), dict(runs)
    for run in runs.values():
        next(run)  # Start-up is not timed.
    while active_runs:
        for name, run in list(active_runs.items()):
            start = time.process_time()
            if not any([next(run, False) for _ in range(16)]):
                del active_runs[name]
            seconds[name] += time.process_time() - start
    return seconds


def iterate_detection(frames, camera_count=1, report_path=None):
    collector, frames = Report("report"), iter(frames)
    with LoopDetector(threads=1, device="cpu") as detector:
        yield
        for rig_frames in zip(*[frames] * camera_count, strict=False):
            for result in detector.process_batch(rig_frames):
                if report_path:
                    collector.add(result)
                yield True
        if report_path:
            collector.write(report_path)


def iterate_localization(frames, path):
    with LoopDetector(map=path, threads=1, device="cpu") as detector:
        yield
        for frame in frames:
            detector.locate(frame.image)
            yield True


def time_python_api(inputs):
    runs = {
        "plain": iterate_detection(inputs.plain_frames),
        "poses from depth": iterate_detection(inputs.depth_frames),
        "from one camera": iterate_detection(inputs.monocular_frames),
        "locate": iterate_localization(inputs.plain_frames, inputs.map),
    }
    print_ratios(time_interleaved(runs))
    runs = {
        "plain": iterate_detection(inputs.make_rig_frames(1)),
        "report": iterate_detection(
            inputs.make_rig_frames(1), report_path=inputs.directory / "report.html"
        ),
    }
    print_ratios(
        time_interleaved(
            runs
            | {
                f"rig of {n}": iterate_detection(inputs.make_rig_frames(n), n)
                for n in RIG_CAMERA_COUNTS
            }
        )
    )
    bags = {
        name: open_source(inputs.write_street_bag(name), threads=1) for name in ("jpeg", "h264")
    }
    seconds = time_interleaved(
        {name: iterate_detection(bag.frames()) for name, bag in bags.items()}
    )
    print_ratios({"plain": seconds["jpeg"], "H.264 bag": seconds["h264"]})


def run_cli(*arguments):
    """Run `denseloop` with `arguments`, and return the CPU seconds of the whole process."""

    def get_children_cpu_s():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, cli_arguments = (
        get_children_cpu_s(),
        [*map(str, arguments), "--threads", "1", "--device", "cpu"],
    )
    command = [sys.executable, "-m", "denseloop_ros.cli", *cli_arguments]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    return get_children_cpu_s() - start


def time_commands(inputs):
    def time_detect(*arguments):
        return run_cli("detect", *arguments, "-o", inputs.directory / "loops.csv")

    def time_correct(*arguments):
        return run_cli("correct", inputs.bag, *arguments, "-o", inputs.directory / "out")

    def time_rig(camera_count):
        topics = (f"--topic=/c{camera}/image_raw" for camera in range(camera_count))
        return time_detect(inputs.write_street_bag("jpeg", camera_count), *topics)

    no_depth, poses_path = ("--depth-topic", "none"), inputs.directory / "poses.csv"
    print_ratios(
        {
            "plain": time_detect(
                inputs.bag, *no_depth, "--info-topic", "none", "--odometry", "none"
            ),
            "correct with depth": time_correct(),
            "with one camera": time_correct(*no_depth),
            "locate": run_cli(
                "locate", inputs.image_directory, "--map", inputs.map, "-o", poses_path
            ),
        }
    )
    seconds = {
        "plain": time_rig(1),
        "report": time_detect(
            inputs.write_street_bag("jpeg"), "--report", inputs.directory / "report.html"
        ),
        "H.264 bag": time_detect(inputs.write_street_bag("h264")),
    }
    print_ratios(seconds | {f"rig of {n}": time_rig(n) for n in RIG_CAMERA_COUNTS})


def time_nodes(inputs):
    import psutil
    from ros_domain import RosTestDomain
    from running_detector import TOPIC, RunningDetector
    from sensor_msgs.msg import CompressedImage

    from denseloop_ros.nodes.convert import make_header

    def time_node(feed_frames, **parameters):
        """Return the CPU seconds of the node, without its start-up."""
        with tempfile.TemporaryDirectory() as directory, RosTestDomain(directory) as domain:
            detector = RunningDetector(domain, device="cpu", **parameters)
            process = psutil.Process(detector.process.pid)
            start = sum(process.cpu_times()[:2])
            feed_frames(detector) if callable(feed_frames) else detector.play_frames(feed_frames)
            return sum(process.cpu_times()[:2]) - start

    def make_packet_feed(codec):
        def feed_frames(detector):
            messages = (
                CompressedImage(header=make_header((n + 1) * PERIOD_NS), format=codec, data=data)
                for n, data in enumerate(inputs.packets[codec])
            )
            detector.send_messages(
                detector.domain.create_matched_publisher(CompressedImage, f"{TOPIC}/compressed"),
                messages,
            )

        return feed_frames

    def time_rig(camera_count):
        topics = ",".join(f"/camera/c{camera}/image_raw" for camera in range(camera_count))
        return time_node(inputs.make_rig_frames(camera_count), image=topics, lossless=True)

    views = [replace(frame, calibration=inputs.drive.calibration) for frame in inputs.plain_frames]
    print_ratios(
        {
            "plain": time_node(inputs.plain_frames),
            "poses from depth": time_node(
                [replace(frame, odometry=None) for frame in inputs.depth_frames],
                depth="/camera/depth",
            ),
            "from one camera, with the graph": time_node(inputs.monocular_frames, odometry="/odom"),
            "localizing": time_node(views, map=inputs.map),
        }
    )
    print_ratios(
        {"plain": time_node(make_packet_feed("jpeg")), "H.264": time_node(make_packet_feed("h264"))}
    )
    print_ratios({"plain": time_rig(1)} | {f"rig of {n}": time_rig(n) for n in RIG_CAMERA_COUNTS})


if __name__ == "__main__":
    parts = {"python": time_python_api, "command": time_commands, "node": time_nodes}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["python", "command"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    sys.stdout.reconfigure(line_buffering=True)
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as work_directory:
            inputs = Inputs(options.data.resolve(), *SIZES[size], Path(work_directory))
            for name in options.parts:
                print(f"{name}, {size}:")
                parts[name](inputs)
