"""The keyframe rate on video, and the dots of an infrared projector."""

from itertools import pairwise

import cv2
import numpy as np
import pytest

from denseloop_ros import LoopDetector
from denseloop_ros.common.view import make_gray_view
from denseloop_ros.evaluate.scoring import score_loops
from denseloop_ros.evaluate.truth import read_truth
from denseloop_ros.keyframe_selection.projector_dots import ProjectorDotFilter
from denseloop_ros.keyframe_selection.selector import KeyframeSelector
from denseloop_ros.sim import Drive


def select_keyframe_ids(images):
    selector = KeyframeSelector()
    stages = [selector.get_rejection_stage(image) for image in images]
    return [index for index, stage in enumerate(stages) if stage is None]


def read_gray_images(stream_directory, stride=1):
    paths = sorted((stream_directory / "frames").iterdir())[::stride]
    return [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths]


@pytest.mark.parametrize("speed_px", [1, 3, 6])
def test_keyframes_of_panning_video_are_sparse_and_share_two_thirds_of_the_view(speed_px):
    panorama = np.hstack([Drive()[index].image for index in (0, 8)])
    offsets_px = range(0, 320, speed_px)
    ids = select_keyframe_ids(panorama[:, left : left + 320] for left in offsets_px)
    shifts_px = [speed_px * (later - earlier) for earlier, later in pairwise(ids)]
    assert 320 / 12 < np.median(shifts_px) <= max(shifts_px) < 320 / 3


def test_every_frame_of_a_sparse_stream_is_a_keyframe():
    drive = Drive()
    assert select_keyframe_ids(drive[index].image for index in range(12)) == list(range(12))


def test_projector_dots_are_named_once_and_give_no_false_loop(dataset_directory, caplog):
    stream_directory, random = dataset_directory / "office_loop", np.random.RandomState(1)
    pattern = 450 * cv2.GaussianBlur(np.float32(random.rand(480, 640) < 0.008), (0, 0), 1.1)
    images = [
        cv2.convertScaleAbs(
            0.6 * cv2.resize(image, (640, 480)) + np.roll(pattern, random.randint(2, 9), axis=1)
        )
        for image in read_gray_images(stream_directory)
    ]
    with LoopDetector(threads=1) as detector:
        loops = [loop for result in detector.run(images) for loop in result.loops]
    score = score_loops(
        read_truth(stream_directory), [(loop.query_id, loop.match_id, loop.score) for loop in loops]
    )
    assert score.false == [] and score.recall >= 0.85
    assert caplog.text.count("infrared projector") == 1


@pytest.mark.parametrize("stream", ["campus_night", "alberta_evening", "city_centre_left"])
def test_lights_and_foliage_are_not_projector_dots(dataset_directory, stream):
    for image in read_gray_images(dataset_directory / stream, stride=10):
        gray = make_gray_view(image)
        assert ProjectorDotFilter().remove_dots(gray) is gray
