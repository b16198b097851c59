"""The detector's settings. ROS parameters, YAML keys and options all follow from this model."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.settings_parser import format_validation_error

PresetName = Literal["default", "imagenet", "paper"]
DeviceName = Literal["auto", "cpu", "cuda", "tensorrt"]


class OdometrySettings(BaseModel):
    """What the pose graph needs to know of the robot."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    camera_pose: list[FiniteFloat] = Field(
        default=[],
        description="The first camera's optical frame in the base frame: x y z roll pitch yaw, or "
        "x y z qx qy qz qw. By default it is read from TF, or estimated from the camera's motion.",
    )
    translation_noise: float = Field(
        default=0.02, ge=1e-4, le=10, description="The odometry's random error in 1 m, in meters."
    )
    rotation_noise: float = Field(
        default=0.01, ge=1e-5, le=1, description="The same for its heading, in radians."
    )

    @field_validator("camera_pose", mode="before")
    @classmethod
    def _split_numbers(cls, value: Any) -> Any:
        return re.findall(r"[^\s,\[\]]+", value) if isinstance(value, str) else value

    @field_validator("camera_pose")
    @classmethod
    def _check_pose(cls, numbers: list[float]) -> list[float]:
        if len(numbers) not in (0, 6, 7):
            raise ValueError("it must be x y z roll pitch yaw, or x y z qx qy qz qw")
        if len(numbers) == 7 and abs(math.hypot(*numbers[3:]) - 1) > 0.02:
            raise ValueError("its quaternion must have a length of 1")
        if len(numbers) == 6 and max(map(abs, numbers[3:])) > 6.3:
            raise ValueError("its angles must be in radians")
        return numbers


class Settings(OdometrySettings):
    preset: PresetName = Field(
        default="default",
        description="`default` is the trained network, or whichever made the map, codebook or "
        "model. `imagenet` is the untrained one, and `paper` the method as published.",
    )
    threshold: float = Field(
        default=0.5,
        gt=0,
        le=1,
        description="The least score of a loop. Lower finds more, less safely.",
    )
    cooldown: int = Field(
        default=0, ge=0, le=100_000, description="Keyframes of silence after a loop."
    )
    device: DeviceName = Field(
        default="auto", description="Where the network runs. Only `auto` falls back to the CPU."
    )
    threads: int = Field(
        default=0, ge=0, le=256, description="The most CPU threads to use; 0 is all."
    )
    model: Path | None = Field(
        default=None,
        description="A network from `denseloop train`, local DenseNet-121 weights (.safetensors), "
        "or a backbone from `denseloop export` (.onnx). By default, the preset's own.",
    )
    codebook: Path | None = Field(
        default=None, description="A file from `denseloop codebook`. By default, the preset's own."
    )
    map: Path | None = Field(
        default=None, description="A map to localise against. It is never written."
    )
    save_map: Path | None = Field(default=None, description="A map to create or extend.")
    max_keyframes: int = Field(
        default=100_000,
        ge=100,
        le=10_000_000,
        description="The most keyframes kept with no map file.",
    )
    robot: str = Field(
        default="", max_length=64, description="This robot's name in loops and maps."
    )

    @model_validator(mode="wrap")
    @classmethod
    def _translate_validation_error(
        cls, values: Any, validate: ValidatorFunctionWrapHandler
    ) -> Any:
        """An invalid value raises `DenseLoopError`, both on construction and on assignment."""
        try:
            return validate(values)
        except ValidationError as error:
            raise DenseLoopError(format_validation_error(error)) from None


class SettingsKeywords(TypedDict, total=False):
    """The fields of `Settings` as keywords of `LoopDetector`. A path may also be a string."""

    preset: PresetName
    threshold: float
    cooldown: int
    device: DeviceName
    threads: int
    model: Path | str | None
    codebook: Path | str | None
    map: Path | str | None
    save_map: Path | str | None
    max_keyframes: int
    robot: str
    camera_pose: Sequence[float] | str
    translation_noise: float
    rotation_noise: float
