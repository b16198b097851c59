"""Messages between robots. Their fields are those of the ROS messages of the same names."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from denseloop_ros.store.index import HASH_BYTES

PROTOCOL_VERSION = 1
MAX_HASHES = 256  # In one message.
MAX_KEYFRAMES = 32  # In one response.
ROBOT_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")  # It is part of service names.
_MAX_CAMERA_NAME_LENGTH = 256
_MAX_TRAVEL_STEPS = 1e12


@dataclass(frozen=True)
class FleetHashes:
    robot: str
    run: int
    model: str
    start: int
    end: int
    latest: int
    keys: Sequence[int]
    sessions: Sequence[int]
    cameras: Sequence[str]
    travels: Sequence[float]
    hashes: bytes


@dataclass(frozen=True)
class FleetKeyframe:
    key: int
    id: int
    stamp_ns: int
    optical_frame: str
    details: bytes


class PeerUnreachableError(Exception):
    """A peer did not respond. Work that needs the response resumes at the peer's next message."""


class InvalidMessageError(Exception):
    """A peer's message is malformed or incompatible."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause  # A short key, under which rejections are counted.


class PeerTransport(Protocol):
    """Blocking requests to a peer. They raise `PeerUnreachableError` if no response arrives."""

    def get_hashes(self, robot: str, start: int) -> FleetHashes: ...

    def get_keyframes(self, robot: str, run: int, keys: list[int]) -> list[FleetKeyframe]: ...


def compute_model_digest(fingerprint: dict[str, str]) -> str:
    text = json.dumps([PROTOCOL_VERSION, fingerprint], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def validate_hashes(message: FleetHashes, model_digest: str) -> None:
    """Raise `InvalidMessageError` if `message` is malformed or its model is not `model_digest`."""
    if not ROBOT_NAME_PATTERN.fullmatch(message.robot):
        raise InvalidMessageError(
            "malformed",
            f"robot is {message.robot[:64]!r}, expected a match of {ROBOT_NAME_PATTERN.pattern}",
        )
    if message.model != model_digest:
        raise InvalidMessageError(
            "other_model",
            f"{message.robot} has another network, codebook or release (a map sets its own): "
            f"its model is {message.model[:12]!r}, expected {model_digest!r}",
        )
    key_count = len(message.keys)
    lengths = len(message.sessions), len(message.cameras), len(message.travels)
    if key_count > MAX_HASHES:
        problem = f"{key_count} keys, expected at most {MAX_HASHES}"
    elif set(lengths) != {key_count}:
        problem = f"sessions, cameras and travels of lengths {lengths}, expected {key_count} each"
    elif len(message.hashes) != key_count * HASH_BYTES:
        problem = f"{len(message.hashes)} bytes of hashes, expected {key_count * HASH_BYTES}"
    elif not 0 <= message.start <= message.end <= message.latest:
        problem = (
            f"start={message.start}, end={message.end}, latest={message.latest}, "
            "expected 0 <= start <= end <= latest"
        )
    elif any(a >= b for a, b in pairwise([message.start - 1, *message.keys, message.end])):
        problem = f"keys that do not increase within [{message.start}, {message.end})"
    elif not all(math.fabs(travel) < _MAX_TRAVEL_STEPS for travel in message.travels):
        problem = f"a travel that is NaN or not within {_MAX_TRAVEL_STEPS:g} steps of 0"
    elif any(len(camera) > _MAX_CAMERA_NAME_LENGTH for camera in message.cameras):
        problem = f"a camera name of more than {_MAX_CAMERA_NAME_LENGTH} characters"
    else:
        return
    raise InvalidMessageError("malformed", f"{message.robot} sent {problem}")
