"""A video, in one file or several, as a recording."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from denseloop_ros.common.pixels import check_image_size
from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.frame import Calibration, Frame
from denseloop_ros.io.datasets.file_names import sort_naturally
from denseloop_ros.io.recording import LazyFrame, Recording, raise_unreadable_frame
from denseloop_ros.io.video.containers import is_truncated

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".asf", ".flv", ".ogv", ".3gp", ".y4m", ".mjpg", ".mjpeg", ".gif"),
    *(".h264", ".264", ".h265", ".265", ".hevc"),
)
_HAS_THREAD_OPTION = hasattr(cv2, "CAP_PROP_N_THREADS")  # From OpenCV 4.7.
_MAX_READ_FAILURES = 60  # This many consecutive failures are the end of the file.
# GOPR0042 continues in GP010042, and GX010042 in GX020042: the chapter precedes the number.
_GOPRO = re.compile(r"G(?:OPR|[HPXS](\d\d))(\d{4})", re.IGNORECASE)


def sort_video_parts(paths: Sequence[Path]) -> list[Path] | None:
    """Return `paths` in playback order, or None unless their names form one series."""
    chapters = {path: name_match for path in paths if (name_match := _GOPRO.fullmatch(path.stem))}
    if len(chapters) == len(paths):
        return sorted(paths, key=lambda path: (chapters[path][2], chapters[path][1] or ""))
    series = {(path.parent, re.sub(r"\d+", "0", path.name.lower())) for path in paths}
    return sort_naturally(paths) if len(series) == 1 else None


class VideoRecording(Recording):
    def __init__(
        self, paths: Sequence[Path], camera: str = "", calibration: Calibration | None = None
    ) -> None:
        super().__init__(paths, 0)
        self._camera, self._calibration = camera, calibration
        self._periods_ns: dict[Path, int] = {}
        for path in paths:
            with self._open_capture(path) as capture:
                rate = capture.get(cv2.CAP_PROP_FPS)
                self._periods_ns[path] = round(1e9 / (rate if 0 < rate < 1e4 else 25))
                count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
                self.length += int(count) if 0 < count < 1e9 else 0  # A raw stream has no count.

    def list_frames(self) -> Iterator[LazyFrame]:
        camera, count, start_ns = self._camera, 0, 0
        for path, period_ns in self._periods_ns.items():
            stamp_ns = start_ns - period_ns
            for image, file_time_ns in self._read_images(path):
                if image is None:
                    load = partial(raise_unreadable_frame, "it cannot be decoded")
                    yield LazyFrame(count, 0, camera, str(path), load)
                else:
                    # Raw streams have no times, nor do the last frames in some containers.
                    has_time = start_ns + file_time_ns > max(stamp_ns, start_ns)
                    stamp_ns = start_ns + file_time_ns if has_time else stamp_ns + period_ns
                    load = partial(
                        Frame, image, count, stamp_ns, camera, calibration=self._calibration
                    )
                    yield LazyFrame(count, 0, camera, str(path), load, stamp_ns)
                count += 1
            start_ns = stamp_ns + period_ns
            if is_truncated(path):
                self.truncation_reason = f"{path} is cut off after {count} frames"

    def _read_images(self, path: Path) -> Iterator[tuple[np.ndarray | None, int]]:
        """Yield each image, or None if it is damaged, with its time in the file in nanoseconds."""
        failures = 0
        with self._open_capture(path) as capture:
            while failures < _MAX_READ_FAILURES:
                is_decoded, image = capture.read()
                if is_decoded:
                    yield from [(None, 0)] * failures
                    yield image, round(capture.get(cv2.CAP_PROP_POS_MSEC) * 1e6)
                failures = 0 if is_decoded else failures + 1

    @contextmanager
    def _open_capture(self, path: Path) -> Iterator[cv2.VideoCapture]:
        threads = [cv2.CAP_PROP_N_THREADS, max(1, self.threads // 2)] if _HAS_THREAD_OPTION else []
        # FFmpeg would take the start of a relative 'a:b.mp4' for a protocol.
        name = str(path.absolute())
        with path.open("rb") as file:
            if not name.isprintable():  # OpenCV crashes on a name that is not UTF-8.
                name = f"/dev/fd/{file.fileno()}"
            capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG, threads)
        try:
            if not capture.isOpened():
                raise DenseLoopError(
                    f"cannot open {path}: the video is damaged, was cut off before its "
                    "index was written, or has a codec that OpenCV lacks"
                )
            size = (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
            try:
                check_image_size(*(int(capture.get(side)) for side in size))
            except BadFrame as error:
                raise DenseLoopError(f"{path}: {error}") from None
            yield capture
        finally:
            capture.release()
