from dataclasses import replace

import cv2
import numpy as np
import pytest
from io_samples import (
    assert_image_sequence,
    compute_mean_error,
    convert_to_gray,
    encode_image_file,
    make_compressed_message,
    make_depth_message,
    make_image_message,
    make_info_message,
    make_raw_message,
    make_test_image,
    make_zstd_message,
    write_bag,
)

from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.io.images.messages import decode_depth, decode_image
from denseloop_ros.io.images.zstd_transport import zstd
from denseloop_ros.io.source import open_source

DEPTH_MM = np.full((48, 64), 1500, np.uint16)
PNG = make_compressed_message(
    bytes(12) + encode_image_file(DEPTH_MM, ".png"), "16UC1; compressedDepth png"
)
EMPTY = make_compressed_message(b"", "16UC1; jpeg compressed mono8")
COLOR_MESSAGES = {
    "/cam/color/camera_info": make_info_message(),
    "/cam/color/image_raw/compressed": make_compressed_message(
        encode_image_file(make_test_image(), ".png"), "png"
    ),
    "/cam/color/image_raw/compressedDepth": make_compressed_message(b"", "bgr8; compressedDepth"),
    "/cam/color/image_raw/zstd": make_zstd_message(make_image_message(make_test_image())),
}


@pytest.mark.parametrize(
    "depths",
    [
        {"/compressed": EMPTY, "/compressedDepth": PNG},
        {"/compressed": EMPTY, "/zstd": make_zstd_message(make_depth_message(1500))},
        {"/compressed": make_compressed_message(b"", ""), "/compressedDepth": PNG},
        {"": make_raw_message(DEPTH_MM, "mono16"), "/compressed": EMPTY},
        {
            "/compressed": make_compressed_message(
                encode_image_file(DEPTH_MM, ".png"), "16UC1; png"
            ),
            "/compressedDepth": make_compressed_message(b"", "16UC1; compressedDepth png"),
        },
    ],
)
def test_camera_and_depth_are_found_among_transports(tmp_path, depths):
    name = "/cam/aligned_depth_to_color/image_raw"
    messages = COLOR_MESSAGES | {name + suffix: message for suffix, message in depths.items()}
    bag = write_bag(tmp_path / "run", "mcap", messages.items())
    for auxiliary_topics in ({}, {"depth": name}):
        (frame,) = open_source(bag, auxiliary_topics=auxiliary_topics)
        assert np.array_equal(frame.image, make_test_image()) and np.allclose(frame.depth, 1.5)
    assert_image_sequence(open_source(bag, ["/cam/color/image_raw/zstd"]), 1)


def test_zstd_transport_decodes_gzip_and_zstandard():
    raw = make_image_message(make_test_image(), "rgb16", padding=3, big_endian=True)
    for message in make_zstd_message(raw), make_zstd_message(raw, zstd.compress):
        assert np.array_equal(decode_image(message), decode_image(raw))
        for size in (0, 10, 20, 200):
            with pytest.raises(BadFrame):
                decode_image(replace(message, data=message.data[:size]))
    assert np.allclose(decode_depth(make_zstd_message(make_depth_message(1500))), 1.5)


def test_16_bit_infrared_is_camera_if_requested_or_alone(tmp_path):
    infrared = make_raw_message(convert_to_gray(make_test_image()).astype(np.uint16) * 4, "16UC1")
    alone = write_bag(tmp_path / "alone", "db3", [("/depth_camera/ir/image", infrared)])
    others = {
        "/cam/ir/image": infrared,
        "/cam/raw": infrared,
        "/cam/depth/raw": make_depth_message(1),
    }
    bag = write_bag(tmp_path / "run", "db3", (COLOR_MESSAGES | others).items())
    for source in open_source(alone), *(open_source(bag, [t]) for t in list(others)[:2]):
        (frame,) = source
        assert compute_mean_error(frame.image, convert_to_gray(make_test_image())) < 1
    assert_image_sequence(open_source(bag), 1)
    with pytest.raises(DenseLoopError, match="holds depth"):
        open_source(bag, ["/cam/depth/raw"])


@pytest.mark.parametrize("padding", [0, 5])
def test_nv24_is_decoded(padding):
    image = make_test_image(0, 63, 47)
    yuv = np.pad(cv2.cvtColor(image, cv2.COLOR_BGR2YUV), ((0, 0), (0, padding), (0, 0)))
    data = np.append(yuv[..., 0], yuv[..., 1:])
    message = replace(make_image_message(image), encoding="nv24", step=63 + padding, data=data)
    assert compute_mean_error(decode_image(message), image) < 2
    with pytest.raises(BadFrame, match="does not fit"):
        decode_image(replace(message, data=data[:-1]))
