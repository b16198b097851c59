"""`denseloop doctor` and `denseloop fetch`."""

import os
import sys
from pathlib import Path


def test_fetch_and_doctor_pass_on_working_installation(run_cli):
    assert run_cli("fetch")[0] == 0
    text = run_cli("doctor", "--save-map", "new.map")[1]
    assert "ok   weights" in text and "ok   detector" in text
    assert not Path("new.map").exists()


def test_doctor_gives_remedy_for_missing_weights_and_broken_package(run_cli, monkeypatch):
    os.environ["XDG_CACHE_HOME"] = "nowhere"
    status, text = run_cli("doctor", "--preset", "imagenet")
    assert status == 1 and "denseloop fetch" in text
    monkeypatch.setitem(sys.modules, "faiss", None)
    status, text = run_cli("doctor")
    assert status == 1 and "reinstall faiss-cpu" in text
    assert not Path("nowhere").exists()
