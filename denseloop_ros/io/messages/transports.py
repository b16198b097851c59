"""Derives an image topic's transport and content from its name."""

import re

# The transport suffixes for each kind of image, preferred first. On `/compressed`, depth is usually
# empty or reduced to 8 bits.
CAMERA_TRANSPORTS = ("", "/compressed", "/zstd", "/ffmpeg", "/foxglove")
DEPTH_TRANSPORTS = ("", "/compressedDepth", "/zstd", "/compressed")
VIDEO_TYPES = ("ffmpeg_image_transport_msgs/msg/FFMPEGPacket", "foxglove_msgs/msg/CompressedVideo")
IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage", *VIDEO_TYPES)

_TRANSPORT_SUFFIX = re.compile(
    f"(?<=.)({'|'.join(filter(None, {*CAMERA_TRANSPORTS, *DEPTH_TRANSPORTS}))})$"
)
_INFRARED = re.compile(r"(?<![a-z])(ir|nir|infra(red)?|thermal|amplitude|intensity)(?![a-z])")
_DEPTH_NAME = re.compile(r"depth|aligned|registered")
# Drivers publish these beside depth, with its encodings and its frame.
_NOT_DEPTH = re.compile(
    r"confidence|disparity|uncertainty|variance|noise|(?<![a-z])(conf|std|mask)(?![a-z])"
)


def get_base_topic(topic: str) -> str:
    """Return `topic` without the suffix that image_transport adds."""
    return _TRANSPORT_SUFFIX.sub("", topic)


def is_infrared_topic(topic: str) -> bool:
    return bool(_INFRARED.search(_strip_device_name(topic)))


def is_depth_topic(topic: str) -> bool:
    """Whether `topic` is named as depth. Drivers use `16UC1` and `mono16` for infrared too."""
    return "depth" in _strip_device_name(topic) and not is_infrared_topic(topic)


def may_hold_depth(topic: str) -> bool:
    """Whether a 16-bit or float image on `topic` can be taken as depth without being named."""
    is_excluded = _NOT_DEPTH.search(_strip_device_name(topic)) or is_infrared_topic(topic)
    return bool(_DEPTH_NAME.search(topic.lower())) and not is_excluded


def _strip_device_name(topic: str) -> str:
    """Return the last two parts of the base topic, since the device may be `depth_camera`."""
    return "/".join(get_base_topic(topic).lower().split("/")[-2:])
