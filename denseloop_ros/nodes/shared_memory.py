"""Selects a Fast DDS profile whose shared memory segment holds images and fits /dev/shm."""

import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

from ament_index_python import PackageNotFoundError, get_package_share_directory

_OLD_VARIABLE, _NEW_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"
_PROFILE_VARIABLES = (_OLD_VARIABLE, _NEW_VARIABLE)
_KILTED_RMW_VERSION = (9, 3)
_SHM_DIRECTORY = Path("/dev/shm")
_PROFILE_FILES = {32: "fastdds.xml", 8: "fastdds_small.xml"}  # By segment size in MB.
_MAX_FREE_FRACTION = 1 / 4  # Of /dev/shm. Docker gives 64 MB to all of a container's processes.


def select_fastdds_profile(max_segment_mb: int = 32) -> None:
    """Select the largest shipped profile up to `max_segment_mb`. A user's own profile is kept.

    Call it before `rclpy.init`.
    """
    shipped_paths = {
        size_mb: Path(__file__).with_name(name) for size_mb, name in _PROFILE_FILES.items()
    }
    configured_paths = [Path(path) for path in map(os.environ.get, _PROFILE_VARIABLES) if path]
    # A shipped profile may be inherited from a parent process that had more free space.
    if any(
        path.parts[-3:] not in [each.parts[-3:] for each in shipped_paths.values()]
        for path in configured_paths
    ):
        return
    if _SHM_DIRECTORY.is_dir():
        max_segment_mb = min(
            max_segment_mb, int(_MAX_FREE_FRACTION * shutil.disk_usage(_SHM_DIRECTORY).free / 2**20)
        )
    for variable in _PROFILE_VARIABLES:
        os.environ.pop(variable, None)
    if fitting_sizes_mb := [size_mb for size_mb in shipped_paths if size_mb <= max_segment_mb]:
        os.environ[get_profile_variable()] = str(shipped_paths[max(fitting_sizes_mb)])


def get_profile_variable() -> str:
    """Return the environment variable from which the installed Fast DDS reads its profile.

    Up to Jazzy it reads only the old name. From Kilted on, that name causes a warning.
    """
    try:
        manifest_path = Path(get_package_share_directory("rmw_fastrtps_cpp"), "package.xml")
    except PackageNotFoundError:  # Another middleware is in use.
        return _NEW_VARIABLE
    version = ElementTree.parse(manifest_path).findtext("version", "0")
    is_renamed = tuple(map(int, version.split("."))) >= _KILTED_RMW_VERSION
    return _NEW_VARIABLE if is_renamed else _OLD_VARIABLE
