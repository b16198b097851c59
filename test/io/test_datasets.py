from itertools import islice

import cv2
import numpy as np
import pytest
from io_samples import (
    make_depth_message,
    make_image_message,
    make_test_image,
    write_bag,
    write_images,
    write_video,
)

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.source import open_source
from denseloop_ros.metric.rigid import make_transform, transform_points

CAMERA_YAML = """image_width: 64
image_height: 48
camera_matrix: {rows: 3, cols: 3, data: [50, 0, 32, 0, 51, 24, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [1e-1, 0., 0, 0, 0]}
"""


def read_first_frame(*arguments, **options):
    return next(iter(open_source(*arguments, **options)))


def test_tum_sequence_provides_depth_and_calibration(dataset_directory):
    root = dataset_directory / "desk_turning"
    source = open_source(root, odometry=root / "groundtruth.txt")
    frame = next(islice(source, 1, None))
    stored = cv2.imread(str(root / "depth/1305031229.664358.png"), cv2.IMREAD_ANYDEPTH)
    assert np.allclose(frame.depth, stored / 5000) and frame.calibration.width == 320
    assert frame.odometry is not None and np.array_equal(source.read_extrinsics()[""], np.eye(4))
    plain = read_first_frame(root, auxiliary_topics={"depth": "none"})
    assert plain.depth is None and plain.calibration is not None


def test_tum_calibration_follows_name_and_depth_may_be_missing(tmp_path):
    root = tmp_path / "rgbd_dataset_freiburg3_long"
    write_images(root / "rgb", ["a.png", "b.png", "c.png"])
    write_images(root / "depth", ["a.png"], [np.full((48, 64), 10_000, np.uint16)])
    (root / "rgb.txt").write_text("1.0 rgb/a.png\n2.0 rgb/b.png\n3.0 rgb/c.png\n")
    (root / "depth.txt").write_text("1.01 depth/a.png\n2.1 depth/a.png\n3.0 depth/gone.png\n")
    near, far, lost = open_source(root)
    assert near.calibration.matrix[0, 0] == 535.4 and (near.depth == 2).all()
    assert far.depth is None and lost.depth is None


def test_kitti_sequence_provides_stereo_pair(dataset_directory):
    root = dataset_directory / "street_stereo"
    frame = next(islice(open_source(root, odometry=root / "poses.txt"), 2, None))
    assert np.array_equal(frame.right, cv2.imread(str(root / "image_1/000002.png"), 0))
    assert frame.calibration.baseline == pytest.approx(0.5372, abs=1e-4)
    assert frame.odometry[2, 3] == pytest.approx(2.384181)
    assert read_first_frame(root, auxiliary_topics={"right": "none"}).right is None
    right = open_source(root, ["image_1"])
    assert right.read_extrinsics()[""][0, 3] == pytest.approx(0.5372, abs=1e-4)


def test_kitti_raw_calibration_is_found_in_parent_directory(tmp_path):
    for camera in ("image_02", "image_03"):
        write_images(tmp_path / "drive" / camera / "data", ["0000000000.png"])
        (tmp_path / "drive" / camera / "timestamps.txt").write_text("2011-09-26 13:02:25.96\n")
    (tmp_path / "calib_cam_to_cam.txt").write_text(
        "calib_time: 09-Jan-2012 13:57:47\n"
        "P_rect_02: 50 0 32 3 0 50 24 0 0 0 1 0\nP_rect_03: 50 0 32 -22 0 50 24 0 0 0 1 0\n"
    )
    frame = read_first_frame(tmp_path / "drive")
    assert frame.right is not None and frame.calibration.baseline == pytest.approx(0.5)


