import os
import threading

import numpy as np
import pytest
from io_samples import (
    SECOND_NS,
    assert_image_sequence,
    compute_mean_error,
    convert_to_gray,
    encode_pixels,
    make_test_image,
    write_images,
    write_video,
)
from PIL import Image

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.source import DamagedFrame, open_source
from denseloop_ros.io.video.containers import is_truncated


@pytest.mark.parametrize(
    "names",
    [
        [f"{n}.png" for n in range(1, 13)],
        ["Frame 2.PNG", "frame 9.bmp", "FRAME 10.Tiff", "frame 011.ppm"],
        ["9.9.png", "10.05.png", "10.5.png", "10.55.png"],
        ["t_1305031102.175.png", "t_1305031102.2.png", "t_1305031103.01.png"],
        ["2024-01-09_9.png", "2024-01-09_10.png", "2024-01-10_1.png"],
    ],
)
def test_images_are_sorted_naturally(tmp_path, names):
    directory = write_images(tmp_path / "Straße é 东京 [1]", names)
    for stray in ("notes.txt", "Thumbs.db", ".hidden.png", "._1.png", "run.bag"):
        (directory / stray).write_text("no frame")
    (directory / "0.png.d").mkdir()
    (directory / "folder.png").mkdir()
    source = open_source(directory)
    assert source.length == len(names)
    assert_image_sequence(source, len(names))


@pytest.mark.parametrize("name", ["1403636579.5", "1403636579500", "cam0_1403636579500000000"])
def test_file_name_provides_stamp(tmp_path, name):
    (frame,) = open_source(write_images(tmp_path, [f"{name}.png"]))
    assert frame.stamp_ns == 1403636579_500_000_000


def test_each_image_format_is_decoded(tmp_path):
    image = make_test_image()
    color = dict.fromkeys(["a.jpg", "b.webp", "c.tif", "d.bmp", "e.ppm", "f.pam"], image)
    color |= {"g.png": encode_pixels(image, "bgra8"), "h.png": encode_pixels(image, "bgra16")}
    color |= {"i.tif": encode_pixels(image, "bgr16"), "j.pfm": image / np.float32(255)}
    mono = {"k.pgm": convert_to_gray(image), "l.png": convert_to_gray(image).astype(np.uint16) * 16}
    files = color | mono
    frames = open_source(write_images(tmp_path, files, list(files.values())))
    for name, frame in zip(files, frames, strict=True):
        assert (
            compute_mean_error(frame.image, image if name in color else convert_to_gray(image)) < 3
        ), name


def test_jpeg_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(make_test_image())[..., ::-1]).save(
        tmp_path / "0.jpg", exif=exif, quality=98
    )
    assert_image_sequence(open_source(tmp_path), 1, tolerance=3)


@pytest.mark.parametrize("threads", [1, 8])
def test_damaged_image_keeps_its_id_and_is_reported(tmp_path, threads, caplog):
    write_images(tmp_path, [f"{n}.png" for n in range(80)])
    (tmp_path / "1.png").write_bytes(b"")
    (tmp_path / "2.png").write_bytes((tmp_path / "2.png").read_bytes()[:200])
    for name, make in (("3.png", os.mkfifo), ("4.png", lambda path: path.symlink_to("gone"))):
        (tmp_path / name).unlink()
        make(tmp_path / name)
    source = open_source(tmp_path, threads=threads)
    assert [item.id for item in source if isinstance(item, DamagedFrame)] == [1, 2, 3, 4]
    frames = list(source.frames())
    assert [frame.id for frame in frames] == [0, *range(5, 80)]
    assert all(np.array_equal(frame.image, make_test_image(frame.id)) for frame in frames)
    assert source.damaged == {"damaged": 2, "unreadable": 2}
    assert "frame 2" in caplog.messages[1] and "2.png" in caplog.messages[1]


