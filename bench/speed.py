"""Times each stage and each interface on a real stream, in bare passes of the same run.

    python bench/speed.py STREAM [--device cpu|cuda|tensorrt] [--parts PART ...]

On a GPU it also prints milliseconds. `baseline` needs torch, and `node` needs `tools/in-ros`.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

BENCH = Path(__file__).resolve().parent
sys.path.insert(0, str(BENCH.parent))

from command_line import link_files, time_detect_command  # noqa: E402

SIZES = [(320, 240), (640, 480), (1920, 1080)]
VIDEO_RATE_HZ = 30
SAMPLE_INTERVAL_FRAMES = 20  # Between bare passes, and between repeated frames.


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def time_bare_pass():
    """Time it in a subprocess, so that its memory does not count for this process's children."""
    code = (
        "import time, timeit, statistics, baselines; "
        "print(statistics.median(timeit.repeat("
        "baselines.make_bare_pass(), timer=time.process_time, number=1, repeat=30)))"
    )
    path = f"import sys; sys.path[:0] = {[str(BENCH), str(BENCH.parent)]!r}; "
    return float(subprocess.check_output([sys.executable, "-c", path + code]))


def measure_command(files, device, work_directory):
    single_frame_source = link_files(work_directory / "one", files[:1])
    start = min(
        time_detect_command(single_frame_source, work_directory, device)[0] for _ in range(3)
    )
    print(f"start to the end of one frame: {start:.1f} s")
    for size in SIZES:
        directory = files[0].parent
        if size != cv2.imread(str(files[0])).shape[1::-1]:
            (directory := work_directory / str(size[0])).mkdir()
            for file in files:
                cv2.imwrite(str(directory / file.name), cv2.resize(cv2.imread(str(file)), size))
        before = time_bare_pass()
        wall_s, cpu_s, peak_mb = time_detect_command(directory, work_directory, device)
        passes = cpu_s / len(files) / np.mean([before, time_bare_pass()])
        print(
            f"command line, {size}, one thread: {passes:.2f} bare passes, "
            f"{1e3 * cpu_s / len(files):.1f} ms of CPU a frame, peak {peak_mb:.0f} MB"
        )
        if size == SIZES[0]:
            parallel_s = time_detect_command(directory, work_directory, device, threads=0)[0]
            print(f"  on all cores: {wall_s / parallel_s:.2f}× the frames a second")
            if device != "cpu":
                print(f"  after start-up: {len(files) / (parallel_s - start):.0f} frames a second")


def measure_video(files, device, work_directory):
    """Time 30 Hz video as H.264: the generated drive, and a hand-held camera."""
    import io_samples

    from denseloop_ros.sim import Drive

    drive, path = Drive(seed=21, rate=VIDEO_RATE_HZ, laps=0.4), work_directory / "drive.h264"
    packets = io_samples.encode_video_packets([frame.image for frame in drive], "h264", "qp=23")
    path.write_bytes(b"".join(data for _, data in packets))
    single_frame_source = link_files(work_directory / "one", files[:1])
    start_s = time_detect_command(single_frame_source, work_directory, device)[1]
    kitchen = files[0].parents[2] / "kitchen_30hz.mp4"
    kitchen_frame_count = cv2.VideoCapture(str(kitchen)).get(cv2.CAP_PROP_FRAME_COUNT)
    for video, frame_count in (path, len(drive)), (kitchen, kitchen_frame_count):
        before = time_bare_pass()
        cpu_s = time_detect_command(video, work_directory, device)[1] - start_s
        passes = cpu_s * VIDEO_RATE_HZ / frame_count / np.mean([before, time_bare_pass()])
        print(f"a second of {video.name}, after start-up: {passes:.2f} bare passes")


