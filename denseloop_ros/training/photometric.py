"""Photometric augmentation: lighting, season and sensor. Images are N×1×H×W, from 0 to 1."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from denseloop_ros.common.view import MID_GRAY, MIN_GRAY_RANGE
from denseloop_ros.training.batch_random import BatchRandom


def augment_appearance(random: BatchRandom, views: Tensor) -> Tensor:
    is_night = random.sample_bernoulli(0.35)
    severity = 1 + 2 * is_night
    views = _add_snow(random, _replace_foliage(random, views))
    views = _distort_tone_curve(random, torch.lerp(views, _simulate_night(random, views), is_night))
    views = _vary_illumination(random, views, severity) + is_night * _sample_glare(random)
    views = _apply_motion_blur(random, _apply_local_tone_mapping(random, views))
    noise = torch.randn_like(views) * random.sample_uniform(0, 0.015) * severity
    return (views + noise).clamp(0, 1)


def normalize_exposure(views: Tensor) -> Tensor:
    """Apply the detector's exposure normalization to a batch, on any device."""
    intensities = views[..., ::3, ::3].flatten(1).sort().values[..., None, None, None]
    outlier_count = intensities.shape[1] // 200
    black, white = intensities[:, outlier_count], intensities[:, -1 - outlier_count]
    views = ((views - black) / (white - black).clamp(min=MIN_GRAY_RANGE / 255)).clamp(1e-6, 1)
    mean = views.mean(dim=(1, 2, 3), keepdim=True).clamp(0.02, 0.98)
    return views ** (math.log(MID_GRAY) / mean.log()).clamp(0.5, 1)


def blur_images(images: Tensor, radius: int) -> Tensor:
    """Apply a box filter of `radius` pixels twice."""
    for rows, columns in 2 * [(radius, 0), (0, radius)]:
        window = 2 * rows + 1, 2 * columns + 1
        images = functional.avg_pool2d(images, window, 1, (rows, columns), count_include_pad=False)
    return images


def _replace_foliage(random: BatchRandom, views: Tensor) -> Tensor:
    """Replace high-frequency texture, such as leaves, with other high-frequency texture."""
    low_pass = blur_images(views, 1)
    is_textured = 1 - torch.exp(-blur_images((views - low_pass).abs(), 2) / 0.04)
    replacement = low_pass + (views - low_pass).flip(2, 3) + random.sample_symmetric(0.3)
    mask = random.sample_bernoulli(0.2) * is_textured * random.sample_blob_mask(3)
    return torch.lerp(views, replacement, mask)


def _add_snow(random: BatchRandom, views: Tensor) -> Tensor:
    below_horizon = random.y - random.sample_uniform(0, 0.6)
    is_ground = torch.sigmoid(8 * below_horizon + 2 * random.sample_noise_field(4))
    snow = random.sample_uniform(0.6, 0.9) + random.sample_uniform(0.05, 0.3) * views
    mask = random.sample_bernoulli(0.12) * is_ground * random.sample_blob_mask(6, -0.7)
    return torch.lerp(views, snow, mask).clamp(0, 1)


def _simulate_night(random: BatchRandom, views: Tensor) -> Tensor:
    """Darken the sky, and brighten some dark regions as if they were lit windows."""
    low_pass = blur_images(views, 2)
    is_uniform = torch.exp(-blur_images((views - low_pass).abs(), 2) / 0.015)
    is_bright = torch.sigmoid(15 * (low_pass - random.sample_uniform(0.55, 0.85)))
    is_sky = (1.5 * is_uniform * is_bright * torch.sigmoid(1.5 - 4 * random.y)).clamp(max=1)
    views = views * (1 - is_sky * random.sample_bernoulli(0.7) * random.sample_uniform(0.6, 0.95))
    is_dark = torch.sigmoid(25 * (random.sample_uniform(0.1, 0.35) - low_pass))
    is_window = is_dark * random.sample_blob_mask(6, 0.25) * random.sample_bernoulli(0.6)
    views = views + is_window * random.sample_uniform(0.3, 0.8)
    return views.clamp(1e-4, 1) ** random.sample_uniform(1, 1.8)


def _distort_tone_curve(random: BatchRandom, views: Tensor) -> Tensor:
    """Apply a non-monotonic curve, since another illuminant reorders the surfaces' brightness."""
    low_pass, is_enabled = blur_images(views, 2), random.sample_bernoulli(0.5)
    for _ in range(2):
        phase = low_pass * random.sample_uniform(3, 10) + random.sample_symmetric(math.pi)
        views = views + phase.sin() * is_enabled * random.sample_uniform(0, 0.2)
    return views.clamp(1e-4, 1) ** random.sample_symmetric(0.6).exp()


def _vary_illumination(random: BatchRandom, views: Tensor, severity: Tensor) -> Tensor:
    log_gain = random.sample_noise_field(3) * random.sample_uniform(0, 0.35)
    log_gain = log_gain + random.sample_noise_field(8) * random.sample_uniform(0, 0.15)
    shadow_field = random.sample_noise_field(4) + random.sample_noise_field(18) / 2
    is_shadow = torch.sigmoid(shadow_field * random.sample_uniform(4, 25))
    attenuation = is_shadow * random.sample_bernoulli(0.4) * random.sample_uniform(0.2, 0.7)
    return views * (log_gain * severity).exp() * (1 - attenuation)


def _sample_glare(random: BatchRandom) -> Tensor:
    def sample_lamp() -> Tensor:
        dx, dy = random.x - random.sample_symmetric(1), random.y - random.sample_uniform(-1, 0.4)
        falloff = 1 + (dx**2 + (0.75 * dy) ** 2) / random.sample_uniform(0.01, 0.08) ** 2
        return random.sample_bernoulli(0.6) * random.sample_uniform(0.5, 2) / falloff

    return sample_lamp() + sample_lamp() + sample_lamp()


def _apply_local_tone_mapping(random: BatchRandom, views: Tensor) -> Tensor:
    equalized = views / (blur_images(views, 7) + random.sample_uniform(0.03, 0.3)) / 2
    return torch.lerp(views, equalized, random.sample_bernoulli(0.2)).clamp(0, 1)


def _apply_motion_blur(random: BatchRandom, views: Tensor) -> Tensor:
    """Convolve each view with its own anisotropic 7×7 Gaussian kernel."""
    offsets = torch.arange(-3.0, 4, device=views.device)
    x, y, angle = offsets, offsets[:, None], random.sample_uniform(0, math.pi)
    major_sigma = 0.3 + random.sample_bernoulli(0.4) * random.sample_uniform(0, 2.2)
    minor_sigma = 0.3 + random.sample_bernoulli(0.4) * random.sample_uniform(0, 0.7)
    major = (x * angle.cos() + y * angle.sin()) / major_sigma
    minor = (y * angle.cos() - x * angle.sin()) / minor_sigma
    kernels = (-(major**2 + minor**2) / 2).flatten(1).softmax(dim=1).view_as(major)
    padded = functional.pad(views, [3] * 4, mode="replicate").transpose(0, 1)
    return functional.conv2d(padded, kernels, groups=len(views)).transpose(0, 1)
