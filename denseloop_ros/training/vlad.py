"""Differentiable weighted VLAD, equal to the detector's ONNX version, and its k-means."""

import torch
from torch import Tensor
from torch.nn import functional

from denseloop_ros.features.wvlad import POOL
from denseloop_ros.training.descriptor_network import flatten_grid


def compute_weighted_cells(feature_map: Tensor) -> Tensor:
    """Apply the paper's channel pooling, cell weights and channel weights: N×cells×D."""
    cells = flatten_grid(feature_map).unflatten(2, (-1, POOL)).amax(dim=3)
    response = functional.normalize(cells.sum(dim=2, keepdim=True), dim=1)
    active_fraction = (cells > 0).float().mean(dim=1, keepdim=True) + 1e-9
    channel_weights = (active_fraction.sum(dim=2, keepdim=True) / active_fraction).log()
    return cells * (response + 1e-9).sqrt() * channel_weights


def compute_vlad(weighted_cells: Tensor, centroids: Tensor) -> Tensor:
    """Return one unit vector for each image, with a smoothed power normalization."""
    assignments = _assign_cells(weighted_cells.detach(), centroids).mT
    residuals = assignments @ weighted_cells - assignments.sum(dim=2, keepdim=True) * centroids
    return functional.normalize((residuals / (residuals.abs() + 0.01).sqrt()).flatten(1), dim=1)


def update_centroids(weighted_cells: Tensor, centroids: Tensor, rate: float = 1.0) -> Tensor:
    """Move `centroids` by `rate` of a k-means step. An empty one is reseeded at a random cell."""
    cells = weighted_cells.flatten(0, 1)
    assignments = _assign_cells(cells, centroids)
    counts = assignments.sum(dim=0)[:, None]
    moved = centroids.lerp(assignments.T @ cells / counts.clamp(min=1), rate)
    seeds = cells[torch.randint(len(cells), (len(centroids),), device=cells.device)]
    return torch.where(counts > 0, moved, seeds)


def _assign_cells(cells: Tensor, centroids: Tensor) -> Tensor:
    """Return the one-hot index of each cell's nearest centroid."""
    scores = cells @ centroids.T - centroids.square().sum(dim=1) / 2
    indices = torch.arange(len(centroids), device=cells.device)
    return (scores.argmax(dim=-1, keepdim=True) == indices).float()
