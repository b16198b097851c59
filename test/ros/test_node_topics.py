"""Camera inputs: every encoding and QoS, bad frames and clock faults."""

import array
import signal
import threading
import time

import cv2
import numpy as np
from io_samples import ENCODINGS, encode_image_file, encode_pixels, make_raw_message
from nav_msgs.msg import Odometry
from running_detector import (
    BEST_EFFORT,
    DRIVE,
    ERROR,
    LATCHED,
    OK,
    REPLAY,
    TOPIC,
    WARN,
    RunningDetector,
    get_frames,
    get_id_pairs,
    make_frame_message,
)
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from denseloop_ros.nodes.convert import make_camera_info_message, make_header, make_image_message
from denseloop_ros.nodes.replay import Player
from denseloop_ros.sim import Drive


def make_raw_image(rows, encoding, stamp_ns, **options):
    source = make_raw_message(rows, encoding, **options)
    fields = ("height", "width", "encoding", "is_bigendian", "step")
    data = array.array("B", source.data.tobytes())
    return Image(header=make_header(stamp_ns), data=data, **{f: getattr(source, f) for f in fields})


def make_compressed_image(frame, suffix=".jpg", keep=1.0):
    data = encode_image_file(frame.image, suffix)
    data = array.array("B", data[: int(len(data) * keep)])
    return CompressedImage(header=make_header(frame.stamp_ns), format=suffix[1:], data=data)


def test_every_encoding_and_size_yields_loops_without_cv_bridge(domain, tmp_path):
    def encode_frame(frame):
        image, stamp = frame.image, frame.stamp_ns
        revisit_index = frame.id - drive.lap_start(1)
        if revisit_index < 0:
            return make_image_message(image, make_header(stamp))
        if revisit_index >= len(ENCODINGS) + 3:
            return make_image_message(cv2.resize(image, None, fx=2, fy=2), make_header(stamp))
        if revisit_index >= len(ENCODINGS):  # 10, 12 and 14 bits.
            scale = 4 ** (revisit_index - len(ENCODINGS) + 1)
            return make_raw_image(
                encode_pixels(image, "mono8").astype(np.uint16) * scale, "mono16", stamp
            )
        encoding = ENCODINGS[revisit_index]
        return make_raw_image(
            encode_pixels(image, encoding),
            encoding,
            stamp,
            padding=revisit_index % 3 * 8,
            big_endian=revisit_index % 2,
        )

    drive = Drive(laps=1.6)
    node = RunningDetector(domain, program="import sys; sys.modules['cv_bridge'] = None")
    node.send_messages(domain.create_matched_publisher(Image, TOPIC), map(encode_frame, drive))
    loops = node.wait_for_loops()
    assert node.wait_until_idle()["refused"] == 0
    assert all(drive.is_true_loop(*pair) for pair in get_id_pairs(loops))
    revisits = set(range(drive.lap_start(1), len(drive)))
    assert len(revisits - {loop.query_id for loop in loops}) <= 3


def test_node_falls_back_to_compressed_topic(domain):
    node = RunningDetector(domain)
    publisher = domain.create_matched_publisher(CompressedImage, f"{TOPIC}/compressed")
    messages = [
        make_compressed_image(frame, (".jpg", ".png")[frame.id % 2]) for frame in get_frames()
    ]
    messages[20] = make_compressed_image(get_frames()[20], keep=0.5)
    node.send_messages(publisher, messages)
    loops = node.wait_for_loops()
    assert len(loops) >= 8 and all(DRIVE.is_true_loop(*pair) for pair in get_id_pairs(loops))
    assert node.wait_until_idle()["refused"] == 1
    assert "Skipped frame 20" in node.process.log


def test_bad_frames_are_counted_by_cause_and_logged_once(domain):
    node = RunningDetector(domain)
    publisher = domain.create_matched_publisher(Image, TOPIC)
    short, mislabelled, huge = make_frame_message(0), make_frame_message(0), make_frame_message(0)
    short.data = short.data[:1000]
    mislabelled.encoding = "jpeg"
    huge.width = huge.height = 2**31
    depth = make_image_message(get_frames()[0].depth, short.header)
    node.send_messages(publisher, [short, mislabelled, depth, huge] * 3)

    health = node.wait_until_idle()
    assert (health["refused"], health["processed"], health["level"]) == (12, 0, ERROR)
    for cause in ("truncated", "encoding", "depth"):
        assert health[f"refused_{cause}"] == 3
    assert node.process.log.count("Skipped frame") == 4
    for text in ("but has 1000", "'jpeg' is not supported", "is depth, not a camera"):
        assert text in node.process.log

    node.send_messages(publisher, [make_frame_message(1), short])
    health = node.wait_until_idle()
    assert (health["processed"], health["level"]) == (1, WARN)


def test_node_reports_missing_camera_and_follows_publisher_qos(domain):
    domain.node.create_publisher(Image, "/other/image_color", 1)
    domain.node.create_publisher(Image, "/other/denseloop/loop_image", 1)
    node = RunningDetector(domain)
    node.wait_for_log(f"No frames on {TOPIC}: nobody publishes it")
    assert "Image topics that exist: /other/image_color." in node.process.log
    assert node.wait_for_diagnostics()["level"] == WARN

    small = [
        make_image_message(f.image[::2, ::2], make_header(f.stamp_ns)) for f in get_frames()[:3]
    ]
    for qos, image in zip((BEST_EFFORT, 10, BEST_EFFORT), small, strict=True):
        publisher = domain.node.create_publisher(Image, TOPIC, qos)
        node.publish_until_received(publisher, image)
        if qos == 10:
            node.wait_for_log("as Image, reliable")
        domain.node.destroy_publisher(publisher)
    assert node.wait_for_diagnostics()["level"] == OK


