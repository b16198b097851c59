"""The launch files under `ros2 launch`, or under fake_launch.py where that is not installed."""

import shutil
import sys
from pathlib import Path

import pytest
from ament_index_python import get_package_share_directory
from denseloop_ros.msg import LoopClosure
from localizing_robot import CAMERA_POSE
from rcl_interfaces.srv import GetParameters
from rclpy.parameter import parameter_value_to_python
from running_detector import DRIVE, get_frames, get_id_pairs
from tf2_msgs.msg import TFMessage

from denseloop_ros.localization.export import read_layout
from denseloop_ros.nodes.replay import Player

SHARE = Path(get_package_share_directory("denseloop_ros"))
README = Path(__file__).parents[2] / "README.md"
FAKE_LAUNCH = sys.executable, Path(__file__).with_name("fake_launch.py")
ROS2_LAUNCH = ("ros2", "launch") if shutil.which("ros2") else FAKE_LAUNCH
BRINGUP_LAUNCH_FILE = f"""
from launch import LaunchDescription
from launch.actions import *
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import PushRosNamespace, SetParameter
from launch.launch_description_sources import AnyLaunchDescriptionSource

def include(name, **arguments):
    source = AnyLaunchDescriptionSource(f"{SHARE}/launch/{{name}}.launch.py")
    return IncludeLaunchDescription(source, launch_arguments=arguments.items())

def generate_launch_description():
    parent = dict(map="depot.yaml", model="waffle", params_file="nav2.yaml", namespace="one")
    config = "{SHARE}/config/denseloop.yaml"
    later = dict(robot="later", device="/dev/ttyUSB0", name="lidar")
    return LaunchDescription([
        *(DeclareLaunchArgument(name, default_value=value) for name, value in parent.items()),
        PushRosNamespace(LaunchConfiguration("namespace")),
        SetParameter("autostart", True),
        include("denseloop", image="/eye", params_file=config, threads="1"),
        OpaqueFunction(function=lambda context: [include("pose_graph", map_frame="world")]),
        *(DeclareLaunchArgument(name, default_value=value) for name, value in later.items()),
        LogInfo(msg=["after us:", *(LaunchConfiguration(name) for name in ("map", *later))]),
    ])
"""


def start_launch(domain, *arguments):
    # Without --noninteractive, it expects the terminal to send SIGINT to the nodes.
    return domain.start_process(*ROS2_LAUNCH, "--noninteractive", *arguments)


def get_parameters(domain, node, *names):
    request = GetParameters.Request(names=names)
    answer = domain.call_service(GetParameters, f"{node}/get_parameters", request)
    return [parameter_value_to_python(value) for value in answer.values]


def test_readme_launch_command_publishes_loops(domain):
    lines = README.read_text(encoding="utf-8").splitlines()
    command = next(line for line in lines if line.startswith("ros2 launch")).partition("#")[0]
    loops = domain.collect_messages(LoopClosure, "/loop_closures")
    run = start_launch(domain, *command.split()[2:])
    domain.wait_until(lambda: "Detecting loops on /camera/image_raw." in run.log)
    Player(domain.node).play_frames(get_frames())
    domain.wait_until(lambda: len(loops) >= 8, "loops")
    assert all(DRIVE.is_true_loop(*pair) for pair in get_id_pairs(loops))
    assert run.stop_with_signal() == 0 and "process has died" not in run.log
    assert f"Received {len(DRIVE)} frames, processed {len(DRIVE)}" in run.log


def test_rtabmap_launch_starts_bridge(domain):
    run = start_launch(domain, "denseloop_ros", "rtabmap.launch.py", "rtabmap:=/slam/rtabmap")
    domain.wait_until(lambda: "waiting for RTAB-Map at /slam/rtabmap" in run.log)
    assert get_parameters(domain, "/rtabmap_bridge", "rtabmap") == ["/slam/rtabmap"]
    assert run.stop_with_signal() == 0 and "process has died" not in run.log


def test_included_launch_files_isolate_arguments_from_parent(domain, tmp_path):
    (tmp_path / "up.launch.py").write_text(BRINGUP_LAUNCH_FILE)
    run = start_launch(domain, tmp_path / "up.launch.py", "use_sim_time:=True")
    domain.wait_until(
        lambda: "Detecting loops on /eye" in run.log and "Correcting /one/odom" in run.log
    )
    assert "after us:depot.yamllater/dev/ttyUSB0lidar" in run.log
    assert "not the parent's map, model, namespace." in run.log
    assert "pose_graph cannot tell passed arguments from inherited ones" in run.log
    names = ("map", "model", "threads", "use_sim_time")
    assert get_parameters(domain, "/one/denseloop", *names) == ["", "", 1, True]
    assert get_parameters(domain, "/one/pose_graph", "map_frame", "use_sim_time") == ["world", True]
    assert run.stop_with_signal() == 0 and "process has died" not in run.log


@pytest.mark.parametrize(
    ("file", "name", "value"), [("denseloop", "threshold", 0.7), ("pose_graph", "map_frame", "12")]
)
def test_launch_arguments_override_shared_params_file(domain, file, name, value):
    arguments = [f"params_file:={SHARE}/config/denseloop.yaml", f"{name}:={value}", "odometri:=x"]
    arguments += ["name:=mine", "namespace:=two", "log_level:=warn"]
    run = start_launch(domain, SHARE / "launch" / f"{file}.launch.py", *arguments)
    domain.wait_until(lambda: domain.node.count_publishers("/diagnostics"))
    assert get_parameters(domain, "/two/mine", name) == [value]
    assert "did you mean 'odometry'?" in run.log and "] [INFO] [" not in run.log
    assert run.stop_with_signal() == 0


def test_localise_launch_starts_both_nodes_with_one_tf_publisher(domain, tmp_path):
    transforms = domain.collect_messages(TFMessage, "/tf")
    arguments = [f"save_map:={tmp_path}/site.map", f"camera_pose:={CAMERA_POSE}"]
    arguments += ["publish_tf:=true", "image:=/camera/image_raw", "rotation_noise:=0.02"]
    run = start_launch(domain, SHARE / "launch" / "localise.launch.py", *arguments)
    domain.wait_until(lambda: "Detecting loops" in run.log and "Correcting /odom" in run.log)
    for node in ("/denseloop", "/pose_graph"):
        assert get_parameters(domain, node, "odometry", "rotation_noise") == ["odom", 0.02]
    player = Player(domain.node)
    for frame in get_frames()[:5]:
        player.play_frames([frame])
    domain.wait_until(lambda: len(transforms) >= 3)
    assert run.stop_with_signal() == 0 and "process has died" not in run.log
    stamps = [each.transforms[0].header.stamp.sec for each in transforms]
    assert len(stamps) == len(set(stamps)) and read_layout(tmp_path / "site.map").poses


@pytest.mark.parametrize(
    ("file", "text"),
    [("denseloop", "'0.5'"), ("pose_graph", "'loop_closures'"), ("rtabmap", "'rtabmap_bridge'")],
)
def test_show_args_lists_real_defaults(domain, file, text):
    run = start_launch(domain, SHARE / "launch" / f"{file}.launch.py", "--show-args")
    assert run.wait_for_exit() == 0 and f"(default: {text})" in run.log
