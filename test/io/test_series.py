import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from io_samples import (
    SECOND_NS,
    START_NS,
    assert_image_sequence,
    convert_to_gray,
    make_test_image,
    write_images,
    write_video,
)

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.source import open_source

HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100)


@pytest.mark.parametrize(
    "camera_pattern, auxiliary_pattern, is_16_bit",
    [
        ("frame{:06}.png", "depth{:06}.png", True),
        ("frame-{}.color.png", "frame-{}.depth.png", True),
        ("depthcam_a{}.png", "depthcam_b{}.png", True),
        ("{}.bmp", "{}.png", True),
        ("{}_rgb.png", "{}_d.png", True),
        ("{}.png", "{}_mask.png", False),
        ("left_{}.png", "right_{}.png", False),
    ],
)
def test_auxiliary_image_series_is_skipped(
    tmp_path, camera_pattern, auxiliary_pattern, is_16_bit, caplog
):
    caplog.set_level("INFO", "denseloop_ros")
    auxiliary_image = convert_to_gray(make_test_image(9)).astype(
        np.uint16 if is_16_bit else np.uint8
    )
    write_images(tmp_path, [auxiliary_pattern.format(n) for n in range(3)], [auxiliary_image] * 3)
    assert open_source(tmp_path).length == 3 and not caplog.text
    write_images(tmp_path, [camera_pattern.format(n) for n in range(3)])
    assert_image_sequence(open_source(tmp_path), 3)
    assert "the camera's 3 images" in caplog.text


def test_two_series_of_one_camera_are_both_read(tmp_path):
    names = ["day_1.png", "day_2.png", "night_1.png", "night_2.png"]
    assert_image_sequence(open_source(write_images(tmp_path, names)), 4)


@pytest.mark.parametrize("period", [33_367_000, 33_333_333, 100_000_007, 50_000_000])
@pytest.mark.parametrize(
    "name",
    [
        lambda seconds, nanoseconds: f"image_raw_{seconds}.{nanoseconds}",
        lambda seconds, nanoseconds: f"{seconds}_{nanoseconds}",
        lambda seconds, nanoseconds: f"{seconds}.{nanoseconds:09}",
        lambda seconds, nanoseconds: f"{seconds}.{f'{nanoseconds:09}'.rstrip('0') or 0}",
    ],
)
def test_name_stamps_give_order_for_any_padding(tmp_path, name, period):
    stamps = [START_NS + 9_658_001 + n * period for n in range(35)]
    write_images(tmp_path, [f"{name(*divmod(stamp, SECOND_NS))}.bmp" for stamp in stamps])
    frames = list(open_source(tmp_path))
    assert_image_sequence(frames, 35)
    assert [frame.stamp_ns for frame in frames] == stamps


def test_ambiguous_name_order_is_rejected(tmp_path):
    write_images(tmp_path, ["1700000000.123456789.png", "1700000000.98765432.png"])
    with pytest.raises(DenseLoopError, match=r"whether \S+789.png or \S+432.png is first"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["GOPR0042.MP4", "GP010042.MP4", "GP020042.MP4"],
        ["GX010042.MP4", "GX020042.MP4", "GX010043.MP4"],
        ["part9.mp4", "part10.mp4", "part11.mp4"],
    ],
)
def test_split_video_is_read_as_one_recording(tmp_path, names):
    for part, name in enumerate(names):
        write_video(tmp_path / name, "mp4v", [make_test_image(4 * part + n) for n in range(4)])
    for source in open_source(sorted(tmp_path.iterdir())), open_source(tmp_path):
        assert_image_sequence(source, 12, tolerance=6)
        assert [round(frame.stamp_ns / 1e8) for frame in source] == list(range(12))
        assert source.length == 12 and len(source.files) == 3
    write_video(tmp_path / "other.mp4", "mp4v", [make_test_image()])
    with pytest.raises(DenseLoopError, match="several videos"):
        open_source(tmp_path)


def test_heic_images_are_reported(tmp_path, caplog):
    (tmp_path / "IMG_1.HEIC").write_bytes(HEIC)
    with pytest.raises(DenseLoopError, match="1 HEIC files, which cannot be read: convert"):
        open_source(tmp_path)
    (tmp_path / "IMG_2.jpg").write_bytes(HEIC)
    (item,) = open_source(tmp_path)
    assert "1 HEIC files" in caplog.text and "is HEIC" in str(item.error)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits memory as Linux does")
def test_out_of_memory_is_not_reported_as_damage(tmp_path):
    write_images(tmp_path, ["0.jpg"], [np.zeros((5000, 5000, 3), np.uint8)])
    script = """
import resource, sys, psutil
from denseloop_ros.cli.main import main
import denseloop_ros.detector, denseloop_ros.io.source
limit = psutil.Process().memory_info().vms + 50_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
main(["detect", sys.argv[1], "--threads", "1", "--output", sys.argv[1] + "/loops.csv"])
"""
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert process.returncode == 1 and "damaged" not in process.stderr
    assert "not enough memory left for an image of 5000×5000" in process.stderr
    assert "error: there was not enough memory for 1 of the images" in process.stderr


def test_non_utf8_camera_name_is_saved_escaped(tmp_path, dataset_directory):
    from denseloop_ros import LoopDetector

    directories = [tmp_path / os.fsdecode(name) for name in (b"caf\xe9", b"caf\xe8")]
    for directory, image in zip(
        directories,
        sorted((dataset_directory / "office_loop/frames").iterdir())[::30],
        strict=False,
    ):
        directory.mkdir()
        (directory / image.name).symlink_to(image)
    with LoopDetector(save_map=tmp_path / "site.map", threads=1) as detector:
        results = list(detector.run(open_source(directories, rig=True).frames()))
    assert not detector.store.error
    assert [r.keyframe.origin.track.camera for r in results] == ["caf\\xe9", "caf\\xe8"]
    with closing(sqlite3.connect(tmp_path / "site.map")) as database:
        assert database.execute("SELECT count(*) FROM keyframes").fetchone() == (2,)
