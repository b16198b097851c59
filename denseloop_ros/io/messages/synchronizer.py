"""Numbers one camera's images, matches them with auxiliary messages, and decodes them."""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from denseloop_ros.errors import BadFrame
from denseloop_ros.frame import Calibration, Frame, check_depth
from denseloop_ros.io.images.messages import decode_depth, decode_image, get_source_encoding
from denseloop_ros.io.messages.camera_info import (
    compute_baseline,
    describe_size_mismatch,
    get_array_field,
    parse_camera_info,
)
from denseloop_ros.io.messages.depth_alignment import DepthAligner
from denseloop_ros.io.messages.fields import get_header, get_stamp_ns
from denseloop_ros.io.messages.odometry_checks import OdometryMonitor
from denseloop_ros.io.messages.poses import extract_pose
from denseloop_ros.io.messages.timestamps import JUMP_NS, FrameIdAssigner
from denseloop_ros.io.text.trajectory import STAMP_TOLERANCE_NS, OdometryTrajectory
from denseloop_ros.io.video.decoder import DecodedVideoFrame

logger = logging.getLogger(__name__)

# An auxiliary message may lag by this many images, and is reported if this many lack it.
MAX_SYNC_LAG_FRAMES = 30
# The message kinds that are matched by stamp, and how many of each are kept for later images.
_BUFFER_SIZES = {"depth": MAX_SYNC_LAG_FRAMES, "right": MAX_SYNC_LAG_FRAMES, "odometry": 1000}
_KIND_LABELS = {
    "depth_info": "depth's CameraInfo",
    "right": "right image",
    "info": "CameraInfo",
    "right_info": "right CameraInfo",
}


@dataclass(eq=False)
class PendingFrame:
    """An image that has an id and is not yet decoded."""

    message: Any
    id: int
    session: int
    stamp_ns: int
    awaited_kinds: set[str]  # The kinds for which a nearer message may still arrive.
    auxiliary_messages: dict[str, Any] = field(default_factory=dict)
    calibration: Calibration | None = None
    depth_calibration: Calibration | None = None  # If the depth has its own `CameraInfo`.
    # The last message before the image (False), and the first after it (True).
    bracketing_odometry: dict[bool, Any] = field(default_factory=dict)
    odometry: np.ndarray | None = None


