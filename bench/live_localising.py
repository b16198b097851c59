"""The generated drive through real ROS 2: mapped, restarted elsewhere, then kidnapped.

    tools/in-ros python bench/live_localising.py

The map's frame is aligned to the truth by the best rigid fit of its keyframes.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "test/ros")]

from localizing_robot import LocalizingRobot  # noqa: E402
from ros_domain import RosTestDomain  # noqa: E402
from scipy.spatial.transform import Rotation  # noqa: E402

from denseloop_ros.localization.export import read_layout  # noqa: E402
from denseloop_ros.metric.rigid import make_transform  # noqa: E402
from denseloop_ros.sim.drive import SPEED_MPS, Drive  # noqa: E402
from tools.scenarios.visit import Visit  # noqa: E402

DRIVE = Drive(rate=3, laps=3)
SEGMENT_START_LAPS = 1.4, 2.05, 1.65, 2.3, 1.85, 2.55
SEGMENT_FRAME_COUNT = 20


def estimate_map_alignment(path):
    """Return `T_world_map` for the map file at `path`."""
    stamps, poses = zip(*read_layout(path).poses, strict=True)
    positions = np.array(poses)[:, :3, 3]
    id_by_stamp = {DRIVE.stamp_ns(number): number for number in range(len(DRIVE))}
    truth = np.array([DRIVE.camera_pose(id_by_stamp[stamp])[:3, 3] for stamp in stamps])
    rotation = Rotation.align_vectors(
        truth - truth.mean(axis=0), positions - positions.mean(axis=0)
    )[0]
    return make_transform(
        truth.mean(axis=0) - rotation.apply(positions.mean(axis=0)), rotation.as_rotvec()
    )


def measure_localization(directory, has_depth):
    path = directory / f"{has_depth}.map"
    with RosTestDomain(directory) as domain:
        mapper = LocalizingRobot(domain, has_depth, save_map=path)
        mapper.drive_frames(Visit(DRIVE, range(DRIVE.lap_start(1.25))))
    visit = Visit(
        DRIVE,
        [
            DRIVE.lap_start(lap) + n
            for lap in SEGMENT_START_LAPS
            for n in range(SEGMENT_FRAME_COUNT)
        ],
    )
    with RosTestDomain(directory) as domain:
        robot = LocalizingRobot(domain, has_depth, map=path)
        robot.drive_frames(visit)
    poses, transforms = robot.compute_errors(visit, estimate_map_alignment(path)).reshape(
        2, len(SEGMENT_START_LAPS), SEGMENT_FRAME_COUNT
    )
    for number, errors in enumerate(poses):
        frames_to_converge = np.append(errors < 0.1, True).argmax()
        # The odometry of a segment's first frame is corrected before that frame has been seen.
        print(
            f"{'depth' if has_depth else 'one camera'}, {'kidnapped' if number else 'restarted'}: "
            "within "
            f"10 cm after {frames_to_converge * SPEED_MPS / DRIVE.rate:.1f} m; the worst pose is "
            f"{np.nanmax(errors):.3f} m off, the worst transform after the first frame "
            f"{np.nanmax(transforms[number, 1:]):.3f} m",
            flush=True,
        )


def main():
    argparse.ArgumentParser(usage=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        for has_depth in (True, False):
            measure_localization(Path(work_directory), has_depth)


if __name__ == "__main__":
    main()
