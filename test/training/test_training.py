"""`denseloop train` from images to a weights file that the detector loads."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from denseloop_ros import DenseLoopError, Frame, LoopDetector
from denseloop_ros.common.view import (
    HALF_SIZE,
    View,
    make_gray_view,
    normalize_exposure,
    resize_image,
)
from denseloop_ros.features.extractor import FeatureExtractor
from denseloop_ros.features.weights import TRAINED_WEIGHTS_PATH, fetch_weights
from denseloop_ros.presets import DEFAULT
from denseloop_ros.settings import Settings
from denseloop_ros.sim import Drive
from denseloop_ros.training.config import ArchitectureName, OptimizerName, TrainingConfig
from denseloop_ros.training.images import collect_images

torch = pytest.importorskip("torch", reason="training needs the torch extra")

from safetensors.torch import load_file, save_file  # noqa: E402

from denseloop_ros.training import architectures, run, trainer  # noqa: E402
from denseloop_ros.training.descriptor_network import DescriptorNetwork  # noqa: E402

SHORT_RUN_OPTIONS = "--steps", 2, "--batch", 2, "--threads", 1


@pytest.fixture(autouse=True)
def reduce_workload(monkeypatch):
    monkeypatch.setattr(trainer, "_CALIBRATION_VIEW_COUNT", 4)
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def images():
    drive = Drive()
    return [drive[index].image for index in range(20)]


@pytest.fixture(scope="module")
def image_directory(images, tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), images)


@pytest.fixture
def create_run(images, tmp_path, monkeypatch):
    """Return a factory of runs with a minimal network and one output path."""
    blocks = 3 * (architectures.BlockShape(8, 1, 8, 8),)
    monkeypatch.setitem(architectures.ARCHITECTURES, ArchitectureName.SLIM, blocks)
    weights = architectures.create_random_weights(ArchitectureName.SLIM)
    training_images = collect_images(images, max_count=40)
    return lambda config: run.TrainingRun(config, weights, training_images, [], tmp_path / "own")


def write_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        cv2.imwrite(str(directory / f"{index:02}.jpg"), image)
    return directory


def compute_bit_error_rates(model_path, image, int8):
    """Return the fractions of cell and keypoint bits that differ between the detector and torch."""
    gray = make_gray_view(image)
    view = View(gray, np.ones(HALF_SIZE[::-1], np.uint8), None)
    settings = Settings(device="cpu", model=model_path)
    extractor = FeatureExtractor(replace(DEFAULT, int8=int8), settings, 1)
    (features,) = extractor.extract_features([Frame(gray)], [view], True)
    assert len(features.points.positions) > 100

    network = DescriptorNetwork(load_file(model_path)).eval()
    pixels = torch.tensor(resize_image(normalize_exposure(gray), DEFAULT.input_size))
    positions = torch.tensor(2 * (features.points.positions + 0.5) / HALF_SIZE - 1).float()
    with torch.no_grad():
        feature_maps = network(pixels[None, None] / 255)
        cell_logits = network.compute_cell_logits(feature_maps)
        keypoint_logits = network.compute_keypoint_logits(feature_maps, positions[None])
    return [
        (np.unpackbits(descriptors.reshape(-1, 32), axis=1) != (logits[0] > 0).numpy()).mean()
        for descriptors, logits in (
            (features.cells, cell_logits),
            (features.points.descriptors, keypoint_logits),
        )
    ]


@pytest.mark.parametrize(("int8", "max_error_rate"), [(False, 0.003), (True, 0.08)])
def test_descriptor_network_matches_the_detector_graph(images, int8, max_error_rate):
    assert max(compute_bit_error_rates(TRAINED_WEIGHTS_PATH, images[3], int8)) < max_error_rate


def test_train_from_imagenet_weights_writes_a_usable_model(
    run_cli, images, image_directory, tmp_path
):
    output_path = tmp_path / "new" / "own.safetensors"
    status, text = run_cli(
        "train", image_directory, "-o", output_path, "--start", fetch_weights(), *SHORT_RUN_OPTIONS
    )
    assert status == 0 and "validation loss went from" in text
    assert list(output_path.parent.iterdir()) == [output_path]
    with LoopDetector(model=output_path, threads=1) as detector:
        assert detector.preset.is_trained
        assert detector.fingerprint != LoopDetector().fingerprint
        assert list(detector.run(images + images[:2]))[-1].loop.match_id == 1


def test_train_from_scratch_with_a_teacher_writes_a_loadable_model(
    run_cli, images, image_directory, tmp_path
):
    timm = pytest.importorskip("timm", reason="a teacher needs the torch extra")
    teacher_path, output_path = tmp_path / "teacher.safetensors", tmp_path / "slim.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), teacher_path)
    write_images(tmp_path / "aligned" / "yard", [images[0], images[0] // 2])
    status, text = run_cli(
        *("train", image_directory, "-o", output_path, "--aligned", tmp_path / "aligned"),
        *("--architecture", "slim", "--optimizer", "muon", *SHORT_RUN_OPTIONS),
        *("--teacher", "test_vit", "--teacher-checkpoint", teacher_path),
    )
    assert status == 0 and "Training on 22 images" in text
    assert max(compute_bit_error_rates(output_path, images[3], int8=False)) < 0.003


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--architecture", "slim", "--keep", 1), "omit --start and --keep"),
        (("--start", "backbone.onnx"), "expected a .safetensors file"),
        (("--aligned", "absent"), "--aligned is absent, expected a directory"),
        (("--teacher-checkpoint", "teacher.safetensors"), "requires --teacher"),
    ],
)
def test_train_rejects_invalid_options(run_cli, image_directory, tmp_path, options, message):
    status, text = run_cli("train", image_directory, "-o", "own.safetensors", *options)
    assert status == 1 and message in text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("optimizer", OptimizerName)
def test_resumed_run_repeats_the_losses_of_an_uninterrupted_run(create_run, optimizer):
    config = TrainingConfig(4, 2, 1e-2, drift_weight=4, optimizer=optimizer)
    original_run = create_run(config)
    original_losses = original_run.run_steps()
    next(original_losses)
    original_run.write_checkpoint()
    resumed_run = create_run(config)
    assert resumed_run.step == 1
    assert list(resumed_run.run_steps()) == pytest.approx(list(original_losses), rel=1e-5)
    with pytest.raises(DenseLoopError, match="other images or options"):
        create_run(replace(config, step_count=5))


def test_run_with_a_duration_limit_checkpoints_and_stops_early(create_run, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(step=40).__next__)
    monkeypatch.setattr(run, "time", clock)
    config = TrainingConfig(1000, 2, 1e-3, max_duration_s=100)
    assert len(list(create_run(config).run_steps())) == 4  # The first step is not timed.
    assert create_run(config).progress == pytest.approx(0.8)
