"""Three robots, each a process with the real node, on parts of one stream.

    tools/in-ros python bench/fleet.py meet [STREAM]     thirds of it; the link drops midway
    tools/in-ros python bench/fleet.py apart [STREAM]    three segments that do not overlap

Each process plays its own camera, so only fleet traffic crosses the link: UDP on the loopback of
a network namespace that this makes for itself, which needs root.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import cv2
import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from denseloop_ros.evaluate.scoring import score_loops  # noqa: E402
from denseloop_ros.evaluate.truth import read_truth  # noqa: E402
from denseloop_ros.frame import Frame  # noqa: E402

DISJOINT_ID_RANGES = {
    "a": (0, 200),
    "b": (230, 420),
    "c": (450, 640),
}  # Within lap one of city_centre_left.
DISJOINT_RATE_HZ = 2  # Heartbeats are periodic, so the bytes per keyframe depend on this rate.
OUTAGE_S = 30  # Longer than the DDS lease duration.
IDLE_TIMEOUT_S = 30  # The run ends after this long without a new loop.
UDP_ONLY_PROFILE = """<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
<transport_descriptors><transport_descriptor><transport_id>udp</transport_id><type>UDPv4</type>
<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList>
</transport_descriptor></transport_descriptors>
<participant profile_name="robot" is_default_profile="true"><rtps>
<userTransports><transport_id>udp</transport_id></userTransports>
<useBuiltinTransports>false</useBuiltinTransports><builtin><initialPeersList>
<locator><udpv4><address>127.0.0.1</address></udpv4></locator>
</initialPeersList></builtin></rtps></participant></profiles>"""


def read_frames(stream, start_id=0, end_id=None):
    files = sorted((stream / "frames").iterdir())[start_id:end_id]
    return (Frame(cv2.imread(str(file)), id=index) for index, file in enumerate(files))


def run_robot(stream, start_id, end_id):
    """Run the node, play its frames at the rate read from stdin, and print what it publishes."""
    from denseloop_ros.msg import LoopClosure
    from diagnostic_msgs.msg import DiagnosticArray

    from denseloop_ros.nodes.detector.node import DetectorNode
    from denseloop_ros.nodes.replay import Player
    from denseloop_ros.nodes.running import run_node

    def on_loop(loop):
        row = loop.query_robot, loop.query_id, loop.match_robot, loop.match_id, loop.score
        print(json.dumps(row), flush=True)

    def on_diagnostics(message):
        detector_values, fleet_values = (
            {pair.key: pair.value for pair in status.values} for status in message.status
        )
        print(json.dumps(fleet_values | {"processed": detector_values["processed"]}), flush=True)

    def play_frames(node):
        rate = float(sys.stdin.readline())
        Player(node).play_frames(read_frames(stream, start_id, end_id), rate)

    def make_node():
        node = DetectorNode()
        node.create_subscription(LoopClosure, "loop_closures", on_loop, 1000)
        node.create_subscription(DiagnosticArray, "diagnostics", on_diagnostics, 10)
        threading.Thread(target=play_frames, args=(node,), daemon=True).start()
        return node

    run_node(make_node)


class RobotProcess:
    def __init__(self, name, stream, id_range):
        self.frame_count, self.loops, self.diagnostics = id_range[1] - id_range[0], [], {}
        ros_arguments = f"--ros-args --log-level warn -r __ns:=/{name} -r /diagnostics:=diagnostics"
        ros_arguments += (
            f" -p robot:={name} -p fleet:=/fleet -p image:=camera/image_raw -p lossless:=true"
        )
        command = [
            sys.executable,
            __file__,
            "robot",
            stream,
            *map(str, id_range),
            *ros_arguments.split(),
        ]
        self.process = subprocess.Popen(
            [*command, "-p", "threads:=1"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        threading.Thread(target=self._read_output, daemon=True).start()

    def get_count(self, name):
        return int(self.diagnostics.get(name, 0))

    def _read_output(self):
        for line in map(json.loads, self.process.stdout):
            if isinstance(line, dict):
                self.diagnostics = line
            elif line[0] != line[2]:
                self.loops.append(line)


def run_fleet(stream, id_ranges, outage):
    robots = [RobotProcess(name, stream, id_range) for name, id_range in id_ranges.items()]

    def sum_counts(name):
        return sum(robot.get_count(name) for robot in robots)

    def wait_until(condition):
        while not condition():
            assert all(robot.process.poll() is None for robot in robots), (
                "a robot process has exited"
            )
            time.sleep(0.2)

    def get_loopback_bytes():
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    try:
        wait_until(lambda: sum_counts("peers") == 6)
        frame_count, wire_bytes, start = (
            sum(robot.frame_count for robot in robots),
            get_loopback_bytes(),
            time.monotonic(),
        )
        sent_bytes = sum_counts("sent_bytes")
        for robot in robots:
            robot.process.stdin.write(b"%d\n" % (0 if outage else DISJOINT_RATE_HZ))
        if outage:
            wait_until(lambda: sum_counts("processed") > frame_count / 3)
            subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
            processed_before_outage = sum_counts("processed")
            time.sleep(OUTAGE_S)
            wait_until(lambda: sum_counts("processed") > 2 * frame_count / 3)
            unreachable = [robot.diagnostics["out_of_range"] for robot in robots]
            print(
                f"link down for {sum_counts('processed') - processed_before_outage} frames; "
                f"out of range: {unreachable}"
            )
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        wait_until(lambda: sum_counts("processed") == frame_count)
        wait_until(lambda: not any(robot.diagnostics["out_of_range"] for robot in robots))
        sent_bytes, wire_bytes = (
            sum_counts("sent_bytes") - sent_bytes,
            get_loopback_bytes() - wire_bytes,
        )
        rate, loop_count = frame_count / 3 / (time.monotonic() - start), None
        while outage and loop_count != (loop_count := sum_counts("loops")):
            time.sleep(IDLE_TIMEOUT_S)
        if outage:
            sent_bytes = sum_counts("sent_bytes")
        else:
            print(
                f"{rate:.1f} frames a second each; "
                f"{wire_bytes / frame_count:.0f} bytes a frame in UDP"
            )
        print(
            f"{sent_bytes / frame_count:.0f} bytes of messages a frame; "
            f"{sum_counts('refused')} refused"
        )
    finally:
        for robot in robots:
            robot.process.terminate()
    assert [robot.process.wait() for robot in robots] == [0, 0, 0]
    loops = [loop for robot in robots for loop in robot.loops]
    return [
        (id_ranges[query_robot][0] + query, id_ranges[match_robot][0] + match, score)
        for query_robot, query, match_robot, match, score in loops
    ]


def measure_overlapping_routes(stream):
    from denseloop_ros import LoopDetector

    truth, frame_count = read_truth(stream), len(list((stream / "frames").iterdir()))
    id_ranges = {
        name: (index * frame_count // 3, (index + 1) * frame_count // 3)
        for index, name in enumerate("abc")
    }
    loops = run_fleet(stream, id_ranges, outage=True)
    false_loops = score_loops(truth, [(max(a, b), min(a, b), score) for a, b, score in loops]).false
    print(f"{len(loops)} loops between robots; false: {false_loops}", flush=True)

    def get_robot(frame):
        return next(name for name, (_, end) in id_ranges.items() if frame < end)

    with LoopDetector(threads=1) as detector:
        single_node_loops = [
            result.loop for result in detector.run(read_frames(stream)) if result.loop
        ]
    expected = {
        (loop.query_id, get_robot(loop.match_id))
        for loop in single_node_loops
        if get_robot(loop.query_id) != get_robot(loop.match_id)
    }
    found = expected & {(query, get_robot(match)) for query, match, _ in loops}
    print(
        f"{len(found)} of the {len(expected)} that one node finds: {len(found) / len(expected):.1%}"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["robot"]:
        sys.exit(run_robot(Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])))
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=["meet", "apart"])
    default_stream = ROOT.parent / "shared/data/city_centre_left"
    parser.add_argument("stream", type=Path, nargs="?", default=default_stream)
    parser.add_argument("--own-network", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.own_network:  # The machine's own loopback must never be taken down.
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--own-network"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.NamedTemporaryFile("w", suffix=".xml") as profile:
        print(UDP_ONLY_PROFILE, file=profile, flush=True)
        os.environ["FASTRTPS_DEFAULT_PROFILES_FILE"] = profile.name
        os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "SYSTEM_DEFAULT"
        if options.part == "meet":
            measure_overlapping_routes(options.stream)
        else:
            print(
                f"{len(run_fleet(options.stream, DISJOINT_ID_RANGES, outage=False))} loops between "
                "robots"
            )
