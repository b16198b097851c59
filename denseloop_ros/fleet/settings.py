"""The settings of sharing between robots. The detector's node takes them as parameters."""

from pydantic import BaseModel, Field


class FleetSettings(BaseModel):
    fleet: str = Field(
        "", description="A namespace that robots share, such as `/fleet`. Empty shares nothing."
    )
    share_thumbnails: bool = Field(
        False, description="Let peers fetch this robot's thumbnails along with its descriptions."
    )
    peer_keyframes: int = Field(
        100_000, ge=100, le=10_000_000, description="The most hashes kept of each peer: the newest."
    )
