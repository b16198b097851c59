"""Start-up, logging and shutdown, shared by all nodes."""

import logging
import signal
import sys
import time
from collections.abc import Callable

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.impl.rcutils_logger import RcutilsLogger
from rclpy.logging import get_logger
from rclpy.signals import SignalHandlerOptions

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.nodes.base import BaseNode
from denseloop_ros.nodes.shared_memory import select_fastdds_profile

_DUPLICATE_SIGNAL_WINDOW_S = 1.0  # Under `ros2 launch`, one Ctrl-C arrives twice.
_signal_times: list[float] = []


class RosLogHandler(logging.Handler):
    """Forwards Python log records to a ROS logger, and so to the console and /rosout."""

    def __init__(self, target: RcutilsLogger) -> None:
        super().__init__()
        self.target = target

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy allows only one severity per call site.
        if record.levelno >= logging.ERROR:
            self.target.error(self.format(record))
        elif record.levelno >= logging.WARNING:
            self.target.warning(self.format(record))
        else:
            self.target.info(self.format(record))


def is_shutdown_forced() -> bool:
    """Return whether a second, separate SIGINT or SIGTERM has arrived."""
    return bool(_signal_times) and _signal_times[-1] - _signal_times[0] > _DUPLICATE_SIGNAL_WINDOW_S


def run_node(make_node: Callable[[], BaseNode]) -> None:
    """Spin a node until SIGINT or SIGTERM, then close it while ROS is still up.

    A `DenseLoopError` from its constructor, a callback or `close` becomes one log line and
    exit status 1.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    # The segment is only for sending, and nodes send little.
    select_fastdds_profile(max_segment_mb=8)
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    handler = RosLogHandler(get_logger("denseloop_ros"))
    library_logger = logging.getLogger("denseloop_ros")
    library_logger.addHandler(handler)
    library_logger.setLevel(logging.INFO)
    try:
        node = make_node()
        handler.target = node.get_logger()
        try:
            _spin_until_signal(node)
        finally:
            node.close()
            node.destroy_node()
    except KeyboardInterrupt:
        pass
    except DenseLoopError as error:
        handler.target.fatal(str(error))
        sys.exit(1)
    finally:
        rclpy.try_shutdown()


def _spin_until_signal(node: BaseNode) -> None:
    # The handler only records the signal: an exception could interrupt a callback or a map write.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: _signal_times.append(time.monotonic()))
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    while not _signal_times:
        executor.spin_once(timeout_sec=1.0)
