"""The installed detector node, observed through its public topics and services."""

import re
import sys
import time
from functools import cache

from denseloop_ros.msg import LoopClosure
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from std_msgs.msg import UInt64
from std_srvs.srv import Trigger

from denseloop_ros.nodes.convert import make_header, make_image_message
from denseloop_ros.nodes.replay import Player
from denseloop_ros.sim import Drive

OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR
BEST_EFFORT = QoSProfile(depth=100, reliability=ReliabilityPolicy.BEST_EFFORT)
LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
TOPIC = "/camera/image_raw"
REPLAY = (sys.executable, "-m", "denseloop_ros.cli", "replay")
DRIVE = Drive(laps=1.3)  # The last 17 frames are revisits.


@cache
def get_frames():
    return list(DRIVE)


def make_frame_message(index, stamp_ns=None):
    frame = get_frames()[index]
    return make_image_message(
        frame.image, make_header(frame.stamp_ns if stamp_ns is None else stamp_ns)
    )


def get_id_pairs(loops):
    return [(loop.query_id, loop.match_id) for loop in loops]


class RunningDetector:
    def __init__(self, domain, program=None, **params):
        """`program` is Python code that runs in the node's process before it starts."""
        self.domain = domain
        self.loops = domain.collect_messages(LoopClosure, "loop_closures")
        self.retractions = domain.collect_messages(LoopClosure, "loop_closures/retracted")
        self._reports = domain.collect_messages(DiagnosticArray, "/diagnostics")
        self._counts = domain.collect_messages(UInt64, "denseloop/frames_done", LATCHED)
        self._player = None
        params = {"image": TOPIC[1:], "threads": 1} | params
        if program:
            code = f"{program}\nfrom denseloop_ros.nodes.detector.node import main\nmain()"
            self.process = domain.start_node([sys.executable, "-c", code], **params)
        else:
            self.process = domain.start_node(**params)
        self.wait_for_log("Detecting loops")
        domain.wait_until(lambda: self._counts, "frames_done")

    @property
    def done_count(self):
        return self._counts[-1].data

    def wait_for_log(self, text):
        self.domain.wait_until(lambda: text in self.process.log, repr(text))

    def play_frames(self, frames):
        self._player = self._player or Player(self.domain.node)
        self._player.play_frames(frames)
        return self.wait_for_loops()

    def send_messages(self, publisher, messages):
        """Publish `messages` one at a time, so that none is dropped."""
        for each in messages:
            done_count = self.done_count
            publisher.publish(each)
            self.domain.wait_until(
                lambda done_count=done_count: self.done_count > done_count,
                f"frame {done_count} to be finished",
            )

    def wait_for_diagnostics(self, condition=lambda health: True):
        """Return the next diagnostics report that satisfies `condition`, as a dict."""
        return wait_for_report(self.domain, self._reports, "denseloop:", condition)

    def wait_until_idle(self):
        """Return a diagnostics report from after the last frame."""
        done_count = self.done_count
        return self.wait_for_diagnostics(
            lambda health: not health["waiting"] and health["received"] >= done_count
        )

    def wait_for_loops(self):
        count = self.wait_until_idle()["loops"]
        self.domain.wait_until(lambda: len(self.loops) == count, f"{count} loops")
        return self.loops

    def call_trigger(self, service):
        assert self.domain.call_service(Trigger, f"denseloop/{service}").success

    def publish_until_received(self, publisher, message):
        """Repeat `message` until the node counts a frame, because best effort may lose it."""
        done_count = self.done_count

        def publish_and_check():
            publisher.publish(message)
            time.sleep(0.2)
            return self.done_count > done_count

        self.domain.wait_until(publish_and_check, f"a frame on {publisher.topic_name}")


class RunningGraph:
    """The installed pose graph node."""

    def __init__(self, domain, **params):
        self.domain = domain
        self._reports = domain.collect_messages(DiagnosticArray, "/diagnostics")
        self.process = domain.start_node("pose_graph_node", **params)

    def wait_for_diagnostics(self, condition=lambda health: True):
        return wait_for_report(self.domain, self._reports, "pose_graph:", condition)

    def wait_for_counts(self, **counts):
        return self.wait_for_diagnostics(lambda health: counts.items() <= health.items())


def wait_for_report(domain, reports, node_name, condition):
    """Return the next status in `reports` that has `node_name` and satisfies `condition`."""
    start = len(reports)

    def find_report():
        statuses = [report.status[0] for report in reports[start:]]
        own_statuses = (status for status in statuses if node_name in status.name)
        return next(filter(condition, map(_convert_status, own_statuses)), None)

    return domain.wait_until(find_report, f"a matching diagnostics report of {node_name}")


def _convert_status(status):
    values = {
        each.key: float(each.value) if re.fullmatch(r"[\d.]+", each.value) else each.value
        for each in status.values
    }
    return values | {"level": status.level, "message": status.message}
