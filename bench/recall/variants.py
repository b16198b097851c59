"""Variants of a whole stream. Each takes an image and its index, which seeds any randomness."""

import cv2
import numpy as np

from denseloop_ros.training.decision.image_variants import (
    REVISIT_VARIANTS,
    add_noise,
    draw_bumper,
    mirror_image,
    warp_image,
)

VIDEO_FRAMES_PER_IMAGE = 15


def mask_corners(image, index):
    """Simulate a circular image: the corners, a fifth of the view, are black."""
    height, width = image.shape[:2]
    y, x = np.ogrid[:height, :width]
    return image * (np.hypot(x - width / 2, y - height / 2) < 0.456 * width)[..., None]


def draw_overlay(image, index):
    """Draw a text banner with a running clock."""
    height, width = image.shape[:2]
    image = image.copy()
    image[: height // 5] = 20
    clock = f"2026-05-17 14:{index // 60 % 60:02}:{index % 60:02}"
    for row, text in enumerate(["CAM 01  FRONT  REC", clock], start=1):
        corner = (width // 40, row * height // 11)
        cv2.putText(image, text, corner, cv2.FONT_HERSHEY_SIMPLEX, width / 450, (255,) * 3, 2)
    return image


def convert_to_gray(image, index):
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def resize_to_small(image, index):
    return cv2.resize(image, (160, 120), interpolation=cv2.INTER_AREA)


def resize_to_large(image, index):
    return cv2.resize(image, (1280, 960), interpolation=cv2.INTER_CUBIC)


def generate_video_frames(image, index):
    """Yield `image` as half a second of video, with jitter of up to 1% of the width."""
    rng = np.random.default_rng(index)
    for _ in range(VIDEO_FRAMES_PER_IMAGE):
        yield add_noise(
            warp_image(image, shift_px=rng.uniform(-1, 1, 2) * image.shape[1] / 100), 3, rng
        )


IMAGE_VARIANTS = {  # By row name.
    "rim": mask_corners,
    "bumper": draw_bumper,
    "overlay": draw_overlay,
    "grey": convert_to_gray,
    "mirrored": mirror_image,
    "small": resize_to_small,
    "large": resize_to_large,
}


def generate_images(stream, variant):
    """Yield the ids and images of `stream` in the row `variant`."""
    for index, image in stream.read_images():
        if variant == "video":
            yield from enumerate(
                generate_video_frames(image, index), index * VIDEO_FRAMES_PER_IMAGE
            )
        elif variant in IMAGE_VARIANTS:
            yield index, IMAGE_VARIANTS[variant](image, index)
        elif index in stream.revisit_ids:
            yield index, REVISIT_VARIANTS[variant](image, index)
        else:
            yield index, image
