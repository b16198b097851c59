"""Two detector nodes share keyframes. bench/fleet.py runs three, and interrupts their link."""

from denseloop_ros.msg import FleetHashes, LoopClosure
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from running_detector import BEST_EFFORT, DRIVE, RunningDetector, get_frames

from denseloop_ros.nodes.replay import Player

LAP = DRIVE.lap_start(1)


def start_robot(domain, name, route):
    settings = {"robot": name, "fleet": "/fleet", "image": "camera/image_raw", "threads": 1}
    node = domain.start_node(namespace=name, lossless=True, **settings)
    Player(domain.node, f"/{name}/camera").play_frames(route)
    return node


def test_fleet_matches_late_robot_and_counts_invalid_messages(domain):
    loops = {name: domain.collect_messages(LoopClosure, f"/{name}/loop_closures") for name in "ab"}
    reports = domain.collect_messages(DiagnosticArray, "/diagnostics")
    nodes = [
        start_robot(domain, "a", get_frames()[:25]),
        start_robot(domain, "b", get_frames()[LAP:]),
    ]
    domain.wait_until(lambda: min(map(len, loops.values())) >= 5, "loops between the robots")
    for loop in loops["b"]:
        assert (loop.query_robot, loop.match_robot) == ("b", "a")
        assert DRIVE.is_true_loop(LAP + loop.query_id, loop.match_id)
    assert {(loop.query_robot, loop.match_robot) for loop in loops["a"]} == {("a", "b")}

    publisher = domain.create_matched_publisher(FleetHashes, "/fleet/hashes", BEST_EFFORT)

    def publish_and_find_warning():
        publisher.publish(FleetHashes(robot="c", model="another"))
        statuses = (status for report in reports[:] for status in report.status)
        fleet = (status for status in statuses if status.name == "a/denseloop: fleet")
        return next((status for status in fleet if status.level == DiagnosticStatus.WARN), None)

    status = domain.wait_until(publish_and_find_warning, "a refusal")
    assert "c has another network" in status.message
    assert int({each.key: each.value for each in status.values}["refused_other_model"]) > 0
    assert [node.stop_with_signal() for node in nodes] == [0, 0]


def test_fleet_is_disabled_by_default(domain):
    RunningDetector(domain, robot="a")
    # A node's name and endpoints may be discovered after its first messages.
    domain.wait_until(lambda: "denseloop" in domain.node.get_node_names(), "the node's name")

    def list_interface_types():
        topics = domain.node.get_publisher_names_and_types_by_node("denseloop", "/")
        services = domain.node.get_service_names_and_types_by_node("denseloop", "/")
        return {
            type_name
            for _, names in topics + services
            for type_name in names
            if "denseloop_ros" in type_name
        }

    expected = {
        f"denseloop_ros/{name}"
        for name in ("msg/LoopClosure", "msg/MapInUse", "msg/KeyframeMotion", "srv/GetLoops")
    }
    domain.wait_until(lambda: list_interface_types() >= expected, "the node's topics")
    assert list_interface_types() == expected
