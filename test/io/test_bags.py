import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import yaml
from io_samples import (
    SECOND_NS,
    START_NS,
    assert_image_sequence,
    encode_image_file,
    make_compressed_message,
    make_depth_message,
    make_image_message,
    make_info_message,
    make_odometry_message,
    make_test_image,
    select_typestore,
    write_bag,
    write_video,
)

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.images.zstd_transport import zstd
from denseloop_ros.io.source import DamagedFrame, open_source

KINDS = (
    *("bag", "bag-lz4", "bag-bz2", "db3", "db3-file", "db3-message"),
    *("mcap", "mcap-storage", "mcap-file", "mcap-message"),
)


def make_image_messages(numbers, kind="db3", topic="/cam/image_raw", size=(64, 48)):
    store = select_typestore(kind)
    return [
        (
            topic,
            make_image_message(
                make_test_image(n, *size), stamp=START_NS + n * SECOND_NS, store=store
            ),
        )
        for n in numbers
    ]


def get_storage_file(bag):
    return bag if bag.is_file() else next(p for p in bag.iterdir() if p.suffix != ".yaml")


def write_metadata(directory, names):
    metadata = {"rosbag2_bagfile_information": {"relative_file_paths": names}}
    (directory / "metadata.yaml").write_text(yaml.safe_dump(metadata))


@pytest.mark.parametrize("kind", KINDS)
def test_each_storage_format_is_read_as_directory_or_file(tmp_path, kind):
    bag = write_bag(tmp_path / "run", kind, make_image_messages(range(5), kind))
    single_file = shutil.copy(
        get_storage_file(bag), tmp_path / f"é #1? 50% {get_storage_file(bag).name}"
    )
    for path in (bag, single_file):
        source = open_source(path)
        assert_image_sequence(source, 5)
        assert (source.length, source.truncation_reason) == (5, None)
        assert [(f.stamp_ns, f.optical_frame) for f in source][1] == (
            START_NS + SECOND_NS,
            "optical",
        )


@pytest.mark.parametrize("kind", ["bag", "db3", "mcap-file"])
def test_split_bag_is_read_as_one_recording(tmp_path, kind):
    directory = tmp_path / "whole"
    directory.mkdir()
    for part in range(11):
        bag = write_bag(tmp_path / f"run_{part}", kind, make_image_messages([part], kind))
        shutil.copy(get_storage_file(bag), directory)
    parts = sorted(directory.iterdir())
    if kind != "bag":
        write_metadata(directory, [f"run_{part}{''.join(parts[0].suffixes)}" for part in range(11)])
    for source in (open_source(directory), open_source(parts)):
        assert_image_sequence(source, 11)
        assert source.truncation_reason is None
    parts[-1].unlink()
    source = open_source(directory)
    assert len(list(source)) == 10 and (kind == "bag" or "lacks 1" in source.truncation_reason)


