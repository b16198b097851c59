"""The hyperparameters of a training run. This module does not import torch."""

import math
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path


class ArchitectureName(str, Enum):
    SLIM = "slim"
    MEDIUM = "medium"


class OptimizerName(str, Enum):
    ADAM = "adam"
    MUON = "muon"


@dataclass(frozen=True)
class TrainingConfig:
    """A checkpoint can be resumed only by a config with the same `repr`."""

    step_count: int
    batch_size: int  # Scenes per step. Each scene gives two views.
    learning_rate: float
    drift_weight: float = 0.0  # Of the loss that holds the features near the initial network's.
    optimizer: OptimizerName = OptimizerName.ADAM  # For the dense blocks' convolution kernels.
    max_duration_s: float = math.inf  # The schedule ends here, if `step_count` is not reached.
    teacher: str | None = None  # A timm vision transformer.
    teacher_checkpoint: Path | None = None
    distillation_weight: float = 0.0
    compile_step: bool = field(default=False, repr=False)
