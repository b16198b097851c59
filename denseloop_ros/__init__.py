"""Loop closure detection with DenseNet features."""

import os
from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# The generated `msg` and `srv` packages may be in another directory of the same name.
__path__ = extend_path(__path__, __name__)

# Newer ONNX Runtimes report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "BadFrame",
    "Calibration",
    "DenseLoopError",
    "Frame",
    "Location",
    "Loop",
    "LoopDetector",
    "Result",
    "Settings",
    "correct",
]

# Imported on first use, so that a subscriber that only needs the messages loads no ONNX Runtime.
_MODULE_BY_NAME = {
    "BadFrame": "errors",
    "Calibration": "frame",
    "DenseLoopError": "errors",
    "Frame": "frame",
    "Location": "result",
    "Loop": "result",
    "LoopDetector": "detector",
    "Result": "result",
    "Settings": "settings",
    "correct": "correction",
}

if TYPE_CHECKING:
    from denseloop_ros.correction import correct
    from denseloop_ros.detector import LoopDetector
    from denseloop_ros.errors import BadFrame, DenseLoopError
    from denseloop_ros.frame import Calibration, Frame
    from denseloop_ros.result import Location, Loop, Result
    from denseloop_ros.settings import Settings

    __version__: str
else:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module(f"{__name__}.common.version").read_package_version()
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
