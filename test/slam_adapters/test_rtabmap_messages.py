from dataclasses import replace

import cv2
import numpy as np
import pytest
from fake_rtabmap import encode_image, encode_rvl, make_node_message
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from denseloop_ros.errors import BadFrame
from denseloop_ros.frame import Origin, Track
from denseloop_ros.metric.camera_model import unproject_pixels
from denseloop_ros.metric.rigid import (
    compute_relative_transform,
    make_homogeneous,
    make_transform,
    transform_to_vector,
)
from denseloop_ros.result import Loop, RelativePose
from denseloop_ros.rtabmap.frames import decode_depth, read_node
from denseloop_ros.rtabmap.links import make_link
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive

seeded = settings(max_examples=80, derandomize=True, deadline=None)
poses = arrays(float, (2, 3), elements=st.floats(-2, 2)).map(lambda values: make_transform(*values))
pixels = st.just(0) | st.integers(0, 65535)


def make_loop(transform, covariance, query=9, match=3):
    origins = (Origin(Track("", 0, ""), frame) for frame in (query, match))
    return Loop(*origins, 0.9, pose=RelativePose(transform, covariance, 50))


def test_decode_depth_reads_rvl_written_by_rtabmap():
    written = bytes.fromhex("444550544852564c040000000300000069f38a23cfe82a1134ffff3b00000000")
    expected = [[0, 0, 1000, 1003], [998, 0, 65535, 1], [0, 0, 0, 0]]
    assert (decode_depth(written) * 1000).round().tolist() == expected


@seeded
@given(arrays(np.uint16, array_shapes(min_dims=2, max_dims=2, max_side=30), elements=pixels))
def test_decode_depth_is_lossless_in_every_format(depth_mm):
    depth_m = depth_mm.astype(np.float32) / 1000
    float_bytes = depth_m.view(np.uint8).reshape(*depth_m.shape, 4)
    for data in (encode_rvl(depth_mm), encode_image(depth_mm), encode_image(float_bytes)):
        assert np.array_equal(decode_depth(data), depth_m)


@seeded
@given(st.integers(1, 75), st.binary(max_size=40))
def test_damaged_depth_raises_bad_frame_or_decodes_to_header_size(byte_count, noise):
    encoded = encode_rvl(np.arange(0, 4800, 100, dtype=np.uint16).reshape(6, 8))
    with pytest.raises(BadFrame):
        decode_depth(encoded[:byte_count])
    try:
        assert decode_depth(encoded[: 16 + byte_count] + noise).shape == (6, 8)
    except BadFrame as error:
        assert error.cause == "damaged"


def test_decode_depth_rejects_oversized_header():
    with pytest.raises(BadFrame):
        decode_depth(b"DEPTHRVL" + b"\xff" * 12)


def test_read_node_splits_two_cameras_and_resizes_depth():
    drive = Drive()
    sent, T_base_cameras = (
        [drive[3], drive[20]],
        [T_BASE_CAMERA, make_transform((0, 1, 0)) @ T_BASE_CAMERA],
    )
    for frame in sent:
        frame.depth = frame.depth[::2, ::2]
    frames, metadata = read_node(make_node_message(7, sent, T_base_cameras))
    assert [(frame.id, frame.camera) for frame in frames] == [(7, "0"), (7, "1")]
    for frame, original, T_base_camera in zip(frames, sent, T_base_cameras, strict=True):
        assert np.abs(frame.image.astype(int) - original.image).mean() < 5
        assert frame.depth[::2, ::2] == pytest.approx(original.depth, abs=1e-3)
        assert np.array_equal(frame.calibration.matrix, drive.calibration.matrix)
        assert np.allclose(metadata.T_base_cameras[frame.camera], T_base_camera)


def test_read_node_uses_projection_matrix_for_rectified_image():
    sent = Drive()[3]
    node = make_node_message(1, [sent], [T_BASE_CAMERA])
    (info,) = node.data.left_camera_info
    info.k, info.d = np.array(info.k) * 1.1, [-0.3, 0.1, 0.0, 0.0, 0.0]
    (frame,), _ = read_node(node)
    assert np.array_equal(frame.calibration.matrix, sent.calibration.matrix)
    assert not frame.calibration.distortion


