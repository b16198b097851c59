"""Eight furnished rooms in a ring, and the route through their doors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product

import cv2
import numpy as np

from denseloop_ros.metric.rigid import make_transform, transform_points
from denseloop_ros.sim import textures

ROOM_SIZE_M, ROOM_HEIGHT_M, DOOR_WIDTH_M, DOOR_HEIGHT_M = 7.0, 3.0, 2.2, 2.4
# Four rooms are crossed in a straight line, and four in a quarter circle.
LAP_LENGTH_M = 4 * ROOM_SIZE_M * (1 + np.pi / 4)
TWIN_ROOM_INDICES = {
    5: 1,
    6: 2,
}  # With `twin_rooms`, each key is an exact copy of the opposite room.
UP = np.array([0.0, 0.0, 1.0])


@dataclass
class Panel:
    """A textured rectangle, visible from one side."""

    corners: np.ndarray  # 4×3: top left, top right, bottom right, bottom left.
    texture: np.ndarray
    _mipmaps: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)

    def get_mipmap(self, x_level: int, y_level: int) -> np.ndarray:
        """Return the texture halved `x_level` and `y_level` times, to avoid aliasing."""
        if (x_level, y_level) not in self._mipmaps:
            rows, columns = self.texture.shape[:2]
            size = max(columns >> x_level, 1), max(rows >> y_level, 1)
            self._mipmaps[x_level, y_level] = cv2.resize(
                self.texture, size, interpolation=cv2.INTER_AREA
            )
        return self._mipmaps[x_level, y_level]


def sample_center_line(distance_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return positions (x + iy, in m) and headings (rad) at `distance_m` counterclockwise."""
    side, offset_m = np.divmod(distance_m, LAP_LENGTH_M / 4)
    turn_rad = np.maximum(offset_m - ROOM_SIZE_M, 0) / (ROOM_SIZE_M / 2)
    position = np.minimum(offset_m, ROOM_SIZE_M) + ROOM_SIZE_M / 2 * (
        -1 - 1j - 1j * np.exp(1j * turn_rad)
    )
    return position * np.exp(0.5j * np.pi * side), side * np.pi / 2 + turn_rad


@lru_cache(maxsize=2)
def build_scene(seed: int, twin_rooms: bool) -> list[Panel]:
    panels = []
    for room in range(8):
        side, is_corner = divmod(room, 2)
        T_world_room = make_transform(rotation_vector=UP * side * np.pi / 2) @ make_transform(
            (ROOM_SIZE_M * is_corner, -ROOM_SIZE_M, 0)
        )
        rng = textures.RandomState(
            [seed, TWIN_ROOM_INDICES.get(room, room) if twin_rooms else room]
        )
        for panel in _build_room(rng, doors=(2, 1) if is_corner else (2, 0)):
            panels.append(Panel(transform_points(T_world_room, panel.corners), panel.texture))
    return panels


def _build_room(rng: textures.RandomState, doors: tuple[int, int]) -> Iterator[Panel]:
    """Yield a room centered on the origin. `doors` are wall indices, counterclockwise from +x."""
    colors, half_size_m = textures.make_palette(rng), ROOM_SIZE_M / 2

    def make_vertical_panel(
        T_room_wall: np.ndarray, x: float, ys: tuple[float, float], *zs: float
    ) -> Panel:
        (left, right), (bottom, top) = ys, zs
        corners = np.array([[x, left, top], [x, right, top], [x, right, bottom], [x, left, bottom]])
        texture = textures.make_wall_texture(rng, colors, abs(left - right), top - bottom)
        return Panel(transform_points(T_room_wall, corners), texture)

    for side in range(4):
        T_room_wall = make_transform(rotation_vector=UP * side * np.pi / 2)
        half_door_m = DOOR_WIDTH_M / 2 if side in doors else 0
        yield make_vertical_panel(
            T_room_wall, half_size_m, (half_size_m, half_door_m), 0, ROOM_HEIGHT_M
        )
        yield make_vertical_panel(
            T_room_wall, half_size_m, (-half_door_m, -half_size_m), 0, ROOM_HEIGHT_M
        )
        if half_door_m:
            yield make_vertical_panel(
                T_room_wall, half_size_m, (half_door_m, -half_door_m), DOOR_HEIGHT_M, ROOM_HEIGHT_M
            )

    for x, y in product((-1, 1), repeat=2):  # A cabinet near each corner, clear of the route.
        center = np.append(rng.uniform(2.2, 2.8, 2) * (x, y), 0)
        T_room_cabinet = make_transform(center, UP * rng.uniform(0, np.pi))
        half_width_m, height_m = rng.uniform(0.25, 0.45), rng.uniform(1.2, 2.6)
        for side in range(4):
            T_room_wall = T_room_cabinet @ make_transform(rotation_vector=UP * side * np.pi / 2)
            yield make_vertical_panel(
                T_room_wall, half_width_m, (-half_width_m, half_width_m), 0, height_m
            )

    square = half_size_m * np.array([[-1, 1, 0], [1, 1, 0], [1, -1, 0], [-1, -1, 0]])
    yield Panel(square, textures.make_floor_texture(rng, colors[2] // 2 + 40, 3, 3))
    yield Panel(
        square[::-1] + UP * ROOM_HEIGHT_M,
        textures.make_floor_texture(rng, colors[7] // 2 + 90, 1, 1),
    )
