import numpy as np
import pytest
from io_samples import compute_mean_error, convert_to_gray, make_test_image

from denseloop_ros.common.pixels import convert_to_8bit
from denseloop_ros.errors import BadFrame

GRAY = convert_to_gray(make_test_image())


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_16_bit_image_is_scaled_to_used_bits(bits):
    image = np.rint(GRAY * ((2**bits - 1) / 255)).astype(np.uint16)
    assert np.array_equal(convert_to_8bit(image), GRAY)


def test_hot_pixel_does_not_darken_image():
    image = GRAY.astype(np.uint16) * 4
    image[5, 5] = 65535
    assert compute_mean_error(convert_to_8bit(image), GRAY) < 1


def test_offset_thermal_image_keeps_contrast():
    scaled = convert_to_8bit(7800 + GRAY.astype(np.uint16) * 3)
    assert np.corrcoef(scaled.ravel(), GRAY.ravel())[0, 1] > 0.999
    assert scaled.std() >= GRAY.std()


@pytest.mark.parametrize("level", [0, 60, 8000, 60000])
def test_blank_image_noise_is_not_amplified(level):
    noise = np.random.default_rng(0).integers(0, 100, (48, 64))
    assert convert_to_8bit((level + noise).astype(np.uint16)).std() < 2


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image / 255,
        lambda image: image.astype(np.float16) / 255,
        lambda image: image / 127.5 - 1,
        lambda image: image.astype(np.float32),
        lambda image: image.astype(np.int64),
        lambda image: (image.astype(np.uint16) * 257).astype(">u2"),
        lambda image: np.dstack([image, image[..., :1]]),
        lambda image: np.dstack([image, image[..., :1]]).astype(np.uint16) * 257,
        np.asfortranarray,
    ],
)
def test_other_array_types_give_same_pixels(convert):
    result = convert_to_8bit(convert(make_test_image()))
    assert np.array_equal(result, make_test_image())
    assert result.dtype == np.uint8 and result.flags.c_contiguous


def test_gray_image_may_have_channel_axis_and_alpha():
    assert np.array_equal(convert_to_8bit(GRAY[..., None]), GRAY)
    assert np.array_equal(convert_to_8bit(np.dstack([GRAY, GRAY * 0])), GRAY)


@pytest.mark.filterwarnings("error")
def test_non_finite_values_are_clamped():
    image = GRAY / 255
    image[0, :4] = np.nan, np.inf, -np.inf, 1e300
    assert convert_to_8bit(image)[0, :4].tolist() == [0, 255, 0, 255]
    assert not convert_to_8bit(np.full((20, 20), np.nan)).any()


@pytest.mark.parametrize(
    "image, cause",
    [
        (None, "format"),
        (np.zeros((3, 48, 64), np.uint8), "format"),
        (np.zeros(64, np.uint8), "format"),
        (np.zeros((48, 64), complex), "format"),
        (np.zeros((0, 0), np.uint8), "too_small"),
        (np.zeros((15, 640), np.uint8), "too_small"),
        (np.broadcast_to(np.uint8(0), (10_000, 10_000)), "too_large"),
        (np.broadcast_to(np.uint8(0), (16, 20_000)), "too_large"),
    ],
)
def test_invalid_image_is_rejected(image, cause):
    with pytest.raises(BadFrame) as raised:
        convert_to_8bit(image)
    assert raised.value.cause == cause


def test_8k_image_is_not_copied():
    image = np.zeros((4320, 8192, 3), np.uint8)
    assert convert_to_8bit(image) is image
