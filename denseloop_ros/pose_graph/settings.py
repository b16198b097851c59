"""The parameters of the nodes that correct odometry."""

from pathlib import Path

from pydantic import Field

from denseloop_ros.settings import OdometrySettings


class PoseSettings(OdometrySettings):
    map_frame: str = Field("map", min_length=1, description="The frame of corrected poses.")
    odom_frame: str = Field("", description="By default, the odometry's `frame_id`.")
    base_frame: str = Field("", description="By default, the odometry's `child_frame_id`.")
    publish_tf: bool = Field(False, description="Also publish map to odom on TF.")
    transform_tolerance: float = Field(
        1.0, ge=0, le=60, description="Seconds by which that transform is dated ahead on TF."
    )


class GraphSettings(PoseSettings):
    odometry: str = Field(
        "odom",
        description="A topic of `Odometry`, `PoseStamped` or `PoseWithCovarianceStamped`, or "
        "a link such as `/tf:odom.base_link`.",
    )
    loops: str = Field("loop_closures", description="The `LoopClosure` topic.")
    output: Path | None = Field(None, description="A directory for the TUM and g2o files.")