@pytest.mark.parametrize("model", ["radial-tangential", "equidistant"])
def test_euroc_rectification_triangulates_known_point(tmp_path, model):
    point, distortion = np.array([0.5, -0.3, 2.0]), np.array([-0.28, 0.07, 0.001, 0.0])
    left = make_transform((0.02, -0.06, 0.01), (0.02, 0.01, 1.57))
    poses = {"cam0": left, "cam1": left @ make_transform((0.11, 0.002, 0.004), (0.01, -0.03, 0.02))}
    matrix = np.array([[230.0, 0, 185], [0, 228, 122], [0, 0, 1]])
    for name, pose in poses.items():
        camera_point = transform_points(np.linalg.inv(pose) @ left, point[None])[None]
        project = (cv2.fisheye if model == "equidistant" else cv2).projectPoints
        x, y = project(camera_point, np.zeros(3), np.zeros(3), matrix, distortion)[0].ravel()
        rows, columns = np.mgrid[:240, :376]
        spot = 255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 18)
        camera = tmp_path / "mav0" / name
        write_images(camera / "data", ["5.png"], [spot.astype(np.uint8)])
        (camera / "data.csv").write_text("5,5.png\n")
        (camera / "sensor.yaml").write_text(
            f"%YAML:1.0\nT_BS:\n  cols: 4\n  rows: 4\n  data: {pose.ravel().tolist()}\n"
            "resolution: [376, 240]\nintrinsics: [230, 228, 185, 122] #fu, fv, cu, cv\n"
            f"distortion_model: {model}\ndistortion_coefficients: {distortion.tolist()}\n"
        )
    source = open_source(tmp_path)
    (frame,) = source
    moments = [cv2.moments(image) for image in (frame.image, frame.right)]
    (x, y), (right_x, right_y) = ((m["m10"] / m["m00"], m["m01"] / m["m00"]) for m in moments)
    camera = frame.calibration
    depth = camera.matrix[0, 0] * camera.baseline / (x - right_x)
    found = transform_points(
        source.read_extrinsics()[""], np.linalg.solve(camera.matrix, (x, y, 1)) * depth
    )
    assert abs(y - right_y) < 0.1 and np.allclose(found, transform_points(left, point), atol=0.015)
    alone = read_first_frame(tmp_path, auxiliary_topics={"right": "none"})
    assert alone.right is None and alone.calibration.distortion == tuple(distortion)


def test_calibration_accepts_tab_indentation(dataset_directory, tmp_path):
    text = (dataset_directory / "kitchen/camera.yaml").read_text().replace("  ", "\t")
    (file := tmp_path / "camera.yaml").write_text(text)
    frame = read_first_frame(write_images(tmp_path / "frames", ["0.png"]), calibrations=[file])
    assert frame.calibration.matrix[0, 0] == 262.5


def test_calibration_file_applies_to_each_source_type(tmp_path):
    (file := tmp_path / "camera.yaml").write_text(CAMERA_YAML)
    messages = [
        ("/image", make_image_message(make_test_image())),
        ("/depth", make_depth_message(1000)),
    ]
    bag = write_bag(tmp_path / "run", "db3", messages)
    directory = write_images(tmp_path / "frames", ["0.png"])
    for path in (directory, write_video(tmp_path / "a.avi", "MJPG", [make_test_image()]), bag):
        frame = read_first_frame(path, calibrations=[file])
        assert (frame.calibration.matrix[1, 1], frame.calibration.distortion[0]) == (51, 0.1)
    assert frame.depth is not None
    (other := tmp_path / "other.yaml").write_text(
        CAMERA_YAML.replace("51", "52").replace(": ", ":\xa0")
    )
    rig = open_source([directory, bag], rig=True, calibrations=[file, other])
    assert [frame.calibration.matrix[1, 1] for frame in rig] == [51, 52]
    with pytest.raises(DenseLoopError, match="one --calibration per camera"):
        open_source([directory, bag], rig=True, calibrations=[file])


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("camera_matrix", "K", "has no camera_matrix"),
        ("[50,", "[50,5,", "camera_matrix must be a list of 9"),
        ("1e-1", "0,1", "distortion_coefficients must be a list of 5"),
        ("[50,", "[0,", "the camera matrix is not"),
        ("plumb_bob", "omni", "'omni' is not supported"),
    ],
)
def test_invalid_calibration_error_names_cause(tmp_path, old, new, cause):
    (file := tmp_path / "camera.yaml").write_text(CAMERA_YAML.replace(old, new))
    with pytest.raises(DenseLoopError, match=cause):
        open_source(write_images(tmp_path / "frames", ["0.png"]), calibrations=[file])
