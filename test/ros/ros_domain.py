"""Starts installed nodes as processes, and communicates with them over DDS."""

import itertools
import json
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import rclpy
from ament_index_python import get_package_prefix
from rclpy.exceptions import InvalidHandle
from rclpy.executors import SingleThreadedExecutor

from denseloop_ros.nodes.shared_memory import select_fastdds_profile

TIMEOUT_S = 90  # Only a failing test waits this long.
_SIGNAL_INTERVAL_S = 5
WORKER_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
DOMAIN_IDS = itertools.cycle(range(50 + WORKER_INDEX % 5 * 10, 60 + WORKER_INDEX % 5 * 10))


class Process:
    def __init__(self, command, env, log_path):
        self.log_path = log_path
        with log_path.open("w") as log:
            self.popen = subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)
        self.pid = self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def is_alive(self):
        return self.popen.poll() is None

    def wait_for_exit(self):
        """Return the exit status."""
        return self.popen.wait(TIMEOUT_S)

    def stop_with_signal(self, signal_number=signal.SIGINT):
        self.popen.send_signal(signal_number)
        return self.wait_for_exit()

    def terminate_with_children(self):
        """Send SIGTERM to all descendants too: `ros2 launch` and `fastdds` do not forward it."""
        for child in psutil.Process(self.pid).children(recursive=True) if self.is_alive else []:
            with suppress(psutil.NoSuchProcess):
                child.terminate()
        self.popen.terminate()

    def terminate_and_wait(self):
        """Repeat SIGTERM until the process exits, because `rclpy.spin` can miss a signal."""
        for _ in range(TIMEOUT_S // _SIGNAL_INTERVAL_S):
            with suppress(subprocess.TimeoutExpired):
                return self.popen.wait(_SIGNAL_INTERVAL_S)
            self.popen.terminate()
        return self.popen.wait(_SIGNAL_INTERVAL_S)


class RosTestDomain:
    def __init__(self, directory, namespace=""):
        if os.environ.get("ROS_AUTOMATIC_DISCOVERY_RANGE") != "LOCALHOST":
            raise RuntimeError("run this through tools/in-ros, which keeps it off the network")
        self.directory = Path(directory)
        self.namespace = namespace  # Of this node, and by default of those that it starts.
        self.processes = []
        self.domain_id = next(DOMAIN_IDS)
        select_fastdds_profile()
        self.context = rclpy.Context()
        rclpy.init(args=[], context=self.context, domain_id=self.domain_id)
        self.node = rclpy.create_node("test", context=self.context, namespace=namespace)
        self._executor = SingleThreadedExecutor(context=self.context)
        self._executor.add_node(self.node)
        self._closing = False
        self._spin_thread = threading.Thread(target=self._spin_executor, daemon=True)
        self._spin_thread.start()

    def _spin_executor(self):
        while not self._closing:
            # A test may destroy a subscription while the executor holds it.
            try:
                self._executor.spin_once(0.5)
            except InvalidHandle:
                continue

    def start_process(self, *command, env=None):
        """Start `command` in this domain."""
        env = os.environ | {"ROS_DOMAIN_ID": str(self.domain_id)} | (env or {})
        log_path = self.directory / f"process_{len(self.processes)}.log"
        self.processes.append(Process([str(word) for word in command], env, log_path))
        return self.processes[-1]

    def start_node(
        self, executable="denseloop_node", *, namespace="", remap=None, env=None, **params
    ):
        """Start one of the package's installed executables, or a command, with ROS parameters."""
        directory = Path(get_package_prefix("denseloop_ros"), "lib", "denseloop_ros")
        command = [directory / executable] if isinstance(executable, str) else executable
        arguments = ["--ros-args", "-r", f"__ns:=/{(namespace or self.namespace).strip('/')}"]
        for old, new in (remap or {}).items():
            arguments += ["-r", f"{old}:={new}"]
        for name, value in params.items():
            arguments += ["-p", f"{name}:={json.dumps(value, default=str)}"]
        return self.start_process(*command, *arguments, env=env)

    def collect_messages(self, message_type, topic, qos=1000):
        """Return a list to which each message on `topic` is appended."""
        messages = []
        self.node.create_subscription(
            message_type, topic, lambda message: messages.append(message), qos
        )
        return messages

    def create_matched_publisher(self, message_type, topic, qos=1000):
        """Return a publisher on `topic` once a subscriber has matched it."""
        publisher = self.node.create_publisher(message_type, topic, qos)
        self.wait_until(publisher.get_subscription_count, f"a subscriber to {topic}")
        time.sleep(0.2)  # The subscriber sees the match slightly later.
        return publisher

    def call_service(self, service_type, service, request=None):
        client = self.node.create_client(service_type, service)
        self.wait_until(client.service_is_ready, service)
        time.sleep(0.2)  # A server that has not discovered the client loses its response.
        future = client.call_async(request or service_type.Request())
        self.wait_until(future.done, f"a response from {service}")
        return future.result()

    def wait_until(self, condition, description="the condition", timeout_s=TIMEOUT_S):
        """Return `condition()` once it is true. A timeout error includes every process's log."""
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            all_exited = self.processes and not any(process.is_alive for process in self.processes)
            if all_exited:
                deadline = min(deadline, time.monotonic() + 2)
            if time.monotonic() > deadline:
                logs = "\n".join(process.log for process in self.processes)
                raise TimeoutError(f"timed out waiting for {description}\n{logs}")
            time.sleep(0.01)
        return value

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._closing = True
        self._executor.wake()
        self._spin_thread.join()
        self._executor.shutdown()
        # Kill a process only if it hangs. Fast DDS's shared memory ports serve every domain, and a
        # port that a kill leaves half written hangs or crashes the next process to open it.
        try:
            for process in self.processes:
                process.terminate_with_children()
            for process in self.processes:
                process.terminate_and_wait()
        finally:
            for process in self.processes:
                process.stop_with_signal(signal.SIGKILL)
            self.node.destroy_node()
            self.context.shutdown()
