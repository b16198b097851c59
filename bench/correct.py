"""Figures for docs/measurements.md: python bench/correct.py DATA [drive] [kitchen] [time]."""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sequences import open_sequence, write_drifting_odometry

from denseloop_ros.pose_graph.files import write_tum
from denseloop_ros.sim.bag import ODOMETRY_KINDS, write_bag
from denseloop_ros.sim.demo_results import compute_file_error, compute_trajectory_error
from denseloop_ros.sim.drive import Drive


def run_cli(*arguments) -> float:
    """Run `denseloop` with `arguments` on one thread, and return its CPU seconds."""

    def get_children_cpu_s():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, command = (
        get_children_cpu_s(),
        [sys.executable, "-m", "denseloop_ros.cli", *map(str, arguments)],
    )
    subprocess.run([*command, "--threads", "1"], check=True, capture_output=True)
    return get_children_cpu_s() - start


def print_errors(name, compute_error, work_directory, *arguments):
    run_cli("correct", *arguments, "--output", work_directory / "out")
    before, after = (
        compute_error(work_directory / "out" / f"{kind}.tum") for kind in ("odometry", "optimized")
    )
    print(f"| {name} | {before:.3f} m | {after:.3f} m | {after / before:.2f} |", flush=True)


def measure_drive(_, work_directory):
    drive, file = Drive(), work_directory / "wheels.tum"
    write_tum(file, ((drive.stamp_ns(n), drive.odometry(n)) for n in range(len(drive))))
    one_camera = "--depth-topic", "none"
    for kind in (*ODOMETRY_KINDS, None):
        source = [write_bag(drive, work_directory / str(kind), odometry=kind)]
        source += [] if kind else ["--odometry", file]
        sensors = {"depth": (), "one camera": one_camera}
        if kind == "Odometry":
            sensors["no calibration"] = *one_camera, "--info-topic", "none"
        for sensor, options in sensors.items():
            name = f"Drive, {kind or 'a file'}, {sensor}"
            print_errors(
                name,
                lambda path: compute_file_error(drive, path),
                work_directory,
                *source,
                *options,
            )


def measure_kitchen(data, work_directory):
    frames, truth = open_sequence(directory := data / "kitchen")

    def compute_error(path):
        return compute_trajectory_error(truth[:, :3, 3], np.loadtxt(path)[:, 1:4])

    for drift, seed in (0.02, 0), (0.05, 1), (0.1, 2), (0.1, 3), (0.2, 4):
        odometry = write_drifting_odometry(
            work_directory / "drifting.tum", frames, truth, drift, seed
        )
        source = directory, "--odometry", odometry, "--calibration", directory / "camera.yaml"
        for sensor, options in ("depth", ()), ("one camera", ("--depth-topic", "none")):
            print_errors(
                f"`kitchen`, drift {drift:.0%}, {sensor}",
                compute_error,
                work_directory,
                *source,
                *options,
            )


def measure_time(_, work_directory):
    short_bag, long_bag = (
        write_bag(Drive(laps=laps), work_directory / f"{laps} laps") for laps in (2, 20)
    )
    detect_arguments, correct_arguments = (
        ("detect", "-o", work_directory / "loops.csv"),
        ("correct", "-o", work_directory / "out"),
    )
    for sensor, options in ("depth", ()), ("one camera", ("--depth-topic", "none")):
        # Interleaved, so that other load on the machine slows both equally.
        rounds = [
            [
                [
                    run_cli(*command, bag, *options)
                    for command in (detect_arguments, correct_arguments)
                ]
                for _ in range(run_count)
            ]
            for bag, run_count in ((short_bag, 5), (long_bag, 1))
        ]
        detect_s, correct_s = np.transpose([np.median(times, axis=0) for times in rounds])
        print(
            f"{sensor}: "
            f"correct takes {correct_s[0] / detect_s[0]:.2f}× the time of detect on 2 laps, "
            f"and {correct_s[1] / detect_s[1]:.2f}× on 20, which take "
            f"{correct_s[1] / correct_s[0]:.1f}× as long as 2."
        )


PARTS = {"drive": measure_drive, "kitchen": measure_kitchen, "time": measure_time}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*")
    options = parser.parse_args()
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as work_directory:
            PARTS[part](options.data, Path(work_directory))


if __name__ == "__main__":
    main()
