"""The GPU's threads, batches and bound buffers, with the CPU provider standing in for CUDA."""

import threading
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest

from denseloop_ros import DenseLoopError, Frame, LoopDetector
from denseloop_ros.errors import InferenceError
from denseloop_ros.evaluate.scoring import score_loops
from denseloop_ros.evaluate.truth import read_truth
from denseloop_ros.features import cuda, runtime
from denseloop_ros.features.device import InferenceRunner
from denseloop_ros.features.extractor import FeatureExtractor
from denseloop_ros.features.runtime import BoundNetwork, Network
from denseloop_ros.io.source import open_source
from denseloop_ros.presets import DEFAULT
from denseloop_ros.runtime.frame_queue import FrameQueue
from denseloop_ros.runtime.health import HealthMonitor
from denseloop_ros.runtime.statistics import FrameStatistics
from denseloop_ros.runtime.status import Level
from denseloop_ros.runtime.worker import DetectionWorker
from denseloop_ros.settings import Settings
from denseloop_ros.sim import Drive

DRIVE = Drive()


@cache
def render_images():
    return [DRIVE[index].image for index in (*range(24), *range(56, 66))]


class FakeGpu:
    def __init__(self):
        self.threads = defaultdict(set)  # The threads that ran each bound graph.
        self.runs_left = float("inf")


@pytest.fixture
def gpu(monkeypatch):
    gpu, run = FakeGpu(), BoundNetwork._run_session

    def run_and_record(network, inputs):
        gpu.threads[network].add(threading.current_thread())
        gpu.runs_left -= 1
        if gpu.runs_left < 0:
            raise RuntimeError("CUDA failure 719")
        return run(network, inputs)

    monkeypatch.setitem(runtime.PROVIDERS, "cuda", runtime.PROVIDERS["cpu"])
    monkeypatch.setattr(cuda, "load_libraries", lambda device: None)
    monkeypatch.setattr("denseloop_ros.common.threads.count_cores", lambda: 16)
    monkeypatch.setattr(BoundNetwork, "_run_session", run_and_record)
    return gpu


def list_loops(results):
    return [(r.loop.query_id, r.loop.match_id, r.loop.score) for r in results if r.loop]


def test_sixteen_threads_share_one_gpu_thread_and_find_the_same_loops(gpu, dataset_directory):
    stream = dataset_directory / "office_loop"
    frames = list(open_source(stream / "frames").frames())
    with LoopDetector() as detector:
        assert detector.device.name == "cuda"
        offline = list_loops(detector.run(frames))
        detector.reset()
        assert list_loops(map(detector.process, frames)) == offline
    scored = score_loops(read_truth(stream), offline)
    assert scored.false == [] and scored.recall > 0.9
    assert len(set.union(*gpu.threads.values())) == 1


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_rig_of_any_size_needs_no_new_graph_and_keeps_its_order(gpu, preset, monkeypatch):
    with LoopDetector(preset=preset) as detector:
        monkeypatch.setattr(Network, "__init__", None)
        single_hashes = [detector.process(image).keyframe.hash for image in render_images()[:17]]
        for cameras in 2, 5, 17:
            detector.reset()
            rig = [Frame(image, camera=str(n)) for n, image in enumerate(render_images()[:cameras])]
            for result, hash in zip(detector.process_batch(rig), single_hashes, strict=False):
                assert np.unpackbits(result.keyframe.hash ^ hash).sum() <= 8


def test_bound_network_rejects_a_second_thread(gpu):
    with LoopDetector():
        network = next(iter(gpu.threads))
    with pytest.raises(InferenceError, match="does not own it"):
        network.warm_up()


@pytest.mark.parametrize("offline", [False, True])
def test_gpu_failure_loses_no_frame(gpu, offline, caplog):
    with LoopDetector(threads=2) as detector:
        gpu.runs_left = 1
        results = list(
            detector.run(render_images()) if offline else map(detector.process, render_images())
        )
    assert [result.origin.id for result in results if result.keyframe] == list(range(34))
    assert len(list_loops(results)) >= 7
    assert caplog.text.count("continues on the CPU") == 1

    statistics = FrameStatistics()
    frame_queue = FrameQueue(statistics, lossless=False)
    health = HealthMonitor(
        detector, frame_queue, DetectionWorker(detector, frame_queue, statistics), statistics
    ).get_status([], Counter())
    assert (health.level, health.values["device"]) == (Level.WARN, "cpu")
    assert "CUDA failure 719" in health.message


