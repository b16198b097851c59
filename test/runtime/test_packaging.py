import ast
import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def read_install_requirements():
    """Return the `install_requires` that setup.py passes to setuptools."""
    tree = ast.parse((ROOT / "setup.py").read_text())
    tree.body = [part for part in tree.body if getattr(part, "module", "") != "setuptools"]
    arguments = {}
    names = {"__file__": ROOT / "setup.py", "setup": arguments.update, "find_packages": dict}
    exec(compile(tree, "setup.py", "exec"), names)
    return [Requirement(line) for line in arguments["install_requires"]]


@pytest.mark.parametrize(
    ("system", "machine", "release", "expected"),
    [
        ("linux", "x86_64", "6.8.0-45-generic", ["onnxruntime-gpu"]),
        ("win32", "AMD64", "11", ["onnxruntime-gpu"]),
        ("linux", "aarch64", "6.8.0-1010-raspi", ["onnxruntime"]),
        ("darwin", "x86_64", "23.1.0", ["onnxruntime"]),
        ("linux", "aarch64", "5.15.148-tegra", []),
    ],
)
def test_setup_requires_one_onnxruntime_per_platform_and_none_on_jetson(
    system, machine, release, expected
):
    platform = {"sys_platform": system, "platform_machine": machine, "platform_release": release}
    runtimes = [each for each in read_install_requirements() if each.name.startswith("onnxruntime")]
    assert [each.name for each in runtimes if each.marker.evaluate(platform)] == expected


def test_package_xml_declares_every_imported_message_package():
    code = "".join(path.read_text() for path in (ROOT / "denseloop_ros").rglob("*.py"))
    imported = set(re.findall(r"from (\w+)\.(?:msg|srv) import", code))
    declared = set(re.findall(r"depend>(\w+)<", (ROOT / "package.xml").read_text()))
    assert imported - declared <= {"denseloop_ros", "rtabmap_msgs"}  # The bridge's is optional.
    assert "sensor_msgs" in imported
