"""`denseloop doctor`: checks the runtime, weights, GPU and ROS, and suggests remedies."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import typer

from denseloop_ros.cli.options import add_settings_options
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.settings import Settings

_PACKAGES_BY_MODULE = {
    "numpy": "numpy",
    "cv2": "opencv-python-headless",
    "onnxruntime": "'onnxruntime-gpu!=1.27.0' (on ARM, onnxruntime; on a Jetson, NVIDIA's wheel)",
    "onnx": "onnx",
    "faiss": "faiss-cpu",
    "PIL": "pillow",
    "rosbags.highlevel": "rosbags",
}


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    remedy: str = ""


@add_settings_options
def check_installation(settings: Settings, config: Path | None) -> None:
    """Check the runtime, weights, GPU and ROS, and say how to fix what is wrong.

    It downloads nothing and writes no map. The exit status is 1 if any check fails.
    """
    findings = [*_check_runtime()]
    if not _has_failure(findings):
        findings.append(_check_weights(settings))
    if not _has_failure(findings):
        findings += _check_detector(settings)
    findings += _check_ros()
    for level, subject, text, remedy in findings:
        typer.echo(
            f"{level:<5}{subject:<10}{text}" + (f"\n{'':<15}Do this: {remedy}" if remedy else "")
        )
    if _has_failure(findings):
        raise typer.Exit(1)


def _has_failure(findings: list[Finding]) -> bool:
    return any(finding.level == "FAIL" for finding in findings)


def _check_runtime() -> Iterator[Finding]:
    versions = [f"Python {platform.python_version()}"]
    for module, package in _PACKAGES_BY_MODULE.items():
        try:
            version = getattr(import_module(module), "__version__", "")
        except (
            Exception
        ) as error:  # A wheel built for another NumPy raises various exception types.
            remedy = f"pip install --force-reinstall {package}"
            yield Finding(
                "FAIL", "runtime", f"{module} does not import: {_get_last_line(error)}", remedy
            )
        else:
            versions += [f"{module} {version}"] if version else []
    yield Finding("ok", "runtime", ", ".join(versions))
    if all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        text = "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other"
        remedy = "pip uninstall onnxruntime onnxruntime-gpu, then install only onnxruntime-gpu"
        yield Finding("note", "runtime", text, remedy)


def _check_weights(settings: Settings) -> Finding:
    from denseloop_ros.features.preset_selection import choose_preset
    from denseloop_ros.features.weights import (
        SHA256,
        TRAINED_WEIGHTS_PATH,
        compute_file_digest,
        get_cached_weights_path,
    )

    if settings.model:
        if settings.model.is_file():
            return Finding("ok", "weights", str(settings.model))
        return Finding("FAIL", "weights", f"{settings.model} is not a file", "correct `model`")
    try:
        if choose_preset(settings).is_trained:
            return Finding("ok", "weights", str(TRAINED_WEIGHTS_PATH))
    except DenseLoopError as error:  # From the map or codebook that selects the preset.
        return Finding("FAIL", "weights", str(error))
    path = get_cached_weights_path()
    if path.is_file() and compute_file_digest(path) == SHA256:
        return Finding("ok", "weights", str(path))
    text = f"{path} is {'damaged' if path.exists() else 'missing'}"
    return Finding("FAIL", "weights", text, "run `denseloop fetch` once, with a network")


def _check_detector(settings: Settings) -> Iterator[Finding]:
    import numpy as np

    from denseloop_ros.detector import LoopDetector
    from denseloop_ros.features import cuda

    blocks = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    try:
        with LoopDetector(settings.model_copy(update={"save_map": None})) as detector:
            detector.process(blocks.repeat(20, axis=0).repeat(20, axis=1))
    except DenseLoopError as error:  # Its message includes the remedy.
        is_cuda_error = str(error).startswith("device:") and "install TensorRT" not in str(error)
        driver_version = cuda.get_driver_cuda_version() if is_cuda_error else None
        yield Finding(
            "FAIL",
            "detector",
            str(error),
            cuda.get_install_remedy(driver_version) if driver_version else "",
        )
        return
    device, driver_version = detector.device, cuda.get_driver_cuda_version()
    yield Finding("ok", "detector", f"it described a test image on {device.name}")
    if device.name != "cpu" or settings.device == "cpu":
        yield Finding("ok", "GPU", device.reason)
    elif driver_version is None:
        yield Finding("note", "GPU", "there is no NVIDIA driver, so the network runs on the CPU")
    else:
        text = f"there is one, but it is unused: {device.reason}"
        yield Finding("note", "GPU", text, cuda.get_install_remedy(driver_version))


def _check_ros() -> Iterator[Finding]:
    distribution = os.environ.get("ROS_DISTRO")
    if not distribution and not find_spec("rclpy"):
        remedy = "for the node, `source /opt/ros/<distribution>/setup.bash`"
        yield Finding("note", "ROS", "none is sourced; only the node and `replay` need it", remedy)
    elif import_error := _get_import_error("rclpy.node, sensor_msgs.msg"):
        remedy = (
            "source ROS 2, and make this environment from its Python with --system-site-packages"
        )
        yield Finding("FAIL", "ROS", import_error, remedy)
    elif import_error := _get_import_error("denseloop_ros.msg"):
        remedy = "`colcon build` in your workspace, then source its install/setup.bash"
        yield Finding("FAIL", "ROS", f"the messages are not built: {import_error}", remedy)
    else:
        yield Finding("ok", "ROS", f"rclpy and the messages import ({distribution or 'ROS 2'})")
    if find_spec("cv_bridge") and (
        import_error := _get_import_error("cv_bridge.boost.cv_bridge_boost")
    ):
        text = f"cv_bridge, which other nodes may need, does not import: {import_error}"
        yield Finding("note", "ROS", text, "pip uninstall numpy, so that the one from apt is used")


def _get_import_error(modules: str) -> str:
    """Return the error from importing `modules`, or an empty string.

    It runs in a subprocess, because a mismatched ROS library can crash the interpreter.
    """
    process = subprocess.run(
        [sys.executable, "-c", f"import {modules}"], capture_output=True, text=True
    )
    return (
        _get_last_line(process.stderr or f"{modules} crashes Python") if process.returncode else ""
    )


def _get_last_line(error: object) -> str:
    return (str(error).strip().splitlines() or [repr(error)])[-1][:200]
