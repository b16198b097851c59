"""The loss terms. A tensor of 2N rows holds every first view, then every second view."""

import torch
from torch import Tensor
from torch.nn import functional

from denseloop_ros.training.descriptor_network import enable_mixed_precision, root_normalize
from denseloop_ros.training.view_pairs import Correspondences


def compute_contrastive_loss(
    descriptors: Tensor,
    correspondences: Correspondences,
    is_negative_scene: Tensor,
    temperature: float,
) -> Tensor:
    """Return the symmetric InfoNCE loss of 2N×K×D unit `descriptors`.

    The negatives of an item are those in `correspondences`, and every item of a scene that is
    marked in the N×N `is_negative_scene`.
    """
    first, second = descriptors.chunk(2)
    first, (scene_count, item_count, _) = first / temperature, first.shape
    # Logits are at most 1 / temperature, so their exponentials need no rescaling.
    within_scene = (first @ second.mT).exp()
    positives = within_scene * correspondences.is_positive
    negatives = within_scene * correspondences.is_negative
    with enable_mixed_precision(descriptors.device):
        logits = first.flatten(0, 1) @ second.flatten(0, 1).T
    across_scenes = logits.view(scene_count, item_count, scene_count, item_count).float().exp()
    across_scenes = across_scenes * is_negative_scene[:, None, :, None]

    def compute_one_direction(item_axis: int, other_scene_sum: Tensor) -> Tensor:
        positive_sum = positives.sum(dim=item_axis) + 1e-9
        total = positive_sum + negatives.sum(dim=item_axis) + other_scene_sum
        has_positive = correspondences.is_positive.any(dim=item_axis)
        return _compute_masked_mean(total.log() - positive_sum.log(), has_positive)

    first_to_second = compute_one_direction(2, across_scenes.sum(dim=(2, 3)))
    return (first_to_second + compute_one_direction(1, across_scenes.sum(dim=(0, 1)))) / 2


def compute_distillation_loss(predictions: Tensor, targets: Tensor, is_visible: Tensor) -> Tensor:
    """Return the mean cosine distance of 2N×cells×C `predictions` from the teacher's `targets`."""
    cosines = functional.cosine_similarity(predictions, targets, dim=2)
    return _compute_masked_mean(1 - cosines, is_visible)


def compute_drift_loss(feature_maps: list[Tensor], initial_maps: list[Tensor]) -> Tensor:
    """Penalize change from `initial_maps`, which hold knowledge that few images cannot restore."""
    fine, middle, coarse = (
        (root_normalize(current[: len(initial)]) - root_normalize(initial)).square().sum(2).mean()
        for current, initial in zip(feature_maps, initial_maps, strict=True)
    )
    return coarse + (fine + middle) / 4


def binarize_softly(logits: Tensor) -> Tensor:
    """Return differentiable unit vectors whose products approximate those of the signs."""
    root_mean_square = logits.square().mean(dim=2, keepdim=True).sqrt()
    return functional.normalize(torch.tanh(1.2 * logits / root_mean_square), dim=2)


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
