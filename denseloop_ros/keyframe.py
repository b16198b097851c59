"""The data that is stored for a keyframe."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from denseloop_ros.frame import Origin

MAX_CELLS = 1024  # The time and memory of matching two frames are quadratic in this.


class Keypoints(NamedTuple):
    positions: np.ndarray  # uint8[n, 2]: x and y on the 160×120 grid.
    descriptors: np.ndarray  # uint8[n, 32]


class Landmarks(NamedTuple):
    """Corners with a measured position in the keyframe's optical frame."""

    rays: np.ndarray  # int16[n, 2]: x/z and y/z, in ten-thousandths.
    # float16[n, 2]: 1/z in 1/m, and the standard deviation of the bearing in radians.
    inverse_depth_and_bearing_sigma: np.ndarray
    descriptors: np.ndarray  # uint8[n, 32]
    # float16[n]: the standard deviation of 1/z, if triangulated. A sensor's is uniform.
    inverse_depth_sigma: np.ndarray | None = None


class DepthRecord(NamedTuple):
    """A small depth image that spans the whole frame. `store/depth_codec.py` decompresses it."""

    content: bytes
    shape: tuple[int, int]  # Rows and columns.
    max_range_m: float  # The distance up to which the sensor locates an obstacle well.
    T_base_camera: np.ndarray | None = None  # 4×4, if it was given or estimated.


class KeyframeOdometry(NamedTuple):
    pose: np.ndarray  # 4×4, the base in the odometry frame.
    discontinuity_count: int  # Increments at each reset, slip or kidnap in the session.
    path_length_m: float  # The distance driven in the session.
    typical_step_m: float  # The typical distance between keyframes.


class Motion(NamedTuple):
    """The camera's motion up to a keyframe."""

    discontinuity_count: int = 0  # How many views so far did not continue the previous one.
    stationary_since_travel: float = 0.0  # The `travel` at which it last changed position.
    odometry: KeyframeOdometry | None = None
    segment: int = 0  # Increments at each kidnap. It is not stored in a map.


class RotatedView(NamedTuple):
    """A keyframe's features after a rotation of its image."""

    matrix: np.ndarray  # 2×2, on image coordinates from -0.5 to 0.5.
    hash: np.ndarray
    cells: np.ndarray | None
    points: Keypoints | None
    point_indices: np.ndarray  # Of each of `points` among the keyframe's own.


class Rotation(NamedTuple):
    angle_deg: int
    extract_view: Callable[[], RotatedView]  # Runs the network.


@dataclass(frozen=True)
class Keyframe:
    """A frame's features. Recognition needs nothing else, so it can be stored, sent or replayed."""

    origin: Origin
    travel: float  # The position along its track, in steps. One step replaces most of the view.
    hash: np.ndarray  # uint8[128]: the LSH of the WVLAD vector.
    motion: Motion = Motion()
    cells: np.ndarray | None = None  # uint8[rows, columns, bytes]. None with preset `paper`.
    points: Keypoints | None = None  # None with preset `paper`.
    landmarks: Landmarks | None = None
    thumbnail: bytes = b""  # A JPEG.
    depth: DepthRecord | None = None  # Only in a map file, and only with depth or stereo.
    # The image's other orientations. They are not stored, and place recognition clears the list,
    # which frees the image.
    rotations: list[Rotation] = field(default_factory=list, repr=False)
