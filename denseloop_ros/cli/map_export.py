"""`denseloop map export`: writes a map's poses, occupancy grid and point cloud as one set."""

from pathlib import Path

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.output_set import OutputSet
from denseloop_ros.localization.export import Layout, draw_layout, read_layout
from denseloop_ros.mapping.cloud import build_point_cloud
from denseloop_ros.mapping.files import write_grid_image, write_grid_yaml, write_ply
from denseloop_ros.mapping.grid import build_occupancy_grid
from denseloop_ros.mapping.options import MappingOptions
from denseloop_ros.mapping.scans import UNJOINED_MESSAGE
from denseloop_ros.pose_graph.files import write_tum
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.settings import Settings
from denseloop_ros.store import KeyframeStore
from denseloop_ros.store.reader import read_map
from denseloop_ros.store.reading import read_fingerprint


def export_map_files(
    map_path: Path,
    options: MappingOptions,
    tum_path: Path | None = None,
    grid_path: Path | None = None,
    cloud_path: Path | None = None,
) -> list[str]:
    """Write the files whose paths are given, or none of them. Returns lines for the user."""
    paths = _list_output_paths(tum_path, grid_path, cloud_path)
    outputs = OutputSet(paths, settings=Settings(map=map_path))
    layout = _read_checked_layout(map_path, options.session) if tum_path else None
    grid = cloud = None
    if grid_path or cloud_path:
        with KeyframeStore(read_map(map_path, read_fingerprint), map_path, writable=False) as store:
            graph = PoseGraph(store.take_graph())
            grid = build_occupancy_grid(store, graph, options) if grid_path else None
            cloud = build_point_cloud(store, graph, options) if cloud_path else None

    lines: list[str] = []
    warnings: list[str] = []
    with outputs:
        if layout:
            tum_path, image_path = paths["--output"]
            write_tum(outputs.stage_file(tum_path), layout.poses)
            draw_layout(outputs.stage_file(image_path), layout)
            lines.append(
                f"Wrote {len(layout.poses)} poses to {tum_path}, and drew them in {image_path}."
            )
            if layout.omitted_count:
                warnings.append(UNJOINED_MESSAGE.format(layout.omitted_count))
        if grid:
            grid_path, image_path = paths["--grid"]
            write_grid_image(outputs.stage_file(image_path), grid)
            write_grid_yaml(outputs.stage_file(grid_path), grid, image_path.name)
            height, width = grid.cells.shape
            lines.append(
                f"Wrote a grid of {width}×{height} cells of {grid.resolution_m:g} m "
                f"to {grid_path} and {image_path}."
            )
            warnings += grid.warnings
        if cloud and cloud_path:
            write_ply(outputs.stage_file(cloud_path), cloud.points_m)
            lines.append(f"Wrote {len(cloud.points_m)} points to {cloud_path}.")
            warnings += cloud.warnings
        outputs.commit()
    return lines + [f"{warning}." for warning in dict.fromkeys(warnings)]


def _list_output_paths(
    tum_path: Path | None, grid_path: Path | None, cloud_path: Path | None
) -> dict[str, list[Path]]:
    """Return each option's file, followed by any file whose name is derived from it."""
    paths = {}
    if tum_path:
        if tum_path.suffix == ".png" or not tum_path.name:
            raise DenseLoopError(
                f"--output names the TUM file, such as site.tum, but is {tum_path}"
            )
        paths["--output"] = [tum_path, tum_path.with_suffix(".png")]
    if grid_path:
        if grid_path.suffix.lower() not in (".yaml", ".yml"):
            raise DenseLoopError(f"--grid is {grid_path}, expected a name that ends in .yaml")
        paths["--grid"] = [grid_path, grid_path.with_suffix(".pgm")]
    if cloud_path:
        if cloud_path.suffix.lower() != ".ply":
            raise DenseLoopError(f"--cloud is {cloud_path}, expected a name that ends in .ply")
        paths["--cloud"] = [cloud_path]
    return paths


def _read_checked_layout(map_path: Path, session: int | None) -> Layout:
    layout = read_layout(map_path, session)
    if not layout.tracks:
        subject = map_path if session is None else f"session {session} of {map_path}"
        raise DenseLoopError(
            f"{subject} has no pose in the map's frame: `denseloop correct --save-map` adds them"
        )
    return layout
