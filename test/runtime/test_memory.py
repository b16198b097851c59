from types import SimpleNamespace

import psutil
import pytest

from denseloop_ros.runtime.memory import get_available_memory_bytes

SYSTEM_BYTES = 8000


def make_v2_files(group, limit, usage, cache=0):
    return {
        f"{group}/memory.max": limit,
        f"{group}/memory.current": usage,
        f"{group}/memory.stat": f"anon 1\ninactive_file {cache}",
    }


V1_CONTAINER_FILES = {
    "memory/memory.limit_in_bytes": 1000,
    "memory/memory.usage_in_bytes": 700,
    "memory/memory.stat": "inactive_file 5\ntotal_inactive_file 50",
}


@pytest.mark.parametrize(
    ("membership", "files", "expected_bytes"),
    [
        (None, {}, SYSTEM_BYTES),
        ("0::/robot", make_v2_files("robot", "max", 100), SYSTEM_BYTES),
        ("0::/robot", make_v2_files("robot", 10**6, 100), SYSTEM_BYTES),
        ("0::/", make_v2_files(".", 1000, 900, cache=300), 400),
        ("0::/a/b", make_v2_files("a/b", 5000, 100) | make_v2_files("a", 1000, 800), 200),
        ("0::/robot", make_v2_files("robot", 1000, 1200), 0),
        ("5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/", V1_CONTAINER_FILES, 350),
    ],
    ids=["no cgroups", "no limit", "high limit", "container", "parent", "over limit", "v1"],
)
def test_available_memory_respects_cgroup_limits(
    tmp_path, monkeypatch, membership, files, expected_bytes
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=SYSTEM_BYTES))
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    contents |= {"proc/self/cgroup": membership} if membership else {}
    for name, value in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert get_available_memory_bytes(tmp_path) == expected_bytes
