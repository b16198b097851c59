import struct
import sys
import tracemalloc
from array import array
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from types import ModuleType

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from io_samples import (
    ENCODINGS,
    compute_mean_error,
    convert_to_gray,
    encode_image_file,
    encode_pixels,
    make_compressed_message,
    make_depth_message,
    make_image_message,
    make_raw_message,
    make_test_image,
)

from denseloop_ros.errors import BadFrame
from denseloop_ros.io.images.messages import decode_depth, decode_image

IMAGE = make_test_image(0, 160, 120)
seeded = settings(derandomize=True, database=None, deadline=2000, max_examples=15)


def get_rejection_cause(message, decode=decode_image):
    with pytest.raises(BadFrame) as raised:
        decode(message)
    return raised.value.cause


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_encoding_is_decoded(encoding):
    expected = convert_to_gray(IMAGE) if encoding.startswith(("mono", "8UC1")) else IMAGE
    lossy = encoding.startswith(("bayer", "yu", "uy", "nv"))
    assert compute_mean_error(decode_image(make_image_message(IMAGE, encoding)), expected) <= (
        1.5 if lossy else 0
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
@seeded
@given(st.integers(16, 70), st.integers(16, 70), st.integers(1, 300), st.booleans())
def test_decoding_ignores_padding_and_byte_order(encoding, width, height, padding, big_endian):
    if encoding.startswith(("yu", "uy", "nv")):
        width, height = width // 2 * 2, height // 2 * 2
    image = make_test_image(1, width, height)
    plain = decode_image(make_image_message(image, encoding))
    assert plain.shape[:2] == (height, width)
    for extra in (padding, width):  # As wide as the image, padding could pass for a channel.
        message = make_image_message(image, encoding, padding=extra, big_endian=big_endian)
        assert np.array_equal(decode_image(message), plain)


@pytest.mark.parametrize("kind", [bytes, lambda data: array("B", data)])
def test_rclpy_buffer_types_are_decoded(kind):
    message = make_image_message(IMAGE)
    assert np.array_equal(decode_image(replace(message, data=kind(message.data))), IMAGE)


@pytest.mark.parametrize("encoding, step", [("rgb8", 0), ("rgb8", 160), ("nv12", 240)])
def test_wrong_step_is_fixed_if_unambiguous(encoding, step):
    message = make_image_message(IMAGE, encoding)
    assert np.array_equal(decode_image(replace(message, step=step)), decode_image(message))


@pytest.mark.parametrize(
    "encoding",
    [e for e in ENCODINGS if e.endswith("8")] + ["8UC3", "yuv422"],
)
def test_decoder_agrees_with_cv_bridge(encoding, monkeypatch):
    if not find_spec("sensor_msgs"):  # cv_bridge imports it, but needs it only to encode.
        for name in ("sensor_msgs", "sensor_msgs.msg"):
            monkeypatch.setitem(sys.modules, name, ModuleType(name))
    bridge = pytest.importorskip("cv_bridge", exc_type=ImportError).CvBridge()
    message = make_image_message(IMAGE, encoding)
    target_encoding = "passthrough" if encoding in ("mono8", "8UC3") else "bgr8"
    try:
        expected = bridge.imgmsg_to_cv2(message, target_encoding)
    except KeyError:
        pytest.skip("PyPI's port of cv_bridge lacks this encoding")
    assert np.array_equal(decode_image(message), expected)


@pytest.mark.parametrize(
    "real, label",
    [
        ("mono8", "rgb8"),
        ("rgb8", "mono8"),
        ("rgba8", "rgb8"),
        ("yuyv", "mono8"),
        ("mono16", "mono8"),
        ("yuyv", "bgr8"),
        ("rgb8", "h264"),
        ("rgb8", ""),
    ],
)
def test_wrong_encoding_label_is_rejected(real, label):
    assert (
        get_rejection_cause(replace(make_image_message(IMAGE, real), encoding=label)) == "encoding"
    )


def test_short_data_is_rejected():
    message = make_image_message(IMAGE)
    assert get_rejection_cause(replace(message, data=message.data[:-1])) == "truncated"


def test_depth_is_rejected_as_camera_image():
    assert get_rejection_cause(make_depth_message(1000)) == "depth"
    assert get_rejection_cause(make_raw_message(np.ones((48, 64), np.float32), "32FC1")) == "depth"
    assert (
        get_rejection_cause(make_compressed_message(b"", "16UC1; compressedDepth png")) == "depth"
    )


@pytest.mark.parametrize(
    "stored, suffix, label",
    [
        (IMAGE, ".jpg", "jpeg"),
        (IMAGE, ".png", ""),
        (IMAGE, ".jpg", "rgb8; jpeg compressed bgr8"),
        (IMAGE[..., ::-1], ".png", "rgb8; png compressed rgb8"),
        (encode_pixels(IMAGE, "bgra16"), ".png", "bgra16; png compressed bgra16"),
        (encode_pixels(IMAGE, "bayer_grbg8"), ".png", "bayer_grbg8; png compressed "),
    ],
)
def test_compressed_images_are_decoded(stored, suffix, label):
    assert (
        compute_mean_error(
            decode_image(make_compressed_message(encode_image_file(stored, suffix), label)), IMAGE
        )
        < 2
    )


@pytest.mark.parametrize("fraction", [0.0, 0.02, 0.5, 0.98])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp", ".tiff", ".ppm"])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_truncated_file_is_rejected(suffix, fraction):
    data = encode_image_file(IMAGE, suffix)
    cause = get_rejection_cause(make_compressed_message(data[: int(len(data) * fraction)]))
    assert cause in ("truncated", "damaged")


def test_thumbnail_does_not_hide_jpeg_truncation():
    data, thumbnail = encode_image_file(IMAGE, ".jpg"), encode_image_file(make_test_image(), ".jpg")
    data = data[:2] + b"\xff\xe5" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + data[2:]
    assert (
        compute_mean_error(decode_image(make_compressed_message(data + b"\xff\xda trailer")), IMAGE)
        < 2
    )
    assert get_rejection_cause(make_compressed_message(data[:-500])) == "truncated"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_000, 30_000])
