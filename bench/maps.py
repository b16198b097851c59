"""Measures map files. DATA is the directory of the real streams.

python bench/maps.py sessions DATA    lap two by a new process, and against another site's map
python bench/maps.py laps             the space that ten laps take
python bench/maps.py large DATA       start-up, memory and frame time with 100,000 keyframes
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from large_map import extract_keyframes, generate_collages, write_map  # noqa: E402

from denseloop_ros.detector import LoopDetector  # noqa: E402
from denseloop_ros.evaluate.scoring import score_loops  # noqa: E402
from denseloop_ros.evaluate.truth import read_truth  # noqa: E402
from denseloop_ros.sim import Drive  # noqa: E402

SECOND_LAP_START = 670  # The first frame id of the second lap in city_centre_left.

START_UP_SCRIPT = """
import json, sys, time, cv2
from denseloop_ros import LoopDetector
detector = LoopDetector(save_map=sys.argv[1], device="cpu", threads=1)
detector.process(cv2.imread(sys.argv[3]))
times = time.time() - float(sys.argv[2]), time.process_time()
for file in sys.argv[4:]:
    detector.process(cv2.imread(file))
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line)
print(json.dumps([*times, int(peak.split()[1]) / 1024]))
"""


def list_frame_files(stream):
    return sorted((stream / "frames").resolve().iterdir())


def read_images(files):
    return (cv2.imread(str(file)) for file in files)


def run_detect_command(work_directory, files, *options):
    """Return the rows of loops.csv that a new `denseloop detect` process writes for `files`."""
    directory = Path(tempfile.mkdtemp(dir=work_directory))
    for file in files:
        (directory / file.name).symlink_to(file)
    output = work_directory / "loops.csv"
    command = [sys.executable, "-m", "denseloop_ros.cli", "detect", directory, "--output", output]
    subprocess.run(
        [*command, "--threads", "1", *options], cwd=ROOT, check=True, capture_output=True
    )
    with output.open() as file:
        return list(csv.DictReader(file))


def measure_sessions(data, work_directory):
    city, path = data / "city_centre_left", work_directory / "city.map"
    files, truth = list_frame_files(city), read_truth(city)
    runs = {"one run": run_detect_command(work_directory, files)}
    runs["lap one saved, lap two with --map"] = [
        *run_detect_command(work_directory, files[:SECOND_LAP_START], "--save-map", path),
        *run_detect_command(work_directory, files[SECOND_LAP_START:], "--map", path),
    ]
    for name, rows in runs.items():
        loops = [
            [
                int(row[f"{side}_id"]) + SECOND_LAP_START * int(row[f"{side}_session"])
                for side in ("query", "match")
            ]
            + [float(row["score"])]
            for row in rows
        ]
        result = score_loops(truth, loops)
        print(f"{name}: recall {result.recall:.1%}, false loops {result.false}", flush=True)
    for stream in ("office_loop", "new_college_left", "new_college_right"):
        rows = run_detect_command(work_directory, list_frame_files(data / stream), "--map", path)
        print(f"{stream} against that map: {len(rows)} loops", flush=True)


def measure_laps(_, work_directory):
    sizes = {}
    for lap_count in (1, 10):
        path = work_directory / f"{lap_count}.map"
        with LoopDetector(save_map=path, threads=1) as detector:
            stored_count = sum(result.stored for result in detector.run(Drive(laps=lap_count)))
        sizes[lap_count] = path.stat().st_size
        print(
            f"{lap_count} laps: {stored_count} keyframes, {sizes[lap_count] / 1e6:.2f} MB",
            flush=True,
        )
    print(f"ten laps take {sizes[10] / sizes[1]:.2f}× the space of one")


def measure_large_map(data, work_directory):
    with LoopDetector(threads=1) as detector:
        parents = extract_keyframes(
            detector, read_images(list_frame_files(data / "new_college_left")[:900:3])
        )
    paths = {size: work_directory / f"{size}.map" for size in (0, 1000, 100_000)}
    for size, path in paths.items():
        write_map(path, detector.fingerprint, generate_collages(parents, size))
    print(f"{paths[100_000].stat().st_size / 100_000:.0f} bytes a keyframe on disk", flush=True)

    files = list_frame_files(data / "city_centre_left")
    start_ups = {0: [], 100_000: []}
    for trial, frame_count in enumerate((1, 1, 100)):
        for size, measurements in start_ups.items():
            path = paths[size] if size else work_directory / f"empty_{trial}.map"
            command = [
                sys.executable,
                "-c",
                START_UP_SCRIPT,
                path,
                str(time.time()),
                *files[400:][:frame_count],
            ]
            measurements.append(json.loads(subprocess.check_output(command, cwd=ROOT)))
    wall_ratio, cpu_ratio, _ = np.median(start_ups[100_000], axis=0) / np.median(
        start_ups[0], axis=0
    )
    print(
        f"start to first result, 100,000 against empty: {wall_ratio:.2f}× wall, "
        f"{cpu_ratio:.2f}× CPU time"
    )
    print(f"peak memory: {start_ups[100_000][-1][2]:.0f} MB, against {start_ups[0][-1][2]:.0f} MB")

    # Interleaved frame by frame, so that both run under the same machine load.
    detectors = [LoopDetector(save_map=paths[n], device="cpu", threads=1) for n in (1000, 100_000)]
    seconds = np.zeros(2)
    for image in read_images(
        [*files[30:130], *files[SECOND_LAP_START + 30 : SECOND_LAP_START + 130]]
    ):
        seconds += [measure_cpu_time(detector.process, image) for detector in detectors]
    for detector in detectors:
        detector.close()
    print(f"a frame with 100,000 takes {seconds[1] / seconds[0]:.2f}× the CPU time with 1,000")


def measure_cpu_time(function, *arguments):
    start = time.thread_time()
    function(*arguments)
    return time.thread_time() - start


if __name__ == "__main__":
    parts = {"sessions": measure_sessions, "laps": measure_laps, "large": measure_large_map}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, nargs="?", default=ROOT.parent / "shared/data")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        parts[options.part](options.data, Path(directory))
