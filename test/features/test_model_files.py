import huggingface_hub
import numpy as np
import pytest

from denseloop_ros import DenseLoopError, LoopDetector
from denseloop_ros.features import weights
from denseloop_ros.features.backbone import Backbone
from denseloop_ros.features.weights import DATA_DIRECTORY
from denseloop_ros.presets import PRESETS
from denseloop_ros.sim import Drive


def test_local_weights_need_no_cache_or_network(tmp_path, monkeypatch):
    local = weights.fetch_weights()
    expected = LoopDetector(preset="imagenet").fingerprint
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert LoopDetector(model=local).fingerprint == expected
    assert not list(tmp_path.iterdir())


def test_download_with_a_wrong_checksum_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (wrong := tmp_path / "wrong").write_bytes(b"not weights")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: wrong)
    with pytest.raises(DenseLoopError, match=r"checksum.*denseloop fetch"):
        weights.fetch_weights()
    assert not weights.get_cached_weights_path().exists()


@pytest.mark.parametrize("name", ["junk.safetensors", "junk.onnx", "junk.pth"])
def test_invalid_model_file_is_named_in_the_error(tmp_path, name):
    (path := tmp_path / name).write_bytes(b"junk" * 100)
    with pytest.raises(DenseLoopError, match=f"^model: .*{name}"):
        LoopDetector(model=path)


def test_codebook_of_another_preset_is_rejected():
    with pytest.raises(DenseLoopError, match="made for preset paper, not default"):
        LoopDetector(preset="imagenet", codebook=DATA_DIRECTORY / "paper.codebook")


@pytest.mark.parametrize("preset", ["imagenet", "paper"])
def test_codebook_selects_the_preset_that_made_it(preset):
    assert LoopDetector(codebook=DATA_DIRECTORY / f"{preset}.codebook").preset.name == preset


def test_default_preset_downloads_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert LoopDetector().process(Drive()[0]).stored


@pytest.mark.parametrize("corrupt", [lambda b: b[:5000], lambda b: b[:-1] + b"\x07", lambda b: b""])
def test_corrupted_codebook_is_rejected(tmp_path, corrupt):
    (path := tmp_path / "own").write_bytes(
        corrupt((DATA_DIRECTORY / "imagenet.codebook").read_bytes())
    )
    with pytest.raises(DenseLoopError, match=r"^codebook: cannot read"):
        LoopDetector(codebook=path)


def test_fitted_codebook_finds_loops(tmp_path, monkeypatch):
    from denseloop_ros.features import codebook_fitting

    monkeypatch.setattr(codebook_fitting, "CROP_COUNT", 24)
    other_site = Drive(seed=5)
    images = [other_site[index].image for index in range(0, 48, 4)]
    codebook_fitting.fit_codebook(images, 12, Backbone(PRESETS["default"])).save_file(
        tmp_path / "own"
    )
    drive = Drive()
    frames = [drive[i] for i in (*range(22), *range(drive.lap_start(1), drive.lap_start(1) + 6))]
    with LoopDetector(codebook=tmp_path / "own", threads=1) as detector:
        loops = [result.loop for result in detector.run(frames) if result.loop]
    assert len(loops) >= 4
    assert all(drive.is_true_loop(loop.query_id, loop.match_id) for loop in loops)


def test_codebook_fitting_rejects_too_few_images():
    from denseloop_ros.features.codebook_fitting import fit_codebook

    with pytest.raises(DenseLoopError, match="needs 10 images"):
        fit_codebook([np.zeros((48, 64), np.uint8)], 512, Backbone(PRESETS["default"]))


def test_cuda_device_is_used_or_raises():
    if (found := LoopDetector().device).name == "cuda":
        assert LoopDetector(device="cuda").device.name == "cuda"
    else:
        with pytest.raises(DenseLoopError) as raised:
            LoopDetector(device="cuda")
        assert found.reason in str(raised.value)
