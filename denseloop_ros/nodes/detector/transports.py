"""The topic suffixes and message types that can carry a camera's images."""

from importlib import import_module
from importlib.util import find_spec

from sensor_msgs.msg import CompressedImage, Image

from denseloop_ros.io.messages.transports import CAMERA_TRANSPORTS, DEPTH_TRANSPORTS, VIDEO_TYPES

MessageTypes = tuple[type, ...]


def _import_message_type(name: str) -> MessageTypes:
    """Return the type called `name` in a tuple, which is empty if its package is not installed."""
    package, _, class_name = name.split("/")
    message_type = find_spec(package) and getattr(import_module(f"{package}.msg"), class_name, None)
    return (message_type,) if message_type else ()


_FFMPEG, _FOXGLOVE = map(_import_message_type, VIDEO_TYPES)
_VIDEO_TYPES_BY_SUFFIX = {
    "/compressed": (CompressedImage, *_FFMPEG),  # depthai-ros publishes its video there.
    "/ffmpeg": _FFMPEG,
    "/foxglove": _FOXGLOVE,
}


def list_message_types(topic: str, is_depth: bool) -> tuple[MessageTypes, dict[str, MessageTypes]]:
    """Return the possible types of `topic`, most likely first, and those of each suffix to try."""
    suffixes = DEPTH_TRANSPORTS if is_depth else CAMERA_TRANSPORTS
    transports: dict[str, MessageTypes] = dict.fromkeys(filter(None, suffixes), (CompressedImage,))
    all_types: MessageTypes = (Image, CompressedImage)
    if not is_depth:  # Lossy video cannot carry metric depth.
        transports |= _VIDEO_TYPES_BY_SUFFIX
        all_types += (*_FFMPEG, *_FOXGLOVE)
    for suffix, message_types in transports.items():
        if topic.endswith(suffix):
            return tuple(dict.fromkeys((*message_types, *all_types))), {}
    return all_types, transports
