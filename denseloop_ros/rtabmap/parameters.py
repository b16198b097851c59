"""The parameters of RTAB-Map that change how its nodes are read and its links are made."""

from dataclasses import dataclass

from denseloop_ros.rtabmap.graph import RtabmapServices

_DEFAULT_VALUES = {
    "Reg/Force3DoF": "false",
    "Rtabmap/ImagesAlreadyRectified": "true",
    "Rtabmap/RectifyOnlyFeatures": "false",
}


@dataclass(frozen=True)
class RtabmapParameters:
    is_planar: bool = False  # It optimizes only x, y and yaw.
    stores_raw_images: bool = False  # For RGB-D only: it always stores stereo pairs rectified.


def fetch_parameters(rtabmap: RtabmapServices) -> RtabmapParameters:
    """Request the parameters from `rtabmap`. Any that it does not return have their defaults."""
    values = _DEFAULT_VALUES | rtabmap.get_parameters(list(_DEFAULT_VALUES))
    # RTAB-Map's parameters are strings, and it parses every other string as true.
    flags = {name: value != "0" and "false" not in value.lower() for name, value in values.items()}
    return RtabmapParameters(
        is_planar=flags["Reg/Force3DoF"],
        stores_raw_images=(
            flags["Rtabmap/RectifyOnlyFeatures"] and not flags["Rtabmap/ImagesAlreadyRectified"]
        ),
    )
