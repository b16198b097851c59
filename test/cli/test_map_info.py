"""`denseloop map info`."""

import json
from pathlib import Path

import pytest

MAP_DIRECTORY = Path(__file__).parents[1] / "store/maps"


@pytest.mark.parametrize(
    ("name", "preset", "stored_name"),
    [("format_1.map", "imagenet", "default"), ("format_2.map", "default", "places")],
)
def test_map_info_prints_preset_option_name(run_cli, name, preset, stored_name):
    assert f"  preset: {preset}\n" in run_cli("map", "info", MAP_DIRECTORY / name)[1]
    summary = json.loads(run_cli("map", "info", MAP_DIRECTORY / name, "--json")[1])
    assert (summary["preset"], summary["fingerprint"]["preset"]) == (preset, stored_name)
