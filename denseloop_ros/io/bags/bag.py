"""A bag as a recording, synchronized in the same way as the node's live topics."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from denseloop_ros.io.bags import motion
from denseloop_ros.io.bags.metadata import METADATA_NAME
from denseloop_ros.io.bags.reader import BagReader
from denseloop_ros.io.bags.topics import select_camera_topics
from denseloop_ros.io.messages.fields import get_stamp_ns, is_rectified
from denseloop_ros.io.messages.odometry_checks import describe_invalid_pose
from denseloop_ros.io.messages.poses import TF_TYPE, StaticTransformTree, get_frame_pair
from denseloop_ros.io.messages.synchronizer import (
    MAX_SYNC_LAG_FRAMES,
    FrameSynchronizer,
    PendingFrame,
)
from denseloop_ros.io.messages.tf import TfExtrinsics
from denseloop_ros.io.recording import LazyFrame, Recording, raise_unreadable_frame
from denseloop_ros.io.text.calibration import read_camera_info
from denseloop_ros.io.text.trajectory import OdometryTrajectory
from denseloop_ros.io.video.decoder import VideoDecoder

logger = logging.getLogger(__name__)


class _WaitingImage(NamedTuple):
    topic: str
    synchronizer: FrameSynchronizer
    pending: PendingFrame


class BagRecording(Recording):
    """`calibration_files` has one file per camera, or is empty."""

    def __init__(
        self,
        paths: Sequence[Path],
        topics: Sequence[str],
        auxiliary_topics: Mapping[str, str],
        camera: str = "",
        calibration_files: Sequence[Path] = (),
    ) -> None:
        self._reader = reader = BagReader(paths)
        overrides = {kind: topic for kind, topic in auxiliary_topics.items() if kind != "odometry"}
        selected = select_camera_topics(reader, topics, overrides, bool(calibration_files))
        self._cameras = {
            camera + (entry.image if selected[1:] else ""): entry for entry in selected
        }
        self._file_infos = {
            entry.image: read_camera_info(file, entry.image)
            for entry, file in zip(selected, calibration_files, strict=False)
        }
        metadata_files = [file for path in paths for file in path.glob(METADATA_NAME)]
        length = sum(reader.topics[entry.image].count for entry in selected)
        super().__init__([*reader.paths, *metadata_files], length)
        self._odometry, self.odometry_choices = motion.choose_odometry(
            reader, auxiliary_topics.get("odometry")
        )
        for entry in selected:
            sources = [entry.image, *entry.auxiliary_topics.values(), self._odometry]
            logger.info("Reading %s.", ", ".join(map(str, filter(None, sources))))

    def read_odometry(self) -> OdometryTrajectory | None:
        return motion.read_odometry(self._reader, self._odometry) if self._odometry else None

    def describe_missing_odometry(self) -> str:
        if not self._odometry:
            return ""
        first = next(motion.read_pose_messages(self._reader, self._odometry), None)
        cause = "its messages are damaged" if first is None else describe_invalid_pose(first)
        return f"{self._odometry} has no valid pose: {cause}"

    def read_extrinsics(self, base_frame: str = "") -> dict[str, np.ndarray]:
        base_frame = base_frame or self._read_base_frame()
        return {
            name: pose
            for name, camera in self._cameras.items()
            if (pose := self._tf.lookup_extrinsics(camera.optical_frame, base_frame)) is not None
        }

    def read_static_tree(self) -> StaticTransformTree:
        return self._tf.tree

    def list_frame_stamps(self) -> Iterator[int]:
        messages = self._reader.read_messages([next(iter(self._cameras.values())).image])
        return (get_stamp_ns(message) for _, message in messages if message is not None)

    def list_frames(self) -> Iterator[LazyFrame]:
        synchronizers = self._create_synchronizers()
        subscribers: dict[str, list[tuple[FrameSynchronizer, str]]] = defaultdict(list)
        for camera in self._cameras.values():
            for kind, topic in camera.auxiliary_topics.items():
                subscribers[topic].append((synchronizers[camera.image], kind))
        extractor = motion.PoseExtractor(self._odometry) if self._odometry else None
        topics = {*synchronizers, *subscribers, *(extractor.topics if extractor else ())}

        waiting: deque[_WaitingImage] = deque()
        for topic, message in self._read_decoded_messages(topics):
            if message is not None:
                for synchronizer, kind in subscribers.get(topic, ()):
                    synchronizer.add_auxiliary_message(kind, message)
                if extractor and topic in extractor.topics:
                    poses = extractor.extract_poses(topic, message)
                    for pose, synchronizer in product(poses, synchronizers.values()):
                        synchronizer.add_auxiliary_message("odometry", pose)
            if topic in synchronizers:
                waiting.append(_receive_image(topic, synchronizers[topic], message))
            while waiting and (
                waiting[0].synchronizer.is_ready(waiting[0].pending)
                or len(waiting) > MAX_SYNC_LAG_FRAMES * len(synchronizers)
            ):
                yield _make_lazy_frame(*waiting.popleft())
        while waiting:
            yield _make_lazy_frame(*waiting.popleft())
        self.truncation_reason = self._reader.truncation_reason

    @cached_property
    def _tf(self) -> TfExtrinsics:
        """The fixed transforms. `/tf` is slow to read, and skipped if `/tf_static` suffices."""
        tf, base_frame = TfExtrinsics(), self._read_base_frame()
        frames = [camera.optical_frame for camera in self._cameras.values()]
        tf_topics = self._reader.find_topics(TF_TYPE)
        for is_static in (True, False):
            topics = [topic for topic in tf_topics if motion.is_static_topic(topic) == is_static]
            for _, message in self._reader.read_messages(topics):
                if message is not None:
                    tf.add_message(message, is_static)
            if all(tf.lookup_extrinsics(frame, base_frame) is not None for frame in frames):
                break
        return tf

    def _read_base_frame(self) -> str:
        if not self._odometry:
            return ""
        first = next(motion.read_pose_messages(self._reader, self._odometry), None)
        return "" if first is None else get_frame_pair(first).child

    def _create_synchronizers(self) -> dict[str, FrameSynchronizer]:
        """Create one for each camera, by its image topic."""
        synchronizers = {}
        for name, camera in self._cameras.items():
            kinds = [*camera.auxiliary_topics, *(["odometry"] if self._odometry else [])]
            synchronizers[camera.image] = synchronizer = FrameSynchronizer(
                name, auxiliary_kinds=kinds, rectified=is_rectified(camera.image), infrared=True
            )
            if camera.image in self._file_infos:
                synchronizer.add_auxiliary_message("info", self._file_infos[camera.image])
        return synchronizers

    def _read_decoded_messages(self, topics: set[str]) -> Iterator[tuple[str, Any]]:
        """Yield the messages of `topics`, with video packets replaced by decoded frames."""
        decoders = {topic: VideoDecoder() for topic in sorted(topics)}
        for topic, message in self._reader.read_messages(topics):
            yield from ((topic, entry) for entry in decoders[topic].decode_message(message))
        for topic, decoder in decoders.items():
            yield from ((topic, entry) for entry in decoder.flush_frames())


def _receive_image(topic: str, synchronizer: FrameSynchronizer, message: Any) -> _WaitingImage:
    pending = synchronizer.skip_image() if message is None else synchronizer.receive_image(message)
    return _WaitingImage(topic, synchronizer, pending)


def _make_lazy_frame(
    topic: str, synchronizer: FrameSynchronizer, pending: PendingFrame
) -> LazyFrame:
    if pending.message is None:
        load = partial(raise_unreadable_frame, "the message is damaged")
    else:
        load = partial(synchronizer.decode_frame, synchronizer.finalize_frame(pending))
    stamp_ns = None if pending.message is None else pending.stamp_ns
    return LazyFrame(pending.id, pending.session, synchronizer.camera, topic, load, stamp_ns)
