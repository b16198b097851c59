"""Writes the test fixture of the current map format: python tools/make_map_fixture.py

Run it when the format is new. Once a format is released, its fixture must never change.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from denseloop_ros.sim import Drive  # noqa: E402
from denseloop_ros.sim.bag import write_frames  # noqa: E402
from denseloop_ros.store.schema import VERSION  # noqa: E402

path = ROOT / f"test/store/maps/format_{VERSION}.map"
path.unlink(missing_ok=True)
for frame_ids in (range(14), range(30, 33)):
    with tempfile.TemporaryDirectory() as output_directory:
        bag = write_frames((Drive()[index] for index in frame_ids), Path(output_directory, "bag"))
        options = (
            "--save-map",
            path,
            "--robot",
            "fixture",
            "--device",
            "cpu",
            "--output",
            output_directory,
        )
        command = sys.executable, "-m", "denseloop_ros.cli", "correct", bag, *options
        subprocess.run(command, cwd=ROOT, check=True)
