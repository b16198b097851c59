import numpy as np
import pytest
from box_room import (
    FURNITURE,
    LOW_BOX,
    TABLE_TOP,
    add_drive,
    add_session,
    compute_surface_distances,
    list_base_poses,
    make_extrinsics,
)

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.mapping.grid import FREE, OCCUPIED, UNKNOWN, build_occupancy_grid
from denseloop_ros.mapping.options import MappingOptions
from denseloop_ros.metric.rigid import T_BODY_OPTICAL, make_transform, transform_points
from denseloop_ros.pose_graph.graph import PoseGraph
from denseloop_ros.store import KeyframeStore


@pytest.fixture
def path(tmp_path):
    return tmp_path / "site.map"


def build_grid(path, **options):
    with KeyframeStore({}, path, writable=False) as store:
        return build_occupancy_grid(store, PoseGraph(store.take_graph()), MappingOptions(**options))


def get_cell(grid, position_m):
    column, row = np.floor(np.subtract(position_m[:2], grid.origin_m) / grid.resolution_m)
    return grid.cells[int(row), int(column)]


def list_occupied_positions(grid):
    return (np.argwhere(grid.cells == OCCUPIED)[:, ::-1] + 0.5) * grid.resolution_m + grid.origin_m


def has_obstacle_near(grid, position_m):
    return np.linalg.norm(list_occupied_positions(grid) - position_m[:2], axis=1).min() < 0.12


def assert_grid_shows_room(grid):
    occupied_m = list_occupied_positions(grid)
    assert compute_surface_distances(occupied_m, (LOW_BOX, TABLE_TOP)).max() < 0.15
    for position_m in ((3, 1), (1, 1), (-3, 1), (1, 4), (1, -2), (5, 3)):
        assert has_obstacle_near(grid, position_m), position_m
    assert get_cell(grid, (-2.1, 1)) == FREE  # Under the beam.
    assert {get_cell(grid, pose[:2, 3]) for pose in list_base_poses()} == {FREE}


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("pitch_deg", [0, 25])
def test_grid_shows_room_at_any_camera_tilt_and_floor_height(path, pitch_deg, is_given):
    T_base_camera = make_extrinsics(pitch_deg=pitch_deg)
    cameras, T_map_world = list_base_poses() @ T_base_camera, make_transform((0, 0, -0.9))
    add_session(path, cameras, T_base_camera if is_given else None, T_map_world)
    grid = build_grid(path)
    assert_grid_shows_room(grid)
    assert grid.cells.dtype == np.int8 and set(grid.cells.flat) == {UNKNOWN, FREE, OCCUPIED}
    assert grid.warnings == ()


def test_hand_held_camera_finds_floor_and_keeps_table_below_its_path(path):
    rng = np.random.default_rng(0)
    cameras = [
        pose @ make_extrinsics(rng.uniform(1.1, 1.7), rng.uniform(5, 45))
        for pose in [*list_base_poses(), make_transform((0.7, 1, 0))]
    ]
    add_session(path, cameras)
    grid = build_grid(path)
    assert_grid_shows_room(grid)
    assert get_cell(grid, (1, 1)) == OCCUPIED


def test_grid_in_tilted_frame_agrees_with_poses(path):
    T_map_world = make_transform((2, 0, 0), (0, -0.4, 0))
    add_session(path, list_base_poses() @ make_extrinsics(pitch_deg=23), None, T_map_world)
    grid = build_grid(path)
    for position_m in transform_points(T_map_world, np.array([[3, 1, 0.9], [-3, 1, 0.9]])):
        assert has_obstacle_near(grid, position_m)
    assert "tilted by 23°" in grid.warnings[0]


def test_frame_with_horizontal_z_axis_is_rejected(path):
    add_drive(path, T_map_world=T_BODY_OPTICAL.T)
    with pytest.raises(DenseLoopError, match="90° from vertical"):
        build_grid(path)


def test_unseen_floor_needs_given_height(path, tmp_path):
    T_base_camera = make_extrinsics(pitch_deg=-28)
    add_drive(path, T_base_camera)
    grid = build_grid(path)
    assert has_obstacle_near(grid, (-3, 1)) and get_cell(grid, (-2.1, 1)) == FREE
    assert "shows no floor" in grid.warnings[0]
    add_session(tmp_path / "other.map", list_base_poses() @ T_base_camera)
    with pytest.raises(DenseLoopError, match="--camera-pose"):
        build_grid(tmp_path / "other.map")


def test_later_views_clear_a_passerby_but_not_a_box_below_them(path):
    passerby = (-1.8, 0.8, 0), (-1.5, 1.2, 1.7)
    add_session(path, [list_base_poses()[12] @ make_extrinsics()], boxes=[passerby])
    assert has_obstacle_near(build_grid(path), (-1.5, 1))
    add_drive(path)
    add_session(path, [pose @ make_extrinsics() for pose in list_base_poses()[:13:12] * 10])
    assert_grid_shows_room(build_grid(path))
    assert has_obstacle_near(build_grid(path, session=0), (-1.5, 1))


def test_unjoined_session_is_left_out_and_reported(path):
    add_drive(path)
    add_drive(path, T_map_world=make_transform((1, 1, 0)), is_joined=False)
    grid = build_grid(path)
    assert_grid_shows_room(grid)
    assert grid.warnings == ("24 keyframes have no pose in the map's frame, and are left out",)
    with pytest.raises(DenseLoopError, match=r"session 1 of .* no keyframe with a pose"):
        build_grid(path, session=1)


def test_options_select_heights_and_range(path):
    add_drive(path)
    grid = build_grid(path, min_height_m=0.4, max_height_m=2.5, resolution_m=0.1)
    assert has_obstacle_near(grid, (-2, 1)) and not has_obstacle_near(grid, (3, 1))
    assert compute_surface_distances(list_occupied_positions(grid), FURNITURE).max() < 0.15
    assert not has_obstacle_near(build_grid(path, max_range_m=2), (-3, 1))
