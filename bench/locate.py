"""Measures poses in maps. DATA is the directory of the real streams.

python bench/locate.py kitchen DATA     single images in a map of the first half
python bench/locate.py cold DATA        frames from a cold start to the first loop
python bench/locate.py elsewhere DATA   images of other sites, and of unmapped parts
python bench/locate.py joined DATA      three sessions and three robots in one frame
python bench/locate.py large DATA       the time for an image in 1,000 and 100,000 keyframes
"""

import argparse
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
from maps import SECOND_LAP_START, list_frame_files, read_images  # noqa: E402
from sequences import open_sequence  # noqa: E402

from denseloop_ros import LoopDetector  # noqa: E402
from denseloop_ros.evaluate.scoring import score_loops  # noqa: E402
from denseloop_ros.evaluate.truth import read_truth  # noqa: E402
from denseloop_ros.localization.export import read_layout  # noqa: E402
from denseloop_ros.metric.rigid import compute_motion_norms, compute_relative_transform  # noqa: E402
from denseloop_ros.sim import Drive  # noqa: E402
from denseloop_ros.sim.bag import write_frames  # noqa: E402
from denseloop_ros.sim.demo_results import compute_trajectory_error  # noqa: E402
from tools.scenarios.visit import Visit  # noqa: E402


def run_cli(*arguments):
    command = [sys.executable, "-m", "denseloop_ros.cli", *map(str, arguments), "--threads", "1"]
    subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


def build_sequence_map(directory, frame_count, work_directory, *options):
    """Run `correct --save-map` on `frame_count` frames, with the truth as the odometry."""
    subset_directory = Path(tempfile.mkdtemp(dir=work_directory))
    for name in ("rgb", "depth"):
        (subset_directory / name).symlink_to(directory.resolve() / name)
        rows = [
            row for row in (directory / f"{name}.txt").read_text().splitlines() if row[0] != "#"
        ]
        (subset_directory / f"{name}.txt").write_text("\n".join(rows[:frame_count]))
    inputs = "--odometry", directory / "groundtruth.txt", "--calibration", directory / "camera.yaml"
    path = subset_directory.with_suffix(".map")
    run_cli(
        "correct",
        subset_directory,
        *inputs,
        "--save-map",
        path,
        "-o",
        work_directory / "out",
        *options,
    )
    return path


def build_visit_map(visits, work_directory, robots=("", "", ""), depth=True):
    directory = Path(tempfile.mkdtemp(dir=work_directory))
    for number, (visit, robot) in enumerate(zip(visits, robots, strict=False)):
        bag = write_frames(visit, directory / f"bag_{number}", depth)
        run_cli("correct", bag, "--save-map", directory / "map", "--robot", robot, "-o", directory)
    return directory / "map"


def compute_pose_error(first, second):
    translation_m, rotation_rad = compute_motion_norms(compute_relative_transform(first, second))
    return translation_m, np.degrees(rotation_rad)


def measure_kitchen(data, work_directory):
    frames, truth = open_sequence(data / "kitchen")
    half = len(frames) // 2
    is_near = np.array(
        [
            any(np.less(compute_pose_error(a, b), (0.5, 30)).all() for a in truth[:half])
            for b in truth[half:]
        ]
    )
    for name, options in {"depth": (), "one camera": ("--depth-topic", "none")}.items():
        path = build_sequence_map(data / "kitchen", half, work_directory, *options)
        with LoopDetector(map=path, threads=1) as detector:
            locations = [detector.locate(frame.image) for frame in frames[half:]]
        errors = np.array(
            [
                compute_pose_error(pose, location.pose)
                if location and location.pose is not None
                else (np.nan, np.nan)
                for location, pose in zip(locations, truth[half:], strict=True)
            ]
        )
        is_accurate = (errors < (0.1, 5)).all(axis=1)
        median_m, median_deg = np.nanmedian(errors[is_near], axis=0)
        print(
            f"mapped with {name}: {is_accurate[is_near].sum()} of {is_near.sum()} near images "
            f"({is_accurate[is_near].mean():.0%}) within 10 cm and 5°, median {median_m:.3f} m and "
            f"{median_deg:.1f}°; of all {len(is_near)}, "
            f"{np.isfinite(errors[:, 0]).sum()} have a pose, "
            f"the worst {np.nanmax(errors[:, 0]):.2f} m off",
            flush=True,
        )


def build_image_map(files, work_directory):
    path = Path(tempfile.mkdtemp(dir=work_directory), "map")
    with LoopDetector(save_map=path, threads=1) as detector:
        list(detector.run(read_images(files)))
    return path


