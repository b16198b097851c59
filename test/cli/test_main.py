"""The entry point of `denseloop`."""

import subprocess
import sys
from pathlib import Path

import denseloop_ros
from denseloop_ros.cli.main import COMMANDS

ROOT = Path(__file__).resolve().parents[2]


def test_help_lists_every_command_without_heavy_imports():
    arguments = [sys.executable, "-X", "importtime", "-m", "denseloop_ros.cli", "--help"]
    process = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    assert all(f"  {name} " in process.stdout for name in COMMANDS)
    assert not any(f" {name}\n" in process.stderr for name in ("numpy", "cv2", "onnxruntime"))


def test_version_option_prints_package_version(run_cli):
    assert run_cli("--version") == (0, f"denseloop {denseloop_ros.__version__}\n")
