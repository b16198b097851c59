"""Times `denseloop detect`: its start-up, its memory, and how fast each kind of source is read.

    python bench/command_line.py JPEG_DIRECTORY [--threads N] [--repeat 10]

Reading is timed without the detector, so it is an upper bound on the frame rate with a GPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "test/io")]

import io_samples as samples  # noqa: E402

from denseloop_ros.io.source import open_source  # noqa: E402


def link_files(directory, files):
    directory.mkdir()
    for index, file in enumerate(files):
        (directory / f"{index}{file.suffix}").symlink_to(file.resolve())
    return directory


def time_detect_command(source, work_directory, device="cpu", threads=1):
    """Return the wall seconds, CPU seconds and peak MB of one `denseloop detect` process."""
    options = [
        "--device",
        device,
        "--threads",
        str(threads),
        "--output",
        work_directory / "loops.csv",
    ]
    command = [sys.executable, "-m", "denseloop_ros.cli", "detect", source, *options]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"denseloop detect {source} ended with the wait status {status}, expected 0")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_sources(files, work_directory):
    def generate_raw_messages(kind):
        for index, file in enumerate(files):
            stamp_ns, store = samples.START_NS + index * 10**8, samples.select_typestore(kind)
            yield (
                "/cam",
                samples.make_raw_message(cv2.imread(str(file)), "bgr8", stamp_ns, store=store),
            )

    jpeg_messages = (
        samples.make_compressed_message(file.read_bytes(), stamp=samples.START_NS + index)
        for index, file in enumerate(files)
    )
    yield "JPEG directory", link_files(work_directory / "jpegs", files)
    yield (
        "mcap, JPEG",
        samples.write_bag(
            work_directory / "jpeg", "mcap", (("/cam", message) for message in jpeg_messages)
        ),
    )
    images = [cv2.imread(str(file)) for file in files]
    for codec in ("h264", "h265"):
        packets = (
            (
                "/cam",
                samples.make_video_message(
                    "compressed", data, codec, samples.START_NS + index * 10**8
                ),
            )
            for index, data in samples.encode_video_packets(images, codec, "bframes=0:qp=26")
        )
        yield f"mcap, {codec}", samples.write_bag(work_directory / codec, "mcap", packets)
    for kind in ("mcap", "db3", "bag"):
        yield (
            f"{kind}, raw",
            samples.write_bag(work_directory / kind, kind, generate_raw_messages(kind)),
        )
    yield "mp4", samples.write_video(work_directory / "a.mp4", "mp4v", images)


def time_jpeg_decode(files):
    start = time.process_time()
    for file in files:
        cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_COLOR)
    return (time.process_time() - start) / len(files)


def time_reading(source):
    """Return the wall and CPU seconds per frame of reading `source`."""
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    count = sum(1 for _ in source.frames())
    return (time.perf_counter() - wall_s) / count, (time.process_time() - cpu_s) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--repeat", type=int, default=1, help="read the images this many times")
    parser.add_argument("--reading-only", action="store_true")
    arguments = parser.parse_args()
    files = sorted(arguments.directory.glob("*.jpg"))

    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        # These come first: a child's peak memory starts at this process's own.
        if not arguments.reading_only:
            single_frame_source = link_files(work_directory / "one", files[:1])
            wall_s, cpu_s, _ = min(
                time_detect_command(single_frame_source, work_directory) for _ in range(3)
            )
            print(f"start to the end of one frame: {wall_s:.2f} s ({cpu_s:.2f} s of CPU)")
            wall_s, cpu_s, peak_mb = time_detect_command(
                arguments.directory.resolve(), work_directory
            )
            print(
                f"{len(files)} frames: {wall_s:.1f} s ({cpu_s:.1f} s of CPU), peak {peak_mb:.0f} MB"
            )

        print(f"{'source':<18}{'frames/s':>10}{'CPU, in bare JPEG decodes':>28}")
        for label, path in write_sources(files * arguments.repeat, work_directory):
            source = open_source(path, threads=arguments.threads)
            trials = [(time_jpeg_decode(files), *time_reading(source)) for _ in range(5)]
            decode_s, wall_s, cpu_s = np.min(trials, axis=0)
            print(f"{label:<18}{1 / wall_s:>10.0f}{cpu_s / decode_s:>28.2f}")


if __name__ == "__main__":
    main()
