"""Ground truth from a trajectory: two frames are a loop if their poses are close."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.evaluate.rules import ScoringRules
from denseloop_ros.io.text.tables import Table
from denseloop_ros.io.text.trajectory import read_poses
from denseloop_ros.metric.rigid import compute_quaternion

logger = logging.getLogger(__name__)

MAX_STAMP_ERROR_S = 0.1  # Between a frame and the pose that is assigned to it.


@dataclass(frozen=True)
class Trajectory:
    positions: np.ndarray  # N×3, in meters; NaN for a frame with no pose.
    quaternions: np.ndarray  # N×4, of unit length.
    stamps_s: np.ndarray | None = None

    def sample_at_stamps(self, stamps_s: np.ndarray) -> "Trajectory":
        """Return the pose nearest to each of `stamps_s`, for a trajectory at another rate."""
        if self.stamps_s is None:
            raise DenseLoopError("a KITTI trajectory has one pose per frame; leave out --frames")
        error_s, nearest = cKDTree(self.stamps_s[:, None]).query(stamps_s[:, None])
        known = error_s <= MAX_STAMP_ERROR_S
        if not known.any():
            raise DenseLoopError("no frame's stamp is near a pose's: are they on the same clock?")
        positions = np.where(known[:, None], self.positions[nearest], np.nan)
        return Trajectory(positions, self.quaternions[nearest], stamps_s)

    def check_covers(self, ids: np.ndarray, stamps_s: dict[int, float]) -> None:
        """Raise if the rows cannot be the frames with the loops' `ids` and `stamps_s`."""
        remedy = "give --frames, so that frames and poses are paired by stamp"
        if ids.size and ids.max() >= len(self.positions):
            raise DenseLoopError(
                f"the loops name frame {ids.max():.0f}, but there are {len(self.positions)} poses"
            )
        if self.stamps_s is not None:
            for frame, stamp_s in stamps_s.items():
                if abs(self.stamps_s[frame] - stamp_s) > MAX_STAMP_ERROR_S:
                    raise DenseLoopError(
                        f"frame {frame} was taken at {stamp_s:.3f} s, "
                        f"but pose {frame} at {self.stamps_s[frame]:.3f} s; {remedy}"
                    )


class TrajectoryTruth:
    def __init__(
        self, poses: Trajectory, radius_m: float, max_angle_deg: float, rules: ScoringRules
    ) -> None:
        if not (0 < radius_m < np.inf and 0 < max_angle_deg <= 180):
            raise DenseLoopError(
                f"--radius is {radius_m} and --angle is {max_angle_deg}, expected a finite "
                "radius above 0, and an angle above 0 and at most 180"
            )
        if rules.two_runs:
            raise DenseLoopError("one trajectory cannot score two runs; give pairs or a matrix")
        self.rules = rules
        self._poses, self._radius_m = poses, radius_m
        self._min_quaternion_dot = np.cos(np.radians(max_angle_deg) / 2) - 1e-12
        self._has_pose = np.isfinite(poses.positions).all(axis=1)
        self.loop_frames = self._find_loop_frames()
        lingering_count = self._is_revisit(
            self.loop_frames, self.loop_frames - max(rules.min_gap, 1)
        ).sum()
        if lingering_count > len(self.loop_frames) / 10:
            logger.warning(
                "%d of the %d loop frames had not yet left the radius after %d frames; "
                "raise --min-gap to count only returns",
                *(lingering_count, len(self.loop_frames), rules.min_gap),
            )

    def check_pairs(self, queries: np.ndarray, matches: np.ndarray) -> np.ndarray:
        is_match = np.zeros(len(queries), bool)
        for offset in range(-self.rules.tolerance, self.rules.tolerance + 1):
            is_match |= self._is_revisit(queries, matches + offset)
        return is_match

    def check_coverage(self, frames: np.ndarray) -> np.ndarray:
        return self._has_pose[frames]

    def _is_revisit(self, queries: np.ndarray, matches: np.ndarray) -> np.ndarray:
        positions, quaternions = self._poses.positions, self._poses.quaternions
        valid = (matches >= 0) & (queries < len(positions))
        valid &= queries - matches >= max(self.rules.min_gap, 1)
        queries, matches = queries * valid, matches * valid
        near = np.linalg.norm(positions[queries] - positions[matches], axis=1) <= self._radius_m
        dots = np.abs((quaternions[queries] * quaternions[matches]).sum(axis=1))
        return valid & near & (dots >= self._min_quaternion_dot)

    def _find_loop_frames(self) -> np.ndarray:
        """Find the frames with a revisit, while avoiding most radius queries.

        For a slow camera, such a query returns thousands of poses.
        """
        positions, known = self._poses.positions, np.flatnonzero(self._has_pose)
        frames, matches = [], known[:0]
        for block in filter(len, np.array_split(known, 64)):
            older = known[known <= block[-1] - self.rules.min_gap]
            tree = cKDTree(positions[older], balanced_tree=False)
            for frame in block.tolist():
                matches = self._filter_revisits(frame, matches)  # The previous frame's often match.
                if not len(matches):
                    nearby = older[tree.query_ball_point(positions[frame], self._radius_m)]
                    matches = self._filter_revisits(frame, nearby)
                    matches = matches[:: len(matches) // 32 + 1]
                if len(matches):
                    frames.append(frame)
        return np.array(frames, dtype=np.int64)

    def _filter_revisits(self, frame: int, candidates: np.ndarray) -> np.ndarray:
        return candidates[self._is_revisit(np.full(len(candidates), frame), candidates)]


def read_trajectory(path: Path) -> Trajectory:
    stamps_ns, poses = read_poses(path)
    stamps_s = None if stamps_ns is None else stamps_ns / 1e9
    return Trajectory(poses[:, :3, 3], compute_quaternion(poses), stamps_s)


def read_stamps(path: Path) -> np.ndarray:
    """Each frame's stamp: from a file whose lines start with one, or from the frames' source."""
    if path.suffix.lower() in (".txt", ".csv"):
        table = Table(path)
        stamps_s = [table.parse_number(row, 0) for row in table.read_rows()]
        return _convert_to_seconds(np.array(stamps_s))

    from denseloop_ros.io.source import open_source

    stamps_by_id = {frame.id or 0: frame.stamp_ns / 1e9 for frame in open_source(path).frames()}
    if not any(stamps_by_id.values()):
        raise DenseLoopError(f"the frames of {path} have no stamps")
    return np.array([stamps_by_id.get(frame, -1.0) for frame in range(max(stamps_by_id) + 1)])


def _convert_to_seconds(stamps_s: np.ndarray) -> np.ndarray:
    return np.where(stamps_s > 1e14, stamps_s / 1e9, stamps_s)  # Some count nanoseconds.
