"""The check, the atomic write and the partial results that all commands share."""

import errno
import os
import resource
import stat
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from matplotlib.figure import Figure
from PIL import Image

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.figures import write_figure
from denseloop_ros.io.outputs.files import check_outputs, write_file_atomically
from denseloop_ros.io.outputs.output_set import OutputSet
from denseloop_ros.io.outputs.ownership import is_exported_model, is_replaceable
from denseloop_ros.io.outputs.paths import is_partial_result
from denseloop_ros.io.outputs.top_view import Layer, draw_top_view
from denseloop_ros.settings import Settings

CSV, TUM, STALE = Path("a.csv"), Path("b.tum"), Path("c.tum")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_files():
    return {path.name: path.read_text() for path in Path().iterdir()}


def write_run(text, should_commit, paths=(TUM,)):
    with OutputSet({"--output": [CSV, TUM, STALE]}) as outputs:
        outputs.open_csv(CSV, [text])
        for path in paths:
            write_file_atomically(outputs.stage_file(path), [text.encode()])
        if should_commit:
            outputs.commit()


def test_commit_replaces_results_and_removes_stale_and_partial_files():
    write_run("first", True, [TUM, STALE])
    write_run("second", False, [TUM, STALE])
    TUM.chmod(0o600)
    write_run("third", True)
    assert read_files() == {"a.csv": "third\n", "b.tum": "third"}
    assert stat.S_IMODE(TUM.stat().st_mode) == 0o600


def test_unfinished_run_keeps_previous_results_and_names_its_own(caplog):
    write_run("first", True, [TUM, STALE])
    previous_files = read_files()
    write_run("second", False)
    assert read_files() == previous_files | {"a.partial.csv": "second\n", "b.partial.tum": "second"}
    assert "a.partial.csv, b.partial.tum" in caplog.text and not is_partial_result(CSV)


def test_unfinished_first_run_links_names_to_partial_files():
    write_run("first", False, [TUM, STALE])
    write_run("second", False)
    assert set(read_files()) == {"a.csv", "a.partial.csv", "b.tum", "b.partial.tum"}
    assert TUM.read_text() == "second" and is_partial_result(TUM) and is_partial_result(CSV)
    write_run("third", True)
    assert read_files() == {"a.csv": "third\n", "b.tum": "third"} and not TUM.is_symlink()


def test_partial_results_need_no_symbolic_links(monkeypatch):
    def reject_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", reject_link)
    write_run("first", False)
    assert set(read_files()) == {"a.partial.csv", "b.partial.tum"}


def test_second_run_on_same_output_is_rejected():
    with OutputSet({"--output": CSV}) as outputs:
        outputs.open_csv(CSV, ["first"])
        with pytest.raises(DenseLoopError, match="another run is writing"):
            write_run("second", True)
        outputs.commit()
    assert read_files() == {"a.csv": "first\n"}


def test_users_symbolic_link_is_written_through():
    Path("results").mkdir()
    CSV.symlink_to("results/latest.csv")
    write_run("first", False)
    write_run("second", True)
    assert CSV.is_symlink() and CSV.read_text() == "second\n"
    assert os.listdir("results") == ["latest.csv"]


def test_pipe_is_written_in_place():
    os.mkfifo(CSV)
    with open(os.open(CSV, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        write_run("row", True)
        write_file_atomically(CSV, [b"more"])
        assert reader.read() == b"row\nmore" and CSV.is_fifo()


def test_failed_row_write_leaves_only_complete_rows():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with OutputSet({"--output": CSV}) as outputs:
        writer = outputs.open_csv(CSV, ["header"])
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            with pytest.raises(DenseLoopError, match="File too large"):
                writer.write_row(["a row that does not fit"])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("a.partial.csv").read_text() == "header\n"


def test_failed_atomic_write_leaves_only_previous_file():
    def generate_chunks():
        yield b"new"
        raise OSError(errno.ENOSPC, "No space left on device")

    TUM.write_text("previous")
    with pytest.raises(DenseLoopError, match=r"cannot write b\.tum: No space"):
        write_file_atomically(TUM, generate_chunks())
    assert read_files() == {"b.tum": "previous"}


@pytest.mark.parametrize(
    ("outputs", "inputs", "settings"),
    [
        ({"--output": CSV}, [Path("a.partial.csv")], {}),
        ({"--output": CSV, "--report": Path("a.partial.csv")}, [], {}),
        ({"--output": Path("site.map-wal")}, [], {"save_map": "site.map"}),
        ({"--output": Path("site.map-wal")}, [], {"map": "site.map"}),
        ({}, [Path("site.map-draft")], {"save_map": "site.map"}),
    ],
)
def test_derived_names_are_checked(outputs, inputs, settings):
    with pytest.raises(DenseLoopError, match=r"would overwrite a source|the same file"):
        OutputSet(outputs, inputs, Settings(**settings))


def test_undeclared_file_is_checked_when_staged():
    STALE.write_text("input")
    with pytest.raises(DenseLoopError, match="would overwrite a source"):
        OutputSet({"--output": CSV}, [STALE]).stage_file(STALE)


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf", "a.jpg"])
def test_figure_is_replaceable_only_if_marked(name):
    path, figure = Path(name), Figure(figsize=(1, 1))
    figure.savefig(path)
    with pytest.raises(DenseLoopError, match="denseloop did not write"):
        check_outputs({"--plot": path}, [])
    write_figure(path, figure, dpi=50)
    assert is_replaceable(path)


def test_occupancy_grid_without_nul_bytes_is_not_replaceable():
    cv2.imwrite("grid.pgm", np.full((8, 8), 205, np.uint8))
    assert not is_replaceable(Path("grid.pgm"))


def test_unmarked_images_of_earlier_versions_are_replaceable():
    path = Path("trajectory.png")
    draw_top_view(path, [Layer("path", [np.eye(3)], (0, 0, 0))], np.eye(3))
    with Image.open(path) as image:
        assert image.info["Software"] == "Written by denseloop"
    pixels = cv2.imread(str(path))
    cv2.imwrite(str(path), pixels)  # Without the mark.
    assert is_replaceable(path)
    cv2.imwrite(str(path), np.full_like(pixels, 255))
    assert not is_replaceable(path)
    for size_inches, dpi in ((8, 4.6), 100), ((6.4, 4.8), 130):
        Figure(figsize=size_inches).savefig(path, dpi=dpi)
        assert is_replaceable(path)


def test_only_exported_models_are_replaceable():
    def write_model(input_name):
        values = [onnx.ValueInfoProto(name=name) for name in (input_name, "features")]
        graph = onnx.helper.make_graph([], "network", values[:1], values[1:])
        onnx.save(onnx.helper.make_model(graph, producer_name="pytorch"), "a.onnx")
        return Path("a.onnx")

    assert is_exported_model(write_model("image")) and not is_exported_model(write_model("x"))
    TUM.write_text("not a model")
    assert not is_exported_model(TUM)
