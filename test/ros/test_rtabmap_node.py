import sys

import numpy as np
import pytest
from denseloop_ros.msg import LoopClosure
from diagnostic_msgs.msg import DiagnosticArray
from fake_rtabmap import FakeRtabmap
from rtabmap_server import RtabmapServer

from denseloop_ros.metric.rigid import compute_relative_transform
from denseloop_ros.sim.drive import T_BASE_CAMERA, Drive

WITHOUT_RTABMAP_MSGS = """
import sys
sys.modules["rtabmap_msgs"] = None
from denseloop_ros.nodes.rtabmap.node import main
main()
"""


def test_bridge_without_rtabmap_msgs_names_package_to_install(domain):
    bridge = domain.start_node([sys.executable, "-c", WITHOUT_RTABMAP_MSGS])
    assert bridge.wait_for_exit() == 1
    assert "install ros-$ROS_DISTRO-rtabmap-msgs" in bridge.log and "Traceback" not in bridge.log


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("/robot/rtabmap/rtabmap", {}), ("/robot/rtabmap", {"Reg/Force3DoF": "true"})],
)
def test_bridge_finds_late_rtabmap_and_links_two_sessions(domain, name, parameters):
    drive, rtabmap = Drive(), FakeRtabmap(T_BASE_CAMERA)
    rtabmap.parameters = parameters
    reports = domain.collect_messages(DiagnosticArray, "/diagnostics")
    loops = domain.collect_messages(LoopClosure, "/robot/loop_closures")
    bridge = domain.start_node("rtabmap_bridge", namespace="robot", threads=1)
    assert "waiting for RTAB-Map" in domain.wait_until(lambda: reports)[0].status[0].message

    indices = [*range(30), *range(drive.lap_start(1), drive.lap_start(1) + 12)]
    for index in indices[:30]:
        rtabmap.process_frame(drive[index])
    rtabmap.restart_node()
    server = RtabmapServer(domain.node, name, rtabmap)
    domain.wait_until(lambda: "no update yet" in reports[-1].status[0].message)
    domain.wait_until(lambda: all(p.get_subscription_count() for p in server.publishers))

    def get_count(key):
        return sum(int(pair.value) for pair in reports[-1].status[0].values if pair.key == key)

    for index in indices[30:-3]:
        server.process_frame(drive[index])
    for done, index in enumerate(indices[-3:], len(indices) - 3):
        domain.wait_until(lambda done=done: get_count("nodes") == done, "the bridge to catch up")
        server.process_frame(drive[index])
    domain.wait_until(lambda: get_count("links_taken") >= 6, "links")
    assert bridge.stop_with_signal() == 0 and "Traceback" not in bridge.log
    assert {link.pair for link in rtabmap.received_links} <= {
        (loop.query_id, loop.match_id) for loop in loops
    }
    for link in rtabmap.received_links:
        expected = compute_relative_transform(
            *(drive.base_pose(indices[node - 1]) for node in link.pair)
        )
        assert np.allclose(link.transform, expected, atol=0.15)
        assert (link.transform[2, 3] == 0) == bool(parameters)
