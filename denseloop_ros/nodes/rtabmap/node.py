"""The node that adds loop closures to an unmodified RTAB-Map."""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rclpy.clock import Clock, ClockType

from denseloop_ros.detector import LoopDetector
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.nodes.base import BaseNode
from denseloop_ros.nodes.diagnostics import DiagnosticsPublisher
from denseloop_ros.nodes.loops import LoopPublisher
from denseloop_ros.nodes.parameters import declare_parameters
from denseloop_ros.nodes.running import run_node
from denseloop_ros.rtabmap.bridge import Bridge
from denseloop_ros.rtabmap.settings import BridgeSettings
from denseloop_ros.runtime.settings import RUNTIME_PARAMETERS
from denseloop_ros.runtime.status import Level, Status
from denseloop_ros.settings import Settings

logger = logging.getLogger(__name__)

# The names in RTAB-Map's main launch file and in its examples, relative to this node's namespace.
DEFAULT_NODE_NAMES = ("rtabmap/rtabmap", "rtabmap")


class RtabmapBridge(BaseNode):
    def __init__(self) -> None:
        super().__init__("rtabmap_bridge")
        settings = declare_parameters(self, BridgeSettings, RUNTIME_PARAMETERS, self._apply_setting)
        if settings.map or settings.save_map:
            raise DenseLoopError("the bridge takes no `map` or `save_map`: its map is RTAB-Map's")
        if find_spec("rtabmap_msgs") is None:
            raise DenseLoopError("rtabmap_msgs is missing: install ros-$ROS_DISTRO-rtabmap-msgs")
        names = [settings.rtabmap] if settings.rtabmap else DEFAULT_NODE_NAMES
        self._names = [self.resolve_service_name(name) for name in names]
        # A discovery server reports only the services that have a local client.
        add_link_type = import_module("rtabmap_msgs.srv").AddLink
        self._probes = {
            name: self.create_client(add_link_type, f"{name}/add_link") for name in self._names
        }
        overrides = settings.model_dump(exclude={"rtabmap"}, exclude_unset=True)
        self._detector = LoopDetector(Settings(**overrides), threads=settings.threads)
        self._loop_publisher = LoopPublisher(self)
        self._diagnostics = DiagnosticsPublisher(self)
        self._work_available = threading.Event()
        self._worker = ThreadPoolExecutor(1)
        self._bridge_future: Future[None] | None = None
        # On the steady clock, because simulated time is paused until a bag plays.
        self.create_timer(0.5, self._on_timer, clock=Clock(clock_type=ClockType.STEADY_TIME))
        logger.info("waiting for RTAB-Map at %s", " or ".join(self._names))

    def close(self) -> None:
        if self._bridge_future:
            self._client.closing.set()
            self._work_available.set()
            self._worker.shutdown()
            logger.info("%s", ", ".join(f"{key}: {n}" for key, n in self._bridge.counts.items()))
        self._detector.close()

    def _apply_setting(self, name: str, value: Any) -> None:
        setattr(self._detector.settings, name, value)

    def _on_timer(self) -> None:
        if self._bridge_future is None:
            if found := [name for name, probe in self._probes.items() if probe.service_is_ready()]:
                self._connect_bridge(found[0])
        elif self._bridge_future.done():
            self._bridge_future.result()  # Raises the exception that ended the thread.
        self._diagnostics.publish_statuses({"": self._get_status()})

    def _connect_bridge(self, name: str) -> None:
        from denseloop_ros.nodes.rtabmap.client import RtabmapClient

        logger.info("found RTAB-Map at %s", name)
        self._client = RtabmapClient(self, name, self._on_update)
        self._bridge = Bridge(
            self._detector,
            self._client,
            self._loop_publisher.publish_loop,
            self._loop_publisher.publish_retraction,
        )
        self._bridge_future = self._worker.submit(self._run_bridge)

    def _on_update(self, info: Any, map_data: Any) -> None:
        self._bridge.receive_update(info, map_data)
        self._work_available.set()

    def _run_bridge(self) -> None:
        while not self._client.closing.is_set():
            self._work_available.clear()
            try:
                busy = self._bridge.run_step()
            except TimeoutError as error:
                logger.warning("%s; the bridge goes on at RTAB-Map's next update", error)
                busy = False
            if not busy and not self._client.closing.is_set():
                self._work_available.wait()

    def _get_status(self) -> Status:
        counts = (
            {**self._bridge.counts, "backlog": len(self._bridge.backlog)}
            if self._bridge_future
            else {}
        )
        if not (self._bridge_future and self._client.connected):
            problem = f"waiting for RTAB-Map at {' or '.join(self._names)}"
        elif not counts.get("updates"):
            problem = "RTAB-Map has published no update yet"
        elif counts.get("nodes_unusable", 0) > counts.get("nodes", 0):
            problem = "most of RTAB-Map's nodes have no usable image"
        elif counts.get("links_refused", 0) > counts.get("links_taken", 0):
            problem = "RTAB-Map refuses most links"
        elif counts.get("links_retracted_too_late"):
            problem = "RTAB-Map holds links whose loops were retracted; the log names them"
        elif (device := self._detector.device).fell_back:
            problem = f"running on the CPU, because {device.reason}"
        else:
            problem = ""
        message = problem or f"{counts.get('links_taken', 0)} links taken"
        return Status(Level.WARN if problem else Level.OK, message, counts)


def main() -> None:
    run_node(RtabmapBridge)
