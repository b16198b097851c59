from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keyframe_factory import assert_keyframes_equal
from safetensors.numpy import load, save

from denseloop_ros import LoopDetector
from denseloop_ros.keyframe import Motion
from denseloop_ros.sim import Drive
from denseloop_ros.store.codec import MalformedKeyframeError, decode_keyframe, encode_keyframe

seeded = settings(max_examples=150, derandomize=True, deadline=None)


@cache
def get_complete_keyframe():
    with LoopDetector(threads=1) as detector:
        return detector.process(Drive()[5]).keyframe


def decode_bytes(encoded, cell_shape=(9, 12, 32)):
    return decode_keyframe(
        get_complete_keyframe().origin,
        get_complete_keyframe().travel,
        get_complete_keyframe().hash,
        encoded,
        cell_shape,
    )


@pytest.mark.parametrize(
    "missing_parts",
    [{}, {"landmarks": None}, {"thumbnail": b""}, {"motion": Motion()}],
    ids=str,
)
def test_round_trip_keeps_the_parts_of_a_keyframe(missing_parts):
    assert (
        get_complete_keyframe().landmarks
        and get_complete_keyframe().motion.odometry
        and get_complete_keyframe().thumbnail
    )
    keyframe = replace(get_complete_keyframe(), **missing_parts)
    assert_keyframes_equal(decode_bytes(encode_keyframe(keyframe)), keyframe)


def test_decoder_requires_cells_only_with_a_cell_shape():
    bare = encode_keyframe(replace(get_complete_keyframe(), cells=None, points=None))
    assert decode_bytes(bare, None).cells is None
    with pytest.raises(MalformedKeyframeError, match="'cells' is missing"):
        decode_bytes(bare)


def test_decoder_ignores_unknown_arrays():
    assert_keyframes_equal(
        decode_bytes(save(load(encode_keyframe(get_complete_keyframe())) | {"later": np.ones(3)})),
        get_complete_keyframe(),
    )


@pytest.mark.parametrize(
    "corrupt", [lambda a: a[:-1], lambda a: a[None], lambda a: a.astype("f4"), lambda a: a.T.copy()]
)
def test_decoder_rejects_a_wrong_shape_or_dtype(corrupt):
    arrays = load(encode_keyframe(get_complete_keyframe()))
    for name in arrays.keys() - {"thumbnail"}:
        corrupted = corrupt(arrays[name])
        if (corrupted.shape, corrupted.dtype) != (arrays[name].shape, arrays[name].dtype):
            with pytest.raises(MalformedKeyframeError):
                decode_bytes(save(arrays | {name: corrupted}))


@pytest.mark.parametrize(
    ("name", "value"),
    [("points", 200), ("landmarks_nearness_blur", 0), ("odometry", 0), ("odometry_run", np.nan)],
)
def test_decoder_rejects_impossible_values(name, value):
    arrays = load(encode_keyframe(get_complete_keyframe()))
    with pytest.raises(MalformedKeyframeError):
        decode_bytes(save(arrays | {name: np.full_like(arrays[name], value)}))


@seeded
@given(st.integers(0, 900), st.binary(min_size=1, max_size=4))
def test_corrupted_bytes_decode_or_raise_malformed_keyframe_error(offset, junk):
    encoded = encode_keyframe(get_complete_keyframe())
    try:
        keyframe = decode_bytes(encoded[:offset] + junk + encoded[offset + len(junk) :])
    except MalformedKeyframeError:
        return
    assert keyframe.cells.shape == get_complete_keyframe().cells.shape
