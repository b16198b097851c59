"""The RTAB-Map bridge's parameters."""

from pydantic import Field

from denseloop_ros.settings import Settings


class BridgeSettings(Settings):
    threads: int = Field(2, ge=0, le=256, description=Settings.model_fields["threads"].description)
    rtabmap: str = Field(
        "",
        pattern=r"^(/?[A-Za-z_]\w*(/[A-Za-z_]\w*)*)?$",
        description="RTAB-Map's node name. By default, `rtabmap/rtabmap` or `rtabmap`.",
    )