def test_only_auto_falls_back_to_the_cpu(gpu):
    with LoopDetector(device="cuda") as detector:
        gpu.runs_left = 0
        with pytest.raises(InferenceError, match="CUDA failure"):
            detector.process(render_images()[0])
    with pytest.raises(DenseLoopError, match=r"device: cannot use cuda: .*CUDA failure"):
        LoopDetector(device="cuda")
    assert LoopDetector().device.name == "cpu"


@pytest.mark.parametrize(
    ("driver", "built_for", "python", "expected"),
    [
        (11, 12, (3, 12), "driver for CUDA 12"),
        (12, 13, (3, 12), "[cuda,cudnn]>=1.21,<1.27"),
        (13, 12, (3, 12), "[cuda,cudnn]>=1.21,<1.27"),
        (13, None, (3, 10), "[cuda,cudnn]>=1.21,<1.27"),
        (13, 13, (3, 12), "[cuda,cudnn]>=1.28"),
    ],
)
def test_install_remedy_matches_the_driver(driver, built_for, python, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "get_runtime_cuda_version", lambda: built_for)
        patch.setattr("sys.version_info", python)
        remedy = cuda.get_install_remedy(driver)
    assert expected in remedy


def test_driver_older_than_the_runtime_is_reported(monkeypatch):
    monkeypatch.setattr(cuda.ort, "get_available_providers", runtime.PROVIDERS.values)
    monkeypatch.setattr(cuda, "get_driver_cuda_version", lambda: 12)
    monkeypatch.setattr(cuda, "get_runtime_cuda_version", lambda: 13)
    assert "needs CUDA 13, and the driver has 12" in LoopDetector().device.reason


def test_load_error_is_raised_where_onnx_runtime_ignores_enable_fallback(monkeypatch, capsys):
    session_class = onnxruntime.InferenceSession
    initialize = session_class.__init__

    def fail_first_load(session, *_):
        session._fallback_providers = [runtime.PROVIDERS["cpu"]]
        monkeypatch.setattr(session_class, "_create_inference_session", lambda *_: None)
        raise RuntimeError("CUDA failure 2: out of memory")

    # As before version 1.23, keywords have no effect on the fallback.
    monkeypatch.setattr(session_class, "__init__", lambda *values, **_: initialize(*values))
    monkeypatch.setattr(session_class, "_create_inference_session", fail_first_load)
    with pytest.raises(InferenceError, match="did not load: CUDA failure 2"):
        Network(onnx.ModelProto(), "cuda", 1)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_cuda_provider_has_tf32_disabled(device, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    options = dict(runtime._make_provider_list(device))
    assert options[runtime.PROVIDERS["cuda"]]["use_tf32"] == "0"


@pytest.mark.parametrize(
    ("libraries", "expected"),
    [
        (["libabsent.so.10"], r"libabsent\.so\.10 did not load.*install TensorRT"),
        ([], "engine build failed"),
    ],
)
def test_tensorrt_failure_names_a_missing_library(libraries, expected, monkeypatch):
    def fail_to_build(*_):
        raise InferenceError("engine build failed")

    monkeypatch.setattr(cuda, "load_libraries", lambda device: None)
    monkeypatch.setattr(cuda, "TENSORRT_LIBRARIES", libraries)
    with pytest.raises(DenseLoopError, match=f"cannot use tensorrt: {expected}"):
        InferenceRunner(fail_to_build, "tensorrt", 1)


def test_fixed_batch_graph_has_no_dynamic_shape_operator(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    model = FeatureExtractor(DEFAULT, Settings(device="cpu"), 1)._build_graph(4, on_cpu=False)
    onnxruntime.InferenceSession(model.SerializeToString(), options, [runtime.PROVIDERS["cpu"]])
    kinds = {node.op_type for node in onnx.load(tmp_path / "folded.onnx").graph.node}
    assert "Conv" in kinds and not kinds & {"Shape", "Range"}