@pytest.mark.parametrize("kind", KINDS)
def test_truncated_bag_yields_its_start_and_reports_truncation(tmp_path, kind):
    bag = write_bag(tmp_path / "run", kind, make_image_messages(range(40), kind, size=(160, 120)))
    get_storage_file(bag).write_bytes(
        get_storage_file(bag).read_bytes()[: get_storage_file(bag).stat().st_size * 3 // 4]
    )
    source = open_source(bag)
    frames = list(source)
    assert 15 <= len(frames) < 40 and "cut off" in source.truncation_reason
    assert_image_sequence(frames, len(frames))


@pytest.mark.parametrize("is_listed", [True, False])
def test_complete_one_of_file_and_compressed_copy_is_read(tmp_path, is_listed):
    bag = write_bag(tmp_path / "run", "mcap", make_image_messages(range(9)))
    plain = get_storage_file(bag)
    compressed = Path(f"{plain}.zstd")
    compressed.write_bytes(zstd.compress(plain.read_bytes()))
    complete, partial = (compressed, plain) if is_listed else (plain, compressed)
    partial.write_bytes(partial.read_bytes()[: partial.stat().st_size // 2])
    write_metadata(bag, [complete.name])
    for source in open_source(bag), open_source([plain, compressed]):
        assert_image_sequence(source, 9)
        assert source.truncation_reason is None


def test_files_that_metadata_does_not_list_are_skipped(tmp_path, caplog):
    bag = write_bag(tmp_path / "run", "db3", make_image_messages(range(3)))
    shutil.copy(bag / "run.db3", bag / "run (copy).db3")
    write_metadata(bag, ["run/run.db3"])
    assert_image_sequence(open_source(bag), 3)
    assert "does not list: run (copy).db3" in caplog.text


@pytest.mark.parametrize("kind", ["db3", "mcap"])
@pytest.mark.parametrize("missing_bytes", [0, 100, 4096])
def test_zstd_file_without_frame_end_is_damaged_only_if_data_is_missing(
    tmp_path, kind, missing_bytes
):
    path = get_storage_file(write_bag(tmp_path / "run", kind, make_image_messages(range(5))))
    data, compressor = path.read_bytes()[: -missing_bytes or None], zstd.ZstdCompressor()
    Path(f"{path}.zstd").write_bytes(compressor.compress(data, compressor.FLUSH_BLOCK))
    source = open_source(f"{path}.zstd")
    assert len(list(source)) >= (4 if missing_bytes else 5)
    assert bool(source.truncation_reason) == bool(missing_bytes)


@pytest.mark.parametrize("kind", ["bag", "db3", "mcap"])
def test_parallel_bags_are_merged_by_time(tmp_path, kind):
    images = make_image_messages(range(40), kind)
    store = select_typestore(kind)
    poses = [
        ("/odom", make_odometry_message(n, START_NS + n * SECOND_NS, store=store))
        for n in range(40)
    ]
    bags = [
        write_bag(tmp_path / "camera", kind, images),
        write_bag(tmp_path / "robot", kind, poses),
    ]
    assert [frame.odometry[0, 3] for frame in open_source(bags)] == list(range(40))


@pytest.mark.parametrize(
    "module, kind", [("mcap_file", "mcap"), ("db3_file", "db3"), ("ros1_file", "bag")]
)
def test_programming_error_is_not_reported_as_truncation(tmp_path, monkeypatch, module, kind):
    bag = write_bag(tmp_path / "run", kind, make_image_messages(range(2), kind))
    monkeypatch.setattr(f"denseloop_ros.io.bags.{module}.Record", lambda *_, **__: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        list(open_source(bag))


def test_db3_messages_are_recovered_from_write_ahead_log(tmp_path):
    path = get_storage_file(write_bag(tmp_path / "run", "db3", make_image_messages(range(6))))
    killed = tmp_path / "killed"
    killed.mkdir()
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        last = database.execute("SELECT * FROM messages WHERE id > 3").fetchall()
        database.execute("DELETE FROM messages WHERE id > 3")
        database.execute("PRAGMA journal_mode = WAL")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", last)
        for file in path.parent.glob("*.db3*"):
            shutil.copy(file, killed)
    source = open_source(killed)
    assert_image_sequence(source, 6)
    assert "cut off" in source.truncation_reason


def test_db3_messages_are_ordered_by_timestamp(tmp_path):
    bag = write_bag(tmp_path / "run", "db3", make_image_messages([2, 1, 0]))
    with closing(sqlite3.connect(get_storage_file(bag), isolation_level=None)) as database:
        database.execute("UPDATE messages SET timestamp = 10 - id")
    assert_image_sequence(open_source(bag), 3)


def test_damaged_message_keeps_its_frame_id(tmp_path):
    messages = make_image_messages(range(4))
    messages[2] = ("/cam/image_raw", b"\0\1\0\0 damaged")
    items = list(open_source(write_bag(tmp_path / "run", "mcap", messages)))
    assert [(item.id, isinstance(item, DamagedFrame)) for item in items[1:]] == [
        (1, False),
        (2, True),
        (3, False),
    ]


def test_backward_time_jump_starts_session(tmp_path):
    frames = open_source(write_bag(tmp_path / "run", "db3", make_image_messages([0, 1, 0, 1])))
    assert [(f.id, f.starts_session) for f in frames] == [(0, 0), (1, 0), (0, 1), (1, 0)]


def test_multiple_cameras_are_listed_and_selectable(dataset_directory):
    path = dataset_directory / "bags/t265_ros1.bag"
    topics = ["/camera/fisheye1/image_raw", "/camera/fisheye2/image_raw"]
    for requested in ([], ["/camera/odom/sample"]):
        with pytest.raises(DenseLoopError, match=", ".join(topics)):
            open_source(path, requested)
    frames = list(open_source(path, [topics[0], topics[1].lstrip("/")]))
    assert sorted((f.camera, f.id) for f in frames) == [(t, n) for t in topics for n in range(3)]
    assert frames[0].image.shape == (800, 848)
    assert frames[0].odometry[0, 3] == pytest.approx(3.898, abs=0.002)


def test_single_camera_is_selected_on_any_transport(tmp_path):
    jpeg = (
        "/cam/image_raw/compressed",
        make_compressed_message(encode_image_file(make_test_image(), ".jpg")),
    )
    only = write_bag(tmp_path / "only", "db3", [jpeg, ("/depth", make_depth_message(1))])
    assert_image_sequence(open_source(only), 1, tolerance=4)
    assert_image_sequence(open_source(only, ["/cam/image_raw"]), 1, tolerance=4)
    assert_image_sequence(
        open_source(write_bag(tmp_path / "both", "db3", [jpeg, *make_image_messages([0])])), 1
    )
    with pytest.raises(DenseLoopError, match="holds depth"):
        open_source(only, ["/depth"])
    with pytest.raises(DenseLoopError, match="no camera images; topics: /odom"):
        open_source(write_bag(tmp_path / "none", "db3", [("/odom", make_odometry_message(0))]))


def make_rgbd_messages(kind, frame="optical"):
    store = select_typestore(kind)
    for n in range(40):
        stamp = START_NS + n * SECOND_NS
        yield from make_image_messages([n], kind)
        yield "/odom", make_odometry_message(n, stamp + 1000, store=store)
        if n != 7:
            yield (
                "/aligned/image",
                make_depth_message(1000 + n, stamp + 1000, frame=frame, store=store),
            )
        if n == 2:
            yield "/cam/camera_info", make_info_message(store=store)


@pytest.mark.parametrize("kind, threads", [("bag", 1), ("mcap", 8)])
def test_depth_calibration_and_odometry_are_synchronized(tmp_path, kind, threads):
    frames = list(
        open_source(write_bag(tmp_path / "run", kind, make_rgbd_messages(kind)), threads=threads)
    )
    assert_image_sequence(frames, 40)
    assert all(f.odometry[0, 3] == f.id and f.calibration.matrix[0, 0] == 50 for f in frames)
    assert frames.pop(7).depth is None
    assert all(round(f.depth[0, 0] * 1000) == 1000 + f.id for f in frames)


def test_depth_in_other_frame_requires_explicit_topic(tmp_path):
    bag = write_bag(tmp_path / "run", "db3", make_rgbd_messages("db3", frame="depth_optical"))
    assert next(iter(open_source(bag))).depth is None
    frame = next(
        iter(open_source(bag, auxiliary_topics={"depth": "/aligned/image"}, odometry="none"))
    )
    assert frame.depth is not None and frame.odometry is None


@pytest.mark.parametrize("name, paired", [("image_rect", True), ("image_raw", False)])
def test_right_image_requires_rectified_pair(tmp_path, name, paired):
    messages = [
        (f"/left/{name}", make_image_message(make_test_image(0))),
        (f"/right/{name}", make_image_message(make_test_image(1))),
        ("/left/camera_info", make_info_message()),
        ("/right/camera_info", make_info_message(baseline=0.12)),
    ]
    (frame,) = open_source(write_bag(tmp_path / "run", "db3", messages), [f"/left/{name}"])
    assert (frame.right is not None) == paired
    if paired:
        assert np.array_equal(frame.right, make_test_image(1))
        assert frame.calibration.baseline == pytest.approx(0.12)


def test_mutated_recordings_are_read_or_rejected_within_memory_limit(tmp_path):
    paths = [
        get_storage_file(write_bag(tmp_path / kind, kind, islice(make_rgbd_messages(kind), 10)))
        for kind in ("bag", "bag-lz4", "db3", "db3-file", "mcap", "mcap-storage")
    ]
    for name, codec in (("a.avi", "MJPG"), ("a.mp4", "mp4v"), ("a.mkv", "FFV1")):
        paths.append(write_video(tmp_path / name, codec, [make_test_image(n) for n in range(5)]))
    script, root = Path(__file__).with_name("io_mutate.py"), Path(__file__).parents[2]
    environment = {**os.environ, "PYTHONPATH": str(root), "OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.run(
        [sys.executable, script, "40", *paths], env=environment, capture_output=True, timeout=120
    )
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-2000:]
    frames, peak_megabytes = map(int, process.stdout.split())
    assert frames > 100 and peak_megabytes < 400
