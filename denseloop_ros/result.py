"""The detector's output types."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from denseloop_ros.frame import Origin
from denseloop_ros.keyframe import Keyframe

Stage = Literal[
    "blank", "unchanged", "search", "rerank", "geometry", "sequence", "odometry", "cooldown", "loop"
]


@dataclass(frozen=True)
class RelativePose:
    """The query camera's pose in the match camera's optical frame."""

    transform: np.ndarray  # 4×4; it maps points from the query's optical frame to the match's.
    # 6×6, ordered x, y, z, then rotation about x, y, z, of an error applied on the right:
    # true = transform · exp(error).
    covariance: np.ndarray
    inliers: int


@dataclass(frozen=True)
class Loop:
    """A loop closure between a query frame and an earlier matching frame."""

    query: Origin
    match: Origin
    score: float  # From 0 to 1; higher is more confident.
    inliers: int = 0
    pose: RelativePose | None = None
    # One row per matched point: x, y in the query, then in the match, as fractions of the size.
    points: np.ndarray = field(default_factory=lambda: np.empty((0, 4)), repr=False, compare=False)
    # Against the pose graph's prediction, with 6 degrees of freedom. None if it had none.
    chi_squared: float | None = None

    @property
    def query_id(self) -> int:
        return self.query.id

    @property
    def match_id(self) -> int:
        return self.match.id


class ConfirmedLoop(NamedTuple):
    """A published loop with its two keyframes."""

    loop: Loop
    query: Keyframe
    match: Keyframe


@dataclass(frozen=True)
class Result:
    """The decision on one frame."""

    origin: Origin
    stage: Stage  # The stage that rejected the frame, or "loop".
    reason: str
    best: Loop | None = None  # The strongest candidate, accepted or not.
    keyframe: Keyframe | None = field(default=None, repr=False)  # None if blank or unchanged.
    matched: Keyframe | None = field(default=None, repr=False)  # The keyframe behind `best`.
    new_view: bool = False  # The map lacked this view.
    stored: bool = False
    seconds: dict[str, float] = field(default_factory=dict, repr=False)  # Time per stage.
    # The loops of earlier frames that this frame confirms, oldest first.
    late: tuple[ConfirmedLoop, ...] = field(default=(), repr=False)
    retracted: tuple[Loop, ...] = ()  # Published loops that this frame shows to be false.

    @property
    def loop(self) -> Loop | None:
        """This frame's own loop, if it is confirmed at once."""
        return self.best if self.stage == "loop" else None

    @property
    def loops(self) -> list[Loop]:
        """Every loop that this frame confirms: those of earlier frames, then its own."""
        return [each.loop for each in self.late] + ([self.loop] if self.loop else [])

    @property
    def confirmed(self) -> list[ConfirmedLoop]:
        """`loops`, each with its keyframes."""
        if self.loop and self.keyframe and self.matched:
            return [*self.late, ConfirmedLoop(self.loop, self.keyframe, self.matched)]
        return list(self.late)


@dataclass(frozen=True)
class Location:
    """The result of localizing one image in a map."""

    match: Origin  # The matching keyframe.
    score: float  # As `Loop.score`.
    pose: np.ndarray | None = None  # 4×4: the optical frame in the map's frame.
    covariance: np.ndarray | None = None  # 6×6, as that of a `RelativePose`.
    reason: str = ""  # Why there is no pose.
