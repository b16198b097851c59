"""The training scenes on the device, and the sampling of batches with hard negatives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from denseloop_ros.training.teacher import Teacher

_GROUP_SIZE = 4
_MIRROR_PROBABILITY = 0.5
_ALIGNED_PROBABILITY = 0.25  # For each scene that is sampled independently.
_DUPLICATE_COUNT = 12  # A scene's nearest neighbors may be other images of the same location.
_HARD_NEGATIVE_COUNT = 48


class SceneBatch(NamedTuple):
    """N scenes. An array of 2N rows holds every scene's first image, then every second image."""

    images: Tensor  # 2N×1×H×W uint8. A scene's two images are pixel-aligned.
    is_negative: Tensor  # N×N: the two scenes differ, or one is mirrored.
    teacher_features: Tensor | None  # 2N×C×h×w


class SceneDataset:
    """A scene is one of the `images`, or one of the `aligned_scenes`, which have several images."""

    def __init__(
        self,
        images: Tensor,
        aligned_scenes: Sequence[Tensor] = (),
        teacher: "Teacher | None" = None,
    ) -> None:
        self.device = images.device
        self._images = torch.cat([images, *aligned_scenes])
        sizes = [1] * len(images) + [len(scene) for scene in aligned_scenes]
        self._scene_sizes = torch.tensor(sizes, device=self.device)
        self._scene_starts = self._scene_sizes.cumsum(0) - self._scene_sizes
        self._single_count, self._aligned_count = len(images), len(aligned_scenes)
        self._teacher_features: Tensor | None = None  # Scenes×2×C×h×w: original and mirrored.
        if teacher:
            self._teacher_features = _compute_scene_features(teacher, images, aligned_scenes)
            self._find_neighbors(self._teacher_features)

    @property
    def teacher_channels(self) -> int:
        return 0 if self._teacher_features is None else self._teacher_features.shape[2]

    def sample_batch(self, scene_count: int) -> SceneBatch:
        """Sample groups of an anchor scene, sometimes its mirror image, and two similar scenes."""
        rows = torch.arange(scene_count, device=self.device)
        group_index = rows % _GROUP_SIZE
        anchor_rows = rows - group_index
        scenes = self._sample_scenes(scene_count)
        is_mirrored = self._sample_mask(scene_count, 0.5)
        mirrors_anchor = (group_index == 1) & self._sample_mask(scene_count, _MIRROR_PROBABILITY)
        scenes = torch.where(mirrors_anchor, scenes[anchor_rows], scenes)
        is_mirrored = torch.where(mirrors_anchor, ~is_mirrored[anchor_rows], is_mirrored)

        features = None
        if self._teacher_features is None:
            is_same_scene = scenes[:, None] == scenes
        else:
            ranks = self._sample_indices(scene_count, self._hard_negatives.shape[1])
            similar_scenes = self._hard_negatives[scenes[anchor_rows], ranks]
            scenes = torch.where(group_index > 1, similar_scenes, scenes)
            is_duplicate = (self._duplicates[scenes, :, None] == scenes).any(dim=1)
            is_same_scene = is_duplicate | is_duplicate.T | (scenes[:, None] == scenes)
            features = self._teacher_features[scenes, is_mirrored.long()].repeat(2, 1, 1, 1)

        offsets = self._sample_indices(2 * scene_count, 2**30) % self._scene_sizes[scenes].repeat(2)
        images = self._images[self._scene_starts[scenes].repeat(2) + offsets]
        images = torch.where(is_mirrored.repeat(2).view(-1, 1, 1, 1), images.flip(3), images)
        return SceneBatch(images, ~is_same_scene | (is_mirrored[:, None] != is_mirrored), features)

    def _sample_scenes(self, count: int) -> Tensor:
        singles = self._sample_indices(count, self._single_count)
        if not self._aligned_count:
            return singles
        aligned = self._single_count + self._sample_indices(count, self._aligned_count)
        return torch.where(self._sample_mask(count, _ALIGNED_PROBABILITY), aligned, singles)

    def _sample_indices(self, count: int, limit: int) -> Tensor:
        return torch.randint(limit, (count,), device=self.device)

    def _sample_mask(self, count: int, probability: float) -> Tensor:
        return torch.rand(count, device=self.device) < probability

    def _find_neighbors(self, teacher_features: Tensor) -> None:
        """Rank the scenes by the cosine of their mean features. Each is its own first duplicate."""
        embeddings = functional.normalize(teacher_features.mean(dim=(1, 3, 4)).float(), dim=1)
        duplicate_count = 1 + min(_DUPLICATE_COUNT, len(embeddings) // 10)
        neighbor_count = min(duplicate_count + _HARD_NEGATIVE_COUNT, len(embeddings))
        neighbors = torch.cat(
            [(each @ embeddings.T).topk(neighbor_count).indices for each in embeddings.split(1024)]
        )
        self._duplicates, self._hard_negatives = neighbors.tensor_split([duplicate_count], dim=1)


def _compute_scene_features(
    teacher: "Teacher", images: Tensor, aligned_scenes: Sequence[Tensor]
) -> Tensor:
    """An aligned scene's features are the mean over its images, so they are invariant to light."""

    def compute_both_orientations(batch: Tensor) -> Tensor:
        return torch.stack([teacher.compute_features(each) for each in (batch, batch.flip(3))], 1)

    means = [compute_both_orientations(scene).mean(dim=0, keepdim=True) for scene in aligned_scenes]
    return torch.cat([compute_both_orientations(images), *means])
