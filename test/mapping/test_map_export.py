from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from box_room import FURNITURE, add_drive, compute_surface_distances

from denseloop_ros.mapping import cloud, grid
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store import KeyframeStore

RELEASED_MAPS = Path(__file__).parents[1] / "store" / "maps"


@pytest.fixture(scope="module")
def site_map(tmp_path_factory):
    add_drive(path := tmp_path_factory.mktemp("maps") / "site.map")
    return path


def read_files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_grid_files_load_as_map_server_reads_them(run_cli, site_map):
    name = "out/#1: café"
    for _ in range(2):
        assert run_cli("map", "export", site_map, "--grid", f"{name}.yaml")[0] == 0
    assert read_files().keys() == {f"{name}.yaml", f"{name}.pgm"}
    fields = yaml.safe_load(Path(f"{name}.yaml").read_text("utf-8"))
    image = cv2.imdecode(np.fromfile(Path("out", fields["image"]), np.uint8), cv2.IMREAD_UNCHANGED)
    occupancy = 1 - image[::-1] / np.float32(255)
    cells = np.select(
        [occupancy > fields["occupied_thresh"], occupancy < fields["free_thresh"]], [100, 0], -1
    )
    with KeyframeStore({}, site_map, writable=False) as store:
        expected = grid.build_occupancy_grid(store, PoseGraph(store.take_graph()))
    np.testing.assert_array_equal(cells, expected.cells)
    assert fields["origin"] == [*expected.origin_m, 0]
    assert (fields["resolution"], fields["negate"], fields["mode"]) == (0.05, 0, "trinary")


def test_cloud_lies_on_surfaces(run_cli, site_map):
    for _ in range(2):
        assert run_cli("map", "export", site_map, "--cloud", "site.ply", "-o", "site.tum")[0] == 0
    assert read_files().keys() == {"site.ply", "site.tum", "site.png"}
    header, content = Path("site.ply").read_bytes().split(b"end_header\n", 1)
    points_m = np.frombuffer(content, "<f4").reshape(-1, 3)
    assert f"element vertex {len(points_m)}\n".encode() in header
    assert len(np.unique(points_m, axis=0)) == len(points_m) > 20_000
    assert compute_surface_distances(points_m, FURNITURE).max() < 0.1


def test_export_without_options_writes_default_tum_file(run_cli, site_map):
    assert run_cli("map", "export", site_map)[0] == 0
    assert read_files().keys() == {"keyframes.tum", "keyframes.png"}


@pytest.mark.parametrize("name", ["site.yaml", "site.pgm", "site.partial.pgm", "site.ply"])
def test_export_keeps_unrelated_file(run_cli, site_map, name):
    Path(name).write_text("another program's")
    status, text = run_cli("map", "export", site_map, "--grid", "site.yaml", "--cloud", "site.ply")
    assert status == 1 and "did not write" in text
    assert read_files() == {name: b"another program's"}


def test_derived_image_name_cannot_replace_the_map(run_cli, site_map):
    Path("site.pgm").write_bytes(site_map.read_bytes())
    status, text = run_cli("map", "export", "site.pgm", "--grid", "site.yaml")
    assert status == 1 and "would overwrite a source, map" in text


@pytest.mark.parametrize("name", ["format_1.map", "format_2.map"])
def test_released_map_says_that_it_has_no_depth(run_cli, name):
    for arguments in (("--grid", "site.yaml"), ("--cloud", "site.ply")):
        status, text = run_cli("map", "export", RELEASED_MAPS / name, *arguments)
        assert status == 1 and "holds no depth" in text
    assert read_files() == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--grid site.pgm", "ends in .yaml"),
        ("--cloud site.pcd", "ends in .ply"),
        ("--grid site.yaml --output site.pgm", "name the same file"),
        ("--grid site.yaml --resolution 0", "resolution is 0 m"),
        ("--grid site.yaml --max-height 0.05", "minimum < maximum"),
        ("--grid site.yaml --max-range nan", "range is nan m"),
        ("--grid site.yaml --output site.tum", "larger cells with --resolution"),
        ("--cloud site.ply", "larger voxels with --resolution"),
    ],
)
def test_invalid_option_or_excessive_size_writes_nothing(
    run_cli, site_map, monkeypatch, arguments, message
):
    monkeypatch.setattr(grid, "MAX_CELL_COUNT", 1000)
    monkeypatch.setattr(cloud, "MAX_POINT_COUNT", 1000)
    status, text = run_cli("map", "export", site_map, *arguments.split())
    assert status == 1 and message in text
    assert read_files() == {}
