from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest

from denseloop_ros.frame import Calibration, Frame
from denseloop_ros.metric import landmarks
from denseloop_ros.metric.landmarks import extract_landmarks
from denseloop_ros.metric.pose import estimate_relative_pose
from denseloop_ros.metric.rigid import (
    compute_motion_norms,
    compute_relative_transform,
    make_transform_from_quaternion,
)
from denseloop_ros.sim import Drive
from denseloop_ros.sim.drive import LENSES
from tools.scenarios.accuracy import compute_pose_errors

DRIVE = Drive()
QUERY, MATCH = 63, 7


@cache
def get_landmarks(index):
    return extract_landmarks(DRIVE[index])


def compute_pose_error(pose, truth):
    error_m, error_rad = compute_motion_norms(compute_relative_transform(pose.transform, truth))
    return error_m, np.degrees(error_rad)


def is_accurate(pose, drive=DRIVE):
    error_m, error_deg = compute_pose_error(pose, drive.relative_pose(QUERY, MATCH))
    return error_m < 0.03 and error_deg < 0.3


def test_relative_pose_matches_reference_on_kinect_frames(dataset_directory):
    directory = dataset_directory / "rgbd_room"
    calibration = Calibration(640, 480, np.array([[518, 0, 325.5], [0, 519, 253.5], [0, 0, 1]]))
    truth = [
        make_transform_from_quaternion(row[:3], row[3:])
        for row in np.loadtxt(directory / "pose.txt")
    ]
    frame_landmarks = []
    for frame_number in range(1, 6):
        depth = cv2.imread(str(directory / f"depth/{frame_number}.pgm"), -1) / np.float32(1000)
        image = cv2.imread(str(directory / f"color/{frame_number}.png"))
        frame_landmarks.append(
            extract_landmarks(Frame(image, calibration=calibration, depth=depth))
        )
    for query, match in [(i + a, i + 1 - a) for i in range(4) for a in (0, 1)]:
        pose = estimate_relative_pose(frame_landmarks[query], frame_landmarks[match])
        error_m, error_deg = compute_pose_error(
            pose, compute_relative_transform(truth[match], truth[query])
        )
        print(f"{query + 1} from {match + 1}: {error_m * 100:.1f} cm, {error_deg:.2f}°")
        assert error_m < 0.08 and error_deg < 1


@pytest.mark.parametrize("sensor", [{"depth_noise": 0.002}, {"baseline": 0.12}], ids=str)
def test_simulated_pose_errors_are_small_and_within_covariance(sensor):
    drive = Drive(**sensor)
    errors = compute_pose_errors(
        (
            estimate_relative_pose(
                extract_landmarks(drive[query]), extract_landmarks(drive[match])
            ),
            drive.relative_pose(query, match),
        )
        for query in range(57, 112, 2)
        for match in [query - 56 + query % 3 - 1]
    )
    assert errors.pose_fraction > 0.9 and errors.covered_fraction > 0.9
    assert np.median(errors.translation_m) < 0.02 and np.median(errors.rotation_deg) < 0.5


@pytest.mark.parametrize("lens", LENSES)
def test_relative_pose_applies_lens_distortion(lens):
    drive = Drive(lens=lens)
    frames = drive[QUERY], drive[MATCH]
    assert is_accurate(estimate_relative_pose(*map(extract_landmarks, frames)))
    pinhole = replace(drive.calibration, model="plumb_bob", distortion=())
    pinhole_pose = estimate_relative_pose(
        *(extract_landmarks(replace(frame, calibration=pinhole)) for frame in frames)
    )
    assert pinhole_pose is None or not is_accurate(pinhole_pose)


def test_relative_pose_is_deterministic():
    first = estimate_relative_pose(get_landmarks(QUERY), get_landmarks(MATCH))
    cv2.setRNGSeed(5)
    estimate_relative_pose(get_landmarks(QUERY), get_landmarks(MATCH + 1))
    assert np.array_equal(
        estimate_relative_pose(get_landmarks(QUERY), get_landmarks(MATCH)).transform,
        first.transform,
    )


def test_relative_pose_is_none_for_other_locations():
    assert not any(
        estimate_relative_pose(get_landmarks(QUERY), get_landmarks(other))
        for other in range(20, 50, 2)
    )


def test_relative_pose_is_none_for_planar_poster_of_scene():
    frame = DRIVE[QUERY]
    poster = replace(frame, depth=np.full_like(frame.depth, 1.5))
    assert estimate_relative_pose(extract_landmarks(poster), get_landmarks(MATCH)) is None


def test_landmarks_fit_in_9000_bytes():
    assert sum(array.nbytes for array in get_landmarks(QUERY)[:3]) <= 9_000


@pytest.mark.parametrize("resized", ["image", "depth", "calibration", "both stereo images"])
def test_relative_pose_accepts_inputs_of_different_resolutions(resized):
    baseline = 0.12 if "stereo" in resized else 0.0
    small, large = (Drive(width=width, baseline=baseline) for width in (320, 960))
    field_names = ("image", "right") if baseline else (resized,)
    mixed_frame = replace(
        small[QUERY], **{name: getattr(large[QUERY], name) for name in field_names}
    )
    assert is_accurate(estimate_relative_pose(extract_landmarks(mixed_frame), get_landmarks(MATCH)))


def override_calibration(**changes):
    return {"calibration": replace(DRIVE.calibration, **changes)}


@pytest.mark.parametrize(
    ("changes", "expected_warning"),
    [
        ({"calibration": None}, ""),
        ({"depth": None}, ""),
        ({"image": np.zeros((240, 320), np.uint8)}, ""),
        ({"image": np.eye(18, 24, dtype=np.uint8)}, ""),
        *[({"depth": np.full((240, 320), v, np.float32)}, "") for v in (0, -1, np.nan, np.inf)],
        ({"depth": np.ones((240, 240), np.float32)}, "depth is 240×240"),
        ({"depth": np.ones((240, 320), np.uint16)}, "expected a float image in meters"),
        ({"depth": None, "right": np.zeros((120, 160), np.uint8)}, "differ in size"),
        ({"depth": None, "right": np.zeros((240, 320), np.uint8)}, "baseline"),
        (override_calibration(matrix=np.zeros((3, 3))), "no focal length"),
        (override_calibration(matrix=np.full((3, 3), np.nan)), "finite"),
        (override_calibration(width=1280, height=720), "calibration is 1280×720"),
        (override_calibration(model="double_sphere", distortion=(0.1, 0.5)), "double_sphere"),
        (override_calibration(model="equidistant", distortion=(0.1,) * 5), "too many"),
    ],
)
def test_invalid_input_gives_no_landmarks_and_warns_once(changes, expected_warning, caplog):
    landmarks._warn_once.cache_clear()
    frame = replace(DRIVE[QUERY])
    vars(frame).update(changes)  # Assignment bypasses the checks of the constructor.
    assert extract_landmarks(frame) is extract_landmarks(frame) is None
    assert len(caplog.records) == bool(expected_warning) and expected_warning in caplog.text
