"""Sends 100,000 frames through the node, with bad frames, restarts, time jumps and stops.

make build && tools/in-ros python bench/node_soak.py [FRAMES]

Each tenth is two laps of another generated site as small video with jitter, for equal work.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from sensor_msgs.msg import Image

sys.path.append(str(Path(__file__).parents[1] / "test" / "ros"))
from ros_domain import RosTestDomain
from running_detector import TOPIC, RunningDetector

from denseloop_ros.metric.rigid import transform_to_vector
from denseloop_ros.nodes.convert import make_header, make_image_message
from denseloop_ros.nodes.replay import DetectorProgress
from denseloop_ros.sim import Drive
from denseloop_ros.sim.drive import MAX_LOOP_ANGLE_RAD, MAX_LOOP_DISTANCE_M

SITES = [Drive(seed=seed, rate=2, width=168) for seed in range(10)]
PARKED_FRACTION = 0.2
MAX_BYTES_PER_KEYFRAME = 24_000  # A keyframe's whole stored size, of which little is in memory.
ALLOCATOR_OVERHEAD_BYTES = 10e6


def generate_video(site, frame_count, rng):
    """Yield the drive index and the image of each frame. The robot parks once."""
    drive, parked_count = SITES[site], int(frame_count * PARKED_FRACTION)
    route = np.linspace(0, len(drive), frame_count - parked_count, endpoint=False).astype(int)
    route = np.sort([*route, *[len(drive) // 4] * parked_count])
    noise = rng.integers(-2, 3, (16, 120, 160, 3), np.int16)
    for index, repeats in zip(*np.unique(route, return_counts=True), strict=True):
        view = drive[index].image
        for x, y, noise_index in rng.integers((3, 3, 16), size=(repeats, 3)):
            yield (
                index,
                (view[y : y + 120, x : x + 160] + noise[noise_index]).clip(0, 255).astype("u1"),
            )


def corrupt_message(message, kind):
    if kind == 0:
        message.data = message.data[:1000]
    elif kind == 1:
        message.encoding = "16UC1"
    elif kind == 2:
        message.encoding = "h264"
    else:
        message.width = 2**31


def is_false_loop(loop):
    (site, query), (match_site, match) = (
        map(int, header.frame_id.split()) for header in (loop.header, loop.match_header)
    )
    if site != match_site:
        return True
    if loop.query_session == loop.match_session:
        return not SITES[site].is_true_loop(query, match)
    # A new session may match any frame.
    offset = transform_to_vector(SITES[site].relative_pose(query, match))
    translation_m, rotation_rad = np.linalg.norm(offset.reshape(2, 3), axis=1)
    return translation_m > MAX_LOOP_DISTANCE_M or rotation_rad > MAX_LOOP_ANGLE_RAD


def run_soak_test(domain, total_frame_count):
    node = RunningDetector(domain, threads=2)
    process = psutil.Process(node.process.pid)
    publisher, progress = (
        domain.create_matched_publisher(Image, TOPIC, qos=10),
        DetectorProgress(domain.node, TOPIC),
    )
    rng = np.random.default_rng(0)
    frames_per_site, stamp_ns, corrupt_count, site_statistics = (
        total_frame_count // len(SITES),
        10**12,
        0,
        [],
    )
    print("frames | latency ms | node CPU ms | keyframes | loops | MB")
    for site in range(len(SITES)):
        latencies, cpu = [], sum(process.cpu_times()[:2])
        for number, (index, image) in enumerate(generate_video(site, frames_per_site, rng)):
            if (
                number == frames_per_site // 3
            ):  # The camera's driver restarts, after a long silence.
                domain.node.destroy_publisher(publisher)
                time.sleep(5)
                publisher = domain.create_matched_publisher(Image, TOPIC, qos=10)
            stamp_ns += -100 * 10**9 if number == frames_per_site * 4 // 5 else 10**9 // 30
            message = make_image_message(image, make_header(stamp_ns + 10**13, f"{site} {index}"))
            if rng.random() < 0.05:
                corrupt_count += 1
                corrupt_message(message, corrupt_count % 4)
            start = time.perf_counter()
            publisher.publish(message)
            progress.sent_count += 1
            progress.wait_for_frames()
            latencies.append(time.perf_counter() - start)
        cpu = (sum(process.cpu_times()[:2]) - cpu) / frames_per_site
        health = node.wait_until_idle()
        site_statistics.append(health | {"latency": np.mean(latencies), "cpu": cpu})
        print(
            f"{health['received']:.0f} | {np.mean(latencies) * 1e3:.2f} | {cpu * 1e3:.2f} | "
            f"{health['stored_keyframes']:.0f} | {health['loops']:.0f} | {health['memory_mb']:.1f}",
            flush=True,
        )

    first, last, loops = site_statistics[0], site_statistics[-1], node.wait_for_loops()
    slowdown, cpu = (last[name] / first[name] for name in ("latency", "cpu"))
    growth_bytes = (last["memory_mb"] - first["memory_mb"]) * 1e6
    keyframe_count = last["stored_keyframes"] - first["stored_keyframes"]
    false_loops = [
        (loop.header.frame_id, loop.match_header.frame_id) for loop in filter(is_false_loop, loops)
    ]
    sent_count = frames_per_site * len(SITES)
    counters = [last[name] for name in ("received", "processed", "refused", "session")]
    expected_counters = [sent_count, sent_count - corrupt_count, corrupt_count, len(SITES)]
    return {
        f"{len(loops)} loops, {len(false_loops)} false {false_loops[:5]}": loops
        and not false_loops,
        f"{sent_count} frames sent, {corrupt_count} bad; "
        f"received, processed, refused, jumps: {counters}": counters == expected_counters,
        f"last tenth against first: latency {slowdown:.2f}×, CPU {cpu:.2f}×": slowdown <= 1.2,
        f"memory grew {growth_bytes / 1e6:.1f} MB over {keyframe_count:.0f} keyframes": growth_bytes
        <= keyframe_count * MAX_BYTES_PER_KEYFRAME + ALLOCATOR_OVERHEAD_BYTES,
        "a clean exit": node.process.stop_with_signal() == 0
        and "Traceback" not in node.process.log,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("frames", type=int, nargs="?", default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, RosTestDomain(directory) as domain:
        checks = run_soak_test(domain, options.frames)
    for text, passed in checks.items():
        print("ok  " if passed else "FAIL", text)
    sys.exit(not all(checks.values()))
