import cv2
import numpy as np
import pytest
from safetensors.numpy import load_file

from denseloop_ros.common.view import make_gray_view, normalize_exposure
from denseloop_ros.features.backbone import Backbone
from denseloop_ros.features.onnx_builder import FLOAT, OnnxGraphBuilder
from denseloop_ros.features.runtime import Network
from denseloop_ros.features.weights import fetch_weights
from denseloop_ros.presets import PRESETS
from denseloop_ros.sim import Drive


def compute_cells(backbone, images, on_cpu):
    graph = OnnxGraphBuilder()
    graph.add_output(
        "cells", FLOAT, backbone.build_blocks(graph, 1, on_cpu)[-1].flatten_cells(graph)
    )
    network = Network(graph.model, "cpu", 1)
    pixels = [
        backbone.prepare_input(image, normalize_exposure(make_gray_view(image))) for image in images
    ]
    return pixels, np.array([network.run_batch(each[None])[0][0] for each in pixels])


@pytest.mark.parametrize(
    ("preset", "layer"), [("imagenet", "transition3.relu"), ("paper", "norm5")]
)
def test_float_features_match_torchvision(preset, layer):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    (pixels,), (actual,) = compute_cells(
        Backbone(PRESETS[preset]), [Drive()[3].image], on_cpu=False
    )

    model = torchvision.models.densenet121().eval()
    model.load_state_dict({k: torch.tensor(v) for k, v in load_file(fetch_weights()).items()})
    activations = []
    model.features.get_submodule(layer).register_forward_hook(
        lambda *io: activations.append(io[2].relu())
    )
    image = torch.tensor(pixels).permute(2, 0, 1).expand(3, -1, -1) / 255
    normalize = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with torch.no_grad():
        model(normalize(image)[None])
    np.testing.assert_allclose(actual, activations[0][0].flatten(1).T, atol=2e-3)


@pytest.mark.parametrize("preset", ["default", "imagenet"])
def test_int8_features_are_close_to_float_features(dataset_directory, preset):
    streams = "office_loop", "new_college_right", "city_centre_left", "campus_night"
    files = [
        sorted((dataset_directory / name / "frames").iterdir())[n]
        for name in streams
        for n in (50, -30)
    ]
    images, backbone = [cv2.imread(str(file)) for file in files], Backbone(PRESETS[preset])
    float_cells, int8_cells = (
        compute_cells(backbone, images, c)[1].reshape(len(images), -1) for c in (False, True)
    )
    cosines = (float_cells * int8_cells).sum(axis=1) / np.linalg.norm(
        [float_cells, int8_cells], axis=2
    ).prod(axis=0)
    # Quantization clips rare strong responses, such as to a ceiling light.
    assert 0.98 < np.median(cosines) < 0.99999 and cosines.min() > 0.92


def test_paper_preset_converts_bgr_to_rgb():
    red = np.zeros((48, 64, 3), np.uint8)
    red[..., 2] = 255
    pixels = Backbone(PRESETS["paper"]).prepare_input(red, make_gray_view(red))
    assert pixels[0, 0].tolist() == [255, 0, 0]
