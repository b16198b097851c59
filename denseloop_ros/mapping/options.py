"""The options of an occupancy grid and a point cloud."""

import math
from dataclasses import dataclass

from denseloop_ros.errors import DenseLoopError

MIN_RESOLUTION_M, MAX_RESOLUTION_M = 0.01, 1.0
MAX_RANGE_M = 20.0


@dataclass(frozen=True)
class MappingOptions:
    """Raises `DenseLoopError` for a value out of range."""

    resolution_m: float = 0.05  # The side of a cell or voxel.
    min_height_m: float = 0.1  # An obstacle lies between these two heights above the floor.
    max_height_m: float = 1.8
    max_range_m: float | None = None  # None is each sensor's own.
    session: int | None = None  # None is all sessions.

    def __post_init__(self) -> None:
        if not MIN_RESOLUTION_M <= self.resolution_m <= MAX_RESOLUTION_M:
            raise DenseLoopError(
                f"the resolution is {self.resolution_m:g} m, "
                f"expected {MIN_RESOLUTION_M:g} to {MAX_RESOLUTION_M:g}"
            )
        if not 0 < self.min_height_m < self.max_height_m < math.inf:
            raise DenseLoopError(
                f"the minimum height is {self.min_height_m:g} m and the maximum "
                f"{self.max_height_m:g} m, expected finite values with 0 < minimum < maximum"
            )
        if self.max_range_m is not None and not 0 < self.max_range_m <= MAX_RANGE_M:
            raise DenseLoopError(
                f"the maximum range is {self.max_range_m:g} m, "
                f"expected above 0 and at most {MAX_RANGE_M:g}"
            )