def measure_python_api(files, device, _):
    from baselines import make_bare_pass

    from denseloop_ros import LoopDetector

    bare_pass = make_bare_pass()
    for size in SIZES:
        frame_times_s, unchanged_times_s, bare_times_s, stages = [], [], [], Counter()
        with LoopDetector(device=device, threads=1) as detector:
            for index, file in enumerate(files):
                image = cv2.resize(cv2.imread(str(file)), size)
                seconds, result = time_call(detector.process, image)
                frame_times_s.append(seconds)
                stages.update(result.seconds)
                if index % SAMPLE_INTERVAL_FRAMES == 0:
                    unchanged_times_s.append(time_call(detector.process, image)[0])
                    bare_times_s.append(time_call(bare_pass)[0])
        bare_pass_s, keyframe_s = np.mean(bare_times_s), np.mean(frame_times_s)
        passes = keyframe_s / bare_pass_s
        print(f"Python, {size}: {passes:.2f} bare passes, {1e3 * keyframe_s:.1f} ms")
        print(
            "  "
            + ", ".join(
                f"{stage} {stage_s / len(files) / bare_pass_s:.3f}"
                for stage, stage_s in stages.items()
            )
        )
        print(
            f"  a frame that shows nothing new: {np.mean(unchanged_times_s) / keyframe_s:.2f} of a "
            "keyframe"
        )
        if device != "cpu":
            median, p99 = 1e3 * np.percentile(frame_times_s, [50, 99])
            print(f"  median {median:.2f} ms, 99th percentile {p99:.2f} ms")


def measure_without_network(files, *_):
    """Time the work that stays on the CPU with a GPU, by replaying recorded network outputs."""
    from baselines import make_bare_pass

    from denseloop_ros import LoopDetector
    from denseloop_ros.features.device import InferenceRunner

    images, bare_pass = (
        [cv2.resize(cv2.imread(str(file)), SIZES[1]) for file in files],
        make_bare_pass(),
    )
    outputs, run_frames = [], InferenceRunner.run_frames

    def record_outputs(*arguments):
        outputs.extend(batch_outputs := run_frames(*arguments))
        return batch_outputs

    def replay_outputs(_, frames, alone):
        return [next(recorded) for _ in frames]

    with (
        patch.object(InferenceRunner, "run_frames", record_outputs),
        LoopDetector(device="cpu") as detector,
    ):
        for image in images:
            detector.process(image)
    for name in "process", "run":
        recorded, total, parallel, bare_times_s = iter(outputs), 0, 0, []
        with (
            patch.object(InferenceRunner, "run_frames", replay_outputs),
            LoopDetector(device="cpu", threads=1) as detector,
        ):
            results = detector.run(images) if name == "run" else map(detector.process, images)
            for index in range(len(images)):
                seconds, result = time_call(next, results)
                total, parallel = total + seconds, parallel + result.seconds.get("keypoints", 0)
                if index % 64 == 63:  # Seldom, since it empties the CPU's cache.
                    bare_times_s.append(time_call(bare_pass)[0])
        unit = len(images) * np.mean(bare_times_s)
        print(
            f"without the network, {SIZES[1]}, `{name}`: {total / unit:.3f} bare passes, "
            f"of which {(total - parallel) / unit:.3f} in the ordered steps"
        )


def measure_baseline(files, device, _):
    from baselines import make_bare_pass, make_plain_baseline

    from denseloop_ros.common.threads import limit_threads

    plain_baseline, bare_pass = (
        make_plain_baseline("cpu" if device == "cpu" else "cuda"),
        make_bare_pass(),
    )
    limit_threads(1)
    pairs = [
        (time_call(plain_baseline, cv2.imread(str(file)))[0], time_call(bare_pass)[0])
        for file in files[:40]
    ]
    print(f"plain baseline: {np.divide(*np.median(pairs, axis=0)):.2f} bare passes")


def measure_large_maps(files, *_):
    subprocess.run([sys.executable, BENCH / "maps.py", "large", files[0].parents[2]], check=True)


def measure_node(*_):
    subprocess.run([sys.executable, BENCH / "node_latency.py"], check=True)


def main():
    parts = {
        "command": measure_command,
        "video": measure_video,
        "python": measure_python_api,
        "elsewhere": measure_without_network,
        "baseline": measure_baseline,
        "databases": measure_large_maps,
        "node": measure_node,
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("stream", type=Path)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "tensorrt"])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    files = sorted((arguments.stream.resolve() / "frames").iterdir())
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as work_directory:
            parts[name](files, arguments.device, Path(work_directory))


if __name__ == "__main__":
    main()
