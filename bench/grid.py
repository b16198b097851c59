"""Accuracy, time and memory of `denseloop map export --grid --cloud`.

    python bench/grid.py accuracy DATA WORK [CASE ...]
    python bench/grid.py scale DATA WORK [--copies 10]

Maps and grids are written to the directory WORK, and a map that is already there is used again.
The true surfaces are the full depth images at the true poses. The first keyframe alone aligns the
map with the truth, so drift counts as error.
"""

import argparse
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from sequences import open_sequence

from denseloop_ros import LoopDetector
from denseloop_ros.cli.map_export import export_map_files
from denseloop_ros.frame import Track
from denseloop_ros.io.source import open_source
from denseloop_ros.mapping.depth_record import attach_depth_record
from denseloop_ros.mapping.floor import find_floor
from denseloop_ros.mapping.grid import FREE, OCCUPIED, build_occupancy_grid
from denseloop_ros.mapping.options import MappingOptions
from denseloop_ros.mapping.scans import ScanReader
from denseloop_ros.metric.camera_model import unproject_pixels
from denseloop_ros.metric.rigid import (
    T_BODY_OPTICAL,
    make_homogeneous,
    make_transform,
    transform_points,
)
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.codec import encode_keyframe
from denseloop_ros.store.reader import read_map
from denseloop_ros.store.reading import read_fingerprint

T_WAREHOUSE_CAMERA = make_transform((0.2, 0, 0.8)) @ T_BODY_OPTICAL
T_TILTED_CAMERA = make_transform((0.3, 0, 1.1), (0, np.radians(30), 0)) @ T_BODY_OPTICAL
TOLERANCE_M, SEEN_RANGE_M, OBSTACLE_HEIGHTS_M, CELL_M = 0.3, 3.0, (0.15, 1.8), 0.05
MEASURE_SCRIPT = """
import atexit, re, sys, time
from denseloop_ros.cli.main import main
def print_usage():
    peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    print(f"{time.process_time():.1f} CPU s, {peak_kib * 1024 / 1e6:.0f} MB")
atexit.register(print_usage)
main(sys.argv[1:])
"""


class TiltedDrive(Drive):
    def camera_pose(self, index):
        return self.base_pose(index) @ T_TILTED_CAMERA


def load_warehouse(data, *days, **changes):
    """Return each day's frames, and the true scene as frames with the camera's pose as odometry."""
    sessions, true_frames = [], []
    for directory in (data / f"warehouse_{day}" for day in days):
        true_frames += open_sequence(directory)[0]
        source = open_source(directory, odometry=str(directory / "odometry.tum"))
        fields = {"extrinsics": T_WAREHOUSE_CAMERA} | changes
        sessions.append([replace(frame, **fields) for frame in source.frames()])
    return sessions, true_frames, T_WAREHOUSE_CAMERA


def load_drive(drive, T_base_camera=T_BASE_CAMERA, **changes):
    frames = [replace(frame, **{"extrinsics": T_base_camera} | changes) for frame in drive]
    # With a lens, the renderer interpolates depth across edges, which invents surfaces.
    exact = replace(drive, baseline=0.0, depth_noise=0.0, lens="")
    true_frames = [replace(frame, odometry=exact.camera_pose(frame.id)) for frame in exact]
    return [frames], true_frames, T_base_camera


def load_without_truth(directory):
    return [list(open_source(directory).frames())], None, None


CASES = {
    "monday": lambda data: load_warehouse(data, "monday"),
    "no_extrinsics": lambda data: load_warehouse(data, "monday", extrinsics=None),
    "with_tuesday": lambda data: load_warehouse(data, "monday", "tuesday"),
    "drive": lambda _: load_drive(Drive(rate=2, depth_noise=0.002)),
    "stereo": lambda _: load_drive(Drive(rate=2, baseline=0.12)),
    "stereo_no_extrinsics": lambda _: load_drive(Drive(rate=2, baseline=0.12), extrinsics=None),
    "fisheye": lambda _: load_drive(Drive(rate=2, lens="equidistant")),
    "tilted": lambda _: load_drive(TiltedDrive(rate=2), T_TILTED_CAMERA),
    "tilted_no_extrinsics": lambda _: load_drive(
        TiltedDrive(rate=2), T_TILTED_CAMERA, extrinsics=None
    ),
    "kitchen": lambda data: load_without_truth(data / "kitchen"),
    "street_stereo": lambda data: load_without_truth(data / "street_stereo"),
}


def write_map(path, sessions):
    for frames in [] if path.exists() else sessions:
        with LoopDetector(save_map=path, threads=1) as detector:
            for _ in detector.run(frames):
                pass


def open_store(path):
    return KeyframeStore(read_map(path, read_fingerprint), path, writable=False)


def find_true_obstacles(true_frames):
    """Return the x and y of the cells with an obstacle, and of those seen within `SEEN_RANGE_M`."""
    pixels = np.indices(true_frames[0].depth.shape)[::-1, ::2, ::2].reshape(2, -1).T
    rays = make_homogeneous(unproject_pixels(pixels, true_frames[0].calibration))
    all_cells, near_cells = set(), set()
    for frame in true_frames:
        points_m = rays * frame.depth[::2, ::2].reshape(-1, 1)
        ranges_m = np.linalg.norm(points_m, axis=1)
        x, y, z = transform_points(frame.odometry, points_m).T
        is_obstacle = (ranges_m > 0) & (z > OBSTACLE_HEIGHTS_M[0]) & (z < OBSTACLE_HEIGHTS_M[1])
        cells = np.round((x + 1j * y) / CELL_M)
        all_cells.update(np.unique(cells[is_obstacle]).tolist())
        near_cells.update(np.unique(cells[is_obstacle & (ranges_m < SEEN_RANGE_M)]).tolist())
    return [
        np.array(list(each)).view(float).reshape(-1, 2) * CELL_M for each in (all_cells, near_cells)
    ]


