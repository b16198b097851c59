"""Measures and plots a trajectory's error against the drive's ground truth."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from denseloop_ros.io.outputs.figures import write_figure
from denseloop_ros.pose_graph.files import write_tum
from denseloop_ros.result import Loop
from denseloop_ros.sim.drive import START_NS, Drive


def compute_trajectory_error(truth: np.ndarray, positions: np.ndarray) -> float:
    """Return the ATE in meters of N×3 `positions` after rigid alignment, as `evo_ape -a` does."""
    truth, positions = truth - truth.mean(axis=0), positions - positions.mean(axis=0)
    return float(Rotation.align_vectors(truth, positions)[1] / len(truth) ** 0.5)


def compute_file_error(drive: Drive, path: Path) -> float:
    """Return the ATE in meters of the TUM file `path`, at any rate on the clock of `drive`."""
    rows = np.loadtxt(path)
    frames = (rows[:, 0] - START_NS / 1e9) * drive.rate
    truth = np.array([drive.base_pose(frame)[:3, 3] for frame in frames])
    return compute_trajectory_error(truth, rows[:, 1:4])


def write_demo_results(
    drive: Drive, loops: list[Loop], output_directory: Path
) -> tuple[float, float]:
    """Write the true and odometry trajectories, and a plot, beside an existing `optimized.tum`.

    Return the ATE in meters of the odometry and of the optimized trajectory.
    """
    for name, pose in ("truth", drive.base_pose), ("odometry", drive.odometry):
        write_tum(
            output_directory / f"{name}.tum",
            ((drive.stamp_ns(index), pose(index)) for index in range(len(drive))),
        )
    truth, odometry, optimized = (
        np.loadtxt(output_directory / f"{name}.tum")[:, 1:4]
        for name in ("truth", "odometry", "optimized")
    )
    odometry_error_m, optimized_error_m = (
        compute_trajectory_error(truth, odometry),
        compute_trajectory_error(truth, optimized),
    )

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    panes = figure.subplot_mosaic([["path", "query"], ["path", "match"]], width_ratios=(1.7, 1))
    axes = panes["path"]
    axes.plot(*truth.T[:2], color="0.75", linewidth=4, label="truth")
    axes.plot(
        *odometry.T[:2], "--", color="tab:red", label=f"odometry: ATE {odometry_error_m:.2f} m"
    )
    axes.plot(*optimized.T[:2], color="tab:blue", label=f"optimised: ATE {optimized_error_m:.2f} m")
    axes.set(aspect="equal", xlabel="x (m)", ylabel="y (m)")
    axes.legend(loc="center", frameon=False)
    panes["query"].set_axis_off()
    panes["match"].set_axis_off()
    if loops:
        example_loop = loops[len(loops) // 2]
        for pane, lap, index in (
            ("query", 2, example_loop.query_id),
            ("match", 1, example_loop.match_id),
        ):
            panes[pane].imshow(drive[index].image[..., ::-1])
            panes[pane].set_title(f"One loop: frame {index}, lap {lap}", fontsize="medium")
    write_figure(output_directory / "trajectory.png", figure, dpi=100)
    return odometry_error_m, optimized_error_m
