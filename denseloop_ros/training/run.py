"""One training run, from images to a weights file, with checkpoints to resume from."""

import hashlib
import logging
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.files import write_file_atomically
from denseloop_ros.training.config import TrainingConfig
from denseloop_ros.training.dataset import SceneDataset
from denseloop_ros.training.descriptor_network import Weights
from denseloop_ros.training.images import split_validation_images
from denseloop_ros.training.trainer import Trainer

logger = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_S = 60
_REMEDY = "delete it to start again, or give another --output"


class TrainingRun:
    """Resumes from the checkpoint next to `output_path`, if there is one."""

    def __init__(
        self,
        config: TrainingConfig,
        weights: Weights,
        images: np.ndarray,
        aligned_scenes: Sequence[np.ndarray],
        output_path: Path,
    ) -> None:
        self._config, self._output_path, self._elapsed_s = config, output_path, 0.0
        self.checkpoint_path = output_path.with_name(output_path.name + ".checkpoint")
        digest = hashlib.sha256(save(dict(weights)))
        for array in (images, *aligned_scenes):
            digest.update(array.data)
        self._fingerprint = f"{config} {digest.hexdigest()}"
        checkpoint = self._read_checkpoint() if self.checkpoint_path.exists() else None

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        training_images, validation_images, *scenes = (
            torch.from_numpy(array).to(self.device)
            for array in (*split_validation_images(images), *aligned_scenes)
        )
        teacher = None
        if config.teacher:
            from denseloop_ros.training.teacher import Teacher  # Only a teacher needs timm.

            teacher = Teacher(config.teacher, config.teacher_checkpoint, training_images)
        self._validation_dataset = SceneDataset(validation_images)
        self._trainer = Trainer(config, weights, SceneDataset(training_images, scenes, teacher))
        self.initial_validation_loss = self.compute_validation_loss()
        if checkpoint:
            self._trainer.load_state(checkpoint)
            self._elapsed_s = float(checkpoint["elapsed_s"])

    @property
    def step(self) -> int:
        return self._trainer.step

    @property
    def progress(self) -> float:
        """The completed fraction of the steps or of the duration, whichever is greater."""
        config = self._config
        return max(self.step / config.step_count, self._elapsed_s / config.max_duration_s)

    def compute_validation_loss(self) -> float:
        return self._trainer.compute_validation_loss(self._validation_dataset)

    def run_steps(self) -> Iterator[float]:
        """Train until `progress` reaches 1, and yield each step's contrastive loss."""
        first_step, checkpoint_elapsed_s, clock_s = self.step + 1, self._elapsed_s, time.monotonic()
        while self.progress < 1:
            loss = self._trainer.run_step(self.progress + 0.5 / self._config.step_count)
            if not math.isfinite(loss):
                raise DenseLoopError(
                    f"the loss is {loss} at step {self.step}: "
                    f"use a --rate below {self._config.learning_rate}"
                )
            previous_clock_s, clock_s = clock_s, time.monotonic()
            if self.step > first_step:  # Compilation must not consume the schedule's warm-up.
                self._elapsed_s += clock_s - previous_clock_s
            if self._elapsed_s - checkpoint_elapsed_s > _CHECKPOINT_INTERVAL_S:
                self.write_checkpoint()
                checkpoint_elapsed_s = self._elapsed_s
                logger.info("Step %d: loss %.3f. Wrote a checkpoint.", self.step, loss)
            yield loss

    def write_checkpoint(self) -> None:
        state = self._trainer.get_state() | {"elapsed_s": torch.tensor(self._elapsed_s)}
        write_file_atomically(self.checkpoint_path, [save(state, {"run": self._fingerprint})])

    def write_weights(self) -> None:
        """Write the output file, and delete the checkpoint."""
        write_file_atomically(self._output_path, [save(self._trainer.export_weights())])
        self.checkpoint_path.unlink(missing_ok=True)

    def _read_checkpoint(self) -> Weights:
        path = self.checkpoint_path
        try:
            with safe_open(path, "pt") as file:
                if (file.metadata() or {}).get("run") != self._fingerprint:
                    raise DenseLoopError(
                        f"checkpoint {path} was written for other images or options: {_REMEDY}"
                    )
            return load_file(path)
        except SafetensorError as error:
            raise DenseLoopError(f"checkpoint {path} is corrupt: {_REMEDY}") from error
