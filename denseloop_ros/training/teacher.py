"""A frozen vision transformer, such as DINOv2, whose patch features are a distillation target."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.training.descriptor_network import enable_mixed_precision
from denseloop_ros.training.images import IMAGE_SIZE
from denseloop_ros.training.networks import load_network
from denseloop_ros.training.photometric import normalize_exposure

_MAX_CHANNELS = 256
_PCA_IMAGE_COUNT = 2048
_WHITENING_EXPONENT = 0.3  # Full whitening, 0.5, would amplify the noisiest components.
_BATCH_SIZE = 128


class Teacher:
    """Maps images to features of unit length, reduced by a PCA that is fitted on `images`."""

    @torch.no_grad()
    def __init__(self, name: str, checkpoint: Path | None, images: Tensor) -> None:
        network, device = load_network(name, checkpoint), images.device
        self._model = cast(Any, network.module)
        if not all(hasattr(self._model, part) for part in ("patch_embed", "blocks", "pos_embed")):
            raise DenseLoopError(f"--teacher is {name}, expected a timm vision transformer")
        patch_size = self._model.patch_embed.patch_size[0]
        self._input_size = tuple(patch_size * round(side / patch_size) for side in IMAGE_SIZE[::-1])
        self._model.set_input_size(img_size=self._input_size)
        self._model.to(device)
        self._pixel_mean, self._pixel_std = (
            torch.tensor(values, device=device).view(3, 1, 1)
            for values in (network.mean, network.std)
        )

        pca_images = images[:: -(-len(images) // _PCA_IMAGE_COUNT)]
        tokens = torch.cat([self._compute_tokens(each) for each in pca_images.split(_BATCH_SIZE)])
        if not tokens.isfinite().all():
            raise DenseLoopError(f"--teacher-checkpoint {checkpoint} does not fit --teacher {name}")
        # A mean for each position removes the position embedding, which a crop cannot predict.
        self._token_mean = tokens.mean(dim=0)
        variances, axes = torch.linalg.eigh((tokens - self._token_mean).flatten(0, 2).T.cov())
        scaled_axes = axes / variances.clamp(min=1e-9) ** _WHITENING_EXPONENT
        self._projection = scaled_axes.flip(1)[:, :_MAX_CHANNELS]

    @torch.no_grad()
    def compute_features(self, images: Tensor) -> Tensor:
        """Map N×1×H×W uint8 `images` to N×C×h×w float16, with the strongest components first."""

        def project_batch(batch: Tensor) -> Tensor:
            projected = (self._compute_tokens(batch) - self._token_mean) @ self._projection
            return functional.normalize(projected, dim=3).half().permute(0, 3, 1, 2)

        return torch.cat([project_batch(batch) for batch in images.split(_BATCH_SIZE)])

    def _compute_tokens(self, images: Tensor) -> Tensor:
        """Return N×h×w×2C tokens: the last block's are semantic, an earlier block's more local."""
        resized = functional.interpolate(
            normalize_exposure(images / 255), self._input_size, mode="bilinear"
        )
        depth = len(self._model.blocks)
        with enable_mixed_precision(images.device):
            maps = self._model.forward_intermediates(
                (resized - self._pixel_mean) / self._pixel_std,
                indices=[(3 * depth - 1) // 4, depth - 1],
                norm=True,
                intermediates_only=True,
            )
        normalized = [functional.normalize(each.float(), dim=1) for each in maps]
        return torch.cat(normalized, dim=1).permute(0, 2, 3, 1)
