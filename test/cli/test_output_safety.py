"""No command destroys an input, an unrelated file or a finished result."""

import resource
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
from io_samples import make_test_image, write_images

from denseloop_ros.detector import LoopDetector

MAP = Path(__file__).parents[1] / "store/maps/format_2.map"
ODOMETRY = "".join(f"{index + 1} {index / 2} 0 0 0 0 0 1\n" for index in range(3))
CORRECT = "correct", "frames", "--threads", 1, "--output", "out", "--odometry"
RESULT_NAMES = (
    "optimized_stamps.csv",
    *("loops.csv", "odometry.tum", "optimized.tum"),
    *("optimized.g2o", "trajectory.png", "report.html"),
)


@pytest.fixture(autouse=True)
def inputs(run_cli):
    write_images(
        Path("frames"), ["0.png", "1.png", "2.png"], [make_test_image(seed) for seed in range(3)]
    )
    Path("wheels.tum").write_text(ODOMETRY)
    Path("out").mkdir()


def read_files(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_occupancy_grid(path):
    cv2.imwrite(path, np.full((64, 64), 205, np.uint8))


def assert_rejected_without_changes(run_cli, arguments, expected_message):
    previous_files = read_files()
    status, text = run_cli(*arguments)
    assert status == 1 and expected_message in text
    assert read_files() == previous_files


@pytest.mark.parametrize("name", ["odometry_2.tum", "optimized.partial.tum"])
def test_correct_keeps_input_with_derived_output_name(run_cli, name):
    Path("out", name).write_text(ODOMETRY)
    assert_rejected_without_changes(run_cli, [*CORRECT, f"out/{name}"], "overwrite a source")


def test_correct_keeps_unrelated_files_with_derived_output_names(run_cli):
    Path("out/odometry_2.tum").write_text(ODOMETRY)
    assert_rejected_without_changes(run_cli, [*CORRECT, "wheels.tum"], "not a result of `correct`")
    write_occupancy_grid("out/trajectory.png")
    assert_rejected_without_changes(run_cli, [*CORRECT, "wheels.tum"], "did not write")


@pytest.mark.parametrize(
    "arguments",
    [
        ("map", "export", MAP, "--output", "site.tum"),
        ("eval", "loops.csv", "truth.csv", "--plot", "site.png"),
        ("eval", "loops.csv", "truth.csv", "--plot", "site"),
        ("locate", "frames", "--map", MAP, "--output", "site.png"),
        ("export", "resnet18", "layer2", "--output", "site.onnx"),
    ],
)
def test_command_keeps_unrelated_binary_file(run_cli, arguments):
    write_occupancy_grid("site.png")
    Path("site.onnx").write_bytes(b"\0another network")
    assert_rejected_without_changes(run_cli, arguments, "did not write")


def test_map_export_replaces_its_own_image(run_cli):
    assert [run_cli("map", "export", MAP, "-o", "out/site.tum")[0] for _ in range(2)] == [0, 0]
    assert set(read_files("out")) == {Path("out/site.tum"), Path("out/site.png")}


def test_interrupted_correct_keeps_finished_results(run_cli, monkeypatch):
    def run_until_sigterm(detector, frames):
        for result in run_detector(detector, frames):
            if result.origin.id == 0:
                signal.raise_signal(signal.SIGTERM)
            yield result

    run_detector = LoopDetector.run
    assert run_cli(*CORRECT, "wheels.tum")[0] == 0
    for name in ("odometry_2.tum", "optimized_2.tum"):
        Path("out", name).write_text(ODOMETRY)
    finished_files = read_files("out")

    with monkeypatch.context() as patch:
        patch.setattr(LoopDetector, "run", run_until_sigterm)
        status, text = run_cli(*CORRECT, "wheels.tum")
    files = read_files("out")
    assert status == 143 and "out/optimized.partial.tum" in text
    assert finished_files.items() < files.items()
    partial_names = {path.name for path in files.keys() - finished_files.keys()}
    assert partial_names == {name.replace(".", ".partial.") for name in RESULT_NAMES}
    assert b"frames (partial)" in files[Path("out/report.partial.html")]

    assert run_cli(*CORRECT, "wheels.tum")[0] == 0
    assert {path.name for path in read_files("out")} == set(RESULT_NAMES)


def test_failed_report_write_keeps_finished_results(run_cli):
    for name in ("loops.csv", "run.html"):
        Path("out", name).write_text("finished")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        close_detector = LoopDetector.close

        def close_and_limit_file_size(detector):
            close_detector(detector)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

        patch.setattr(LoopDetector, "close", close_and_limit_file_size)
        try:
            status, text = run_cli(
                "detect", "frames", "-o", "out/loops.csv", "--report", "out/run.html"
            )
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "File too large" in text
    files = read_files("out")
    assert files.pop(Path("out/loops.partial.csv")).startswith(b"query_id,")
    assert list(files.values()) == [b"finished"] * 2


def test_failed_locate_keeps_finished_poses(run_cli):
    Path("poses.csv").write_text("finished")
    status, text = run_cli("locate", "missing.png", "--map", MAP, "--threads", 1)
    assert status == 1 and "none of the images" in text
    assert Path("poses.csv").read_text() == "finished"
    assert Path("poses.partial.csv").read_text().splitlines()[1] == "missing.png" + "," * 14
