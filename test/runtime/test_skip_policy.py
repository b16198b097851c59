import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPPED_TESTS = """
import pytest
def test_listed(): pytest.skip("the GPU works here")
def test_unlisted(): pytest.skip("no browser")
@pytest.mark.skipif(True, reason="no server")
def test_marked(): pass
"""
SKIPPED_MODULE = "import pytest; pytest.importorskip('absent_module')"


@pytest.mark.parametrize(
    ("ci", "status", "summary"), [("", 0, "4 skipped"), ("1", 1, "1 failed, 1 skipped, 2 errors")]
)
def test_unlisted_skips_fail_only_under_ci(tmp_path, ci, status, summary):
    (tmp_path / "test_functions.py").write_text(SKIPPED_TESTS)
    (tmp_path / "test_module.py").write_text(SKIPPED_MODULE)
    command = [sys.executable, "-m", "pytest", "-p", "skip_policy"]
    env = {"CI": ci, "PYTHONPATH": str(Path(__file__).parents[1])}
    result = subprocess.run(
        [*command, "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status
    assert summary in result.stdout.splitlines()[-1]