@pytest.mark.parametrize("threads, pooled", [(1, False), (8, True)])
def test_decoding_respects_thread_budget(tmp_path, threads, pooled):
    source = open_source(write_images(tmp_path, [f"{n}.png" for n in range(9)]), threads=threads)
    before = threading.active_count()
    assert (max(threading.active_count() for _ in source) > before) == pooled
    assert threading.active_count() == before


@pytest.mark.parametrize(
    "rows",
    [
        "# color images\n# timestamp filename\n5.25 rgb/b.png\n6.5 rgb/a.png\n",
        "\ufeffMy run\r\n\r\n5.25\trgb\\b.png\r\n\r\n6.5\trgb\\a.png",
        'time;file\n5,25;"rgb/b.png"\n6,5;"rgb/a.png"\n',
        "file,time\nrgb/b.png,5.25\nrgb/a.png,6.5\n",
        "5.25 rgb/b.png 5.26 depth/b.png\n6.5 rgb/a.png 6.51 depth/a.png\n",
    ],
)
@pytest.mark.parametrize("subdirectory", ["", "rgb"])
def test_tum_index_gives_order_and_stamps(tmp_path, rows, subdirectory):
    write_images(tmp_path / "rgb", ["b.png", "a.png", "unlisted.png"])
    write_images(tmp_path / "depth", ["b.png"])
    (tmp_path / "rgb.txt").write_bytes(rows.encode())
    frames = list(open_source(tmp_path / subdirectory))
    assert_image_sequence(frames, 2)
    assert [frame.stamp_ns for frame in frames] == [5_250_000_000, 6_500_000_000]


@pytest.mark.parametrize(
    "row", ["2.0", "b.png", '"1,403,636",b.png', "1 403 636;b.png", "#REF!,b.png"]
)
def test_invalid_index_row_error_names_line(tmp_path, row):
    write_images(tmp_path / "rgb", ["a.png"])
    (tmp_path / "rgb.txt").write_text(f"1.0 rgb/a.png\n{row}\n")
    with pytest.raises(DenseLoopError, match="line 2"):
        open_source(tmp_path)


@pytest.mark.parametrize("subdirectory", ["", "mav0", "mav0/cam0", "mav0/cam0/data"])
def test_euroc_layout_is_found_from_any_level(tmp_path, subdirectory):
    stamps = [1403636579763555584, 1403636579813555456]
    for camera in ("cam0", "cam1"):
        write_images(tmp_path / "mav0" / camera / "data", [f"{stamp}.png" for stamp in stamps])
        rows = "".join(f"{stamp},{stamp}.png\r\n" for stamp in stamps)
        (tmp_path / "mav0" / camera / "data.csv").write_text(f"#timestamp [ns],filename\n{rows}")
    assert [frame.stamp_ns for frame in open_source(tmp_path / subdirectory)] == stamps
    both = [(frame.id, frame.camera) for frame in open_source(tmp_path, ["cam0", "cam1"])]
    assert both == [(0, "cam0"), (0, "cam1"), (1, "cam0"), (1, "cam1")]


def test_kitti_times_give_stamps(tmp_path):
    write_images(tmp_path / "00/image_0", ["000000.png", "000002.png"])
    write_images(tmp_path / "00/image_1", ["000000.png"])
    (tmp_path / "00/times.txt").write_text("0.000000e+00\n1.037359e-01\n2.073381e-01\n")
    assert [frame.stamp_ns for frame in open_source(tmp_path / "00")] == [0, 207_338_100]
    assert open_source(tmp_path / "00", ["image_1"]).length == 1
    write_images(tmp_path / "raw/image_02/data", ["0000000000.png"])
    (tmp_path / "raw/image_02/timestamps.txt").write_text("2011-09-26 13:02:25.964389445\n")
    assert [frame.stamp_ns for frame in open_source(tmp_path / "raw")] == [1317042145_964389445]