class FrameSynchronizer:
    """Gives each image the nearest "depth" and "right", and interpolated "odometry".

    The latest "info", "right_info" and "depth_info" calibrate it. With `infrared`, a camera whose
    first image is `16UC1` is decoded as gray. `add_auxiliary_message` and `receive_image` are cheap
    and thread-safe, so subscriptions can call them while a worker calls `build_frame`.
    """

    def __init__(
        self,
        camera: str = "",
        tolerance_s: float = 0.02,
        auxiliary_kinds: Iterable[str] = (),
        rectified: bool = False,
        infrared: bool = False,
    ) -> None:
        self.camera = camera
        self.odometry_monitor = OdometryMonitor()
        self.warnings: dict[str, str] = {}  # What has been logged, by cause.
        self._suffix = f" of {camera}" if camera else ""
        self._rectified = rectified
        self._infrared: bool | None = None if infrared else False  # The first image decides.
        self._tolerances_s = dict.fromkeys(_BUFFER_SIZES, tolerance_s)
        self._tolerances_s["odometry"] = max(tolerance_s, STAMP_TOLERANCE_NS / 1e9)
        self._images_since_message = dict.fromkeys(auxiliary_kinds, 0)
        self._missed_counts = dict.fromkeys(self._images_since_message, 0)
        self._buffers: dict[str, deque[Any]] = {
            kind: deque(maxlen=n) for kind, n in _BUFFER_SIZES.items()
        }
        self._infos: dict[str, Any] = {}
        # Weak, so that a dropped image is freed at once.
        self._pending_frames: deque[weakref.ref[PendingFrame]] = deque(
            maxlen=2 * MAX_SYNC_LAG_FRAMES
        )
        self._id_assigner = FrameIdAssigner()
        self._session = 0
        self._aligner = DepthAligner()
        self._lock = threading.Lock()

    def add_auxiliary_message(self, kind: str, message: Any) -> None:
        with self._lock:
            self._images_since_message[kind] = 0
            if kind not in _BUFFER_SIZES:
                self._infos[kind] = message
                return
            if kind == "odometry":
                self.odometry_monitor.add_odometry(message)
            buffer, stamp_ns = self._buffers[kind], get_stamp_ns(message)
            if buffer and stamp_ns < get_stamp_ns(buffer[-1]) - JUMP_NS:
                buffer.clear()
            buffer.append(message)
            for reference in self._pending_frames:
                if (pending := reference()) and kind in pending.awaited_kinds:
                    self._match_message(pending, kind, message)

    def receive_image(self, message: Any) -> PendingFrame:
        """Assign the next id to `message`. Call it also for images that will be dropped."""
        with self._lock:
            stamp_ns, id_assigner = get_stamp_ns(message), self._id_assigner
            # Undecoded video packets may be out of order, which is not a time jump.
            lost = isinstance(message, DecodedVideoFrame) and message.frame is None
            id_assigner.add_frame(None if lost else stamp_ns)
            if not (lost or id_assigner.repeated):
                self.odometry_monitor.add_image_stamp(stamp_ns)
            if self._infrared is None:
                self._infrared = get_source_encoding(message) == "16uc1"
            awaited = (
                set()
                if id_assigner.repeated
                else self._images_since_message.keys() & _BUFFER_SIZES.keys()
            )
            pending = PendingFrame(message, id_assigner.id, id_assigner.session, stamp_ns, awaited)
            for kind in self._images_since_message:
                self._images_since_message[kind] += 1
            for kind in list(awaited):
                buffer = self._buffers[kind]
                # The last one before stays, since odometry is interpolated from it.
                while (
                    len(buffer) > 1
                    and get_stamp_ns(buffer[1]) < stamp_ns - self._tolerances_s[kind] * 1e9
                ):
                    buffer.popleft()
                for candidate in buffer:
                    self._match_message(pending, kind, candidate)
                    if kind not in awaited:
                        break
            self._pending_frames.append(weakref.ref(pending))
            return pending

    def skip_image(self) -> PendingFrame:
        """Assign the next id to an image whose message cannot be deserialized."""
        with self._lock:
            self._id_assigner.add_frame(None)
            return PendingFrame(None, self._id_assigner.id, self._id_assigner.session, 0, set())

    def is_ready(self, pending: PendingFrame) -> bool:
        """Whether each auxiliary kind has either delivered its nearest message or timed out."""
        with self._lock:
            unseen = self._images_since_message.keys() - _BUFFER_SIZES.keys() - self._infos.keys()
            return all(
                self._images_since_message[kind] > MAX_SYNC_LAG_FRAMES
                for kind in pending.awaited_kinds | unseen
            )

    def build_frame(self, pending: PendingFrame) -> Frame:
        """Finalize and decode the next image to be processed. Raises `BadFrame`."""
        frame = self.decode_frame(self.finalize_frame(pending))
        frame.starts_session = pending.session != self._session
        self._session = pending.session
        return frame

    def finalize_frame(self, pending: PendingFrame) -> PendingFrame:
        """Stop matching messages to `pending`, and give it odometry and the latest calibration."""
        with self._lock:
            pending.awaited_kinds = set()
            infos = dict(self._infos)
        pending.odometry = self._interpolate_odometry(pending)
        for kind in self._missed_counts:
            found = kind in pending.auxiliary_messages or kind in infos
            found |= kind == "odometry" and pending.odometry is not None
            self._missed_counts[kind] = 0 if found else self._missed_counts[kind] + 1
            is_explained = kind == "odometry" and self.odometry_monitor.problem
            if self._missed_counts[kind] == MAX_SYNC_LAG_FRAMES and not is_explained:
                within = f" within {self._tolerances_s[kind]} s" if kind in _BUFFER_SIZES else ""
                self._warn_missing(
                    kind, f"none came{within} for {MAX_SYNC_LAG_FRAMES} images in a row"
                )
        if "info" in infos:
            self._assign_calibration(pending, infos)
        return pending

    def decode_frame(self, pending: PendingFrame) -> Frame:
        """Decode a finalized frame. Several threads may call this, in any order."""
        image = self._decode_image(pending.message)
        return Frame(
            image,
            pending.id,
            pending.stamp_ns,
            self.camera,
            pending.message.header.frame_id,
            calibration=pending.calibration,
            depth=self._decode_auxiliary_image(
                pending, "depth", partial(self._decode_depth, pending)
            ),
            right=self._decode_auxiliary_image(pending, "right", self._decode_image),
            odometry=pending.odometry,
        )

    def _assign_calibration(self, pending: PendingFrame, infos: dict[str, Any]) -> None:
        info, right_info = infos["info"], infos.get("right_info")
        if right_info is not None:
            baseline = compute_baseline(info, right_info)
            if not baseline.length_m:  # Without a right image, odometry can still give poses.
                pending.auxiliary_messages.pop("right", None)
                self._warn_missing("right", baseline.problem)
                right_info = None
            elif baseline.problem:
                self._warn_once("baseline", f"In the CameraInfo{self._suffix}, {baseline.problem}.")
        pending.calibration = parse_camera_info(info, right_info, self._rectified)
        if pending.calibration is None:
            self._warn_missing("info", "the camera is not calibrated")
            return
        if hasattr(info, "header"):  # A calibration file is checked as it is read.
            matrix = get_array_field(info, "k")
            if problem := describe_size_mismatch(matrix, info.width, info.height):
                self._warn_once("size", f"In the CameraInfo{self._suffix}, {problem}.")
        if "depth_info" in infos and "depth" in pending.auxiliary_messages:
            self._assign_depth_calibration(pending, infos["depth_info"])

    def _assign_depth_calibration(self, pending: PendingFrame, depth_info: Any) -> None:
        depth_frame = get_header(pending.auxiliary_messages["depth"]).frame_id
        if depth_info.header.frame_id not in ("", depth_frame):
            return  # The driver registered the depth, and this describes the unregistered sensor.
        # A driver that copies the camera's own CameraInfo gives the same calibration here.
        pending.depth_calibration = parse_camera_info(depth_info, rectified=self._rectified)
        if depth_frame != (image_frame := get_header(pending.message).frame_id):
            self._warn_once(
                "depth_frame",
                f"The depth is in the frame {depth_frame} and the image in {image_frame}. The "
                "offset between them is ignored: prefer depth that is registered to the image.",
            )

    def _decode_depth(self, pending: PendingFrame, message: Any) -> np.ndarray:
        """Check the unit here, where a failure drops only the depth. `Frame` drops the image."""
        check_depth(depth := decode_depth(message))
        if pending.depth_calibration is None or pending.calibration is None:
            return depth
        return self._aligner.align_depth(depth, pending.depth_calibration, pending.calibration)

    def _decode_image(self, message: Any) -> np.ndarray:
        return decode_image(message, bool(self._infrared))

    def _match_message(self, pending: PendingFrame, kind: str, candidate: Any) -> None:
        offset_ns = get_stamp_ns(candidate) - pending.stamp_ns
        if offset_ns >= 0:
            pending.awaited_kinds.discard(kind)
        if kind == "odometry":
            pending.bracketing_odometry[offset_ns >= 0] = candidate
            return
        current = pending.auxiliary_messages.get(kind)
        is_nearer = current is None or abs(offset_ns) < abs(
            get_stamp_ns(current) - pending.stamp_ns
        )
        if is_nearer and abs(offset_ns) <= self._tolerances_s[kind] * 1e9:
            pending.auxiliary_messages[kind] = candidate

    def _interpolate_odometry(self, pending: PendingFrame) -> np.ndarray | None:
        messages = sorted(pending.bracketing_odometry.values(), key=get_stamp_ns)
        known = {
            get_stamp_ns(each): pose
            for each in messages
            if (pose := extract_pose(each)) is not None
        }
        if not known:
            return None
        odometry = OdometryTrajectory(np.array(list(known)), np.array(list(known.values())))
        return odometry.interpolate_pose(pending.stamp_ns, self._tolerances_s["odometry"] * 1e9)

    def _decode_auxiliary_image(
        self, pending: PendingFrame, kind: str, decode: Callable[[Any], np.ndarray]
    ) -> np.ndarray | None:
        if kind not in pending.auxiliary_messages:
            return None
        try:
            return decode(pending.auxiliary_messages[kind])
        except BadFrame as error:
            self._warn_missing(kind, str(error))
            return None

    def _warn_missing(self, kind: str, reason: str) -> None:
        label = _KIND_LABELS.get(kind, kind) + self._suffix
        self._warn_once(kind, f"Detection goes on without the {label}: {reason}.")

    def _warn_once(self, cause: str, warning: str) -> None:
        if cause not in self.warnings:
            self.warnings[cause] = warning
            logger.warning("%s", warning)
