"""The first, ordered step: assigns each frame its session and id, and selects keyframes."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from denseloop_ros.common.stopwatch import Stopwatch
from denseloop_ros.common.view import View
from denseloop_ros.errors import BadFrame
from denseloop_ros.features.extractor import ImageFeatures
from denseloop_ros.frame import Frame, Origin, Track
from denseloop_ros.keyframe import Keyframe, KeyframeOdometry, Motion
from denseloop_ros.keyframe_selection.frame_drops import FrameDropDetector
from denseloop_ros.keyframe_selection.selector import KeyframeSelector
from denseloop_ros.motion.camera_tracker import CameraMotionTracker
from denseloop_ros.motion.kidnap import KidnapDetector
from denseloop_ros.motion.odometer import Odometer
from denseloop_ros.presets import Preset
from denseloop_ros.result import Result
from denseloop_ros.store import KeyframeStore

REJECTION_REASONS = {
    "blank": "the frame shows nothing",
    "unchanged": "the view is the last keyframe's",
}
_MAX_SKIPPED_DISTANCE_M = 0.25


class PendingKeyframe(NamedTuple):
    """A keyframe that awaits the loop decision."""

    origin: Origin
    keyframe: Keyframe
    frame: Frame
    seconds: dict[str, float]


@dataclass
class SelectedFrame:
    """A frame that is selected as a keyframe, and awaits feature extraction."""

    origin: Origin
    travel: float
    frame: Frame
    view: View
    odometry: KeyframeOdometry | None
    motion_tracker: CameraMotionTracker
    kidnap_detector: KidnapDetector
    frames_dropped: bool
    seconds: dict[str, float]

    def copy_images(self, uses_color: bool) -> int:
        """Copy the images that are still needed, since a source may reuse its arrays.

        Returns their size in bytes.
        """
        self.view = self.view._replace(gray=self.view.gray.copy())
        if uses_color or self.frame.calibration:
            self.frame = deepcopy(self.frame)
        else:
            self.frame = replace(self.frame, image=self.view.gray, depth=None, right=None)
        images = self.frame.image, self.frame.depth, self.frame.right
        return sum(image.nbytes for image in images if image is not None)

    def build_keyframe(self, features: ImageFeatures) -> PendingKeyframe:
        """Call it in frame order, since the motion depends on the earlier keyframes."""
        stopwatch, motion = Stopwatch(), Motion(odometry=self.odometry)
        parts = features.cells, features.points, features.landmarks, features.thumbnail
        keyframe = Keyframe(
            self.origin, self.travel, features.hash, motion, *parts, rotations=features.rotations
        )
        keyframe = self.kidnap_detector.assign_segment(
            self.motion_tracker.assign_motion(keyframe, self.frames_dropped)
        )
        stopwatch.record_stage("travel")
        return PendingKeyframe(
            self.origin, keyframe, self.frame, self.seconds | features.seconds | stopwatch.seconds
        )


@dataclass
class _CameraState:
    motion_tracker: CameraMotionTracker
    selector: KeyframeSelector = field(default_factory=KeyframeSelector)
    drop_detector: FrameDropDetector = field(default_factory=FrameDropDetector)
    next_id: int = 0


class FramePreprocessor:
    def __init__(self, store: KeyframeStore, robot: str, preset: Preset) -> None:
        self._store, self._robot = store, robot
        self._cameras: dict[str, _CameraState] = defaultdict(
            lambda: _CameraState(CameraMotionTracker(preset.is_trained))
        )
        self._odometer, self._kidnap_detector = Odometer(), KidnapDetector()

    def make_frames(self, images: Sequence[Frame | np.ndarray]) -> list[Frame]:
        """Wrap the bare arrays among the `images` of one moment. Raises `BadFrame`.

        Several arrays come from several cameras, so each is named by its index in `images`.
        """
        indices = [index for index, image in enumerate(images) if not isinstance(image, Frame)]
        cameras = {index: str(index) if len(indices) > 1 else "" for index in indices}
        try:
            return [
                image if isinstance(image, Frame) else Frame(image, camera=cameras[index])
                for index, image in enumerate(images)
            ]
        except BadFrame:
            for camera in cameras.values():
                self._cameras[camera].next_id += 1  # A damaged image keeps its id.
            raise

    def preprocess_frame(self, frame: Frame) -> SelectedFrame | Result:
        """The frame if it is selected as a keyframe, and otherwise its final result."""
        stopwatch = Stopwatch()
        # Every camera of a rig reports the same jump in time. The first one to do so counts.
        if frame.starts_session and frame.camera in self._cameras:
            self._store.start_session()
            self._cameras.clear()
            self._odometer, self._kidnap_detector = Odometer(), KidnapDetector()
        camera = self._cameras[frame.camera]
        frame_id = camera.next_id if frame.id is None else frame.id
        camera.next_id = frame_id + 1
        camera.drop_detector.add_frame_id(frame_id)
        track = Track(self._robot, self._store.session, frame.camera)
        origin = Origin(track, frame_id, frame.stamp_ns, frame.optical_frame)

        rejection_stage = camera.selector.get_rejection_stage(
            frame.image, self._may_skip_change(frame)
        )
        odometry = self._odometer.add_pose(frame.odometry, frame.stamp_ns, rejection_stage)
        stopwatch.record_stage("gate")
        if rejection_stage:
            return Result(
                origin,
                rejection_stage,
                REJECTION_REASONS[rejection_stage],
                seconds=stopwatch.seconds,
            )
        view = camera.selector.view
        travel, frames_dropped = camera.selector.travel, camera.drop_detector.pop_drop_flag()
        trackers = camera.motion_tracker, self._kidnap_detector
        return SelectedFrame(
            origin, travel, frame, view, odometry, *trackers, frames_dropped, stopwatch.seconds
        )

    def _may_skip_change(self, frame: Frame) -> bool:
        """Visual odometry needs short steps, or it may match the next of several like objects."""
        if (distance_m := self._odometer.measure_keyframe_distance(frame.odometry)) is not None:
            return distance_m < _MAX_SKIPPED_DISTANCE_M
        return frame.depth is None and frame.right is None

    def reset_selectors(self) -> None:
        """Select each camera's next frame, because extraction failed for the last keyframes."""
        for camera in self._cameras.values():
            camera.selector.clear_reference()