def test_incompatible_qos_setting_is_reported(domain):
    domain.node.create_publisher(Image, TOPIC, BEST_EFFORT)
    RunningDetector(domain, qos="reliable").wait_for_log(
        "published best effort, but 'qos' is reliable"
    )


def test_latched_camera_info_yields_loop_poses(domain):
    info = domain.node.create_publisher(CameraInfo, "/camera/camera_info", LATCHED)
    info.publish(make_camera_info_message(DRIVE.calibration, make_header(0)))
    node = RunningDetector(domain, depth="/camera/depth")
    images, depths = (
        domain.create_matched_publisher(Image, topic) for topic in (TOPIC, "/camera/depth")
    )
    for frame in get_frames()[:-6]:
        depths.publish(make_image_message(frame.depth, make_header(frame.stamp_ns)))
        node.send_messages(images, [make_frame_message(frame.id)])
    assert any(loop.has_pose for loop in node.wait_for_loops())


def test_frame_flood_keeps_newest_frame_and_counts_drops(domain):
    node = RunningDetector(domain, program=SLOW)
    publisher = domain.create_matched_publisher(Image, TOPIC)
    for frame in get_frames()[:50]:
        publisher.publish(make_frame_message(frame.id))
        time.sleep(0.02)
    node.wait_for_log(f"processing {DRIVE.stamp_ns(49)}")
    health = node.wait_until_idle()
    assert health["processed"] < 15
    assert health["processed"] + health["dropped_busy"] == health["received"]


SLOW = """
import time
from denseloop_ros.detector import LoopDetector
process = LoopDetector.process_batch
def process_slowly(self, frames):
    print("processing", frames[0].stamp_ns, flush=True)
    time.sleep(0.5)
    return process(self, frames)
LoopDetector.process_batch = process_slowly
"""


def test_max_rate_drops_frames(domain):
    node = RunningDetector(domain, max_rate=0.01)
    node.send_messages(
        domain.create_matched_publisher(Image, TOPIC), map(make_frame_message, range(5))
    )
    health = node.wait_until_idle()
    assert (health["processed"], health["dropped_max_rate"]) == (1, 4)


def test_suspended_node_does_not_block_other_subscribers(domain):
    node = RunningDetector(domain)
    others = domain.collect_messages(Image, TOPIC)
    publisher = domain.node.create_publisher(Image, TOPIC, 10)
    domain.wait_until(lambda: publisher.get_subscription_count() == 2)
    node.process.popen.send_signal(signal.SIGSTOP)
    for index in range(50):
        publisher.publish(make_frame_message(index))
        domain.wait_until(lambda index=index: len(others) > index, f"frame {index}")
    node.process.popen.send_signal(signal.SIGCONT)
    node.publish_until_received(publisher, make_frame_message(50))


def test_backward_time_jump_starts_session_that_matches_previous(domain):
    node = RunningDetector(domain)
    node.play_frames(get_frames()[:30])
    assert not node.loops
    loops = node.play_frames(get_frames()[:15])
    assert len(loops) >= 10
    assert {(loop.query_session, loop.match_session) for loop in loops} == {(1, 0)}
    assert all(abs(query - match) <= 1 for query, match in get_id_pairs(loops))
    assert node.process.log.count("Time jumped back") == 1


def test_zero_stamps_and_missing_clock_are_logged_once(domain):
    node = RunningDetector(domain, use_sim_time=True)
    node.send_messages(
        domain.create_matched_publisher(Image, TOPIC),
        [make_frame_message(frame.id, 0) for frame in get_frames()],
    )
    loops = node.wait_for_loops()
    assert len(loops) >= 8 and all(DRIVE.is_true_loop(*pair) for pair in get_id_pairs(loops))
    node.wait_for_log("no /clock")
    assert node.process.log.count("stamps are zero") == node.process.log.count("no /clock") == 1


def test_fixed_rate_replay_waits_for_image_subscriber(domain):
    domain.collect_messages(Odometry, "/odom")
    player = threading.Thread(target=Player(domain.node).play_frames, args=(get_frames()[:3], 20))
    player.start()
    domain.wait_until(lambda: domain.node.count_publishers("/camera/image_raw"))
    time.sleep(1)  # A detector that is slower to start than the pose graph.
    images = domain.collect_messages(Image, "/camera/image_raw")
    player.join()
    domain.wait_until(lambda: len(images) == 3, timeout_s=10)


def test_fixed_rate_replay_needs_no_node_and_keeps_damaged_frame_id(domain, tmp_path):
    directory = tmp_path / "frames"
    directory.mkdir()
    for frame in get_frames()[:4]:
        data = encode_image_file(frame.image, ".png")
        (directory / f"{frame.id}.png").write_bytes(data[:100] if frame.id == 2 else data)
    images = domain.collect_messages(Image, "/eye/image_raw")
    replay = domain.start_process(*REPLAY, directory, "--rate", 20, "--namespace", "/eye")
    assert replay.wait_for_exit() == 0, replay.log
    domain.wait_until(lambda: len(images) == 4)
    assert [image.width for image in images] == [320, 320, 0, 320]
    assert bytes(images[3].data) == get_frames()[3].image.tobytes()
    assert images[3].header.stamp.nanosec == 150_000_000
    assert "Frame 2 is damaged" in replay.log
