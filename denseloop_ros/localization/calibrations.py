"""Selects one of a map's calibrations for an image that has none."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from denseloop_ros.errors import BadFrame
from denseloop_ros.frame import Calibration, Frame, Track
from denseloop_ros.metric.camera_model import (
    InvalidGeometryError,
    scale_intrinsics,
    unproject_pixels,
)

_RAY_TOLERANCE = 0.01  # In focal lengths. Calibrations that agree within it give the same pose.


def select_calibration(
    frame: Frame, calibrations: Mapping[Track, Calibration]
) -> Calibration | None:
    """Return one of `calibrations` scaled to `frame`, or None if none has its aspect ratio.

    One of the same camera name is preferred, then one of the same size. Raises `BadFrame` if the
    equally preferred ones differ.
    """
    height, width = frame.image.shape[:2]
    ranked: dict[tuple[bool, bool], list[Calibration]] = {}
    for track, calibration in calibrations.items():
        with suppress(InvalidGeometryError):
            scaled = scale_intrinsics(calibration, width, height)
            rank = bool(frame.camera) and track.camera == frame.camera, calibration.width == width
            ranked.setdefault(rank, []).append(scaled)
    if not ranked:
        return None
    first, *others = ranked[max(ranked)]
    pixels = np.array([(x * width, y * height) for x in (0.2, 0.8) for y in (0.2, 0.8)])
    rays = unproject_pixels(pixels, first)
    if not all(
        np.allclose(unproject_pixels(pixels, other), rays, 0, _RAY_TOLERANCE, equal_nan=True)
        for other in others
    ):
        raise BadFrame(
            "calibration",
            "`calibration` is None, and the map has several cameras with different calibrations "
            f"that fit a {width}×{height} image: pass this camera's calibration",
        )
    return first