def score_grid(grid, T_map_world, true_frames, T_base_camera):
    def convert_to_map(positions_m):
        return transform_points(T_map_world, np.pad(positions_m, ((0, 0), (0, 1))))[:, :2]

    surfaces_m, seen_m = map(convert_to_map, find_true_obstacles(true_frames))
    occupied_m = (np.argwhere(grid.cells == OCCUPIED)[:, ::-1] + 0.5) * grid.resolution_m
    occupied_m += grid.origin_m
    precision = (KDTree(surfaces_m).query(occupied_m)[0] < TOLERANCE_M).mean()
    distances_m = KDTree(occupied_m).query(seen_m)[0]
    bases = np.array([frame.odometry for frame in true_frames]) @ np.linalg.inv(T_base_camera)
    path_m = convert_to_map(bases[:, :2, 3])
    columns, rows = ((path_m - grid.origin_m) / grid.resolution_m).astype(int).T
    return (
        f"{precision:.1%} of occupied cells within {TOLERANCE_M} m of a surface; "
        f"{(distances_m < TOLERANCE_M).mean():.1%} of near obstacles within {TOLERANCE_M} m "
        f"({(distances_m < 0.1).mean():.1%} within 0.1 m); "
        f"{(grid.cells[rows, columns] == FREE).mean():.1%} of the path free"
    )


def measure_growth(store, frames):
    keyframes = list(map(store.load_keyframe, store.list_keys()))
    sizes, bare_sizes = np.array(
        [[len(encode_keyframe(each)) for each in (k, replace(k, depth=None))] for k in keyframes]
    ).T
    start_s = time.process_time()
    for frame in frames:
        attach_depth_record(keyframes[0], frame, T_BASE_CAMERA)
    duration_ms = (time.process_time() - start_s) / len(frames) * 1e3
    return (
        f"{len(keyframes)} keyframes grew by {sizes.sum() / bare_sizes.sum() - 1:.1%}, at most "
        f"{(sizes / bare_sizes).max() - 1:.1%}; a record takes {duration_ms:.1f} CPU ms"
    )


def measure_accuracy(name, data, work):
    sessions, true_frames, T_base_camera = CASES[name](data)
    write_map(path := work / f"{name}.map", sessions)
    lines = export_map_files(path, MappingOptions(), grid_path=path.with_suffix(".yaml"))
    with open_store(path) as store:
        graph = PoseGraph(store.take_graph())
        reader = ScanReader(store, graph)
        first_scan = next(iter(reader))
        height_m = find_floor(reader).get_camera_plane(first_scan)[3]
        lines += [f"the camera is {height_m:.2f} m high", measure_growth(store, sessions[0])]
        if true_frames:
            T_map_world = first_scan.T_map_camera @ np.linalg.inv(true_frames[0].odometry)
            grid = build_occupancy_grid(store, graph)
            lines.append(score_grid(grid, T_map_world, true_frames, T_base_camera))
    print(name, *lines, sep="\n    ", flush=True)


def write_tiled_map(source_path, path, copy_count):
    """Write `copy_count` copies of a map's keyframes, side by side."""
    with open_store(source_path) as source, KeyframeStore(source.fingerprint, path) as store:
        graph, nodes = PoseGraph(), source.take_graph().nodes
        pitch_m = np.ptp(nodes["pose"][:, :3, 3], axis=0) + 10
        store.save_calibration(Track("", 0, ""), source.calibrations[Track("", 0, "")])
        for index in range(copy_count):
            shift = make_transform(pitch_m * (*divmod(index, round(copy_count**0.5)), 0))
            for node in nodes[nodes["key"] >= 0]:
                keyframe = replace(source.load_keyframe(int(node["key"])), travel=len(store))
                key = store.add_keyframe(keyframe)
                graph.set_key(graph.add_node(0, key, shift @ node["pose"], 0), key, is_saved=True)
        store.save_graph(graph.take_changes())


def measure_scale(data, work, copy_count):
    if not (source_path := work / "monday.map").exists():
        write_map(source_path, CASES["monday"](data)[0])
    if not (tiled_path := work / f"monday_x{copy_count}.map").exists():
        write_tiled_map(source_path, tiled_path, copy_count)
    for path in (source_path, tiled_path):
        for option, suffix in (("--grid", ".yaml"), ("--cloud", ".ply")):
            arguments = "map", "export", path, option, path.with_suffix(suffix)
            subprocess.run([sys.executable, "-c", MEASURE_SCRIPT, *arguments], check=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["accuracy", "scale"])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--copies", type=int, default=10)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.command == "scale":
        measure_scale(arguments.data, arguments.work, arguments.copies)
    else:
        for name in arguments.cases or CASES:
            measure_accuracy(name, arguments.data, arguments.work)


if __name__ == "__main__":
    main()
