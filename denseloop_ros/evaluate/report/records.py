"""The compact records that the report stores instead of whole results."""

import math
from dataclasses import dataclass

import numpy as np

from denseloop_ros.frame import Origin
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.result import Loop, Result

HASH_BYTES = 128
MAX_MATCHED_POINTS = 60
RETRACTED = "retracted"  # The outcome of a published loop that the pose graph rejected later.
_MAX_CHI_SQUARED = 1e9


def round_score_down(score: float) -> float:
    """Round `score` down, so that a three-decimal threshold keeps the same loops as in a run."""
    return math.floor(round(score * 1000, 6)) / 1000


@dataclass(frozen=True, slots=True)
class KeyframeRecord:
    """A keyframe, as a column of the matrix and a dot on the timeline."""

    origin: Origin
    stage: str
    score: float
    hash: bytes
    pose: np.ndarray | None  # The 4×4 odometry pose.

    @classmethod
    def from_result(cls, result: Result, keyframe: Keyframe) -> "KeyframeRecord":
        odometry = keyframe.motion.odometry
        return cls(
            result.origin,
            result.stage,
            round_score_down(result.best.score) if result.best else 0.0,
            keyframe.hash.tobytes()[:HASH_BYTES].ljust(HASH_BYTES, b"\0"),
            odometry.pose if odometry else None,
        )


@dataclass(eq=False)
class PairRecord:
    """A loop or a near miss. A retraction changes its `stage`."""

    query: Origin
    match: Origin
    stage: str  # A `Stage`, or `RETRACTED`.
    score: float
    inliers: int
    chi_squared: float | None

    @classmethod
    def from_loop(cls, loop: Loop, stage: str) -> "PairRecord":
        chi_squared = loop.chi_squared
        if chi_squared is not None:  # JSON has no infinity.
            chi_squared = round(min(_MAX_CHI_SQUARED, float(chi_squared)), 2)
        score = round_score_down(loop.score)
        return cls(loop.query, loop.match, stage, score, int(loop.inliers), chi_squared)


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """The images and matched points of one frame, or of one pair of frames."""

    origins: tuple[Origin, ...]  # The query's, and the match's if there is one.
    query: bytes  # A JPEG; empty if there is none.
    match: bytes
    points: bytes  # x, y in the query, x, y in the match, as 255ths of the size.

    @classmethod
    def from_loop(cls, loop: Loop, query: Keyframe | None, match: Keyframe | None) -> "ImageRecord":
        points = loop.points[:: len(loop.points) // (MAX_MATCHED_POINTS + 1) + 1]
        return cls(
            (loop.query, loop.match),
            _get_thumbnail(query),
            _get_thumbnail(match),
            (points.clip(0, 1) * 255).round().astype(np.uint8).tobytes(),
        )

    @classmethod
    def from_keyframe(cls, keyframe: Keyframe) -> "ImageRecord":
        return cls((keyframe.origin,), keyframe.thumbnail, b"", b"")

    @property
    def size_bytes(self) -> int:
        overhead_bytes = 200  # The frame's other entries in the page's data.
        return len(self.query) + len(self.match) + len(self.points) + overhead_bytes


def _get_thumbnail(keyframe: Keyframe | None) -> bytes:
    return keyframe.thumbnail if keyframe else b""
