"""Decodes H.264 and H.265 packets on a topic, from rclpy or from a bag."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from denseloop_ros.common.pixels import MAX_PIXELS
from denseloop_ros.io.messages.fields import get_header, get_stamp_ns
from denseloop_ros.io.video.h264 import FrameCounter

_CODECS = {"h264": re.compile(r"[hx]\.?264|avc"), "hevc": re.compile(r"[hx]\.?265|hevc")}
_START_CODE = b"\0\0\1"
_MAX_NAL_HEADER_BYTES = 1024  # No parameter set or slice header is longer.
_MAX_REORDER_PACKETS = 32  # The encoder's maximum reordering delay.
_MAX_REORDER_NS = 2_000_000_000  # A larger step back is not reordering.
_MAX_GAP_PERIODS = 7.5  # A longer gap may hide the loss of a whole group of pictures.
_NO_KEY_FRAME = "the video's start or a packet is missing, so it waits for the next key frame"


@dataclass(frozen=True)
class DecodedVideoFrame:
    """Substitutes for an image message. Its color conversion is deferred until it is used."""

    header: Any
    frame: Any = None  # A PyAV frame. If None, `problem` gives the reason.
    problem: str = ""

    @property
    def data(self) -> Any:
        return b"" if self.frame is None else memoryview(self.frame.planes[0])


def is_video(message: Any) -> bool:
    """True of `FFMPEGPacket` and `CompressedVideo`, and of a `CompressedImage` that holds video."""
    if hasattr(message, "pts") or hasattr(message, "timestamp"):
        return True
    return hasattr(message, "format") and _identify_codec(message.format) is not None


class VideoDecoder:
    """Decodes the messages of one topic, in order. Messages that are not video pass unchanged."""

    def __init__(self) -> None:
        self._decoder: Any = None
        self._counter = FrameCounter()
        self._parameters = b""  # Parameter sets that arrived before their slice.
        self._packet_count = 0
        self._pending: dict[int, DecodedVideoFrame] = {}  # By packet index, until decoded.
        self._newest_ns = 0
        self._has_capture_stamps = False  # Stamps that step back are capture times.
        self._periods_ns: deque[int] = deque(maxlen=15)

    def decode_message(self, message: Any) -> list[Any]:
        """Return the frames that `message` completes. Each packet eventually yields one."""
        if not is_video(message):
            return [message]
        label = message.format if hasattr(message, "format") else message.encoding
        if (codec := _identify_codec(label)) is None:
            problem = f"the video is {label[:40]!r}, and only H.264 and H.265 are supported"
            return [DecodedVideoFrame(get_header(message), problem=problem)]
        data = bytes(message.data)
        units = list(_split_nal_units(data))
        if units and not any(_is_slice(codec, unit) for unit in units):
            self._parameters = (self._parameters + data)[-8 * _MAX_NAL_HEADER_BYTES :]
            return []
        if self._parameters:
            data, units = self._parameters + data, [*_split_nal_units(self._parameters), *units]
            self._parameters = b""
        is_stamp_continuous = self._is_stamp_continuous(get_stamp_ns(message))
        is_sequence_continuous = codec != "h264" or self._counter.is_continuous(units)
        is_same_codec = self._decoder is not None and self._decoder.name == codec
        decoded = (
            []
            if is_stamp_continuous and is_sequence_continuous and is_same_codec
            else self.flush_frames()
        )
        if not is_same_codec:
            self._decoder = _open_decoder(codec)
        self._packet_count += 1
        self._pending[self._packet_count] = DecodedVideoFrame(
            get_header(message), problem=_NO_KEY_FRAME
        )
        return decoded + self._decode_packet(data)

    def flush_frames(self) -> list[DecodedVideoFrame]:
        """Return the buffered frames. The decoder then waits for a key frame."""
        if self._decoder is None:
            return []
        decoded = self._collect_frames(self._run_decoder(None) or []) + self._drop_pending(
            self._packet_count + 1
        )
        self._decoder.flush_buffers()
        return decoded

    def _decode_packet(self, data: bytes) -> list[DecodedVideoFrame]:
        frames = self._run_decoder(data) if data else None
        decoded = self._collect_frames(frames or [])
        if frames is None or any(frame.is_corrupt for frame in frames):
            return decoded + self.flush_frames()
        delay = _MAX_REORDER_PACKETS if self._decoder.has_b_frames else 0
        return decoded + self._drop_pending(self._packet_count + 1 - delay)

    def _run_decoder(self, data: bytes | None) -> list[Any] | None:
        import av

        packet = None
        if data:
            packet = av.Packet(data)
            packet.pts = self._packet_count
        try:
            return self._decoder.decode(packet)
        except av.FFmpegError:
            return None

    def _collect_frames(self, frames: list[Any]) -> list[DecodedVideoFrame]:
        decoded = []
        for frame in frames:
            if frame.is_corrupt:
                break
            if frame.key_frame:
                decoded += self._drop_pending(frame.pts)
            if frame.pts in self._pending:
                decoded += self._assign_header(frame)
        return decoded

    def _assign_header(self, frame: Any) -> list[DecodedVideoFrame]:
        """Give `frame` its header. With B-frames, output order differs from packet order."""
        if self._has_capture_stamps:
            packet_entry = self._pending.pop(frame.pts)
            skipped = [
                n
                for n, entry in self._pending.items()
                if get_stamp_ns(entry) < get_stamp_ns(packet_entry)
            ]
            return [*map(self._pending.pop, skipped), DecodedVideoFrame(packet_entry.header, frame)]
        # Packets were stamped at send time, so the earliest pending stamp is this frame's.
        earliest, *later = self._pending.values()
        others = [packet for packet in self._pending if packet != frame.pts]
        self._pending = dict(zip(others, later, strict=True))
        return [DecodedVideoFrame(earliest.header, frame)]

    def _drop_pending(self, end_index: int) -> list[DecodedVideoFrame]:
        return [self._pending.pop(packet) for packet in list(self._pending) if packet < end_index]

    def _is_stamp_continuous(self, stamp_ns: int) -> bool:
        step_ns = stamp_ns - self._newest_ns
        if -_MAX_REORDER_NS <= step_ns <= 0:
            self._has_capture_stamps |= step_ns < 0
            return True
        median_period_ns = median(self._periods_ns) if len(self._periods_ns) > 4 else abs(step_ns)
        self._newest_ns = stamp_ns
        self._periods_ns.append(abs(step_ns))
        return 0 < step_ns <= _MAX_GAP_PERIODS * median_period_ns


def _identify_codec(label: str) -> str | None:
    return next(
        (name for name, pattern in _CODECS.items() if pattern.search(label[:80].lower())), None
    )


def _open_decoder(codec: str) -> Any:
    import av  # Slow to import.

    decoder = av.CodecContext.create(codec, "r")
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    decoder.open()
    return decoder


def _split_nal_units(data: bytes) -> Iterator[bytes]:
    """Yield the first bytes of each NAL unit."""
    offset = data.find(_START_CODE)
    while 0 <= offset < len(data) - 3:
        yield data[offset + 3 : offset + 3 + _MAX_NAL_HEADER_BYTES]
        offset = data.find(_START_CODE, offset + 3)


def _is_slice(codec: str, unit: bytes) -> bool:
    return 1 <= unit[0] & 31 <= 5 if codec == "h264" else unit[0] >> 1 & 63 < 32
