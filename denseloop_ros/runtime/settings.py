"""The detector node's parameters: detector settings, input topics and queue policy."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from denseloop_ros.fleet.settings import FleetSettings
from denseloop_ros.pose_graph.settings import PoseSettings
from denseloop_ros.settings import Settings

RUNTIME_PARAMETERS = ("threshold", "cooldown")  # These may be set while the node runs.
MAX_CAMERAS = 16


def _parse_topic_list(topics: Any) -> Any:
    """Convert `topics` to a list. A launch argument is a string even when it holds a list."""
    if isinstance(topics, str) and topics.strip("[] "):
        return [topic.strip("'\" ") for topic in topics.strip("[] ").split(",")]
    return [] if isinstance(topics, str) else topics or []


Topics = Annotated[list[str], BeforeValidator(_parse_topic_list), Field(max_length=MAX_CAMERAS)]


class NodeSettings(PoseSettings, FleetSettings, Settings):
    threads: int = Field(2, ge=0, le=256, description=Settings.model_fields["threads"].description)
    image: Topics = Field(
        ["image"], description="The topic of each camera: images, compressed images or video."
    )
    depth: Topics = Field([], description="Depth aligned to each camera, for a loop's pose.")
    right: Topics = Field([], description="The right image of each rectified stereo pair.")
    camera_info: Topics = Field(
        [], description="Each camera's calibration. By default, `camera_info` beside its image."
    )
    right_camera_info: Topics = Field([], description="The same for each right image.")
    odometry: str = Field(
        "",
        description="A topic of `Odometry` or stamped poses, `/tf`, or `/tf:odom.base_link`. "
        "It tells identical places apart, and gives one calibrated camera its scale.",
    )
    keyframes: str = Field("", description="A `Keyframe` topic, read in place of `image`.")
    sync_tolerance: float = Field(
        0.02, ge=0, le=1, description="Seconds by which depth or a right image may miss the stamp."
    )
    qos: Literal["auto", "reliable", "best_effort"] = Field(
        "auto", description="How to subscribe. `auto` matches the publisher."
    )
    max_rate: float = Field(
        0.0, ge=0, le=1000, description="The most frames a second from each camera; 0 is no limit."
    )
    lossless: bool = Field(False, description="Queue every frame. By default the newest wins.")
    initial_pose: bool = Field(
        False, description="Send the pose in the map to `initialpose` whenever it is found anew."
    )
    publish_grid: bool = Field(
        True, description="Publish the occupancy grid of `map`, unless `initial_pose` is set."
    )
    report: Path | None = Field(None, description="An HTML report to write when the node stops.")

    @model_validator(mode="after")
    def _check_consistency(self) -> "NodeSettings":
        if not self.image or not all(self.image) or len(set(self.image)) < len(self.image):
            raise ValueError("setting 'image' must name each camera's topic once")
        for name in ("depth", "right", "camera_info", "right_camera_info"):
            topics = getattr(self, name)
            if topics and self.keyframes:
                raise ValueError(f"setting {name!r} cannot go with 'keyframes', which carry theirs")
            if topics and len(topics) != len(self.image):
                raise ValueError(f"setting {name!r} needs one topic, or '', for each of 'image'")
        if self.max_rate and (self.lossless or self.keyframes):
            raise ValueError("setting 'max_rate' drops frames: not with 'lossless' or 'keyframes'")
        return self

    def get_detector_settings(self) -> Settings:
        """Return `threads` and the settings that were set, so that a preset fills in the rest."""
        names = (self.model_fields_set | {"threads"}) & Settings.model_fields.keys()
        return Settings(**{name: getattr(self, name) for name in names})
