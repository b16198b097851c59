"""Random scalars and noise fields, drawn independently for each image of a batch."""

import torch
from torch import Tensor
from torch.nn import functional


class BatchRandom:
    """Every sample broadcasts against N×1×H×W images. `size` is (width, height)."""

    def __init__(self, image_count: int, size: tuple[int, int], device: torch.device) -> None:
        self._image_count, self._device = image_count, device
        # Pixel centers from −1 to 1, in the convention of `grid_sample`.
        self.x = self._compute_centers(size[0]).view(1, 1, 1, -1)
        self.y = self._compute_centers(size[1]).view(1, 1, -1, 1)

    def sample_uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self._image_count, 1, 1, 1, device=self._device)

    def sample_symmetric(self, limit: float) -> Tensor:
        return self.sample_uniform(-limit, limit)

    def sample_normal(self) -> Tensor:
        return torch.randn(self._image_count, 1, 1, 1, device=self._device)

    def sample_bernoulli(self, probability: float) -> Tensor:
        return (self.sample_uniform(0, 1) < probability).float()

    def sample_noise_field(self, row_count: int) -> Tensor:
        """Return smooth noise of unit variance, interpolated from a grid of `row_count` rows."""
        column_count = row_count * 4 // 3
        grid = torch.randn(self._image_count, 1, row_count, column_count, device=self._device)
        # Two matrix products are many times faster than `interpolate` on a GPU.
        row_basis = self._compute_basis(self.y, row_count)
        return row_basis @ grid @ self._compute_basis(self.x, column_count).T

    def sample_blob_mask(self, row_count: int, threshold: float = 0.0) -> Tensor:
        """Return a soft mask from 0 to 1. At a `threshold` of 0 it covers half of the image."""
        return torch.sigmoid(4 * (self.sample_noise_field(row_count) - threshold))

    def _compute_centers(self, count: int) -> Tensor:
        return (2 * torch.arange(count, device=self._device) + 1) / count - 1

    def _compute_basis(self, coordinates: Tensor, node_count: int) -> Tensor:
        """Return the Gaussian weight of each grid node at each of the `coordinates`."""
        offsets = (coordinates.reshape(-1, 1) - self._compute_centers(node_count)) * node_count / 2
        return functional.normalize(torch.exp(-2 * offsets.square()), dim=1)
