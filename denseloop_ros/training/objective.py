"""The training loss, with the modules that compute it."""

import torch
from torch import Tensor, nn

from denseloop_ros.features.wvlad import POOL
from denseloop_ros.training import losses, vlad
from denseloop_ros.training.architectures import CENTROID_COUNT
from denseloop_ros.training.config import TrainingConfig
from denseloop_ros.training.descriptor_network import (
    DESCRIPTOR_BITS,
    DescriptorNetwork,
    Weights,
    root_normalize,
)
from denseloop_ros.training.view_pairs import Correspondences, ViewPairs

_DESCRIPTOR_TEMPERATURE, _VLAD_TEMPERATURE = 1 / 14, 1 / 20
_VLAD_WEIGHT = 0.3
_DESCRIPTOR_DISTILLATION_RATIO = 0.5  # Relative to the distillation of the features.
_DISTILLATION_INPUT_GAIN = 8  # Unit vectors have small elements, so a linear head learns slowly.


class Objective(nn.Module):
    """`teacher_channels` is 0 if there is no teacher."""

    def __init__(self, config: TrainingConfig, weights: Weights, teacher_channels: int) -> None:
        super().__init__()
        # As tensors, so that other values reuse the compiled graph.
        self.distillation_weight, self.drift_weight = (
            nn.Buffer(torch.tensor(float(weight)), persistent=False)
            for weight in (config.distillation_weight, config.drift_weight)
        )
        self.network = DescriptorNetwork(weights)
        self.initial_network = None
        if config.drift_weight:
            self.initial_network = DescriptorNetwork(weights).requires_grad_(False).eval()
        channels = self.network.head.in_features
        centroids = weights.get("centres", torch.zeros(CENTROID_COUNT, channels // POOL))
        self.centroids: Tensor = nn.Buffer(centroids.float().clone())
        # They predict the teacher's features from the cell features and from the cell descriptors.
        self.distillation_heads = nn.ModuleList(
            nn.Linear(size, teacher_channels)
            for size in (channels, DESCRIPTOR_BITS)
            if teacher_channels
        )

    def forward(self, pairs: ViewPairs) -> tuple[Tensor, Tensor, Tensor]:
        """Return the total loss, its contrastive part, and the cells for the k-means update."""
        feature_maps = self.network(pairs.views)
        cells = losses.binarize_softly(self.network.compute_cell_logits(feature_maps))
        keypoints = losses.binarize_softly(
            self.network.compute_keypoint_logits(feature_maps, pairs.keypoint_positions)
        )
        weighted_cells = vlad.compute_weighted_cells(feature_maps[2])
        vectors = vlad.compute_vlad(weighted_cells, self.centroids)[:, None]
        is_negative = pairs.is_negative_scene
        is_own_view = torch.ones_like(is_negative[:, :1, None])
        whole_views = Correspondences(is_own_view, ~is_own_view)
        cell_loss, keypoint_loss, vlad_loss = (
            losses.compute_contrastive_loss(descriptors, correspondences, is_negative, temperature)
            for descriptors, correspondences, temperature in (
                (cells, pairs.cells, _DESCRIPTOR_TEMPERATURE),
                (keypoints, pairs.keypoints, _DESCRIPTOR_TEMPERATURE),
                (vectors, whole_views, _VLAD_TEMPERATURE),
            )
        )
        contrastive_loss = cell_loss + keypoint_loss + _VLAD_WEIGHT * vlad_loss

        total_loss = contrastive_loss
        if pairs.teacher_targets is not None:
            inputs = root_normalize(feature_maps[2]), cells
            feature_loss, descriptor_loss = (
                losses.compute_distillation_loss(
                    head(_DISTILLATION_INPUT_GAIN * each),
                    pairs.teacher_targets,
                    pairs.is_cell_visible,
                )
                for head, each in zip(self.distillation_heads, inputs, strict=True)
            )
            distillation_loss = feature_loss + _DESCRIPTOR_DISTILLATION_RATIO * descriptor_loss
            total_loss = total_loss + self.distillation_weight * distillation_loss
        if self.initial_network is not None and self.network.training:
            initial_maps = self.initial_network(pairs.views.chunk(2)[0])
            drift_loss = losses.compute_drift_loss(feature_maps, initial_maps)
            total_loss = total_loss + self.drift_weight * drift_loss
        return total_loss, contrastive_loss.detach(), weighted_cells.detach()
