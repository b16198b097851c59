"""The names, types and input checks that docs/python.md describes."""

import ast
import logging
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import get_type_hints
from xml.etree import ElementTree

import numpy as np
import pytest

import denseloop_ros
from denseloop_ros import BadFrame, DenseLoopError, Frame, LoopDetector, Settings
from denseloop_ros.common.version import read_package_version
from denseloop_ros.io.messages.synchronizer import FrameSynchronizer
from denseloop_ros.settings import SettingsKeywords

ROOT = Path(__file__).parents[1]
IMAGE = np.random.default_rng(0).integers(0, 256, (30, 40), np.uint8).repeat(8, 0).repeat(8, 1)
DEPTH_M = np.linspace(0.5, 6, IMAGE.size, dtype=np.float32).reshape(IMAGE.shape)


def test_version_matches_package_xml_and_imports_no_dependency():
    script = "import sys, denseloop_ros as d; print(d.__version__, *sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    version, *modules = output.split()
    assert version == ElementTree.parse(ROOT / "package.xml").findtext("version")
    assert not {"numpy", "pydantic", "onnxruntime"} & set(modules)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("lib/python3/site-packages/denseloop_ros-7.1.0.dist-info/METADATA", "7.1.0"),
        ("share/denseloop_ros/package.xml", "7.2.0"),
        ("share/other/package.xml", "unknown"),
    ],
    ids=["wheel", "colcon", "neither"],
)
def test_version_is_read_from_the_installed_layout(tmp_path, file, expected):
    (path := tmp_path / file).parent.mkdir(parents=True)
    manifest = "<package><name>denseloop_ros</name><version>7.2.0</version></package>"
    path.write_text(manifest if path.suffix == ".xml" else "Name: denseloop_ros\nVersion: 7.1.0\n")
    assert read_package_version(tmp_path / "lib/python3/site-packages") == expected


def test_lazy_names_are_the_names_that_type_checkers_see():
    tree = ast.parse((ROOT / "denseloop_ros/__init__.py").read_text())
    (branch,) = (node for node in tree.body if isinstance(node, ast.If))
    imports = [node for node in branch.body if isinstance(node, ast.ImportFrom)]
    assert {alias.name: node.module for node in imports for alias in node.names} == {
        name: getattr(denseloop_ros, name).__module__ for name in denseloop_ros.__all__
    }


def test_detector_keywords_match_the_settings_fields():
    assert get_type_hints(SettingsKeywords) == {
        name: Path | str | None if field.annotation == Path | None else field.annotation
        for name, field in Settings.model_fields.items()
    } | {"camera_pose": Sequence[float] | str}


@pytest.mark.parametrize(("name", "value"), [("threshold", 2), ("device", "gpu"), ("treshold", 1)])
def test_invalid_setting_raises_denseloop_error(name, value):
    for constructor in (Settings, LoopDetector):
        with pytest.raises(DenseLoopError, match=name):
            constructor(**{name: value})
    settings = Settings()
    with pytest.raises(DenseLoopError, match=name):
        setattr(settings, name, value)
    assert settings == Settings()


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("depth", (DEPTH_M * 1000).astype(np.uint16), "uint16, expected float meters"),
        ("depth", DEPTH_M * 1000, "implausible in meters"),
        ("depth", (DEPTH_M * 250).round(), "implausible in meters"),
        ("depth", np.dstack([DEPTH_M] * 3), "expected H×W"),
        ("depth", [[1.0]], "list"),
        ("odometry", np.eye(4)[:3], r"\(3, 4\), expected a 4×4"),
        ("odometry", [0, 0, 0, 0, 0, 0, 1], r"\(7,\)"),
        ("odometry", {"x": 1}, "dict"),
    ],
)
def test_frame_rejects_invalid_depth_and_odometry(field, value, cause):
    with pytest.raises(BadFrame, match=cause) as raised:
        Frame(IMAGE, **{field: value})
    assert raised.value.cause == field


@pytest.mark.parametrize(
    ("field", "value"),
    [
        pytest.param("depth", DEPTH_M.astype(float)[..., None], id="one channel"),
        pytest.param("depth", DEPTH_M * np.nan, id="all unknown"),
        pytest.param("depth", DEPTH_M + 300, id="aerial"),
        pytest.param("depth", np.where(DEPTH_M > 2, 1e4, DEPTH_M), id="mostly sky"),
        pytest.param("odometry", np.eye(4).tolist(), id="nested lists"),
        pytest.param("odometry", np.full((4, 4), np.nan), id="lost odometry"),
    ],
)
def test_frame_accepts_unusual_but_valid_measurements(field, value):
    assert getattr(Frame(IMAGE, **{field: value}), field) is value


def test_depth_message_in_millimeters_costs_only_the_depth(caplog):
    def make_message(array, encoding):
        header = SimpleNamespace(stamp=SimpleNamespace(sec=1, nanosec=0), frame_id="")
        layout = {"height": 240, "width": 320, "step": array.strides[0], "is_bigendian": 0}
        return SimpleNamespace(header=header, encoding=encoding, data=array.tobytes(), **layout)

    synchronizer = FrameSynchronizer()
    pending = synchronizer.receive_image(make_message(IMAGE, "mono8"))
    pending.auxiliary_messages["depth"] = make_message(DEPTH_M * 1000, "32FC1")
    frame = synchronizer.build_frame(pending)
    assert frame.depth is None and np.array_equal(frame.image, IMAGE)
    assert "without the depth" in caplog.text and "implausible in meters" in caplog.text


def test_process_batch_treats_bare_arrays_as_separate_cameras():
    with LoopDetector(threads=1) as detector:
        results = detector.process_batch([IMAGE, IMAGE])
        assert all(result.keyframe for result in results)
        with pytest.raises(BadFrame):
            detector.process_batch([IMAGE, None])
        results += [*detector.process_batch([IMAGE, IMAGE]), detector.process(IMAGE)]
    origins = [(result.origin.track.camera, result.origin.id) for result in results]
    assert origins == [("0", 0), ("1", 0), ("0", 2), ("1", 2), ("", 0)]


def test_closed_detector_raises_from_every_method():
    with LoopDetector(threads=1) as detector:
        started = detector.run([IMAGE, IMAGE])
        next(started)
    for call in (
        lambda: detector.process(IMAGE),
        lambda: detector.locate(IMAGE),
        lambda: next(detector.run([IMAGE])),
        lambda: next(started),
        detector.reset,
    ):
        with pytest.raises(DenseLoopError, match="the detector is closed"):
            call()
    detector.close()


def test_detector_logs_and_exposes_its_codebook(caplog):
    with caplog.at_level(logging.INFO), LoopDetector(threads=1) as detector:
        digest = detector.fingerprint["codebook"]
    assert detector.codebook_name == f"{digest} (built into places.safetensors)"
    assert f"using the codebook {detector.codebook_name}" in caplog.text
