"""`LoopDetector`: the one detector behind the node, the command line and Python."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from denseloop_ros import settings_parser
from denseloop_ros.common.stopwatch import Stopwatch
from denseloop_ros.common.threads import limit_threads, map_in_order
from denseloop_ros.decider import LoopDecider
from denseloop_ros.errors import BadFrame, DenseLoopError, InferenceError
from denseloop_ros.features.device import Device
from denseloop_ros.features.engines import GPU_BATCH_SIZES
from denseloop_ros.features.extractor import FeatureExtractor, ImageFeatures
from denseloop_ros.features.preset_selection import choose_preset
from denseloop_ros.frame import Frame, Track
from denseloop_ros.localization.finder import ImageLocalizer
from denseloop_ros.mapping.depth_record import attach_depth_record
from denseloop_ros.metric.rigid import parse_pose_numbers
from denseloop_ros.motion.noise import OdometryNoise
from denseloop_ros.pose_graph.estimator import PoseEstimator
from denseloop_ros.pose_graph.keyframe_gate import KeyframeGate
from denseloop_ros.preprocessor import FramePreprocessor, PendingKeyframe, SelectedFrame
from denseloop_ros.result import Location, Loop, Result
from denseloop_ros.settings import Settings, SettingsKeywords
from denseloop_ros.store import KeyframeStore

if TYPE_CHECKING:
    from typing_extensions import Unpack

log = logging.getLogger(__name__)

Image = Frame | np.ndarray
Batch = list[SelectedFrame | Result]
ExtractedBatch = tuple[Batch, list[ImageFeatures]]

# The limits of a batch in `run`. A CPU gains from batches too, since each step stays in its cache.
MAX_BATCH_KEYFRAMES = GPU_BATCH_SIZES[-1]
MAX_BATCH_BYTES = 16 << 20
MAX_BATCH_FRAMES = 256


class LoopDetector:
    """Detects loop closures in a stream of frames. Use it from one thread at a time."""

    def __init__(
        self, settings: Settings | None = None, **overrides: "Unpack[SettingsKeywords]"
    ) -> None:
        if settings is None or overrides:
            explicit_values = settings.model_dump(exclude_unset=True) if settings else {}
            settings = settings_parser.validate_settings(
                type(settings or Settings()), {**explicit_values, **overrides}
            )
        if settings.map and settings.save_map:
            raise DenseLoopError("map and save_map are both set: one only reads, the other writes")
        self.settings = settings
        self.mapping = True  # While False, frames are matched but not stored.
        self._thread_count = limit_threads(settings.threads)
        self.preset = choose_preset(settings)
        self._extractor = FeatureExtractor(self.preset, settings, self._thread_count)
        self.fingerprint = self._extractor.fingerprint
        log.info("running on %s, because %s", self.device.name, self.device.reason)
        self.codebook_name = self._extractor.codebook_name
        log.info("using the codebook %s", self.codebook_name)
        path = settings.map or settings.save_map
        cell_shape = self._extractor.cell_shape
        self.store = KeyframeStore(
            self.fingerprint, path, not settings.map, settings.max_keyframes, cell_shape
        )
        if codebook := self._extractor.custom_codebook:
            self.store.save_codebook(codebook.encode_file())
        self._create_pose_graph()
        self._create_session_state()

    @property
    def device(self) -> Device:
        return self._extractor.runner.device

    def __enter__(self) -> "LoopDetector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def process(self, frame: Image) -> Result:
        """Process one frame: a `Frame`, or a gray or BGR array."""
        return self.process_batch([frame])[0]

    def process_batch(self, frames: Iterable[Image]) -> list[Result]:
        """Process several cameras' frames of one moment, with one pass of the network on a GPU.

        Several bare arrays are the cameras "0", "1" and so on, by their index in `frames`.
        """
        self._check_open()
        batch = list(
            map(self._preprocessor.preprocess_frame, self._preprocessor.make_frames(list(frames)))
        )
        try:
            extracted = self._extract_features(batch, use_all_threads=True)
        except InferenceError:
            self._preprocessor.reset_selectors()
            raise
        return [self._decide_frame(item) for item in self._build_keyframes(extracted)]

    def run(self, frames: Iterable[Image]) -> Iterator[Result]:
        """Process a recording with all threads. The loops are the same as from `process`.

        A bad frame is logged and yields no result.
        """
        self._check_open()
        extract = partial(self._extract_features, use_all_threads=False)
        for batch in map_in_order(extract, self._make_batches(frames), self._thread_count):
            for item in self._build_keyframes(batch):
                self._check_open()
                try:
                    yield self._decide_frame(item)
                except BadFrame as error:
                    log.warning("skipped frame %d: %s", item.origin.id, error)

    def locate(self, image: Image, excluded_tracks: Collection[Track] = ()) -> Location | None:
        """Localize `image` in the map, ignoring `excluded_tracks`. It changes no state."""
        self._check_open()
        return self._localizer.locate_image(
            image if isinstance(image, Frame) else Frame(image), excluded_tracks
        )

    def reset(self) -> None:
        """Start a new session, and discard all keyframes that are not in a map file."""
        self._check_open()
        self._finish_session()
        self.store.clear_keyframes()
        if self.store.path is None:
            self._create_pose_graph()
        self.store.start_session()
        self._create_session_state()

    def force_keyframes(self) -> None:
        """Make each camera's next frame a keyframe, even if its view is unchanged."""
        self._preprocessor.reset_selectors()

    def optimize_poses(self) -> list[Loop]:
        """Optimize this session's poses together, and save them. Returns any retracted loops."""
        self._check_open()
        self.pose_estimator.optimize_session()
        retracted = self._gate.take_retractions()
        self._gate.save_changes(self.mapping)
        return retracted

    def close(self) -> None:
        try:
            if not self.store.is_closed:
                self._finish_session()
        finally:
            self.store.close()

    def _finish_session(self) -> None:
        if self.store.path and self.store.writable and self.mapping:
            self.pose_estimator.optimize_session()
        self.pose_estimator.finish_session()
        self._gate.save_changes(self.mapping)

    def _create_pose_graph(self) -> None:
        noise = OdometryNoise(self.settings.translation_noise, self.settings.rotation_noise)
        self.pose_estimator = PoseEstimator(noise, self.store.take_graph())
        self._gate = KeyframeGate(
            self.pose_estimator,
            self.store,
            self.preset.is_trained,
            parse_pose_numbers(self.settings.camera_pose),
        )
        self._localizer = ImageLocalizer(
            self.store, self.pose_estimator, self._extractor, self.settings, self.preset
        )

    def _check_open(self) -> None:
        if self.store.is_closed:
            raise DenseLoopError("the detector is closed: create a new LoopDetector")

    def _create_session_state(self) -> None:
        self._preprocessor = FramePreprocessor(self.store, self.settings.robot, self.preset)
        self._decider = LoopDecider(self.store, self.settings, self.preset, self._gate)

    def _make_batches(self, frames: Iterable[Image]) -> Iterator[Batch]:
        batch: Batch = []
        sizes_bytes: list[int] = []
        try:
            for image in frames:
                try:
                    (frame,) = self._preprocessor.make_frames([image])
                    batch.append(item := self._preprocessor.preprocess_frame(frame))
                except BadFrame as error:
                    log.warning("skipped a frame: %s", error)
                    continue
                if isinstance(item, SelectedFrame):
                    sizes_bytes.append(item.copy_images(uses_color=self.preset.uses_color))
                is_full = (
                    len(sizes_bytes) == MAX_BATCH_KEYFRAMES or sum(sizes_bytes) > MAX_BATCH_BYTES
                )
                if is_full or len(batch) == MAX_BATCH_FRAMES:
                    yield batch
                    batch, sizes_bytes = [], []
        except Exception:  # Keep the frames that were read before the source failed.
            yield batch
            raise
        yield batch

    def _extract_features(self, batch: Batch, use_all_threads: bool) -> ExtractedBatch:
        selected = [item for item in batch if isinstance(item, SelectedFrame)]
        frames, views = [item.frame for item in selected], [item.view for item in selected]
        return batch, self._extractor.extract_features(frames, views, use_all_threads)

    def _build_keyframes(self, extracted: ExtractedBatch) -> list[PendingKeyframe | Result]:
        batch, features = extracted[0], iter(extracted[1])
        return [
            item.build_keyframe(next(features)) if isinstance(item, SelectedFrame) else item
            for item in batch
        ]

    def _decide_frame(self, item: PendingKeyframe | Result) -> Result:
        if isinstance(item, Result):
            return item
        stopwatch = Stopwatch()
        is_mapping = self.mapping and self.store.writable
        keyframe = self._gate.add_keyframe(item.keyframe, item.frame, is_mapping)
        stopwatch.record_stage("landmarks")
        result = self._decider.decide_keyframe(keyframe)
        if stored := result.new_view and is_mapping:
            if self.store.path:
                T_base_camera = self.pose_estimator.get_chain(keyframe.origin.track).T_base_camera
                keyframe = attach_depth_record(keyframe, item.frame, T_base_camera)
            self._gate.set_key(keyframe.origin, self.store.add_keyframe(keyframe))
            track, calibration = keyframe.origin.track, item.frame.calibration
            if calibration and track not in self.store.calibrations:
                self.store.save_calibration(track, calibration)
        self._gate.save_changes(is_mapping)
        return replace(
            result, stored=stored, seconds=item.seconds | stopwatch.seconds | result.seconds
        )
