"""The transport between a camera and the node: discovery, shared memory, loss and queues."""

import os
import shutil
import signal
import socket
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from denseloop_ros.msg import Keyframe
from ffmpeg_image_transport_msgs.msg import FFMPEGPacket
from foxglove_msgs.msg import CompressedVideo
from io_samples import (
    encode_image_file,
    encode_pixels,
    encode_video_packets,
    make_raw_message,
    make_zstd_message,
)
from running_detector import (
    BEST_EFFORT,
    DRIVE,
    ERROR,
    LATCHED,
    TOPIC,
    WARN,
    RunningDetector,
    get_frames,
    get_id_pairs,
    make_frame_message,
)
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from denseloop_ros.nodes import shared_memory
from denseloop_ros.nodes.convert import make_camera_info_message, make_header, make_image_message

COMPRESSED_CAMERA = f"""
import time, cv2, rclpy
from sensor_msgs.msg import CompressedImage
from denseloop_ros.sim import Drive
rclpy.init()
node = rclpy.create_node("camera")
publisher = node.create_publisher(CompressedImage, "{TOPIC}/compressed", 10)
jpeg = cv2.imencode(".jpg", Drive()[0].image)[1].tobytes()
while rclpy.ok():
    publisher.publish(CompressedImage(format="jpeg", data=jpeg))
    time.sleep(0.1)
"""
RTABMAP = """
import rclpy
from rtabmap_msgs.srv import AddLink
rclpy.init()
node = rclpy.create_node("rtabmap")
node.create_service(AddLink, "~/add_link", lambda request, response: response)
while rclpy.ok():
    rclpy.spin_once(node, timeout_sec=0.2)
"""
SLOW = """
import time
from denseloop_ros.detector import LoopDetector
process = LoopDetector.process_batch
LoopDetector.process_batch = lambda self, frames: time.sleep({}) or process(self, frames)
"""


@pytest.fixture
def discovery_server(domain):
    """Starts a Fast DDS discovery server on loopback. Returns the environment of its clients."""
    if not (program := shutil.which("fastdds")):
        pytest.skip("Fast DDS's discovery server is not installed")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    domain.start_process(program, "discovery", "-i", 0, "-l", "127.0.0.1", "-p", port)
    return {"ROS_DISCOVERY_SERVER": f"127.0.0.1:{port}"}


def test_node_finds_compressed_camera_through_discovery_server(domain, discovery_server):
    node = domain.start_node(image=TOPIC, threads=1, env=discovery_server)
    domain.start_process(sys.executable, "-c", COMPRESSED_CAMERA, env=discovery_server)
    domain.wait_until(lambda: "stamps are zero" in node.log, "frames")
    assert f"Reading {TOPIC}/compressed" in node.log
    assert not domain.node.count_publishers("/loop_closures")  # So the server was in use.


def test_bridge_finds_rtabmap_through_discovery_server(domain, discovery_server):
    bridge = domain.start_node("rtabmap_bridge", threads=1, env=discovery_server)
    domain.start_process(sys.executable, "-c", RTABMAP, env=discovery_server)
    domain.wait_until(lambda: "found RTAB-Map at /rtabmap" in bridge.log)


@pytest.mark.parametrize(
    ("free", "before", "after"),
    [
        (4000, None, "fastdds.xml"),
        (64, None, "fastdds_small.xml"),
        (64, "/ws/denseloop_ros/nodes/fastdds.xml", "fastdds_small.xml"),
        (20, "/ws/denseloop_ros/nodes/fastdds.xml", ""),
        (4000, "/home/me/fastdds.xml", "/home/me/fastdds.xml"),
    ],
)
def test_fastdds_profile_fits_free_shared_memory(monkeypatch, free, before, after):
    variable = shared_memory.get_profile_variable()
    environment = {"AMENT_PREFIX_PATH": os.environ["AMENT_PREFIX_PATH"]}
    monkeypatch.setattr(os, "environ", environment | ({variable: before} if before else {}))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free * 2**20))
    shared_memory.select_fastdds_profile()
    selected = os.environ.get(variable, "")
    assert selected == after or (after and selected.endswith(f"/nodes/{after}"))


@pytest.mark.parametrize(
    ("qos", "lossless", "level"), [(BEST_EFFORT, False, WARN), (1, True, ERROR)]
)
def test_lost_messages_are_counted_and_remedy_is_reported(domain, qos, lossless, level):
    publisher = domain.node.create_publisher(Image, TOPIC, qos)
    node = RunningDetector(domain, lossless=lossless)
    node.publish_until_received(publisher, make_frame_message(0))
    before = node.wait_until_idle()
    node.process.popen.send_signal(signal.SIGSTOP)
    for index in range(8):  # More than the shared memory holds.
        publisher.publish(
            make_image_message(np.zeros((3000, 3000), np.uint8), make_header(index + 10**12))
        )
    node.process.popen.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    publisher.publish(make_frame_message(1, 2 * 10**12))
    sent = before["received"] + before["lost"] + 9
    health = node.wait_for_diagnostics(lambda health: health["received"] + health["lost"] == sent)
    assert health["lost"] > before["lost"] and health["level"] == level
    assert f"on {TOPIC} were lost" in health["message"] and "shared memory" in health["message"]
    node.wait_for_log("were lost on the way")


