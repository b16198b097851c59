"""`denseloop detect`, with the real detector on real frames."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from io_samples import (
    ENCODINGS,
    SECOND_NS,
    START_NS,
    make_compressed_message,
    make_image_message,
    make_info_message,
    make_raw_message,
    make_test_image,
    select_typestore,
    write_bag,
    write_images,
    write_video,
)

from denseloop_ros.cli.progress import capture_stop_signals
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    make_transform_from_quaternion,
)
from denseloop_ros.sim import Drive

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "denseloop_ros.cli"]
FRAME_COUNT = 56  # Of office_loop, whose second lap starts at 40.


def read_rows(path="loops.csv"):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def read_pairs(path="loops.csv"):
    return {int(row["query_id"]): int(row["match_id"]) for row in read_rows(path)}


@pytest.fixture(scope="module")
def office_images(dataset_directory):
    return [
        cv2.imread(str(p))
        for p in sorted((dataset_directory / "office_loop/frames").iterdir())[:FRAME_COUNT]
    ]


@pytest.fixture(scope="module")
def truth(dataset_directory):
    truth_rows = read_rows(dataset_directory / "office_loop/truth.csv")
    return {(int(row["query_id"]), int(row["match_id"])) for row in truth_rows}


def assert_true_loops(loops, truth, min_count):
    offsets = range(-2, 3)
    for query, match in loops.items():
        assert any((query + a, match + b) in truth for a in offsets for b in offsets), (
            query,
            match,
        )
    assert len(loops) >= min_count


@pytest.fixture(scope="module")
def image_directory(office_images, tmp_path_factory):
    names = [f"{n + 1}.bmp" for n in range(FRAME_COUNT)]
    return write_images(tmp_path_factory.mktemp("office"), names, office_images)


@pytest.fixture(scope="module")
def reference_loops(image_directory, tmp_path_factory):
    """The loops file that a real process writes on one thread."""
    output = tmp_path_factory.mktemp("clean") / "loops.csv"
    arguments = ["detect", image_directory, "--output", output, "--device", "cpu", "--threads", "1"]
    subprocess.run([*COMMAND, *arguments], cwd=ROOT, check=True)
    return output


def test_detect_writes_true_loops_in_documented_columns(reference_loops, truth):
    assert reference_loops.read_text().startswith(
        "query_id,match_id,score,query_session,match_session,"
    )
    assert_true_loops(read_pairs(reference_loops), truth, min_count=12)
    assert all(0.5 <= float(row["score"]) <= 1 for row in read_rows(reference_loops))


def test_detect_gives_identical_loops_from_bag_on_many_threads(
    run_cli, office_images, reference_loops
):
    messages = [
        ("/cam", make_image_message(image, "rgb8", 0, padding=4)) for image in office_images
    ]
    status, text = run_cli("detect", write_bag("run", "mcap", messages), "--threads", 8)
    assert (
        status == 0 and f"{len(read_rows(reference_loops))} loops in {FRAME_COUNT} frames" in text
    )
    assert read_rows() == read_rows(reference_loops)
    assert text.count("stamps are zero") == 1


def test_detect_writes_partial_loops_for_truncated_bag_with_damaged_frames(
    run_cli, office_images, truth, reference_loops
):
    def make_message(n):
        image = cv2.resize(office_images[n], (640, 480)) if n % 5 == 0 else office_images[n]
        stamp, store = START_NS + n * SECOND_NS, select_typestore("bag")
        if n == 20:
            return make_raw_message(np.ones((48, 64), np.uint16), "16UC1", stamp, store=store)
        valid_message = make_image_message(image, ENCODINGS[n % len(ENCODINGS)], stamp, store=store)
        return replace(valid_message, data=valid_message.data[:100]) if n == 21 else valid_message

    bag = write_bag("run", "bag", [("/cam", make_message(n)) for n in range(FRAME_COUNT)])
    bag.write_bytes(bag.read_bytes()[:-100_000])
    status, text = run_cli("detect", bag, "--report", "report.html")
    assert status == 1 and "run.bag is cut off" in text
    assert "Frames skipped: 1 depth, 1 truncated" in text
    assert_true_loops(read_pairs(), truth, min_count=len(read_pairs(reference_loops)) - 3)
    assert "run.bag (partial)" in Path("report.html").read_text()
    assert Path("loops.csv").readlink() == Path("loops.partial.csv")


def test_detect_matches_previous_session_after_time_jumps_back(run_cli, office_images):
    lap = [cv2.imencode(".jpg", image)[1] for image in office_images[:12]]
    messages = [
        ("/c", make_compressed_message(data, stamp=START_NS + n * SECOND_NS))
        for n, data in enumerate(lap)
    ]
    assert run_cli("detect", write_bag("run", "db3", messages * 2))[0] == 0
    assert {(row["query_session"], row["match_session"]) for row in read_rows()} == {("1", "0")}
    assert len(read_pairs()) >= 8 and all(
        abs(query - match) <= 2 for query, match in read_pairs().items()
    )


def test_detect_finds_no_loop_in_blank_or_stationary_views(run_cli, office_images):
    rng = np.random.default_rng(0)
    fixed_pattern = rng.normal(
        0, 2, (240, 320)
    )  # A sensor's fixed pattern, the same in each frame.
    blanks = [np.clip(level + fixed_pattern, 0, 255).astype(np.uint8) for level in (0, 128, 255)]
    blanks += [(level + 16 * fixed_pattern).astype(np.uint16) for level in (200, 8000, 40000)]
    images = [*blanks * 2, *[office_images[0]] * 30, *office_images[1:25], *blanks * 2]
    write_images(Path("frames"), [f"{n}.png" for n in range(len(images))], images)
    assert run_cli("detect", "frames")[0] == 0 and read_rows() == []


def test_detect_matches_video_to_saved_map_without_changing_it(run_cli, office_images, truth):
    write_images(Path("first"), [f"{n}.bmp" for n in range(20)], office_images)
    write_video("second.avi", "MJPG", office_images[40:])
    assert run_cli("detect", "first", "--save-map", "site.map")[0] == 0
    map_bytes = Path("site.map").read_bytes()
    assert run_cli("detect", "second.avi", "--map", "site.map")[0] == 0
    assert_true_loops(
        {query + 40: match for query, match in read_pairs().items()}, truth, min_count=10
    )
    assert {(row["query_session"], row["match_session"]) for row in read_rows()} == {("1", "0")}
    assert Path("site.map").read_bytes() == map_bytes


def make_sensor_messages(drive, frames):
    def make_camera_info(baseline):
        matrix = drive.calibration.matrix
        p = np.column_stack([matrix, (-baseline * matrix[0, 0], 0, 0)])
        fields = dict(width=320, height=240, k=matrix.ravel(), p=p.ravel())
        return replace(make_info_message(distortion=drive.calibration.distortion), **fields)

    yield "/left/camera_info", make_camera_info(0)
    yield "/right/camera_info", make_camera_info(drive.baseline)
    for frame in (drive[n] for n in frames):
        yield "/left/image", make_image_message(frame.image, stamp=frame.stamp_ns)
        if drive.baseline:
            yield "/right/image", make_image_message(frame.right, stamp=frame.stamp_ns)
        else:
            depth_mm = np.rint(frame.depth * 1000).astype(np.uint16)
            yield "/depth", make_raw_message(depth_mm, "16UC1", frame.stamp_ns + 5_000_000)


@pytest.mark.parametrize("sensor", [{"lens": "plumb_bob"}, {"baseline": 0.2}], ids=str)
def test_detect_estimates_true_poses_from_depth_or_stereo(run_cli, sensor):
    drive = Drive(**sensor)
    lap = drive.lap_start(1)
    for name, start, option in (("first", 0, "--save-map"), ("second", lap, "--map")):
        bag = write_bag(name, "mcap", make_sensor_messages(drive, range(start, start + 10)))
        assert run_cli("detect", bag, "--topic", "/left/image", option, "site.map")[0] == 0
    errors = []
    for row in filter(lambda row: row["x"], read_rows()):
        values = [float(row[column]) for column in ("x", "y", "z", "qx", "qy", "qz", "qw")]
        expected_pose = drive.relative_pose(lap + int(row["query_id"]), int(row["match_id"]))
        errors.append(
            compute_motion_norms(
                compute_relative_transform(
                    expected_pose, make_transform_from_quaternion(values[:3], values[3:])
                )
            )
        )
    assert len(errors) >= 4
    assert all(np.median(errors, axis=0) < (0.03, np.radians(0.5)))


def test_detect_matches_across_rig_cameras(run_cli, office_images):
    names = [f"{n}.bmp" for n in range(36)]
    blank_images = [np.zeros((48, 64), np.uint8)] * 26
    write_images(Path("left"), names, office_images)
    write_images(Path("=right"), names, blank_images + office_images[40:])
    assert run_cli("detect", "left", "=right", "--rig")[0] == 0
    assert {(row["query_camera"], row["match_camera"]) for row in read_rows()} == {
        ("'=right", "left")
    }
    assert len(read_pairs()) >= 5 and all(abs(q - 26 - m) <= 2 for q, m in read_pairs().items())


def test_detect_keeps_loops_after_sigint(image_directory, reference_loops, tmp_path):
    long_directory, output = tmp_path / "long", tmp_path / "loops.csv"
    long_directory.mkdir()
    for n in range(50 * FRAME_COUNT):
        (long_directory / f"{n}.bmp").symlink_to(image_directory / f"{n % FRAME_COUNT + 1}.bmp")
    arguments = ["detect", long_directory, "-o", output, "--threads", "1"]
    process = subprocess.Popen([*COMMAND, *arguments], cwd=ROOT, stderr=subprocess.PIPE, text=True)
    try:
        while process.poll() is None and not (output.exists() and read_rows(output)):
            time.sleep(0.02)
        tasks = Path(f"/proc/{process.pid}/task").glob("*/stat")
        ticks = [int(task.read_text().rpartition(")")[2].split()[11]) for task in tasks]
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and "Traceback" not in errors
    assert (
        read_rows(output)[0] == read_rows(reference_loops)[0]
        and output.resolve().name == "loops.partial.csv"
    )
    assert max(ticks) > 0.9 * sum(ticks)  # With --threads 1, one thread did the work.


def test_detect_keeps_loops_and_map_after_inference_failure(
    run_cli, image_directory, reference_loops, monkeypatch
):
    from denseloop_ros.features.runtime import Network

    def raise_out_of_memory(network, pixels):
        if Path("loops.csv").exists() and read_rows():
            raise MemoryError("out of memory")
        return original_run(network, pixels)

    original_run = Network._run_session
    monkeypatch.setattr(Network, "_run_session", raise_out_of_memory)
    status, text = run_cli("detect", image_directory, "--save-map", "site.map", "--threads", 1)
    assert status == 1 and "out of memory" in text.splitlines()[-1]
    assert read_rows() and read_rows() == read_rows(reference_loops)[:-1][: len(read_rows())]
    assert json.loads(run_cli("map", "info", "site.map", "--json")[1])["keyframes"] > 30


def test_detect_fails_when_map_exceeds_disk_space(office_images, tmp_path):
    image_directory = write_images(
        tmp_path / "frames", [f"{n}.jpg" for n in range(20)], office_images
    )
    arguments = [
        "detect",
        image_directory,
        "-o",
        tmp_path / "loops.csv",
        "--save-map",
        tmp_path / "a.map",
    ]
    limited = ["bash", "-c", 'ulimit -f 150 && exec "$@"', "-", *COMMAND, *arguments]
    process = subprocess.run(limited, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 1 and "in 20 frames" in process.stdout
    assert "were not saved" in process.stderr.splitlines()[-1]


def test_stop_signals_are_captured_only_once():
    with capture_stop_signals() as received:
        signal.raise_signal(signal.SIGTERM)
        assert received == [signal.SIGTERM]
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_detect_shows_progress_on_terminal(run_cli, snapshot_files, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    os.environ["TERM"] = "xterm"
    assert "1/2" in run_cli("detect", "frames")[1]


@pytest.fixture
def snapshot_files(run_cli):
    write_images(Path("frames"), ["0.png", "1.ppm"])
    write_video("a.avi", "MJPG", [make_test_image()])
    Path("empty").mkdir()
    Path("broken").mkdir()
    contents = {"broken/0.jpg": "no", "text.mp4": "no", "text.bag": "no", "empty.db3": ""}
    contents |= {"loops.csv": "an earlier result", "a.yaml": "treshold: 1", "b.yaml": "", "m": "\0"}
    for name, text in contents.items():
        Path(name).write_text(text)
    Path("link.csv").symlink_to("frames/1.ppm")
    return lambda: {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments, expected_message",
    [
        ("missing", "missing does not exist"),
        ("empty", "empty holds no images"),
        ("broken", "broken has no usable image"),
        ("text.mp4", "cannot open text.mp4"),
        ("text.bag", "not a bag"),
        ("empty.db3", "not a bag"),
        ("a.yaml", "is not a directory"),
        ("frames/0.png", "give its directory"),
        ("frames frames --rig", "twice"),
        ("frames --topic /cam", "plain directory"),
        ("a.avi --depth-topic /depth", "not a bag"),
        ("frames --threshold 1.5", "'threshold'"),
        ("frames --preset fast", "'imagenet' or 'paper'"),
        ("frames --config a.yaml", "did you mean 'threshold'"),
        ("frames --config none.yaml", "cannot read none.yaml"),
        ("frames --map none.map", "none.map"),
        ("frames -o link.csv", "would overwrite a source"),
        ("a.avi -o a.avi", "would overwrite a source"),
        ("frames --config b.yaml -o b.yaml", "would overwrite"),
        ("frames --save-map new.map -o ./new.map", "would overwrite"),
        ("frames --config b.yaml --save-map b.yaml", "would overwrite a source"),
        ("frames --report m", "did not write"),
        ("frames --report loops.csv", "the same file"),
        ("frames -o empty", "is a directory"),
        ("frames -o a.yaml/loops.csv", "cannot write"),
    ],
)
def test_detect_reports_user_error_in_one_line_and_changes_no_file(
    run_cli, snapshot_files, arguments, expected_message
):
    previous_files = snapshot_files()
    status, text = run_cli("detect", *arguments.split())
    errors = [line for line in text.splitlines() if line.startswith("error: ")]
    assert status == 1 and errors == text.splitlines()[-1:] and expected_message in errors[0]
    assert snapshot_files() == previous_files


def test_detect_suggests_fetch_when_weights_are_missing_offline(snapshot_files, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": tmp_path, "HF_HOME": tmp_path}
    environment = {**os.environ, **offline, "PYTHONPATH": ROOT}
    command = [*COMMAND, "detect", "frames", "--preset", "imagenet"]
    process = subprocess.run(command, env=environment, capture_output=True)
    assert process.returncode == 1 and process.stderr.count(b"\n") == 1
    assert (
        b"denseloop fetch" in process.stderr
        and Path("loops.csv").read_text() == "an earlier result"
    )


def test_detect_rejects_cuda_where_auto_falls_back_to_cpu(run_cli, snapshot_files):
    text = run_cli("detect", "frames")[1]
    if "running on cpu, because" not in text:
        pytest.skip("the GPU works here")
    status, text = run_cli("detect", "frames", "--device", "cuda")
    assert status == 1 and "cuda" in text and text.count("\n") == 1


def test_detect_reports_full_disk(run_cli, snapshot_files):
    status, text = run_cli("detect", "frames", "-o", "/dev/full")
    assert status == 1 and "No space left" in text


def test_options_override_node_config_file(run_cli, snapshot_files):
    text = (ROOT / "config/denseloop.yaml").read_text().replace("threshold: 0.5", "threshold: 7")
    Path("node.yaml").write_text(text + "    use_sim_time: true\n")
    assert run_cli("detect", "frames", "--config", "node.yaml")[0] == 1
    status, text = run_cli("detect", "frames", "--config", "node.yaml", "--threshold", 1)
    assert status == 0 and "Only the node" not in text
