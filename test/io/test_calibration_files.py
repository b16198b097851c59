import cv2
import numpy as np
import pytest
from io_samples import make_image_message, make_test_image, write_bag, write_images

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.messages.camera_info import parse_camera_info
from denseloop_ros.io.source import open_source
from denseloop_ros.io.text.calibration import read_camera_info

MATRIX = np.array([[50.0, 0, 32], [0, 51, 24], [0, 0, 1]])
K = MATRIX.ravel().tolist()
DISTORTION = [-0.2, 0.1, 0.003, 0.004]
SIZE = "image_width: 64\nimage_height: 48\n"


def format_keys(keys, values, prefix="  "):
    return "".join(
        f"{prefix}{key}: {value}\n" for key, value in zip(keys.split(), values, strict=True)
    )


def format_pinhole(distortion_keys, prefix="  "):
    return format_keys(f"fx fy cx cy {distortion_keys}", [50, 51, 32, 24, *DISTORTION], prefix)


def format_kalibr(model="radtan", index=0):
    return (
        f"cam{index}:\n  camera_model: pinhole\n  intrinsics: [{50 + index}, 51, 32, 24]\n"
        f"  distortion_model: {model}\n  distortion_coeffs: {DISTORTION}\n"
        f"  resolution: [64, 48]\n  rostopic: /sensor_{index}/image_raw\n"
    )


def read_calibration(tmp_path, text, **options):
    (tmp_path / "calibration").write_text(text)
    return parse_camera_info(read_camera_info(tmp_path / "calibration"), **options)


def assert_calibration(calibration, model):
    assert (calibration.width, calibration.height, calibration.model) == (64, 48, model)
    assert np.array_equal(calibration.matrix, MATRIX)
    assert np.trim_zeros(list(calibration.distortion)) == DISTORTION


STELLA = "Camera:\n  cols: 64\n  rows: 48\n  model: "
ORB_SLAM = "%YAML:1.0\nViewer.PointSize:2\nCamera.width: 64\nCamera.height: 48\n"
PINHOLE_FILES = {
    "Kalibr": format_kalibr(),
    "OpenVINS": "%YAML:1.0 # a comment\n\n" + format_kalibr(),
    "Kimera": "%YAML:1.0\nresolution: [64, 48]\nintrinsics: [50, 51, 32, 24]\n"
    f"distortion_model: radial-tangential\ndistortion_coefficients: {DISTORTION}\n",
    "VINS": f"%YAML:1.0\n---\nmodel_type: PINHOLE\n{SIZE}distortion_parameters:\n"
    + format_keys("k1 k2 p1 p2", DISTORTION)
    + "projection_parameters:\n"
    + format_keys("fx fy cx cy", [50, 51, 32, 24]),
    "stella_vslam": f"{STELLA}perspective\n" + format_pinhole("k1 k2 p1 p2"),
    "stella_vslam stereo": f"{STELLA}perspective\n"
    + format_keys("fx fy cx cy", [40, 40, 31, 23])
    + f"StereoRectifier:\n  K_left: {K}\n  D_left: {[*DISTORTION, 0]}\n",
    "ORB-SLAM2": ORB_SLAM + format_pinhole("k1 k2 p1 p2", "Camera."),
    "COLMAP": "# Number of cameras: 1\n1 OPENCV 64 48 50 51 32.5 24.5 -0.2 0.1 0.003 0.004\n",
    "topic echo": 2
    * "header:\n  frame_id: optical\nheight: 48\nwidth: 64\ndistortion_model: plumb_bob\n"
    f"d: {DISTORTION}\nk: {K}\nbinning_x: 0\nroi:\n  width: 0\n---\n",
    "JSON": f'{{"image_width": 64, "image_height": 48, "camera_matrix": {MATRIX.tolist()}, '
    f'"dist_coeffs": [{[*DISTORTION, 0]}]}}',
}
FISHEYE_FILES = {
    "Kalibr": format_kalibr("equidistant"),
    "VINS": f"model_type: KANNALA_BRANDT\n{SIZE}projection_parameters:\n"
    + format_keys("k2 k3 k4 k5 mu mv u0 v0", [*DISTORTION, 50, 51, 32, 24]),
    "stella_vslam": f"{STELLA}fisheye\n" + format_pinhole("k1 k2 k3 k4"),
    "ORB-SLAM3": f'{ORB_SLAM}Camera.type: "KannalaBrandt8"\n'
    + format_pinhole("k1 k2 k3 k4", "Camera1."),
    "COLMAP": "1 OPENCV_FISHEYE 64 48 50 51 32.5 24.5 -0.2 0.1 0.003 0.004\n",
}