def start_with_queued_keyframes(domain, frame_time_s):
    node = RunningDetector(domain, SLOW.format(frame_time_s), keyframes="/keyframes")
    publisher = domain.create_matched_publisher(Keyframe, "/keyframes")
    node.call_trigger("pause")
    for index in range(12):
        publisher.publish(Keyframe(id=index, image=make_frame_message(index)))
    assert node.wait_for_diagnostics(lambda health: health["received"] == 12)["waiting"] == 12
    return node


def test_keyframes_stay_queued_while_paused_and_finish_at_shutdown(domain):
    node = start_with_queued_keyframes(domain, 0.05)
    node.call_trigger("resume")
    domain.wait_until(lambda: node.done_count)
    node.process.popen.send_signal(signal.SIGINT)
    assert node.process.stop_with_signal() == 0  # As under `ros2 launch`, the signal comes twice.
    assert "Received 12 frames, processed 12" in node.process.log


LOW_MEMORY = """
import psutil, types
psutil.virtual_memory = lambda: types.SimpleNamespace(available=2_000_000)
"""


def test_lossless_queue_warns_early_and_stays_within_available_memory(domain):
    node = RunningDetector(domain, LOW_MEMORY, keyframes="/keyframes")
    publisher = domain.create_matched_publisher(Keyframe, "/keyframes")
    node.call_trigger("pause")
    publisher.publish(Keyframe(id=0, image=make_frame_message(0)))
    health = node.wait_for_diagnostics(lambda health: health["queue_mb"])
    assert (health["level"], health["dropped"]) == (WARN, 0)
    assert "drops new ones above 1 MB" in health["message"]
    node.wait_for_log("drops new ones above 1 MB")

    for index in range(1, 12):
        publisher.publish(Keyframe(id=index, image=make_frame_message(index)))
    health = node.wait_for_diagnostics(lambda health: health["received"] == 12)
    assert health["level"] == ERROR and health["dropped_overflow"] >= 4
    assert 0.9 <= health["queue_mb"] <= health["queue_limit_mb"] <= 2


def test_second_sigint_drops_queued_frames(domain):
    node = start_with_queued_keyframes(domain, 1)
    node.process.popen.send_signal(signal.SIGINT)
    node.wait_for_log("Finishing 12 frames")
    time.sleep(1.1)
    assert node.process.stop_with_signal() == 0
    assert "processed 12" not in node.process.log


def make_video_packet(message_type, codec, data, header):
    if message_type is FFMPEGPacket:
        return FFMPEGPacket(header=header, encoding=f"libx{codec[1:]}", data=data)
    if message_type is CompressedVideo:
        return CompressedVideo(timestamp=header.stamp, format=codec, data=data)
    return CompressedImage(header=header, format=codec, data=data)


@pytest.mark.parametrize(
    ("suffix", "message_type", "codec"),
    [
        ("/compressed", CompressedImage, "h264"),
        ("/compressed", FFMPEGPacket, "h264"),  # As depthai-ros publishes it.
        ("/ffmpeg", FFMPEGPacket, "h265"),
        ("/foxglove", CompressedVideo, "h264"),
    ],
)
def test_video_decodes_from_mid_stream_and_across_pause(domain, suffix, message_type, codec):
    packets = [
        make_video_packet(message_type, codec, data, make_header(DRIVE.stamp_ns(index)))
        for index, data in encode_video_packets([frame.image for frame in get_frames()], codec)
    ]
    node = RunningDetector(domain)
    publisher = domain.create_matched_publisher(message_type, TOPIC + suffix)
    node.send_messages(publisher, packets[7:32])
    node.call_trigger("pause")
    node.send_messages(publisher, packets[32:34])
    node.call_trigger("resume")
    node.send_messages(publisher, packets[34:])
    loops, health = node.wait_for_loops(), node.wait_until_idle()
    assert (health["refused"], health["refused_video"], health["dropped"]) == (3, 3, 2)
    assert loops and all(DRIVE.is_true_loop(q + 7, m + 7) for q, m in get_id_pairs(loops))


def test_zstd_color_with_compressed_depth_yields_loop_poses(domain):
    info = domain.node.create_publisher(CameraInfo, "/camera/camera_info", LATCHED)
    info.publish(make_camera_info_message(DRIVE.calibration, make_header(0)))
    empty_depths = domain.node.create_publisher(CompressedImage, "/depth/compressed", 10)
    node = RunningDetector(domain, depth="/depth")
    node.wait_for_log("Reading /depth/compressed as")
    depths = domain.create_matched_publisher(CompressedImage, "/depth/compressedDepth")
    images = domain.create_matched_publisher(CompressedImage, f"{TOPIC}/zstd")
    for frame in get_frames()[:-6]:
        header = make_header(frame.stamp_ns)
        png = bytes(12) + encode_image_file((frame.depth * 1000).astype(np.uint16), ".png")
        empty_depths.publish(CompressedImage(header=header, format="16UC1; jpeg compressed"))
        depths.publish(
            CompressedImage(header=header, format="16UC1; compressedDepth png", data=png)
        )
        packed = make_zstd_message(make_raw_message(encode_pixels(frame.image, "bgr8"), "bgr8"))
        node.send_messages(
            images, [CompressedImage(header=header, format="zstd", data=bytes(packed.data))]
        )
    assert any(loop.has_pose for loop in node.wait_for_loops())
