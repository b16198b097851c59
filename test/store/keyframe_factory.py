"""Seeded keyframes for storage tests, which need no network."""

from dataclasses import astuple

import numpy as np

from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe

FINGERPRINT = {"weights": "abc", "codebook": "def"}
TRACK = Track("r", 0, "front")


def make_keyframe(frame_id, track=TRACK, thumbnail_bytes=2000, hash=None):
    rng = np.random.default_rng(frame_id)
    random_hash = rng.integers(0, 256, 128, np.uint8)
    return Keyframe(
        Origin(track, frame_id, frame_id * 10**8, "optical"),
        float(frame_id),
        random_hash if hash is None else hash,
        thumbnail=rng.bytes(thumbnail_bytes),
    )


def assert_keyframes_equal(actual, expected):
    np.testing.assert_equal(astuple(actual), astuple(expected))
