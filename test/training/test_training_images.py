import numpy as np
import pytest

from denseloop_ros import DenseLoopError
from denseloop_ros.training.images import collect_aligned_scene, collect_images

BLACK_IMAGE = np.zeros((8, 8), np.uint8)


def test_collect_images_subsamples_a_long_recording_uniformly():
    images = collect_images((BLACK_IMAGE + 4 * index for index in range(64)), max_count=40)
    assert images[:, 0, 0, 0].tolist() == list(range(0, 256, 8))


def test_collect_images_rejects_a_stationary_recording():
    with pytest.raises(DenseLoopError, match="distinct images is 1, expected at least 20"):
        collect_images([BLACK_IMAGE] * 100, max_count=40)


def test_collect_aligned_scene_rejects_a_single_image():
    with pytest.raises(DenseLoopError, match="scene yard is 1, expected at least 2"):
        collect_aligned_scene([BLACK_IMAGE], "yard")