def test_oversized_header_is_rejected_before_allocation(side):
    jpeg = bytearray(encode_image_file(IMAGE, ".jpg"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    raw = replace(make_image_message(IMAGE), width=side, height=side, step=3 * side)
    tracemalloc.start()
    causes = get_rejection_cause(make_compressed_message(jpeg)), get_rejection_cause(raw)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert causes == ("too_large", "too_large")
    assert peak < 5_000_000


@pytest.mark.parametrize("big_endian", [False, True])
def test_depth_is_in_meters_and_zero_where_unknown(big_endian):
    from_integers = decode_depth(make_depth_message(1500, padding=3, big_endian=big_endian))
    assert from_integers.dtype == np.float32 and np.allclose(from_integers, 1.5)
    depth_m = np.full((48, 64), 2.5, np.float32)
    depth_m[0, :3] = np.nan, np.inf, -1
    decoded = decode_depth(make_raw_message(depth_m, "32FC1", padding=5, big_endian=big_endian))
    assert decoded.dtype == np.float32 and decoded[0, :4].tolist() == [0, 0, 0, 2.5]


def test_compressed_depth_is_decoded():
    def make_message(value, label):
        png = encode_image_file(np.full((48, 64), value, np.uint16), ".png")
        return make_compressed_message(struct.pack("<iff", 0, 10100, -1009) + png, label)

    assert np.allclose(decode_depth(make_message(1500, "16UC1; compressedDepth")), 1.5)
    assert np.allclose(
        decode_depth(make_message(10100 / 2 - 1009, "32FC1; compressedDepth png")), 2
    )
    assert not decode_depth(make_message(0, "32FC1; compressedDepth png")).any()
    # 255 empty pixels, then one of 3 mm: the nibbles F F 3, 1, and 6.
    rvl = bytes(12) + struct.pack("<III", 16, 16, 0xFF316000)
    depth = decode_depth(make_compressed_message(rvl, "16UC1; compressedDepth rvl"))
    assert depth[15, 15] == depth.sum() == pytest.approx(0.003)


def test_camera_image_is_rejected_as_depth():
    assert get_rejection_cause(make_image_message(IMAGE), decode_depth) == "encoding"
    assert (
        get_rejection_cause(make_compressed_message(encode_image_file(IMAGE, ".jpg")), decode_depth)
        == "encoding"
    )


def assert_decodes_or_raises_bad_frame(message):
    for decode, dtype in ((decode_image, np.uint8), (decode_depth, np.float32)):
        with suppress(BadFrame):
            assert decode(message).dtype == dtype


SIZES = st.sampled_from([0, 1, 16, 17, 47, 48, 64, 128, 192, 2**31, 2**32 - 1])


@settings(seeded, max_examples=400)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(("width", "height", "step"), SIZES),
            "encoding": st.sampled_from([*ENCODINGS, "16UC1", "32FC1", "32FC3"]) | st.text(),
            "is_bigendian": st.integers(0, 255),
            "data": st.integers(0, 20_000).map(bytes),
        },
    )
)
def test_mutated_raw_messages_are_decoded_or_rejected(changes):
    assert_decodes_or_raises_bad_frame(replace(make_image_message(make_test_image()), **changes))


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp", ".tiff", ".ppm", ".pam"])
def test_mutated_files_are_decoded_or_rejected(suffix):
    random, original = np.random.default_rng(0), cv2.imencode(suffix, make_test_image())[1].ravel()
    labels = [
        "jpeg",
        "32FC1; compressedDepth png",
        "bayer_rggb8; png compressed",
        "16UC1; compressedDepth rvl",
    ]
    for trial in range(150):
        data = original.copy()
        mutation_range = 200 if trial % 2 else len(data)  # Half of the trials aim at the header.
        data[random.integers(0, mutation_range, 3)] = random.integers(0, 256, 3)
        assert_decodes_or_raises_bad_frame(make_compressed_message(data, random.choice(labels)))
