import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from denseloop_ros.cli.export import export_backbone, parse_size
from denseloop_ros.cli.main import build_app
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.evaluate.scoring import score_loops
from denseloop_ros.evaluate.truth import read_truth

torch = pytest.importorskip("torch", reason="export needs the torch extra")
timm = pytest.importorskip("timm", reason="export needs the torch extra")
torchvision = pytest.importorskip("torchvision", reason="export needs the torch extra")
safetensors = pytest.importorskip("safetensors.torch")

MEAN, STD = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)


def create_images(count, height, width):
    return np.random.default_rng(1).random((count, 3, height, width), np.float32)


def normalize_images(batch, mean=MEAN, std=STD):
    return (torch.tensor(batch) - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(
        3, 1, 1
    )


def run_onnx_model(path, batch):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(["features"], {"image": batch})[0]


def assert_equals_relu(actual, expected):
    expected = expected.detach().relu().numpy()
    assert expected.max() > 0
    np.testing.assert_allclose(actual, expected, atol=1e-3 * expected.max())


@pytest.fixture(autouse=True)
def forbid_pickle_loading(monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was loaded"))
    torch.manual_seed(0)


@pytest.fixture
def export_checkpoint(tmp_path):
    def export_checkpoint(name, weights, layer, size="64"):
        checkpoint, output = tmp_path / "own.safetensors", tmp_path / "own.onnx"
        safetensors.save_file({key: value.clone() for key, value in weights.items()}, checkpoint)
        export_backbone(name, layer, output, checkpoint, size, MEAN, STD)
        return output

    return export_checkpoint


def test_export_writes_published_weights_with_the_backbone_interface(tmp_path):
    path = tmp_path / "resnet.onnx"
    export_backbone("timm/resnet18.a1_in1k", "layer2", path, size="96x64")

    assert list(tmp_path.iterdir()) == [path]
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (8, [17])
    shapes = {
        value.name: [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in [*model.graph.input, *model.graph.output]
    }
    assert shapes == {"image": ["N", 3, 64, 96], "features": ["N", 128, 8, 12]}
    assert path.stat().st_size < 4e6  # The whole network has 47 MB, so later layers are pruned.

    reference = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    batch = create_images(3, 64, 96)
    inputs = normalize_images(
        batch, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    )
    assert_equals_relu(run_onnx_model(path, batch), reference(inputs)[2])


def test_export_of_torchvision_densenet_matches_the_built_in_graph(tmp_path, dataset_directory):
    from safetensors.numpy import load_file

    from denseloop_ros.features.densenet import build_float_densenet, read_densenet
    from denseloop_ros.features.onnx_builder import FLOAT, UINT8, OnnxGraphBuilder
    from denseloop_ros.features.weights import fetch_weights

    path = tmp_path / "dense.onnx"
    export_backbone("torchvision/densenet121", "features.transition1.norm", path, size="128")
    graph = OnnxGraphBuilder()
    image = graph.add_input("image", UINT8, [1, 128, 128, 3])
    (block,) = build_float_densenet(graph, read_densenet(load_file(fetch_weights()), 1), image)
    graph.add_output("features", FLOAT, block.planes)
    frame = cv2.imread(str(min((dataset_directory / "office_loop" / "frames").iterdir())))
    pixels = cv2.cvtColor(cv2.resize(frame, (128, 128)), cv2.COLOR_BGR2RGB)[None]
    batch = (pixels.transpose(0, 3, 1, 2) / 255).astype("f4")
    built_in = run_onnx_model(graph.model.SerializeToString(), pixels)
    assert_equals_relu(run_onnx_model(path, batch), torch.tensor(built_in))


def test_export_output_detects_loops_with_its_own_codebook(tmp_path, dataset_directory):
    model, codebook, loops = (tmp_path / name for name in ("network.onnx", "codebook", "loops.csv"))
    stream = dataset_directory / "office_loop"
    common = [stream / "frames", "--model", model, "--threads", 1]
    for command in (
        ["export", "resnet18.a1_in1k", "layer2", "--size", "96x72", "--output", model],
        ["codebook", *common, "--output", codebook],
        ["detect", *common, "--codebook", codebook, "--output", loops],
    ):
        build_app(command[:1])(list(map(str, command)), standalone_mode=False)
    result = score_loops(
        read_truth(stream), np.loadtxt(loops, delimiter=",", skiprows=1, usecols=range(3))
    )
    assert result.recall > 0.5 and not result.false_loops


def test_export_reshapes_tokens_to_the_patch_grid(export_checkpoint):
    vit = timm.create_model("test_vit").eval()
    path = export_checkpoint("test_vit", vit.state_dict(), "norm", "96x64")
    vit.set_input_size(img_size=(64, 96))
    batch = create_images(3, 64, 96)
    expected = vit.forward_intermediates(
        normalize_images(batch), 1, norm=True, intermediates_only=True
    )
    assert expected[0].shape[2:] == (4, 6)
    assert_equals_relu(run_onnx_model(path, batch), expected[0])


def test_export_transposes_a_channels_last_layer(export_checkpoint):
    network = timm.create_model("test_convnext").eval()
    path = export_checkpoint("test_convnext", network.state_dict(), "stages.0.blocks.0.norm")
    batch, block = create_images(1, 64, 64), network.stages[0].blocks[0]
    expected = block.norm(block.conv_dw(network.stem(normalize_images(batch))).permute(0, 2, 3, 1))
    assert_equals_relu(run_onnx_model(path, batch), expected.permute(0, 3, 1, 2))


def test_export_pads_channels_to_a_multiple_of_four(export_checkpoint):
    network = torchvision.models.shufflenet_v2_x1_0().eval()
    path = export_checkpoint(
        "torchvision/shufflenet_v2_x1_0", network.state_dict(), "stage2.0.branch1"
    )
    batch = create_images(3, 64, 64)
    features = run_onnx_model(path, batch)
    assert features.shape[1] == 60 and not features[:, 58:].any()
    expected = network.stage2[0].branch1(network.maxpool(network.conv1(normalize_images(batch))))
    assert_equals_relu(features[:, :58], expected)


def test_export_copies_a_layer_before_an_in_place_residual_addition(export_checkpoint):
    network = torchvision.models.resnet18().eval()
    path = export_checkpoint("torchvision/resnet18", network.state_dict(), "layer1.0.bn2")
    batch, block = create_images(1, 64, 64), network.layer1[0]
    x = network.maxpool(network.bn1(network.conv1(normalize_images(batch))).relu())
    assert_equals_relu(
        run_onnx_model(path, batch), block.bn2(block.conv2(block.bn1(block.conv1(x)).relu()))
    )


@pytest.mark.parametrize("prefix", ["", "module.backbone."])
def test_export_accepts_a_checkpoint_with_a_prefix_and_another_head(export_checkpoint, prefix):
    network = timm.create_model("test_resnet", num_classes=7).eval()
    weights = {prefix + key: value for key, value in network.state_dict().items()}
    batch = create_images(1, 64, 64)
    path = export_checkpoint("test_resnet", weights, "layer4")
    assert_equals_relu(
        run_onnx_model(path, batch), network.forward_features(normalize_images(batch))
    )


def test_export_rejects_a_checkpoint_that_lacks_required_weights(export_checkpoint, tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    del weights["layer2.0.conv1.weight"]
    previous_content = export_checkpoint("test_resnet", weights, "layer1").read_bytes()
    with pytest.raises(DenseLoopError, match=r"does not fit .* layer2\.0\.conv1\.weight"):
        export_checkpoint("test_resnet", weights, "layer3")
    assert (tmp_path / "own.onnx").read_bytes() == previous_content


def test_export_rejects_a_checkpoint_of_two_networks(export_checkpoint):
    weights = timm.create_model("test_resnet").state_dict()
    combined = {
        f"{role}.{key}": value for role in ("student", "ema") for key, value in weights.items()
    }
    with pytest.raises(DenseLoopError, match="holds two networks"):
        export_checkpoint("test_resnet", combined, "layer1")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("Layer_3", "nearest: layer3"),
        ("fc", "no feature map"),
        ("global_pool.pool", "no feature map"),
        ("conv1", "4096 cells, expected at most 1024"),
    ],
)
def test_export_reports_an_unusable_layer(export_checkpoint, layer, message):
    with pytest.raises(DenseLoopError, match=message):
        export_checkpoint(
            "test_resnet", timm.create_model("test_resnet").state_dict(), layer, "128"
        )


@pytest.mark.parametrize("name", ["mine.pth", "renamed.safetensors"])
def test_export_rejects_a_pickle_and_explains_the_conversion(tmp_path, name):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / name)
    with pytest.raises(DenseLoopError, match=r"pickle.*safetensors\.torch\.save_model"):
        export_backbone("test_resnet", "layer1", tmp_path / "out.onnx", tmp_path / name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"network": "resnet_50"}, "nearest: resnet50"),
        ({"network": "torchvision/alexnet"}, "only as a pickle"),
        ({"checkpoint": "absent.safetensors"}, "is not a file"),
        ({"output": "absent/out.onnx"}, "directory does not exist"),
        ({"output": "weights.safetensors"}, r"expected an \.onnx file"),
        ({"size": "4000x3000"}, "from 32 to 1024"),
        ({"mean": (124, 116, 104)}, "from 0 to 1"),
    ],
)
def test_export_rejects_invalid_arguments(tmp_path, arguments, message):
    options = {"network": "test_resnet", "layer": "layer1", "output": "out.onnx", **arguments}
    options.update(
        {key: tmp_path / options[key] for key in ("output", "checkpoint") if key in options}
    )
    with pytest.raises(DenseLoopError, match=message):
        export_backbone(**options)
    assert not list(tmp_path.iterdir())


def test_export_without_a_layer_lists_the_layers(capsys):
    export_backbone("torchvision/resnet18", size="320x240")
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert listed["layer3"] == "256 channels, 20×15 cells"
    assert "fc" not in listed and "conv1" not in listed


def test_export_without_torch_reports_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "denseloop_ros.training.export", raising=False)
    with pytest.raises(DenseLoopError, match="pip install torch"):
        export_backbone("resnet18", "layer1")


@pytest.mark.parametrize("text", ["320x240", " 320 X 240 ", "320×240", "320,240", "320 240"])
def test_parse_size_accepts_common_separators(text):
    assert parse_size(text) == (240, 320)
