"""The rules for scoring loops, and the interface that they require of ground truth."""

import json
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from denseloop_ros import settings_parser
from denseloop_ros.errors import DenseLoopError


class ScoringRules(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    tolerance: int = Field(0, ge=0, le=200)  # Maximum error of a match id, in frames.
    min_gap: int = Field(50, ge=0)  # A match fewer frames before its query is not scored.
    two_runs: bool = False  # Query ids and match ids belong to different runs.


class GroundTruth(Protocol):
    rules: ScoringRules
    loop_frames: np.ndarray  # The ids of the frames that revisit a place, ascending.

    def check_pairs(self, queries: np.ndarray, matches: np.ndarray) -> np.ndarray:
        """For each pair, whether the query revisits a frame within tolerance of the match."""
        ...

    def check_coverage(self, frames: np.ndarray) -> np.ndarray:
        """For each id in `frames`, whether the ground truth covers it."""
        ...


def read_rules(directory: Path, **overrides: Any) -> ScoringRules:
    """Return the rules in `overrides`, else in `directory`/stream.json, else the defaults."""
    path, values = directory / "stream.json", {}
    if path.is_file():
        try:
            stored = json.loads(path.read_bytes())
            values = {key: stored[key] for key in ScoringRules.model_fields if key in stored}
        except (ValueError, TypeError) as error:
            raise DenseLoopError(f"{path} is not a JSON object: {error}") from None
    values.update({key: value for key, value in overrides.items() if value is not None})
    return settings_parser.validate_settings(ScoringRules, values)
