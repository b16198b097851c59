from pathlib import Path

import pytest

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.settings import Settings
from denseloop_ros.settings_parser import read_settings_file, validate_settings

EXPECTED = Settings(threshold=1.0, max_keyframes=5000, device="cpu")
BODY = "{threshold: 1, max_keyframes: 5000, device: cpu}"


def load_settings(tmp_path, text):
    path = tmp_path / "settings.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return validate_settings(Settings, read_settings_file(path))


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        "\ufeff# mine\r\n\r\nThreshold: '1'\r\nmax-keyframes: 5e3\r\nDEVICE: CPU\r\nmap:\r\n",
        "threshold: 1.0\nmax_keyframes: 5000.0\ndevice: cpu\nmap: ''\n",
        f"/**:\n  ros__parameters: {BODY}",
        f"ros__parameters: {BODY}",
        f"robot1:\n  loops:\n    ros__parameters: {BODY}",
        f"amcl:\n  ros__parameters: {{alpha1: 0.2}}\ndenseloop:\n  ros__parameters: {BODY}",
        f"denseloop:\n  ros__parameters: {BODY}\n/**:\n  ros__parameters: {{device: cuda}}",
    ],
)
def test_equivalent_files_give_same_settings(tmp_path, text):
    assert load_settings(tmp_path, text) == EXPECTED


@pytest.mark.parametrize(
    "text, words",
    [
        ("treshold: 0.4", "'treshold': did you mean 'threshold'"),
        ("zzz: 1", "preset, threshold, cooldown"),
        ("threshold: 2", "'threshold' should be less than or equal to 1"),
        ("threshold: 0,6", "'threshold' should be a valid number"),
        ("threshold: .nan", "'threshold'"),
        ("threshold: yes", "'threshold' should be a number"),
        ("cooldown: 1.5", "'cooldown'"),
        ("device: gpu", "'auto', 'cpu', 'cuda'"),
        ("threshold: 0.4\nThreshold: 0.6", "line 2: threshold is set twice"),
        ("threshold:0.4", "space after the colon"),
        ("a: 1\n\tb: 2", "line 2"),
        (f"/**:\n  ros_parameters: {BODY}", "ros__parameters"),
        ("/**:\n  ros__parameters:\n  threshold: 0.4", "indent"),
        (f"/**:\n  ros__parameters: {BODY}\ncooldown: 3", "'cooldown' is outside"),
        (f"a:\n  ros__parameters: {BODY}\nb:\n  ros__parameters: {BODY}", "none is named"),
        ("&a {b: *a}", "nested too deeply"),
        ("model: !!python/object/apply:os.getcwd []", "line 1"),
        (b"\x89PNG\0", "not UTF-8"),
        (BODY.encode("utf-16"), "save it as UTF-8"),
        ("robot: café".encode("latin-1"), "not YAML in UTF-8"),
        pytest.param("#" * 2_000_000, "limit of 1 MB", id="huge"),
    ],
)
def test_invalid_file_gives_one_line_error(tmp_path, text, words):
    with pytest.raises(DenseLoopError) as raised:
        load_settings(tmp_path, text)
    assert words in str(raised.value) and "\n" not in str(raised.value)


def test_values_are_not_reinterpreted_by_yaml(tmp_path):
    settings = load_settings(tmp_path, "cooldown: 010\nrobot: 007\nmap: ~/site.map")
    assert (settings.cooldown, settings.robot, settings.map) == (
        10,
        "007",
        Path.home() / "site.map",
    )
    assert validate_settings(Settings, {"robot": 7}).robot == "7"


@pytest.mark.parametrize("text", ["", "# nothing", "/**:\n  ros__parameters:\n"])
def test_empty_file_gives_defaults(tmp_path, text):
    assert load_settings(tmp_path, text) == Settings()
