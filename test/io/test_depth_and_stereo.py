from dataclasses import replace

import numpy as np
import pytest
from io_samples import (
    make_depth_message,
    make_image_message,
    make_info_message,
    make_message_header,
    make_raw_message,
    make_test_image,
    write_bag,
)

from denseloop_ros.io.messages.camera_info import parse_camera_info
from denseloop_ros.io.source import open_source

INFO = make_info_message(distortion=())


def make_float_message(values):
    return make_raw_message(np.broadcast_to(np.float32(values), (48, 64)), "32FC1")


def read_frame(tmp_path, messages, **options):
    """Read a bag with `messages`, by topic, and one calibrated image."""
    camera = {"/left/camera_info": INFO, "/left/image_raw": make_image_message(make_test_image())}
    bag = write_bag(tmp_path / "run", "db3", (camera | messages).items())
    (frame,) = open_source(bag, ["/left/image_raw"], **options)
    return frame


@pytest.mark.parametrize(
    "topic", ["/zed/confidence/confidence_map", "/depth/confidence", "/disparity/image", "/thermal"]
)
@pytest.mark.parametrize("has_depth", [True, False])
def test_other_float_topic_is_not_taken_as_depth(tmp_path, topic, has_depth):
    depth = {"/zed/depth/depth_registered": make_float_message(2)} if has_depth else {}
    frame = read_frame(tmp_path, {topic: make_float_message(30)} | depth)
    assert (frame.depth == 2).all() if has_depth else frame.depth is None


def test_float_depth_in_millimeters_is_dropped_with_cause(tmp_path, caplog):
    assert read_frame(tmp_path, {"/depth": make_float_message(2500)}).depth is None
    assert "without the depth" in caplog.text and "millimeters" in caplog.text


@pytest.mark.parametrize("focal_length", [35, 50, 70])
def test_depth_with_own_intrinsics_is_resampled(tmp_path, focal_length):
    def render_depth(fx, cx):
        rows, columns = np.mgrid[:48, :64]
        return 3 + (columns - cx) / fx + 0.5 * (rows - 24) / fx

    matrix = np.array([focal_length, 0, 30.0, 0, focal_length, 24, 0, 0, 1])
    messages = {
        "/depth/camera_info": replace(INFO, k=matrix),
        "/depth/image": make_float_message(render_depth(focal_length, 30)),
    }
    depth = read_frame(tmp_path, messages).depth
    is_valid = depth > 0
    assert np.abs(depth - render_depth(50, 32))[is_valid].max() < 0.8 / focal_length
    assert is_valid.mean() == pytest.approx(min(1, (50 / focal_length) ** 2), abs=0.06)


def test_camera_info_of_unregistered_sensor_is_ignored(tmp_path):
    info = replace(INFO, header=make_message_header(frame="infrared"), k=INFO.k * 2)
    messages = {"/depth/camera_info": info, "/depth/image": make_depth_message(2000)}
    assert np.allclose(read_frame(tmp_path, messages).depth, 2)


def test_calibration_file_keeps_registered_depth_aligned(tmp_path):
    (file := tmp_path / "matrix.txt").write_text("30 0 32\n0 30 24\n0 0 1")
    messages = {"/depth/camera_info": INFO, "/depth/image": make_depth_message(2000)}
    assert np.allclose(read_frame(tmp_path, messages, calibrations=[file]).depth, 2)


@pytest.mark.parametrize(
    "stated_baseline, baseline_m, warning",
    [
        (-0.12, 0.12, "P[3] is +4.8 and should be negative"),
        (120, 0, "a baseline of 120 m"),
        (7.5, 0, "a baseline of 7.5 m"),
        (0, 0, "a baseline of 0 m"),
    ],
)
def test_faulty_baseline_is_reported(tmp_path, caplog, stated_baseline, baseline_m, warning):
    messages = {
        "/right/camera_info": make_info_message(stated_baseline),
        "/right/image_raw": make_image_message(make_test_image(1)),
    }
    frame = read_frame(tmp_path, messages)
    assert frame.calibration.baseline == pytest.approx(baseline_m)
    assert (frame.right is not None) == bool(baseline_m)
    assert len(caplog.messages) == 1 and warning in caplog.text


def test_binning_applies_per_axis_after_region_of_interest():
    roi = replace(INFO.roi, x_offset=8, y_offset=4, width=40, height=30)
    calibration = parse_camera_info(replace(INFO, binning_x=2, binning_y=1, roi=roi))
    assert (calibration.width, calibration.height) == (20, 30)
    assert calibration.matrix.tolist() == [[25, 0, 11.75], [0, 50, 20], [0, 0, 1]]


@pytest.mark.parametrize("scale", [0.5, 1, 2])
def test_matrix_for_other_image_size_is_reported(tmp_path, caplog, scale):
    info = replace(INFO, k=INFO.k * np.repeat([scale, scale, 1], 3))
    read_frame(tmp_path, {"/left/camera_info": info})
    expected = f"made for about {64 * scale:.0f}×{48 * scale:.0f}"
    assert not caplog.text if scale == 1 else expected in caplog.text
