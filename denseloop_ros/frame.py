"""The detector's input types."""

from dataclasses import dataclass

import numpy as np

from denseloop_ros.common.pixels import convert_to_8bit
from denseloop_ros.errors import BadFrame

# Depth is taken for millimeters only if almost no value is below the first limit, and the values
# are either whole numbers or mostly above the second, beyond which no landmark is kept.
_NEAR_DEPTH_M, _MAX_NEAR_FRACTION = 100.0, 0.05
_FAR_DEPTH_M = 1000.0
_DEPTH_SAMPLES_PER_SIDE = 32


@dataclass(frozen=True)
class Calibration:
    """A camera model, as in `sensor_msgs/CameraInfo`."""

    width: int
    height: int
    matrix: np.ndarray  # 3×3
    model: str = "plumb_bob"
    distortion: tuple[float, ...] = ()
    baseline: float = 0.0  # Meters to the right camera of a rectified stereo pair.


@dataclass
class Frame:
    """One camera image, with the other measurements of its stamp. Raises `BadFrame`."""

    image: np.ndarray  # Gray or BGR.
    id: int | None = None  # When None, the detector counts this camera's frames from 0.
    stamp_ns: int = 0
    camera: str = ""
    optical_frame: str = ""
    starts_session: bool = False  # Time jumped back, so this frame does not follow the last.
    calibration: Calibration | None = None
    depth: np.ndarray | None = None  # Aligned to the image; float32 meters, 0 or NaN if unknown.
    right: np.ndarray | None = None  # The right image of a rectified stereo pair.
    odometry: np.ndarray | None = None  # 4×4, the robot's pose in its odometry frame.
    extrinsics: np.ndarray | None = None  # 4×4, the optical frame's pose in the robot's base frame.

    def __post_init__(self) -> None:
        self.image = convert_to_8bit(self.image)
        if self.depth is not None:
            check_depth(self.depth)
        if self.odometry is not None:
            _check_transform("odometry", self.odometry)
        if self.extrinsics is not None:
            _check_transform("extrinsics", self.extrinsics)


@dataclass(frozen=True)
class Track:
    """The frames of one camera in one session of one robot."""

    robot: str
    session: int
    camera: str


@dataclass(frozen=True)
class Origin:
    """Identifies the frame that a keyframe or a result came from."""

    track: Track
    id: int
    stamp_ns: int = 0
    optical_frame: str = ""


def check_depth(depth: np.ndarray) -> None:
    """Raise `BadFrame` unless `depth` is an H×W array of floats that can be meters."""
    if not isinstance(depth, np.ndarray):
        raise BadFrame("depth", f"depth is a {type(depth).__name__}, expected a NumPy array")
    if (depth := depth.squeeze()).ndim != 2:
        raise BadFrame("depth", f"depth has shape {depth.shape}, expected H×W")
    if depth.dtype.kind != "f":
        raise BadFrame(
            "depth", f"depth is {depth.dtype}, expected float meters: divide millimeters by 1000"
        )
    row_stride, column_stride = (size // _DEPTH_SAMPLES_PER_SIDE + 1 for size in depth.shape)
    samples = depth[::row_stride, ::column_stride]
    samples = samples[np.isfinite(samples) & (samples > 0)].astype(float)
    if np.count_nonzero(samples < _NEAR_DEPTH_M) >= _MAX_NEAR_FRACTION * samples.size:
        return
    if (median := np.median(samples)) > _FAR_DEPTH_M or (samples == samples.round()).all():
        raise BadFrame(
            "depth",
            f"depth has a median of {median:.0f}, which is implausible in meters: "
            "divide millimeters by 1000",
        )


def _check_transform(name: str, transform: np.ndarray) -> None:
    """Only the shape is checked. A matrix that is not a rigid transform counts as unknown."""
    try:
        shape = np.asarray(transform, float).shape
    except (TypeError, ValueError):
        kind = type(transform).__name__
        raise BadFrame(name, f"{name} is a {kind}, expected a 4×4 array") from None
    if shape != (4, 4):
        raise BadFrame(name, f"{name} has shape {shape}, expected a 4×4 transform")
