"""A map of every released format must always open, and still give loops."""

import json
import shutil
from pathlib import Path

import pytest
from map_helpers import MAPS_DIRECTORY

from denseloop_ros import LoopDetector
from denseloop_ros.cli.main import main
from denseloop_ros.sim import Drive
from denseloop_ros.store.schema import VERSION


def run_cli(capsys, *arguments):
    with pytest.raises(SystemExit) as raised:
        main([str(each) for each in arguments])
    return raised.value.code, capsys.readouterr()


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("mode", ["map", "save_map"])
def test_second_lap_is_localized_in_a_released_map(version, mode, tmp_path):
    drive, path = Drive(), Path(shutil.copy(MAPS_DIRECTORY / f"format_{version}.map", tmp_path))
    before, lap = path.read_bytes(), drive.lap_start(1)
    with LoopDetector(**{mode: path}) as detector:
        results = [detector.process(drive[index]) for index in range(lap, lap + 13)]
    loops = [result.loop for result in results if result.loop]
    assert len(loops) >= 6
    assert any(loop.pose for loop in loops)
    for loop in loops:
        assert drive.is_true_loop(loop.query_id, loop.match_id)
        assert (loop.query.track.session, loop.match.track.session) == (2, 0)
        assert loop.match.track.robot == "fixture"
    assert (path.read_bytes() == before) == (mode == "map")


def test_map_info_prints_the_contents(capsys):
    status, output = run_cli(capsys, "map", "info", MAPS_DIRECTORY / "format_1.map")
    assert status == 0
    assert "keyframes: 17 (17 verified)" in output.out
    assert "3 keyframes of frames 30 to 32, robot 'fixture'" in output.out

    _, output = run_cli(capsys, "map", "info", "--json", "--check", MAPS_DIRECTORY / "format_1.map")
    summary = json.loads(output.out)
    assert [session["tracks"][0]["keyframes"] for session in summary["sessions"]] == [14, 3]
    assert "codebook" in summary["fingerprint"]


def test_map_info_rejects_another_file_in_one_line(capsys):
    status, output = run_cli(capsys, "map", "info", __file__)
    assert status == 1
    assert output.err == f"error: {__file__} is not a denseloop map: it is not an SQLite file\n"
