"""`correct`: a recording's trajectory, with the drift taken out by its loops."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from denseloop_ros.detector import LoopDetector
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Frame, Origin, Track
from denseloop_ros.io.messages.monotonic import split_monotonic_segments
from denseloop_ros.io.recording import Recording
from denseloop_ros.io.source import open_source
from denseloop_ros.metric.rigid import invert_transform
from denseloop_ros.motion.odometry_buffer import OdometryBuffer
from denseloop_ros.pose_graph.chain import KeyframeChain
from denseloop_ros.pose_graph.trajectory import Trajectory, interpolate_trajectory
from denseloop_ros.result import Loop, Result
from denseloop_ros.settings import SettingsKeywords
from denseloop_ros.store.graph_rows import MAP_COMPONENT

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NO_SCALE_MESSAGE = (
    "One camera alone has no scale, so there is no path. For a path, give --odometry, or a "
    "recording with a calibration and depth or a right image"
)
_MIN_REPORTED_EXTENT_M = 1.0
_MAX_REPORTED_RESETS = 10


class CorrectedPath(NamedTuple):
    """A part of a recording in which time ran forward.

    Its poses are the base's, or with no odometry, the optical frame's.
    """

    stamps_ns: np.ndarray  # On the images' clock.
    odometry: np.ndarray  # N×4×4, as recorded, or else from the camera.
    optimized: np.ndarray  # N×4×4, in the map's frame.
    T_base_camera: np.ndarray

    @property
    def aligned_odometry(self) -> np.ndarray:
        """The odometry, moved to start where the optimized path starts."""
        return np.asarray(self.optimized[0] @ invert_transform(self.odometry[0]) @ self.odometry)


class GatedLoop(NamedTuple):
    loop: Loop  # Its `chi_squared` is the gate's.
    is_accepted: bool  # False if later evidence retracted it.


@dataclass(frozen=True)
class Correction:
    paths: list[CorrectedPath]  # One for each start of the clock. None without a scale.
    loops: list[GatedLoop]
    problems: list[str]  # Sentences on what is wrong with the sensors or the result.


def correct(source: Recording | str | Path, **settings: "Unpack[SettingsKeywords]") -> Correction:
    """Detect the loops in `source`, a path or the result of `open_source`, and correct its path."""
    recording = source if isinstance(source, Recording) else open_source(source)
    corrector = PathCorrector(recording)
    with LoopDetector(**settings) as detector:
        corrector.attach_detector(detector)
        for result in detector.run(attach_extrinsics(recording.frames(), recording)):
            corrector.add_result(result)
        correction = corrector.finish_paths()
    if error := detector.store.error or recording.truncation_reason:
        raise DenseLoopError(error)
    return correction


def attach_extrinsics(
    frames: Iterable[Frame], recording: Recording, base_frame: str = ""
) -> Iterator[Frame]:
    """Yield `frames`, with the extrinsics that `recording` holds for those that can use them."""
    extrinsics = None
    for frame in frames:
        if frame.odometry is not None or frame.calibration:
            extrinsics = recording.read_extrinsics(base_frame) if extrinsics is None else extrinsics
            frame.extrinsics = extrinsics.get(frame.camera)
        yield frame


@dataclass
class _TrackLog:
    chain: KeyframeChain
    stamps_ns: list[int] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)
    dead_reckoning: list[np.ndarray] = field(default_factory=list)


class PathCorrector:
    """Collects the results of one run. It raises `DenseLoopError` if the odometry is unusable."""

    def __init__(self, recording: Recording) -> None:
        self._segments: list[tuple[Trajectory, OdometryBuffer]] = []
        self._tracks: dict[Track, _TrackLog] = {}
        self._loops: dict[tuple[Origin, Origin], GatedLoop] = {}
        if odometry := recording.read_checked_odometry():
            for stamp_by_row in split_monotonic_segments(odometry.stamps_ns.tolist()):
                raw = Trajectory(
                    np.array([*stamp_by_row.values()]), odometry.poses[[*stamp_by_row]]
                )
                self._segments.append((raw, buffer := OdometryBuffer()))
                for stamp_ns, pose in zip(raw.stamps_ns.tolist(), raw.poses, strict=True):
                    buffer.add_pose(stamp_ns, pose)

    def attach_detector(self, detector: LoopDetector) -> None:
        """Call it before `detector` has its first frame."""
        self._detector, estimator = detector, detector.pose_estimator
        estimator.keeps_all_nodes = True
        if len(self._segments) == 1:
            estimator.dense_odometry = self._segments[0][1]

    def add_result(self, result: Result) -> None:
        for loop in result.loops:
            light = replace(loop, points=loop.points[:0].copy())
            self._loops[loop.query, loop.match] = GatedLoop(light, True)
        for loop in result.retracted:
            self._loops[loop.query, loop.match] = GatedLoop(loop, False)
        chain = self._detector.pose_estimator.chains.get(result.origin.track)
        if result.keyframe and chain and chain.latest:
            log = self._tracks.setdefault(result.origin.track, _TrackLog(chain))
            log.stamps_ns.append(result.origin.stamp_ns)
            log.nodes.append(chain.latest.node)
            start = log.dead_reckoning[-1] @ chain.last_step if log.dead_reckoning else None
            pose = self._detector.pose_estimator.graph.get_pose(chain.latest.node)
            log.dead_reckoning.append(pose if start is None else start)

    def finish_paths(
        self, on_retracted: Callable[[Sequence[Loop]], None] = lambda _: None
    ) -> Correction:
        """Optimize once more. `on_retracted` receives the loops that this shows to be false."""
        on_retracted(retracted := self._detector.optimize_poses())
        for loop in retracted:
            self._loops[loop.query, loop.match] = GatedLoop(loop, False)
        first_logs: dict[int, _TrackLog] = {}
        for track, log in self._tracks.items():
            first_logs.setdefault(track.session, log)
        logs = list(first_logs.values())
        paths = (
            self._correct_odometry(logs)
            if self._segments
            else list(map(self._get_camera_path, logs))
        )
        problems = [*self._list_problems()] if paths else [_NO_SCALE_MESSAGE]
        return Correction(paths, list(self._loops.values()), problems)

    def _get_camera_path(self, log: _TrackLog) -> CorrectedPath:
        poses = self._detector.pose_estimator.graph.nodes["pose"][log.nodes]
        return CorrectedPath(
            np.array(log.stamps_ns), np.array(log.dead_reckoning), poses, np.eye(4)
        )

    def _correct_odometry(self, logs: Sequence[_TrackLog]) -> list[CorrectedPath]:
        logs_by_segment = defaultdict(list)
        for number, log in enumerate(logs):
            logs_by_segment[
                self._find_segment(log.stamps_ns[len(log.stamps_ns) // 2], number)
            ].append(log)
        paths = []
        for index, (raw, buffer) in enumerate(self._segments):
            stamps_ns, poses, offset_ns, T_base_camera = (
                [np.empty(0, int)],
                [np.empty((0, 4, 4))],
                0,
                np.eye(4),
            )
            for log in logs_by_segment[index]:
                calibration = log.chain.calibration
                offset_ns, T_base_camera = (
                    round(calibration.time_offset_s * 1e9),
                    calibration.T_base_camera,
                )
                stamps_ns.append(np.array(log.stamps_ns) + offset_ns)
                cameras = self._detector.pose_estimator.graph.nodes["pose"][log.nodes]
                poses.append(cameras @ invert_transform(T_base_camera))
            keyframes = Trajectory(np.concatenate(stamps_ns), np.concatenate(poses))
            optimized = interpolate_trajectory(keyframes, buffer, raw.stamps_ns)
            paths.append(
                CorrectedPath(raw.stamps_ns - offset_ns, raw.poses, optimized, T_base_camera)
            )
        return paths

    def _find_segment(self, stamp_ns: int, session_number: int) -> int:
        """Several segments may hold `stamp_ns`. The n-th session then belongs to the n-th."""

        def get_mismatch(index: int) -> tuple[bool, int]:
            stamps_ns = self._segments[index][0].stamps_ns
            return not stamps_ns[0] <= stamp_ns <= stamps_ns[-1], abs(index - session_number)

        return min(range(len(self._segments)), key=get_mismatch)

    def _list_problems(self) -> Iterator[str]:
        estimator = self._detector.pose_estimator
        for _, buffer in self._segments:
            for stamp_ns in buffer.reset_stamps_ns[:_MAX_REPORTED_RESETS]:
                yield f"The odometry jumps at time {stamp_ns / 1e9:.1f}. The path bridges the jump"
        for log in self._tracks.values():
            yield from log.chain.list_problems()
        if estimator.gate.has_conflict and estimator.gate.miss_count >= 1:
            yield "The last matches contradict the earlier loops, so the path may be misplaced"
        tracks = [estimator.graph.nodes.rows[log.nodes] for log in self._tracks.values()]
        if any(len(_list_large_components(nodes)) > 1 for nodes in tracks):
            yield (
                "The robot seems to have been carried, or the camera lost track, and no loops join "
                "the path before to the path after. Each part is right only in itself"
            )
        if self._detector.store.path and any(
            _list_large_components(nodes) - {MAP_COMPONENT}
            or MAP_COMPONENT not in nodes["component"]
            for nodes in tracks
        ):
            yield "No loops join some of this run to the map, so that part has no pose in the map"


def _list_large_components(nodes: np.ndarray) -> set[int]:
    """Return the components in which `nodes` extend over `_MIN_REPORTED_EXTENT_M`."""
    components, positions = nodes["component"], nodes["pose"][:, :3, 3]
    return {
        component
        for component in set(components.tolist())
        if np.ptp(positions[components == component], axis=0).max() > _MIN_REPORTED_EXTENT_M
    }
