"""Measures the node's overhead over the Python interface, its 1080p latency, and its idle load.

make build && tools/in-ros python bench/node_latency.py [overhead] [backlog] [idle]
"""

import argparse
import queue
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import psutil
from sensor_msgs.msg import Image

sys.path.append(str(Path(__file__).parents[1] / "test" / "ros"))
from denseloop_ros.msg import LoopClosure
from ros_domain import RosTestDomain
from running_detector import TOPIC, RunningDetector

from denseloop_ros import LoopDetector
from denseloop_ros.nodes.convert import make_header, make_image_message
from denseloop_ros.sim import Drive

THREAD_COUNT = 2
SIZES = [(320, 240), (640, 480), (1920, 1080)]


def measure_overhead(domain, size):
    """Time each frame in Python and then in the node, so that both run under the same load."""
    node = RunningDetector(domain, threads=THREAD_COUNT)
    arrival_times = queue.Queue()
    domain.node.create_subscription(
        LoopClosure, "/loop_closures", lambda _: arrival_times.put(time.perf_counter()), 100
    )
    publisher = domain.create_matched_publisher(Image, TOPIC)
    python_latencies_s, ros_latencies_s = [], []
    with LoopDetector(threads=THREAD_COUNT) as detector:
        for frame in Drive(width=min(size[0], 640), laps=3):
            image = cv2.resize(frame.image, size)
            message = make_image_message(image, make_header(frame.stamp_ns))
            start = time.perf_counter()
            loop = detector.process(image).loop
            sent = time.perf_counter()
            publisher.publish(message)
            if loop:
                python_latencies_s.append(sent - start)
                ros_latencies_s.append(arrival_times.get(timeout=30) - sent)
            domain.wait_until(lambda frame=frame: node.done_count > frame.id)
    ratio = statistics.median(
        b / a for a, b in zip(python_latencies_s, ros_latencies_s, strict=True)
    )
    print(
        f"{size[0]}×{size[1]}, publish to loop: {ratio:.2f}× the Python interface "
        f"({statistics.median(ros_latencies_s) * 1e3:.1f} and "
        f"{statistics.median(python_latencies_s) * 1e3:.1f} ms, "
        f"{len(ros_latencies_s)} loops)"
    )


def measure_backlog(domain, duration_s=30, rate_hz=30):
    """Every frame is a new view, which is the worst case."""
    messages = [
        make_image_message(cv2.resize(f.image, (1920, 1080)), make_header(0)) for f in Drive()
    ]
    node = RunningDetector(domain, threads=THREAD_COUNT)
    ages_s = []

    def record_age(loop):
        ages_s.append(time.time() - loop.header.stamp.sec - loop.header.stamp.nanosec / 1e9)

    domain.node.create_subscription(LoopClosure, "/loop_closures", record_age, 100)
    publisher = domain.create_matched_publisher(Image, TOPIC, qos=5)
    start = time.monotonic()
    for index in range(duration_s * rate_hz):
        time.sleep(max(0, start + index / rate_hz - time.monotonic()))
        message = messages[index % len(messages)]
        message.header = make_header(time.time_ns())
        publisher.publish(message)
    achieved_rate_hz = duration_s * rate_hz / (time.monotonic() - start)
    health = node.wait_until_idle()
    third = len(ages_s) // 3
    first, last = (statistics.median(part) * 1e3 for part in (ages_s[:third], ages_s[-third:]))
    print(
        f"1080p at {achieved_rate_hz:.1f} Hz for {duration_s} s: "
        f"a loop is {first:.0f} ms old in the first "
        f"third, {last:.0f} ms in the last, and at most {max(ages_s) * 1e3:.0f} ms; of "
        f"{duration_s * rate_hz} frames, {health['received']:.0f} were received and "
        f"{health['processed']:.0f} processed; {health['memory_mb']:.0f} MB"
    )


def measure_idle_load(domain, duration_s=30):
    node = RunningDetector(domain, threads=THREAD_COUNT)
    node.play_frames(Drive(laps=0.1))
    node.wait_for_log("No frames")
    process = psutil.Process(node.process.pid)
    process.cpu_percent()
    time.sleep(duration_s)
    print(f"Idle: {process.cpu_percent():.2f}% of a core")


if __name__ == "__main__":
    parts = {
        "overhead": [partial(measure_overhead, size=size) for size in SIZES],
        "backlog": [measure_backlog],
        "idle": [measure_idle_load],
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    for name in parser.parse_args().parts or parts:
        for measure in parts[name]:
            with tempfile.TemporaryDirectory() as directory, RosTestDomain(directory) as domain:
                measure(domain)