def test_invalid_time_row_is_rejected(tmp_path):
    write_images(tmp_path / "image_0", ["000000.png", "000001.png"])
    (tmp_path / "times.txt").write_text('Times\n"0,5";\n;\n"1,5";\n')
    assert [frame.stamp_ns for frame in open_source(tmp_path)] == [
        SECOND_NS // 2,
        3 * SECOND_NS // 2,
    ]
    (tmp_path / "times.txt").write_text("0.5\nNaN\n2.5\n")
    with pytest.raises(DenseLoopError, match="line 2: 'NaN' is not a time"):
        open_source(tmp_path)


def test_rig_ids_stay_aligned_when_image_is_missing(tmp_path):
    left = write_images(tmp_path / "left/frames", ["l1.png", "l2.png", "l3.png"])
    right = write_images(tmp_path / "right/frames", ["r1.png", "r3.png"])
    ids_and_cameras = [(frame.id, frame.camera) for frame in open_source([left, right], rig=True)]
    assert ids_and_cameras == [(0, "left"), (0, "right"), (1, "left"), (2, "left"), (2, "right")]
    other = write_images(tmp_path / "other", ["7.png", "8.png"])
    with pytest.raises(DenseLoopError, match=r"has 3 and .* has 2"):
        open_source([left, other], rig=True)
    with pytest.raises(DenseLoopError, match="--rig"):
        open_source([left, right])


def test_single_image_subdirectory_is_selected(tmp_path):
    write_images(tmp_path / "frames", ["0.png"])
    assert_image_sequence(open_source(tmp_path), 1)
    write_images(tmp_path / "masks", ["0.png"])
    with pytest.raises(DenseLoopError, match="frames, masks"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    "name, codec", [("a.mp4", "mp4v"), ("a.MOV", "mp4v"), ("é:1.avi", "MJPG"), ("a.mkv", "FFV1")]
)
def test_video_gives_frames_and_stamps(tmp_path, name, codec):
    source = open_source(
        write_video(tmp_path / name, codec, [make_test_image(n) for n in range(12)])
    )
    assert_image_sequence(source, 12, tolerance=6)
    assert [round(frame.stamp_ns / SECOND_NS, 3) for frame in source][:3] == [0, 0.1, 0.2]
    assert (source.length, source.truncation_reason) == (12, None)


@pytest.mark.parametrize("name, codec", [("a.avi", "MJPG"), ("a.mkv", "FFV1")])
def test_truncated_video_yields_its_start_and_reports_truncation(tmp_path, name, codec):
    path = write_video(tmp_path / name, codec, [make_test_image(n) for n in range(60)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    source = open_source(path)
    frames = list(source.frames())[:-1]  # The last may be only partly there.
    assert 20 < len(frames) < 35 and "cut off" in source.truncation_reason
    assert_image_sequence(frames, len(frames), tolerance=6)


def test_video_with_non_utf8_name_is_read(tmp_path):
    path = write_video(tmp_path / "a.avi", "MJPG", [make_test_image()])
    assert_image_sequence(open_source(path.rename(tmp_path / os.fsdecode(b"caf\xe9.avi"))), 1, 6)


def test_truncation_is_detected_from_container_sizes(tmp_path):
    complete = write_video(
        tmp_path / "a.mp4", "mp4v", [make_test_image(n) for n in range(12)]
    ).read_bytes()
    for data, truncated in ((complete + b"\xff" * 20, False), (complete[:-4], True)):
        (tmp_path / "b.mp4").write_bytes(data)
        assert is_truncated(tmp_path / "b.mp4") == truncated


def test_damaged_video_frame_keeps_its_id(tmp_path):
    path = write_video(tmp_path / "a.avi", "MJPG", [make_test_image(n) for n in range(12)])
    parts = path.read_bytes().split(b"\xff\xd8\xff")
    end = parts[6].index(b"\xff\xd9")
    parts[6] = bytes(end) + parts[6][end:]
    path.write_bytes(b"\xff\xd8\xff".join(parts))
    source = open_source(path)
    frames = list(source.frames())
    assert [frame.id for frame in frames] == [*range(5), *range(6, 12)]
    assert (
        compute_mean_error(frames[-1].image, make_test_image(11)) < 6
        and source.truncation_reason is None
    )