@pytest.mark.parametrize(
    ("model", "distortion"),
    [("plumb_bob", (-0.2, 0.05, 0.002, -0.001, 0.0)), ("equidistant", (0.05, -0.01, 0.0, 0.0))],
)
def test_read_node_rectifies_raw_image_to_match_depth(model, distortion):
    sent = Drive()[3]
    rectified = sent.calibration
    raw = replace(
        rectified,
        matrix=rectified.matrix * [[1.05], [1.05], [1]],
        model=model,
        distortion=distortion,
    )
    rotation = make_transform(rotation_vector=(0.01, -0.02, 0.01))[:3, :3]
    raw_pixels = np.indices(sent.depth.shape)[::-1].reshape(2, -1).T
    rays = make_homogeneous(unproject_pixels(raw_pixels, raw)) @ (rectified.matrix @ rotation).T
    pixels = (rays[:, :2] / rays[:, 2:]).reshape(*sent.depth.shape, 2).astype(np.float32)
    raw_image = cv2.remap(sent.image, pixels, None, cv2.INTER_LINEAR)
    node = make_node_message(1, [replace(sent, image=raw_image)], [T_BASE_CAMERA])
    (info,) = node.data.left_camera_info
    info.k, info.r = raw.matrix.ravel(), rotation.ravel()
    info.d, info.distortion_model = distortion, model

    def compute_image_error(frame):
        return np.abs(frame.image.astype(int) - sent.image)[30:-30, 40:-40].mean()

    (frame,), _ = read_node(node, has_raw_images=True)
    (unrectified_frame,), _ = read_node(node)
    assert compute_image_error(frame) < 5 < compute_image_error(unrectified_frame) / 2
    assert frame.depth == pytest.approx(sent.depth, abs=1e-3)
    assert np.array_equal(frame.calibration.matrix, rectified.matrix)
    assert not frame.calibration.distortion


def test_read_node_rejects_raw_image_with_invalid_distortion():
    node = make_node_message(1, [Drive()[3]], [T_BASE_CAMERA])
    node.data.left_camera_info[0].d = [0.1, 0.2]
    with pytest.raises(BadFrame, match="2 distortion coefficients"):
        read_node(node, has_raw_images=True)


@pytest.mark.parametrize("has_raw_images", [False, True])
def test_read_node_returns_right_image_and_baseline_for_stereo(has_raw_images):
    sent = Drive(baseline=0.12)[3]
    (frame,), _ = read_node(make_node_message(1, [sent], [T_BASE_CAMERA]), has_raw_images)
    assert np.array_equal(frame.right, sent.right) and frame.depth is None
    assert frame.calibration.baseline == pytest.approx(0.12)


@seeded
@given(poses, poses, poses, poses)
def test_link_relates_base_frames_when_extrinsics_change(query, match, T_base_query, T_base_match):
    T_match_query = compute_relative_transform(match @ T_base_match, query @ T_base_query)
    link = make_link(make_loop(T_match_query, np.eye(6) * 1e-6), T_base_query, T_base_match)
    assert np.allclose(link.transform, compute_relative_transform(query, match))
    assert np.allclose(link.information.diagonal()[3:], 1e6)


def test_link_information_matches_largest_variance():
    T_match_query, sigmas = (
        make_transform((2, 0, 1), (0, 0.5, 0)),
        np.array([0.01, 0.01, 0.1, 0.01, 0.08, 0.01]),
    )
    link = make_link(make_loop(T_match_query, np.diag(sigmas**2)), T_BASE_CAMERA, T_BASE_CAMERA)
    errors = []
    for error in np.random.default_rng(0).normal(size=(1500, 6)) * sigmas:
        true_transform = T_BASE_CAMERA @ compute_relative_transform(
            T_match_query @ make_transform(error[:3], error[3:]), np.linalg.inv(T_BASE_CAMERA)
        )
        errors.append(
            transform_to_vector(compute_relative_transform(link.transform, true_transform))
        )
    max_variances = [
        np.linalg.eigvalsh(np.cov(part.T))[-1] for part in np.hsplit(np.array(errors), 2)
    ]
    assert 1 / link.information.diagonal() == pytest.approx(np.repeat(max_variances, 3), rel=0.15)


@pytest.mark.parametrize(
    "invalid_loop",
    [
        make_loop(np.eye(4), np.full((6, 6), np.inf)),
        make_loop(np.eye(4), np.zeros((6, 6))),
        make_loop(np.full((4, 4), np.nan), np.eye(6)),
        make_loop(np.eye(4), np.eye(6), query=3),
        make_loop(np.eye(4), np.eye(6), query=2),
        make_loop(np.eye(4), np.eye(6), match=0),
        Loop(*[Origin(Track("", 0, ""), frame) for frame in (9, 3)], 0.9),
    ],
)
def test_make_link_rejects_loop_that_would_abort_rtabmap(invalid_loop):
    assert make_link(invalid_loop, T_BASE_CAMERA, T_BASE_CAMERA) is None
