import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import load, save

from denseloop_ros import LoopDetector
from denseloop_ros.fleet.provider import KeyframeProvider
from denseloop_ros.frame import Calibration, Frame, Origin, Track
from denseloop_ros.keyframe import DepthRecord, Keyframe
from denseloop_ros.mapping.depth_record import attach_depth_record
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive
from denseloop_ros.store.codec import MalformedKeyframeError, decode_keyframe, encode_keyframe
from denseloop_ros.store.depth_codec import (
    MAX_DEPTH_M,
    MIN_DEPTH_M,
    compress_depth,
    decompress_depth,
)

seeded = settings(max_examples=50, derandomize=True, deadline=None)
KEYFRAME = Keyframe(Origin(Track("", 0, ""), 0), 0, np.zeros(128, "u1"), thumbnail=bytes(20_000))
RECORD = DepthRecord(compress_depth(np.arange(48.0).reshape(6, 8)), (6, 8), 5.0, T_BASE_CAMERA)


@pytest.fixture(scope="module")
def frame():
    return Drive()[3]


def decode_bytes(encoded):
    return decode_keyframe(KEYFRAME.origin, 0, KEYFRAME.hash, encoded, None)


@seeded
@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2, max_side=12),
        elements=st.floats(0, 30, width=32) | st.floats(width=32),
    )
)
def test_round_trip_keeps_depth_within_one_percent(depth_m):
    record = DepthRecord(compress_depth(depth_m), depth_m.shape, 5.0, T_BASE_CAMERA)
    decoded = decode_bytes(encode_keyframe(replace(KEYFRAME, depth=record))).depth
    np.testing.assert_equal(tuple(decoded), tuple(record))
    is_known = np.isfinite(depth_m) & (depth_m >= MIN_DEPTH_M)
    expected_m = np.where(is_known, depth_m.clip(max=MAX_DEPTH_M), np.nan)
    np.testing.assert_allclose(decompress_depth(decoded), expected_m, rtol=0.01)


@seeded
@given(st.integers(0, len(RECORD.content)), st.binary(max_size=4), st.integers(0, 4))
def test_corrupted_content_is_rejected_or_decodes_unchanged(offset, junk, removed_count):
    content = RECORD.content[:offset] + junk + RECORD.content[offset + removed_count :]
    try:
        depth_m = decompress_depth(RECORD._replace(content=content))
    except MalformedKeyframeError:
        return
    np.testing.assert_array_equal(depth_m, decompress_depth(RECORD))


@pytest.mark.parametrize("byte_count", [47, 49, 10**6])
def test_content_of_another_size_is_rejected(byte_count):
    with pytest.raises(MalformedKeyframeError, match="not a complete image"):
        decompress_depth(RECORD._replace(content=zlib.compress(bytes(byte_count))))


@pytest.mark.parametrize(
    "changes",
    [
        {"depth_info": np.array([0.0, 8, 5])},
        {"depth_info": np.array([6, 1e9, 5])},
        {"depth_info": np.array([6.0, 8, 0])},
        {"extrinsics": np.zeros((4, 4))},
    ],
)
def test_decoder_rejects_impossible_record(changes):
    with pytest.raises(MalformedKeyframeError):
        decode_bytes(save(load(encode_keyframe(replace(KEYFRAME, depth=RECORD))) | changes))


@pytest.mark.parametrize("thumbnail_bytes", [3000, 8000, 25_000])
def test_keyframe_grows_by_at_most_a_fifth_even_with_noise(frame, thumbnail_bytes):
    noise_m = np.exp(np.random.default_rng(0).uniform(-2, 4, frame.depth.shape))
    keyframe = replace(KEYFRAME, thumbnail=bytes(thumbnail_bytes))
    extended = attach_depth_record(keyframe, replace(frame, depth=noise_m), T_BASE_CAMERA)
    assert extended.depth
    assert len(encode_keyframe(extended)) <= 1.2 * len(encode_keyframe(keyframe))


def test_record_keeps_thin_pole_and_drops_stray_pixels(frame):
    depth_m = np.full_like(frame.depth, 4)
    depth_m[::8, ::8], depth_m[:, 101:103] = 0.5, 2
    samples_m = decompress_depth(
        attach_depth_record(KEYFRAME, replace(frame, depth=depth_m), None).depth
    )
    np.testing.assert_allclose(samples_m.min(axis=1), 2, rtol=0.01)


def test_stereo_record_agrees_with_depth(frame):
    expected_m, actual_m = (
        decompress_depth(attach_depth_record(KEYFRAME, each, None).depth)
        for each in (frame, Drive(baseline=0.12)[3])
    )
    errors = abs(actual_m / expected_m - 1)[np.isfinite(actual_m)]
    assert errors.size > expected_m.size / 2 and np.quantile(errors, 0.9) < 0.1


@pytest.mark.parametrize("shape", [(16, 16), (21, 21), (30, 4000), (900, 16)])
def test_stereo_pair_of_any_size_gives_a_decodable_record(shape):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    calibration = Calibration(*shape[::-1], np.diag([50.0, 50, 1]), baseline=0.1)
    frame = Frame(image, calibration=calibration, right=image)
    keyframe = attach_depth_record(KEYFRAME, frame, np.full((4, 4), np.nan))
    record = decode_bytes(encode_keyframe(keyframe)).depth
    assert decompress_depth(record).shape == record.shape and record.T_base_camera is None


def test_frame_with_unusable_depth_gives_no_record(frame):
    for changes in (
        {"depth": None},
        {"calibration": None},
        {"depth": frame.depth[:100]},
        {"depth": None, "right": frame.image},  # The calibration has no baseline.
    ):
        assert attach_depth_record(KEYFRAME, replace(frame, **changes), None) is KEYFRAME


def test_only_a_map_file_holds_depth_and_peers_get_none(frame, tmp_path):
    for path in (None, tmp_path / "site.map"):
        with LoopDetector(threads=1, save_map=path) as detector:
            detector.process(frame)
            assert (detector.store.load_keyframe(0).depth is None) == (path is None)
            provider = KeyframeProvider(detector.store, "")
            (message,) = provider.get_keyframes(provider.run, [0])
            assert decode_bytes(message.details).depth is None
