"""Two augmented views of each scene, and the correspondences between their cells and keypoints."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from denseloop_ros.training.batch_random import BatchRandom
from denseloop_ros.training.dataset import SceneBatch
from denseloop_ros.training.descriptor_network import flatten_grid
from denseloop_ros.training.geometric import ASPECT_RATIO, sample_at_positions, sample_warp
from denseloop_ros.training.photometric import augment_appearance, normalize_exposure

VIEW_SIZE = (192, 144)
_CELL_SIZE_PX = 16
_KEYPOINT_COUNT = 96
# A pair whose distance is between the two limits is neither a positive nor a negative.
_MAX_POSITIVE_CELL_DISTANCE, _MIN_NEGATIVE_CELL_DISTANCE = 0.75, 1.6  # In cells.
_MAX_POSITIVE_POINT_DISTANCE, _MIN_NEGATIVE_POINT_DISTANCE = 0.025, 0.045  # The image width is 2.


class Correspondences(NamedTuple):
    """N×K×K masks from each of K items of a first view to each of the second view."""

    is_positive: Tensor
    is_negative: Tensor


class ViewPairs(NamedTuple):
    """N scenes. An array of 2N rows holds every first view, then every second view."""

    views: Tensor  # 2N×1×H×W, from 0 to 1.
    is_negative_scene: Tensor  # N×N
    cells: Correspondences
    is_cell_visible: Tensor  # 2N×cells: it shows the scene, not an occluder or padding.
    keypoints: Correspondences
    keypoint_positions: Tensor  # 2N×keypoints×2, from −1 to 1.
    teacher_targets: Tensor | None  # 2N×cells×C


def create_view_pairs(batch: SceneBatch) -> ViewPairs:
    random = BatchRandom(len(batch.images), VIEW_SIZE, batch.images.device)
    teacher_features = None if batch.teacher_features is None else batch.teacher_features.float()
    warp = sample_warp(random, teacher_features)
    views, visibility = _render_views(random, batch.images / 255, warp)
    cell_centers = functional.avg_pool2d(warp, _CELL_SIZE_PX)
    is_cell_visible = functional.avg_pool2d(visibility, _CELL_SIZE_PX).flatten(1) > 0.6
    teacher_targets = None
    if teacher_features is not None:
        teacher_targets = flatten_grid(sample_at_positions(teacher_features, cell_centers))
    keypoints, keypoint_positions = _match_keypoints(random, views, warp, visibility)
    return ViewPairs(
        views,
        batch.is_negative,
        _match_cells(cell_centers, is_cell_visible),
        is_cell_visible,
        keypoints,
        keypoint_positions,
        teacher_targets,
    )


def _render_views(random: BatchRandom, images: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """Return the views, and masks that are 1 where a view shows its own scene."""
    views = sample_at_positions(images, warp, "zeros")
    is_inside = (warp.abs().amax(dim=1, keepdim=True) < 1).float()
    # Padding and occluders show other scenes upside down, so that they match no other view.
    padding = views.roll(5, 0).flip(2, 3) * random.sample_bernoulli(0.7)
    views = torch.lerp(padding, views, is_inside)
    is_occluded = torch.maximum(_sample_occluder(random), _sample_occluder(random))
    views = torch.lerp(views, views.roll(7, 0).flip(2), is_occluded)
    views = torch.lerp(views, augment_appearance(random, views), random.sample_bernoulli(0.75))
    return normalize_exposure(views), is_inside * (1 - is_occluded)


def _sample_occluder(random: BatchRandom) -> Tensor:
    dx = (random.x - random.sample_symmetric(1)) / random.sample_uniform(0.08, 0.4)
    dy = (random.y - random.sample_uniform(-0.3, 1)) / random.sample_uniform(0.15, 0.5)
    return random.sample_bernoulli(0.3) * (dx**4 + dy**4 < 1)


def _match_cells(cell_centers: Tensor, is_visible: Tensor) -> Correspondences:
    """`cell_centers` are source coordinates. Distances are in cells of the wider view."""
    centers = torch.stack([cell_centers[:, 0], cell_centers[:, 1] * ASPECT_RATIO], dim=1)
    cell_widths = centers.diff(dim=3).norm(dim=1).mean(dim=(1, 2))
    distances = _compute_distances(*flatten_grid(centers).chunk(2))
    distances = distances / torch.maximum(*cell_widths.chunk(2))[:, None, None]
    first_visible, second_visible = is_visible.chunk(2)
    both_visible = first_visible[:, :, None] & second_visible[:, None]
    return Correspondences(
        both_visible & (distances < _MAX_POSITIVE_CELL_DISTANCE),
        distances > _MIN_NEGATIVE_CELL_DISTANCE,
    )


def _match_keypoints(
    random: BatchRandom, views: Tensor, warp: Tensor, visibility: Tensor
) -> tuple[Correspondences, Tensor]:
    """Sample corners in each first view, and locate them in the second, at half resolution."""

    def downsample_to_rows(maps: Tensor) -> Tensor:
        return flatten_grid(functional.avg_pool2d(maps, 2))

    first_sources, second_sources = downsample_to_rows(warp).chunk(2)
    first_visible, second_visible = (downsample_to_rows(visibility)[..., 0] > 0.9).chunk(2)
    weights = (_compute_corner_scores(views.chunk(2)[0]) + 2e-4) * first_visible + 1e-12
    # Weighted sampling without replacement. `multinomial` synchronizes with the host.
    first_indices = (torch.rand_like(weights).log() / weights).topk(_KEYPOINT_COUNT).indices
    sources = first_sources.gather(1, first_indices[..., None].expand(-1, -1, 2))
    errors, second_indices = _compute_distances(sources, second_sources).min(dim=2)
    is_matched = first_visible.gather(1, first_indices) & second_visible.gather(1, second_indices)
    is_matched = is_matched & (errors < _MAX_POSITIVE_POINT_DISTANCE)
    correspondences = Correspondences(
        torch.diag_embed(is_matched),
        _compute_distances(sources, sources) > _MIN_NEGATIVE_POINT_DISTANCE,
    )
    pixels = downsample_to_rows(torch.cat(torch.broadcast_tensors(random.x, random.y), dim=1))[0]
    return correspondences, pixels[torch.cat([first_indices, second_indices])]


def _compute_corner_scores(views: Tensor) -> Tensor:
    """Return the root of the Shi-Tomasi response at its local maxima, else 0: N×(H/2·W/2)."""
    padded = functional.pad(views, [1] * 4, mode="replicate")
    dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    dy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    moments = functional.avg_pool2d(torch.cat([dx * dx, dy * dy, dx * dy], dim=1), 4, 2, 1)
    xx, yy, xy = moments.chunk(3, dim=1)
    response = ((xx + yy) / 2 - ((xx - yy).square() / 4 + xy.square()).sqrt()).clamp(min=0)
    is_maximum = response >= 0.999 * functional.max_pool2d(response, 3, 1, 1)
    return (response.sqrt() * is_maximum).flatten(1)


def _compute_distances(first: Tensor, second: Tensor) -> Tensor:
    """N×A×2 and N×B×2 points give N×A×B. `cdist` loses precision in its matrix product."""
    dx = first[:, :, None, 0] - second[:, None, :, 0]
    dy = first[:, :, None, 1] - second[:, None, :, 1]
    return (dx * dx + dy * dy).sqrt()