def measure_cold_starts(data, work_directory):
    for stream, second_lap_start, stride, max_frames in (
        ("city_centre_left", SECOND_LAP_START, 10, 3),
        ("campus_night", 100, 2, 5),
    ):
        files, truth = list_frame_files(data / stream), read_truth(data / stream)
        starts, frames_to_loop, false_count = (
            range(second_lap_start, len(files) - max_frames, stride),
            [],
            0,
        )
        with LoopDetector(
            map=build_image_map(files[:second_lap_start], work_directory), threads=1
        ) as detector:
            for start in starts:
                detector.reset()
                frames_to_loop.append(np.inf)
                for index in range(start, start + max_frames):
                    if loop := detector.process(cv2.imread(str(files[index]))).loop:
                        is_false = len(
                            score_loops(truth, [[index, loop.match_id, loop.score]]).false
                        )
                        false_count, frames_to_loop[-1] = (
                            false_count + is_false,
                            np.inf if is_false else index - start + 1,
                        )
                        break
        first_frame_count, recognized_count = (
            (np.array(frames_to_loop) <= count).sum() for count in (1, max_frames)
        )
        print(
            f"{stream}: of {len(starts)} starts, "
            f"{first_frame_count} ({first_frame_count / len(starts):.0%}) on the first "
            f"frame, {recognized_count} ({recognized_count / len(starts):.0%}) within "
            f"{max_frames}; {false_count} false",
            flush=True,
        )


def measure_unmapped_queries(data, work_directory):
    city, drive = list_frame_files(data / "city_centre_left"), Drive(rate=2)
    streams = "office_loop", "new_college_left", "campus_day", "corridor"
    other_sites = [file for stream in streams for file in list_frame_files(data / stream)[::8]]
    other_sites += sorted((data / "desk_turning/rgb").iterdir())[::4]
    unmapped = [
        drive[n].image
        for lap in (0, 1)
        for n in range(*map(drive.lap_start, (lap + 0.55, lap + 0.85)))
    ]
    other_buildings = [frame.image for seed in (1, 2) for frame in Drive(seed, laps=1)]
    room_map = build_visit_map([Visit(drive, range(drive.lap_start(0.4)))], work_directory)
    for name, path, queries in [
        (
            "other sites in kitchen",
            build_sequence_map(data / "kitchen", 167, work_directory),
            read_images(other_sites),
        ),
        (
            "other sites in City Centre",
            road_map := build_image_map(city[:300], work_directory),
            read_images(other_sites),
        ),
        ("unmapped roads of City Centre", road_map, read_images(city[400:600:2])),
        ("unmapped rooms of the generated drive", room_map, unmapped),
        ("other generated buildings", room_map, other_buildings),
    ]:
        with LoopDetector(map=path, threads=1) as detector:
            is_located = [detector.locate(image) is not None for image in queries]
        print(f"{name}: {sum(is_located)} answers for {len(is_located)} images", flush=True)


def measure_joined_sessions(_, work_directory):
    drive = Drive(rate=2, laps=3)
    routes = {
        "a lap, then two parts of it": [(0, 1.2), (1.3, 1.8), (2.6, 3)],
        "each goes on from the last": [(0, 0.45), (1.3, 1.8), (1.65, 2.15)],
        "the second closes the first's cycle": [(0, 0.9), (1.5, 2.4), (2.2, 2.7)],
        "the second goes the long way round": [(0, 0.45), (1.3, 2.15), (2.2, 2.7)],
        "the second apart until the third": [(0, 0.35), (0.55, 0.85), (1.15, 2.15)],
        "no cycle is ever closed": [(0, 0.35), (0.55, 0.85), (1.15, 1.75)],
    }
    for name, laps in routes.items():
        visits = [Visit(drive, range(*map(drive.lap_start, lap_range))) for lap_range in laps]
        for robots, depth in (("a", "b", "c"), True), (("", "", ""), False):
            layout = read_layout(build_visit_map(visits, work_directory, robots, depth))
            id_by_stamp = {drive.stamp_ns(number): number for number in range(len(drive))}
            pairs = [
                (drive.camera_pose(visits[session].indices[id_by_stamp[stamp]])[:3, 3], pose[:3, 3])
                for (session, _), track in layout.tracks.items()
                for stamp, pose in track
            ]
            print(
                f"{name}, {'robots with depth' if depth else 'sessions with one camera'}: "
                f"{len(pairs)} keyframes in one frame, {layout.omitted_count} apart, error "
                f"{compute_trajectory_error(*map(np.array, zip(*pairs, strict=True))):.3f} m",
                flush=True,
            )


def measure_large_map(data, work_directory):
    with LoopDetector(threads=1) as detector:
        parents = extract_keyframes(
            detector, read_images(list_frame_files(data / "new_college_left")[:900:3])
        )
    queries, seconds = list_frame_files(data / "city_centre_left")[:200:2], {}
    for size in (1000, 100_000):
        write_map(
            work_directory / f"{size}.map", detector.fingerprint, generate_collages(parents, size)
        )
    for size in (1000, 100_000) * 3:
        start = time.process_time()
        with LoopDetector(map=work_directory / f"{size}.map", threads=1, device="cpu") as detector:
            opened_at = time.process_time()
            for image in read_images(queries):
                detector.locate(image)
        elapsed_s = np.array([time.process_time() - opened_at, time.process_time() - start])
        seconds[size] = np.minimum(seconds.get(size, np.inf), elapsed_s)
    image_ratio, total_ratio = seconds[100_000] / seconds[1000]
    print(
        f"an image takes {image_ratio:.2f}× as long; "
        f"100 and opening the map take {total_ratio:.2f}×"
    )


if __name__ == "__main__":
    rows = {
        "kitchen": measure_kitchen,
        "cold": measure_cold_starts,
        "elsewhere": measure_unmapped_queries,
        "joined": measure_joined_sessions,
        "large": measure_large_map,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("row", choices=rows)
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        rows[options.row](options.data.resolve(), Path(work_directory))
