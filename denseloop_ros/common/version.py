"""The package's version. Its one source is package.xml, which setup.py copies into a wheel."""

from importlib.metadata import distributions
from pathlib import Path
from xml.etree import ElementTree

_PACKAGE_NAME = "denseloop_ros"
_IMPORT_ROOT = Path(__file__).resolve().parents[2]


def read_package_version(import_root: Path = _IMPORT_ROOT) -> str:
    """The version of the copy of the package in the directory `import_root`, or "unknown".

    It ignores any other copy on `sys.path`, since a workspace may overlay an older installation.
    """
    if checkout_version := _read_manifest_version(import_root):
        return checkout_version
    for wheel in distributions(name=_PACKAGE_NAME, path=[str(import_root)]):
        return wheel.version
    for prefix in import_root.parents:  # colcon installs the manifest under its prefix.
        if installed_version := _read_manifest_version(prefix / "share" / _PACKAGE_NAME):
            return installed_version
    return "unknown"


def _read_manifest_version(directory: Path) -> str | None:
    try:
        manifest = ElementTree.parse(directory / "package.xml")
    except (OSError, ElementTree.ParseError):
        return None
    return manifest.findtext("version") if manifest.findtext("name") == _PACKAGE_NAME else None
