"""Rotated views of a vertical camera are loops. Mirror images are not."""

import cv2
import numpy as np
import pytest

from denseloop_ros import LoopDetector
from denseloop_ros.features.extractor import FeatureExtractor
from denseloop_ros.place_recognition.recognizer import PlaceRecognizer

MAPPED_COUNT = 30


def read_images(dataset_directory, stream, start, stop):
    paths = sorted((dataset_directory / stream / "frames").iterdir())[start:stop]
    return [cv2.imread(str(path)) for path in paths]


def rotate_within_frame(image, angle_deg):
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle_deg, 1)
    return cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)


@pytest.fixture(scope="module")
def aerial_images(dataset_directory):
    return read_images(dataset_directory, "seneca_fields", 0, MAPPED_COUNT)


@pytest.fixture(scope="module")
def aerial_map(aerial_images, tmp_path_factory):
    path = tmp_path_factory.mktemp("aerial") / "fields.map"
    with LoopDetector(save_map=path, threads=1) as detector:
        assert not any(result.loops for result in detector.run(aerial_images))
    return path


@pytest.mark.parametrize(
    "rotate",
    [
        lambda image: cv2.rotate(image, cv2.ROTATE_180),
        lambda image: cv2.rotate(image, cv2.ROTATE_90_CLOCKWISE),
        lambda image: rotate_within_frame(image, 90),
        lambda image: rotate_within_frame(image, 135),
    ],
    ids=["180", "portrait", "90", "135"],
)
def test_vertical_camera_revisits_at_another_heading(aerial_images, aerial_map, rotate):
    with LoopDetector(map=aerial_map, threads=1) as detector:
        results = list(detector.run(map(rotate, aerial_images[:15])))
    loops = [loop for result in results for loop in result.loops]
    assert all(abs(loop.query_id - loop.match_id) <= 1 for loop in loops)
    assert len(loops) >= 10
    assert not any(result.keyframe.rotations for result in results if result.keyframe)


def test_inliers_of_a_rotated_match_are_in_the_original_image(aerial_images, aerial_map):
    with LoopDetector(map=aerial_map, threads=1) as detector:
        results = detector.run(cv2.rotate(image, cv2.ROTATE_180) for image in aerial_images[:6])
        points = next(result.loop for result in results if result.loop).points
    np.testing.assert_allclose(np.median(points[:, :2] + points[:, 2:], axis=0), 1, atol=0.02)


def test_upright_camera_runs_the_network_once_for_each_keyframe(dataset_directory, monkeypatch):
    rotations = []
    monkeypatch.setattr(FeatureExtractor, "_extract_rotated", lambda *each: rotations.append(each))
    with LoopDetector(threads=1) as detector:
        results = list(detector.run(read_images(dataset_directory, "campus_night", 80, 130)))
    assert len(results) == 50 and rotations == []


@pytest.mark.parametrize(
    ("stream", "plain", "mirrored"),
    [
        ("new_college_left", (0, 40), (0, 40)),
        ("office_loop", (0, 40), (40, 84)),
        ("campus_day", (0, 60), (100, 160)),
    ],
)
def test_mirror_image_is_not_a_loop(dataset_directory, monkeypatch, stream, plain, mirrored):
    images = read_images(dataset_directory, stream, *plain)
    plain_count, candidates = len(images), []
    images += [cv2.flip(image, 1) for image in read_images(dataset_directory, stream, *mirrored)]
    recognize = PlaceRecognizer.recognize_keyframe

    def record_candidates(*arguments):
        recognition = recognize(*arguments)
        candidates.extend(recognition.candidates)
        return recognition

    monkeypatch.setattr(PlaceRecognizer, "recognize_keyframe", record_candidates)
    with LoopDetector(threads=1) as detector:
        loops = [loop for result in detector.run(images) for loop in result.loops]
    assert not [loop for loop in loops if loop.query_id >= plain_count > loop.match_id]
    pairs = [
        pair
        for query, pair, _ in candidates
        if query.origin.id >= plain_count > pair.match.origin.id
    ]
    # A symmetric view equals its mirror image, so a few pairs are left to the pose graph's gate.
    assert sum(pair.is_same_scene for pair in pairs) < 0.1 * len(pairs)
