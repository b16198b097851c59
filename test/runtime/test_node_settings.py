import re
import runpy
from pathlib import Path

import pytest

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.runtime.settings import NodeSettings
from denseloop_ros.settings_parser import read_settings_file, validate_settings

ROOT = Path(__file__).parents[2]


def test_generated_pages_match_settings_model():
    pages = runpy.run_path(ROOT / "tools" / "settings_pages.py")["render_pages"]()
    for path, text in pages.items():
        assert path.read_text() == text, "run: python -m tools.settings_pages"
    manual = "".join(text for path, text in pages.items() if path.suffix == ".md")
    for text in (manual, *(text for path, text in pages.items() if path.suffix == ".yaml")):
        assert all(name in text for name in NodeSettings.model_fields)


def test_documented_launch_commands_use_declared_arguments():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md")).replace("\\\n", " ")
    commands = re.findall(r"ros2 launch denseloop_ros denseloop.launch.py([^`\n]*)", text)
    names = set(re.findall(r"([a-z_]+):=", " ".join(commands)))
    assert {"image", "depth", "odometry"} <= names
    assert names <= {*NodeSettings.model_fields, "params_file", "namespace", "use_sim_time"}


def test_config_file_holds_default_settings():
    values = read_settings_file(ROOT / "config" / "denseloop.yaml")
    assert validate_settings(NodeSettings, values).model_dump() == NodeSettings().model_dump()


def test_node_defaults_to_two_threads():
    assert NodeSettings().get_detector_settings().threads == 2
    assert NodeSettings(threads=0).get_detector_settings().threads == 0


@pytest.mark.parametrize("topics", [["/a", "/b"], "/a,/b", "/a, /b", "[/a, /b]", "['/a', '/b']"])
def test_topic_setting_accepts_list_or_string(topics):
    assert validate_settings(NodeSettings, {"image": topics}).image == ["/a", "/b"]


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"image": ""}, "image"),
        ({"image": ["/a", "/a"]}, "image"),
        ({"image": ["/a", "/b"], "depth": "/d"}, "depth"),
        ({"keyframes": "/k", "depth": "/d"}, "depth"),
        ({"lossless": True, "max_rate": 5}, "max_rate"),
    ],
)
def test_inconsistent_settings_error_names_setting(values, name):
    with pytest.raises(DenseLoopError, match=f"setting '{name}'"):
        validate_settings(NodeSettings, values)
