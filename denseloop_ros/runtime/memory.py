"""The memory that this process can still allocate, within the limits of its control groups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# By controller, which is empty in cgroup v2: the limit's file, the usage's file, and the key in
# memory.stat of the page cache that the kernel reclaims first.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def get_available_memory_bytes(root_directory: Path = Path("/")) -> int:
    """Return the smaller of the system's available memory and that of each enclosing cgroup.

    `root_directory` contains `proc` and `sys`.
    """
    available_bytes = psutil.virtual_memory().available
    for controller, directory in _list_cgroups(root_directory):
        limit_file, usage_file, cache_key = _CGROUP_FILES[controller]
        with suppress(OSError, ValueError):  # Without a limit, the file is absent or holds "max".
            limit_bytes = int((directory / limit_file).read_text())
            usage_bytes = int((directory / usage_file).read_text())
            counters = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
            cache_bytes = int(counters.get(cache_key, 0))
            available_bytes = min(available_bytes, limit_bytes - usage_bytes + cache_bytes)
    return max(available_bytes, 0)


def _list_cgroups(root_directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the controller and directory of this process's memory cgroup and of its ancestors."""
    try:
        lines = (root_directory / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # Not Linux.
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            # The last ancestor is the mount point, which in a container is the container's group.
            group = Path(name.lstrip("/"))
            for each in (group, *group.parents):
                yield controller, root_directory / "sys/fs/cgroup" / controller / each
