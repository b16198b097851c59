"""Parameters, services and faults."""

import resource

import pytest
from ament_index_python import get_package_share_directory
from rcl_interfaces.srv import DescribeParameters, SetParameters
from rclpy.parameter import Parameter
from running_detector import (
    DRIVE,
    ERROR,
    TOPIC,
    WARN,
    RunningDetector,
    get_frames,
    make_frame_message,
)
from sensor_msgs.msg import Image

from denseloop_ros import LoopDetector
from denseloop_ros.runtime.settings import NodeSettings

LAP = DRIVE.lap_start(1)


def set_parameter(domain, name, value):
    request = SetParameters.Request(parameters=[Parameter(name, value=value).to_parameter_msg()])
    return domain.call_service(SetParameters, "/denseloop/set_parameters", request).results[0]


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"treshold": 0.6}, "'treshold': did you mean 'threshold'?"),
        ({"threshold": 1.5}, "setting 'threshold' should be less than or equal to 1"),
        ({"image": "/camera/2nd image"}, "setting 'image'"),
        ({"model": "/no/such.safetensors"}, "/no/such.safetensors"),
        ({"device": "cuda", "env": {"CUDA_VISIBLE_DEVICES": "-1"}}, "cuda"),
        ({"env": {"XDG_CACHE_HOME": "cache", "HF_HUB_OFFLINE": "1"}}, "denseloop fetch"),
    ],
)
def test_startup_error_exits_with_cause_and_no_traceback(domain, params, text, tmp_path):
    if "XDG_CACHE_HOME" in params.get("env", {}):
        params = {"preset": "imagenet", "env": params["env"] | {"XDG_CACHE_HOME": str(tmp_path)}}
    node = domain.start_node(**params)
    assert node.wait_for_exit() == 1
    assert text in node.log.splitlines()[-1]
    assert "Traceback" not in node.log


def test_shipped_config_starts_node_with_parameter_descriptors(domain):
    config = f"{get_package_share_directory('denseloop_ros')}/config/denseloop.yaml"
    command = ["python", "-c", "from denseloop_ros.nodes.detector.node import main; main()"]
    command += ["--ros-args", "--params-file", config, "--"]
    node = domain.start_node(
        command, namespace="robot", remap={"image": "/eye"}, threshold=1, depth=[]
    )
    request = DescribeParameters.Request(names=list(NodeSettings.model_fields))
    domain.wait_until(lambda: "Detecting loops on /eye." in node.log)
    answer = domain.call_service(
        DescribeParameters, "/robot/denseloop/describe_parameters", request
    )
    described = {each.name: each for each in answer.descriptors}
    assert all(described[name].description for name in NodeSettings.model_fields)
    assert described["threshold"].floating_point_range[0].to_value == 1
    assert described["threads"].integer_range[0].to_value == 256
    assert "best_effort" in described["qos"].additional_constraints
    domain.wait_until(lambda: domain.node.count_publishers("/robot/loop_closures"))


def test_threshold_and_cooldown_change_at_runtime(domain):
    node = RunningDetector(domain)
    assert "'threshold'" in set_parameter(domain, "threshold", 2).reason
    assert not set_parameter(domain, "preset", "paper").successful
    assert set_parameter(domain, "threshold", 1).successful
    assert not node.play_frames(get_frames()[: LAP + 6])

    assert set_parameter(domain, "threshold", NodeSettings().threshold).successful
    assert len(node.play_frames(get_frames()[LAP + 6 : LAP + 10])) >= 3
    before = len(node.loops)
    assert set_parameter(domain, "cooldown", 100).successful
    assert len(node.play_frames(get_frames()[LAP + 10 :])) <= before + 1


def test_pause_drops_frames_and_reset_starts_new_session(domain):
    node = RunningDetector(domain)
    node.play_frames(get_frames()[:12])
    node.call_trigger("pause")
    node.play_frames(get_frames()[12:15])
    health = node.wait_until_idle()
    assert (health["level"], health["processed"], health["dropped_paused"]) == (WARN, 12, 3)
    assert "Paused" in health["message"]

    node.call_trigger("resume")
    node.call_trigger("reset")
    assert node.wait_until_idle()["stored_keyframes"] == 0
    assert not node.play_frames(get_frames()[:30])  # The first twelve would have been revisits.
    loops = node.play_frames(get_frames()[LAP:])
    assert loops and {loop.match_session for loop in loops} == {1}
    assert all(DRIVE.is_true_loop(loop.query_id - 30 + LAP, loop.match_id) for loop in loops)


OUT_OF_MEMORY = """
import os
from onnxruntime import InferenceSession as Session
from onnxruntime.capi.onnxruntime_pybind11_state import RuntimeException
def make_failing(run):
    def call(*arguments, **options):
        if os.path.exists(os.environ["FLAG"]):
            raise RuntimeException("CUDA failure 2: out of memory")
        return run(*arguments, **options)
    return call
for name in ("run", "run_with_iobinding"):
    setattr(Session, name, make_failing(getattr(Session, name)))
"""


def test_node_tolerates_inference_failures_until_limit(domain, tmp_path):
    flag, path = tmp_path / "flag", tmp_path / "site.map"
    node = RunningDetector(domain, OUT_OF_MEMORY, env={"FLAG": str(flag)}, save_map=path)
    publisher = domain.create_matched_publisher(Image, TOPIC)
    flag.touch()
    node.send_messages(publisher, map(make_frame_message, range(3)))
    health = node.wait_until_idle()
    assert (health["level"], health["refused_inference"]) == (ERROR, 3)
    assert "out of memory" in health["message"]

    flag.unlink()
    node.send_messages(publisher, map(make_frame_message, range(3, 8)))
    health = node.wait_until_idle()
    assert health["level"] != ERROR and health["stored_keyframes"] > 0

    flag.touch()
    node.send_messages(publisher, map(make_frame_message, range(8, 28)))
    assert node.process.wait_for_exit() == 1
    assert "20 frames in a row failed" in node.process.log
    with LoopDetector(map=path) as detector:
        assert len(detector.store) == health["stored_keyframes"]


def test_full_disk_reports_error_and_detection_continues(domain, tmp_path):
    node = RunningDetector(domain, save_map=tmp_path / "site.map")
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    assert len(node.play_frames(get_frames())) >= 8
    assert (
        "cannot write"
        in node.wait_for_diagnostics(lambda health: health["level"] == ERROR)["message"]
    )
    assert node.process.stop_with_signal() == 1