@pytest.mark.parametrize("name", PINHOLE_FILES)
def test_each_pinhole_format_gives_same_calibration(tmp_path, name, caplog):
    assert_calibration(read_calibration(tmp_path, PINHOLE_FILES[name]), "plumb_bob")
    assert not caplog.text


@pytest.mark.parametrize("name", FISHEYE_FILES)
def test_each_fisheye_format_gives_same_calibration(tmp_path, name):
    assert_calibration(read_calibration(tmp_path, FISHEYE_FILES[name]), "equidistant")


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
@pytest.mark.parametrize("is_fisheye, model", [(0, "plumb_bob"), (1, "equidistant")])
def test_opencv_file_follows_fisheye_flag(tmp_path, suffix, is_fisheye, model):
    storage = cv2.FileStorage(str(path := tmp_path / f"camera.{suffix}"), cv2.FILE_STORAGE_WRITE)
    values = dict(image_width=64, image_height=48, fisheye_model=is_fisheye, camera_matrix=MATRIX)
    for key, value in (values | dict(distortion_coefficients=np.array([DISTORTION]))).items():
        storage.write(key, value)
    storage.release()
    assert_calibration(parse_camera_info(read_camera_info(path)), model)


def test_stella_stereo_file_also_describes_rectified_image(tmp_path):
    rectified = read_calibration(tmp_path, PINHOLE_FILES["stella_vslam stereo"], rectified=True)
    assert (rectified.matrix[0, 0], rectified.distortion) == (40, ())


def test_colmap_single_focal_length_applies_to_both_axes(tmp_path):
    calibration = read_calibration(tmp_path, "3 SIMPLE_RADIAL 64 48 50 32 24 0.1")
    assert calibration.matrix.tolist() == [[50, 0, 31.5], [0, 50, 23.5], [0, 0, 1]]
    assert calibration.distortion == (0.1, 0, 0, 0)


@pytest.mark.parametrize(
    "text",
    [
        "50, 0, 32\n0, 51, 24\n0, 0, 1",
        "50 0 32 0\n0 51 24 0\n0 0 1 0\n0 0 0 1",
        "P0: 50 0 32 0 0 51 24 0 0 0 1 0",
    ],
)
@pytest.mark.parametrize("scale", [1, 2])
def test_matrix_without_size_takes_image_size(tmp_path, text, scale, caplog):
    (file := tmp_path / "matrix.txt").write_text(text)
    image = make_test_image(0, 64 * scale, 48 * scale)
    (frame,) = open_source(write_images(tmp_path, ["0.png"], [image]), calibrations=[file])
    assert (
        np.array_equal(frame.calibration.matrix, MATRIX) and frame.calibration.width == 64 * scale
    )
    assert ("made for about 64×48" in caplog.text) == (scale == 2)


def test_camera_chain_is_matched_by_topic_or_directory(tmp_path, caplog):
    (file := tmp_path / "camchain.yaml").write_text(format_kalibr() + format_kalibr(index=1))
    messages = [("/sensor_1/image_raw", make_image_message(make_test_image()))]
    for path in (
        write_bag(tmp_path / "run", "db3", messages),
        write_images(tmp_path / "cam1", ["0.png"]),
    ):
        (frame,) = open_source(path, calibrations=[file])
        assert frame.calibration.matrix[0, 0] == 51 and not caplog.text
    assert read_camera_info(file).k[0, 0] == 50 and "Using the first, cam0" in caplog.text


@pytest.mark.parametrize(
    "text, cause",
    [
        (format_kalibr().replace("pinhole", "ds"), "model 'ds' is not supported"),
        (format_kalibr("fov"), "'fov' is not supported"),
        (PINHOLE_FILES["VINS"].replace("PINHOLE", "MEI"), "'MEI' is not supported"),
        (f'{SIZE}cam0_calib: "left.yaml"', "own file, left.yaml"),
        (PINHOLE_FILES["stella_vslam"].replace("perspective", "radial_division"), "not supported"),
        ("1 FOV 64 48 50 51 32 24 0.9", "line 1: the camera model 'FOV'"),
        ("1 PINHOLE 64 48 50 32 24", "PINHOLE needs 6 numbers, not 5"),
        (f"{SIZE}camera_matrix: {K}\ndistortion_coefficients: {DISTORTION}", "fit two models"),
        (f"{SIZE}camera_matrix: {K}\ndistortion_values: [1, 2]", "has distortion_values"),
        ("50 0 0\n0 51 0\n32 24 1", "the camera matrix is not"),
        ("50 51 32 24", "1×4 numbers"),
        ("<opencv_storage>", "not valid XML"),
    ],
)
def test_unsupported_calibration_is_rejected_with_cause(tmp_path, text, cause):
    with pytest.raises(DenseLoopError, match=cause):
        read_calibration(tmp_path, text)
