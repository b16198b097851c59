import logging
import os
from pathlib import Path

import pytest
from skip_policy import (  # noqa: F401
    pytest_make_collect_report,
    pytest_runtest_makereport,
    pytest_terminal_summary,
)

import denseloop_ros  # noqa: F401  It turns telemetry off before any test loads ONNX Runtime.
from denseloop_ros.cli.main import main

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def dataset_directory():
    """The directory of real streams, which is outside the project."""
    if not (SHARED_DIRECTORY / "data").is_dir():
        pytest.skip(f"the real data is not at {SHARED_DIRECTORY / 'data'}")
    return SHARED_DIRECTORY / "data"


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """Runs `denseloop` in this process, and returns its exit status and its combined output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_command


@pytest.fixture(autouse=True)
def restore_logger():
    """Undoes the level and the handlers that a command sets on the package's logger."""
    logger = logging.getLogger("denseloop_ros")
    level, handlers = logger.level, list(logger.handlers)
    yield
    logger.setLevel(level)
    logger.handlers[:] = handlers
