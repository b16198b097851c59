"""Geometric augmentation: the warp from a view's pixels to the source image."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from denseloop_ros.training.batch_random import BatchRandom
from denseloop_ros.training.photometric import blur_images

ASPECT_RATIO = 0.75  # Height over width. Rotations and distances use square pixels.
_SEGMENT_CHANNELS = 8


def sample_warp(random: BatchRandom, teacher_features: Tensor | None) -> Tensor:
    """Return the source x and y, from −1 to 1, of each pixel of each view: N×2×H×W.

    `teacher_features` (N×C×h×w) segment the source images, so that objects get parallax.
    """
    x, y = _apply_corridor_parallax(random, random.x, random.y * ASPECT_RATIO)
    x, y = _apply_roll(random, *_apply_perspective(random, x, y))
    scale = random.sample_uniform(math.log(0.52), math.log(1.05)).exp()
    x = scale * x + random.sample_symmetric(1) * (1.15 - scale)
    y = scale * y / ASPECT_RATIO + random.sample_symmetric(0.7) * (1.1 - scale)
    elastic = torch.cat([random.sample_noise_field(3), random.sample_noise_field(3)], dim=1)
    warp = torch.cat([x, y], dim=1) + random.sample_uniform(0, 0.04) * elastic
    if teacher_features is None:
        return warp
    return _apply_object_parallax(random, warp, teacher_features)


def sample_at_positions(maps: Tensor, positions: Tensor, padding_mode: str = "border") -> Tensor:
    """Interpolate N×C×h×w `maps` at N×2×H×W `positions` (x and y from −1 to 1): N×C×H×W."""
    grid = positions.permute(0, 2, 3, 1)
    return functional.grid_sample(maps, grid, padding_mode=padding_mode, align_corners=False)


def _apply_corridor_parallax(random: BatchRandom, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Translate the camera in a street or corridor, whose walls and floor are nearest."""
    dx, dy = x - random.sample_symmetric(0.4), y - random.sample_symmetric(0.2)
    walls = dx.abs() * random.sample_uniform(0.4, 1)
    floor = dy.abs() * random.sample_uniform(0.6, 1.3)
    inverse_depth = torch.maximum(walls, floor).clamp(0.1, 1) * random.sample_bernoulli(0.5)
    forward = random.sample_symmetric(0.2) * inverse_depth
    return x + random.sample_symmetric(0.45) * inverse_depth + forward * dx, y + forward * dy


def _apply_object_parallax(random: BatchRandom, warp: Tensor, teacher_features: Tensor) -> Tensor:
    """Shift the segments on the two sides of a random hyperplane in feature space apart."""
    components = teacher_features[:, :_SEGMENT_CHANNELS]
    projection = (components * torch.randn_like(components[..., :1, :1])).sum(dim=1, keepdim=True)
    projection = blur_images(projection, 1)
    centered = projection - projection.mean(dim=(2, 3), keepdim=True)
    disparity = torch.tanh(1.5 * centered / (centered.std(dim=(2, 3), keepdim=True) + 1e-6))
    shift = torch.cat([random.sample_symmetric(0.045), random.sample_symmetric(0.01)], dim=1)
    return warp + random.sample_bernoulli(0.7) * shift * sample_at_positions(disparity, warp)


def _apply_perspective(random: BatchRandom, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Apply anisotropic scale, shear, a homography and radial distortion."""
    stretch = random.sample_symmetric(0.15).exp()
    x, y = x * stretch, y / stretch
    depth = 1 + random.sample_symmetric(0.22) * x + random.sample_symmetric(0.15) * y
    distortion = random.sample_uniform(-0.12, 0.1) * random.sample_bernoulli(0.3)
    divisor = depth * (1 + distortion * (x**2 + y**2).clamp(max=2))
    shear = random.sample_symmetric(0.25) * random.sample_bernoulli(0.3)
    return (x + shear * y) / divisor, y / divisor


def _apply_roll(random: BatchRandom, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The roll's standard deviation is 4° for a mounted camera, and 25° for a hand-held one."""
    angle = random.sample_normal() * (4 + 21 * random.sample_bernoulli(0.4)) * math.pi / 180
    return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
