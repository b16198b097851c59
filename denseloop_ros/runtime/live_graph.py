"""The pose graph node without ROS: orders odometry, keyframes and loops, which arrive apart."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from denseloop_ros.frame import Origin
from denseloop_ros.motion.noise import OdometryNoise
from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.pose_graph.files import write_g2o, write_tum
from denseloop_ros.result import Loop
from denseloop_ros.runtime.keyframe_motion import KeyframeMotion
from denseloop_ros.runtime.live_loops import LiveLoops
from denseloop_ros.runtime.live_path import ExtrinsicsLookup, LivePath

_ODOMETRY_TIMEOUT_NS = 10 * 10**9  # Of later keyframes, after which one goes on without odometry.
_MAX_WAITING_COUNT = 1000
_MIN_REPORTED_SKIP_COUNT = 5
_FILE_NAMES = "optimized{}.tum", "optimized{}.g2o", "optimized{}_stamps.csv"


class LiveGraph:
    """One run of the clock. Call `process_inputs` after adding to it or to `odometry`."""

    def __init__(
        self, noise: OdometryNoise, odometry: OdometryBuffer, get_extrinsics: ExtrinsicsLookup
    ) -> None:
        self.path = LivePath(noise, odometry, get_extrinsics)
        self.loops = LiveLoops(self.path, get_extrinsics)
        self._waiting_keyframes: deque[KeyframeMotion] = deque(maxlen=_MAX_WAITING_COUNT)
        self._waiting_loops: list[Loop] = []
        # Whether the detector had odometry, for each recent keyframe.
        self._has_odometry_by_origin: dict[Origin, bool] = {}
        self._files: list[Path] = []

    @property
    def is_empty(self) -> bool:
        return not (self.path.nodes or len(self.path.odometry))

    @property
    def has_waiting_inputs(self) -> bool:
        return bool(self._waiting_keyframes or self._waiting_loops)

    def add_keyframe(self, motion: KeyframeMotion) -> None:
        self._waiting_keyframes.append(motion)
        recent = self._has_odometry_by_origin
        recent[motion.origin] = motion.odometry_segment is not None
        if len(recent) > 2 * _MAX_WAITING_COUNT:
            del recent[next(iter(recent))]

    def drop_waiting_inputs(self) -> None:
        self._waiting_keyframes.clear()
        self._waiting_loops.clear()

    def add_loop(self, loop: Loop) -> None:
        query, match = loop.query.track, loop.match.track
        # Another run's stamps may happen to lie within this path.
        if (query.robot, query.session) != (match.robot, match.session):
            self.loops.skipped_counts["unknown_place"] += 1
        else:
            self._waiting_loops = [*self._waiting_loops[1 - _MAX_WAITING_COUNT :], loop]

    def process_inputs(self, expects_keyframes: bool = True) -> None:
        """Unless it `expects_keyframes`, the rest of the odometry gives nodes by itself."""
        keyframes = self._waiting_keyframes
        self._add_ready_loops()
        while keyframes and not (expects_keyframes and self._awaits_odometry(keyframes[0])):
            self.path.add_keyframe(keyframes.popleft())
            self._add_ready_loops()
        if not expects_keyframes and (latest_ns := self.path.odometry.latest_stamp_ns) is not None:
            # A loop is added where it belongs, so that the gate sees what the detector's would.
            for stamp_ns in sorted({loop.query.stamp_ns for loop in self._waiting_loops}):
                self.path.add_odometry_nodes(min(stamp_ns, latest_ns))
                self._add_ready_loops()
            self.path.add_odometry_nodes(latest_ns)

    def get_counts(self) -> dict[str, int]:
        return {
            "nodes": len(self.path.nodes),
            "odometry_resets": len(self.path.odometry.reset_stamps_ns),
            **self.loops.get_counts(),
            "skipped_ahead_of_odometry": len(self._waiting_loops),
        }

    def list_problems(self) -> Iterator[str]:
        counts = self.get_counts()
        skipped = {key: value for key, value in counts.items() if key.startswith("skipped_")}
        if not counts["loops_used"] and sum(skipped.values()) >= _MIN_REPORTED_SKIP_COUNT:
            cause = max(skipped, key=skipped.__getitem__).removeprefix("skipped_")
            yield f"No loop is in use, mostly for this cause: {cause.replace('_', ' ')}"
        if self.loops.lacks_extrinsics:
            yield (
                "The camera's extrinsics are unknown, so the loops' poses are ignored. Give them "
                "as camera_pose, or on TF"
            )
        yield from self.path.estimator.list_problems()

    def save_files(self, output_directory: Path) -> Path:
        """Optimize, and write this run's files, never another run's. Returns the TUM file."""
        self.path.estimator.optimize_session()
        files = self._files or _find_unused_files(output_directory)
        stamps_ns, poses = self.path.compute_dense_trajectory()
        write_tum(files[0], zip(stamps_ns.tolist(), poses, strict=True))
        self._files = files
        write_g2o(files[1], files[2], self.path.estimator.graph, self.path.get_output_extrinsics())
        return files[0]

    def _awaits_odometry(self, motion: KeyframeMotion) -> bool:
        stamp_ns, latest_ns = motion.origin.stamp_ns, self.path.odometry.latest_stamp_ns
        if self._waiting_keyframes[-1].origin.stamp_ns - stamp_ns > _ODOMETRY_TIMEOUT_NS:
            return False
        if latest_ns is None:
            return motion.odometry_segment is not None
        return latest_ns < stamp_ns + max(self.path.time_offset_ns, 0)

    def _add_ready_loops(self) -> None:
        end_stamp_ns = self.path.end_stamp_ns
        ready = [loop for loop in self._waiting_loops if loop.query.stamp_ns <= end_stamp_ns]
        self._waiting_loops = [
            loop for loop in self._waiting_loops if loop.query.stamp_ns > end_stamp_ns
        ]
        for loop in ready:
            had_odometry = self._has_odometry_by_origin.get(loop.query)
            is_verified = had_odometry or (had_odometry is not None and not len(self.path.odometry))
            self.loops.add_loop(loop, is_verified)


def _find_unused_files(output_directory: Path) -> list[Path]:
    runs = (
        [output_directory / name.format(f"_{run}" if run > 1 else "") for name in _FILE_NAMES]
        for run in count(1)
    )
    return next(files for files in runs if not any(map(Path.exists, files)))
