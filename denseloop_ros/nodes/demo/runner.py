"""Starts the installed nodes, publishes frames to them, and subscribes to their output."""

import json
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ament_index_python import get_package_prefix
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Frame, Origin
from denseloop_ros.io.outputs.loops_csv import LoopsWriter
from denseloop_ros.io.source import DamagedFrame, Recording
from denseloop_ros.msg import LoopClosure
from denseloop_ros.nodes.convert import parse_loop_message
from denseloop_ros.nodes.replay import DETECTOR_TIMEOUT_S, Player, open_spinning_node
from denseloop_ros.result import Loop


class DemoRunner:
    def __init__(self, node: Node, writer: LoopsWriter, on_loop: Callable[[Loop], None]) -> None:
        self.loops: list[Loop] = []  # Including those that were retracted.
        self.retracted_keys: set[tuple[Origin, Origin]] = set()
        self._node, self._writer = node, writer
        self._listeners = [writer.write_loop, on_loop, self.loops.append]
        self._processes: dict[str, subprocess.Popen] = {}
        self._failed_nodes: list[str] = []
        self._counts: dict[str, dict[str, str]] = {}  # Each node's latest diagnostics.
        node.create_subscription(LoopClosure, "loop_closures", self._on_loop, 1000)
        node.create_subscription(LoopClosure, "loop_closures/retracted", self._on_retraction, 1000)
        node.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 10)

    def start_node(self, executable: str, **parameters: Any) -> None:
        program = Path(get_package_prefix("denseloop_ros"), "lib", "denseloop_ros", executable)
        command = [str(program), "--ros-args"]
        for name, value in parameters.items():
            command += ["-p", f"{name}:={json.dumps(value, default=str, ensure_ascii=False)}"]
        self._processes[executable.removesuffix("_node")] = subprocess.Popen(command)

    def play_frames(
        self, frames: Iterable[Frame | DamagedFrame], recording: Recording | None
    ) -> None:
        """Publish `frames`, wait for every decision and loop, and then stop the detector node."""
        self._wait_until(
            lambda: self._processes.keys() <= self._counts.keys(), "the nodes to start"
        )
        sent_count = Player(self._node, recording=recording).play_frames(frames)
        self.wait_for_counts("denseloop", received=sent_count, waiting=0)
        expected = [int(self._counts["denseloop"][key]) for key in ("loops", "loops_retracted")]
        self._wait_until(lambda: [len(self.loops), len(self.retracted_keys)] == expected, "loops")
        self._stop_node("denseloop")
        self._writer.retract_loops(
            [loop for loop in self.loops if (loop.query, loop.match) in self.retracted_keys]
        )

    @property
    def accepted_loops(self) -> list[Loop]:
        return [loop for loop in self.loops if (loop.query, loop.match) not in self.retracted_keys]

    def wait_for_counts(self, node_name: str, **counts: int) -> None:
        expected = {(key, str(count)) for key, count in counts.items()}
        self._wait_until(
            lambda: expected <= self._counts[node_name].items(), f"{node_name} to finish"
        )

    def stop_nodes(self) -> list[str]:
        """Stop every node, and return the names of those with a nonzero exit status."""
        for name in list(self._processes):
            self._stop_node(name)
        return self._failed_nodes

    def _stop_node(self, name: str) -> None:
        """Terminate the node and wait, because it writes its files at shutdown."""
        process = self._processes.pop(name)
        process.terminate()
        try:
            process.wait(DETECTOR_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
        if process.wait():
            self._failed_nodes.append(name)

    def _on_loop(self, message: LoopClosure) -> None:
        loop = parse_loop_message(message)
        for listener in self._listeners:
            listener(loop)

    def _on_retraction(self, message: LoopClosure) -> None:
        loop = parse_loop_message(message)
        self.retracted_keys.add((loop.query, loop.match))

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        for status in message.status:
            node_name = status.name.partition(":")[0]
            self._counts[node_name] = {each.key: each.value for each in status.values}

    def _wait_until(self, condition: Callable[[], bool], description: str) -> None:
        deadline = time.monotonic() + 2 * DETECTOR_TIMEOUT_S
        while not condition():
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise DenseLoopError(f"the {name} node ended early; its log is above")
            if time.monotonic() > deadline:
                raise DenseLoopError(f"timed out waiting for {description}")
            time.sleep(0.05)


@contextmanager
def open_demo_runner(writer: LoopsWriter, on_loop: Callable[[Loop], None]) -> Iterator[DemoRunner]:
    with open_spinning_node("demo") as node:
        runner = DemoRunner(node, writer, on_loop)
        try:
            yield runner
        finally:
            failed_nodes = runner.stop_nodes()
    if failed_nodes:
        raise DenseLoopError(f"the {failed_nodes[0]} node failed; its log is above")
