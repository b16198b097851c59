"""The detector as a ROS 2 node: camera inputs → frame queue → worker → loops."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rclpy.clock import Clock, ClockType
from std_msgs.msg import UInt64
from std_srvs.srv import SetBool, Trigger

from denseloop_ros.common.text_files import escape_file_name
from denseloop_ros.detector import LoopDetector
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.output_set import OutputSet
from denseloop_ros.msg import MapInUse
from denseloop_ros.nodes.base import BaseNode
from denseloop_ros.nodes.detector.camera import CameraInput, KeyframeInput
from denseloop_ros.nodes.detector.fleet import FleetInterface
from denseloop_ros.nodes.detector.grid import GridPublisher
from denseloop_ros.nodes.detector.localization import Localization, can_localize
from denseloop_ros.nodes.detector.motion import MotionInputs, MotionOutputs
from denseloop_ros.nodes.detector.views import LiveViews
from denseloop_ros.nodes.detector.watchdog import Watchdog
from denseloop_ros.nodes.diagnostics import DiagnosticsPublisher
from denseloop_ros.nodes.loops import LoopPublisher
from denseloop_ros.nodes.odometry import OdometryInput
from denseloop_ros.nodes.parameters import declare_parameters
from denseloop_ros.nodes.running import is_shutdown_forced, run_node
from denseloop_ros.nodes.subscription import make_latched_qos
from denseloop_ros.result import Loop, Result
from denseloop_ros.runtime.frame_queue import FrameQueue
from denseloop_ros.runtime.health import HealthMonitor
from denseloop_ros.runtime.memory import get_available_memory_bytes
from denseloop_ros.runtime.settings import RUNTIME_PARAMETERS, NodeSettings
from denseloop_ros.runtime.statistics import FrameStatistics
from denseloop_ros.runtime.worker import DetectionWorker

if TYPE_CHECKING:
    from denseloop_ros.evaluate.report import Report

logger = logging.getLogger(__name__)


class DetectorNode(BaseNode):
    def __init__(self) -> None:
        super().__init__("denseloop")
        self.settings = settings = declare_parameters(
            self, NodeSettings, RUNTIME_PARAMETERS, self._apply_setting
        )
        report_path = settings.report and settings.report.expanduser()
        self._outputs = OutputSet({"setting 'report'": report_path}, settings=settings)
        self.detector = LoopDetector(settings.get_detector_settings())
        self._exit_stack = ExitStack()  # Closed after the worker has stopped and the map is saved.

        self._loop_publisher = LoopPublisher(self)
        self._diagnostics = DiagnosticsPublisher(self)
        self._views = LiveViews(self)
        localizes = can_localize(self.detector, settings)
        self._motion = MotionInputs(self, self.detector, settings, localizes)
        self._motion_outputs = MotionOutputs(self, self.detector, self._loop_publisher.topic)
        progress_publisher = self.create_publisher(UInt64, "~/frames_done", make_latched_qos())
        progress_publisher.publish(UInt64(data=0))

        self._statistics = FrameStatistics(
            lambda done: progress_publisher.publish(UInt64(data=done))
        )
        lossless = settings.lossless or bool(settings.keyframes)
        self._frame_queue = FrameQueue(
            self._statistics,
            lossless,
            settings.max_rate,
            hold_while_paused=bool(settings.keyframes),
        )
        self._frame_queue.update_limit(get_available_memory_bytes())
        self.worker = DetectionWorker(self.detector, self._frame_queue, self._statistics)
        self.worker.frame_preparers.append(self._motion.prepare_frame)
        self.worker.listeners += [self._motion_outputs.publish_motion, self._publish_result]
        self._localization = None
        if localizes:
            self._localization = Localization(
                self, self.detector, settings, self.worker, self._motion
            )
            self.worker.frame_listeners.append(self._localization.add_frame)
        self._publish_map_in_use()
        self._create_inputs()
        self._report: Report | None = None
        if report_path:
            self._start_report(report_path)
        self._fleet = (
            FleetInterface(self, self.detector, settings, self._publish_result)
            if settings.fleet
            else None
        )
        if self._fleet:
            self.worker.listeners.append(self._fleet.add_result)

        self._health = HealthMonitor(
            self.detector, self._frame_queue, self.worker, self._statistics
        )
        self._grid = None
        # With `initial_pose`, another localizer has a grid of its own.
        if localizes and settings.map and settings.publish_grid and not settings.initial_pose:
            self._grid = GridPublisher(self, self.detector.store, settings.map_frame)
        self._watchdog = Watchdog(self, self._cameras, self._odometry)
        # On the steady clock, because simulated time may be paused.
        self.create_timer(1.0, self._check_health, clock=Clock(clock_type=ClockType.STEADY_TIME))
        self._create_trigger_service("pause", self._pause_detection)
        self._create_trigger_service("resume", self._resume_detection)
        self._create_trigger_service("reset", self._reset_session)
        self.create_service(SetBool, "~/mapping", self._set_mapping)
        self.worker.start_thread()
        logger.info("Detecting loops on %s.", ", ".join(each.topic for each in self._cameras))

    def _publish_result(self, result: Result) -> None:
        for confirmed in result.confirmed:
            self._loop_publisher.publish_loop(confirmed.loop)
            self._statistics.count_loop()
            self._views.publish_loop(confirmed)
        self._publish_retractions(result.retracted)

    def _publish_retractions(self, loops: Iterable[Loop]) -> None:
        for loop in loops:
            self._loop_publisher.publish_retraction(loop)
            self._views.delete_marker(loop)

    def _optimize_map(self) -> None:
        """Run the final optimization of a session in a map, which may retract loops."""
        detector = self.detector
        if detector.store.path and detector.store.writable and detector.mapping:
            with self.worker.lock:
                self._publish_retractions(retracted := detector.optimize_poses())
                if self._report:
                    self._report.retract_loops(retracted)
                self._motion_outputs.update_problems()

    def close(self) -> None:
        if self._grid:
            self._grid.close()
        for camera in self._cameras:
            camera.flush_decoders()
        counts = self._statistics.take_snapshot()
        if self._frame_queue.lossless and (queued_count := counts.received - counts.done):
            logger.info("Finishing %d frames. Press Ctrl-C again to drop them.", queued_count)
        stopped = self.worker.stop_thread(is_shutdown_forced)
        if self._fleet:
            self._fleet.close()
        try:
            if stopped:
                self.detector.pose_estimator.graph.should_stop = is_shutdown_forced
                self._optimize_map()
                self.detector.close()
        finally:
            self.detector.store.close()
        self._loop_publisher.wait_for_delivery()
        counts = self._statistics.take_snapshot()
        logger.info(
            "Received %d frames, processed %d, and found %d loops.",
            *(counts.received, counts.processed, counts.loops),
        )
        if not stopped:
            raise DenseLoopError("the detector hangs on a frame")
        self._exit_stack.close()
        if self.detector.store.error:
            raise DenseLoopError(self.detector.store.error)

    def _create_inputs(self) -> None:
        settings = self.settings
        input_type, count = (
            (KeyframeInput, 1) if settings.keyframes else (CameraInput, len(settings.image))
        )
        logged_causes: set[str] = set()
        self._cameras = [
            input_type(self, settings, index, self._frame_queue, logged_causes)
            for index in range(count)
        ]
        self._camera_subscriptions = [
            each for camera in self._cameras for each in camera.subscriptions
        ]
        self._odometry = None
        if settings.odometry:
            self._odometry = OdometryInput(self, settings.odometry, self._on_odometry)

    def _publish_map_in_use(self) -> None:
        store, topic = self.detector.store, f"{self._loop_publisher.topic}/map"
        path = store.path and escape_file_name(store.path.resolve())
        message = MapInUse(path=path or "", has_earlier_runs=bool(len(store) or not store.writable))
        message.localises = self._localization is not None
        message.publishes_tf = message.localises and self.settings.publish_tf
        self.create_publisher(MapInUse, topic, make_latched_qos()).publish(message)

    def _start_report(self, path: Path) -> None:
        from denseloop_ros.evaluate.report import Report

        title = ", ".join(camera.topic for camera in self._cameras)
        self._report = report = Report(title=title, threshold=self.detector.settings.threshold)
        self.worker.listeners.append(report.add)
        self._frame_queue.on_skip = lambda frame, reason: report.add_skipped_frame(
            frame.synchronizer.camera, frame.pending.id, reason
        )

        def write_report() -> None:
            """Keep the previous report if this run failed, was forced to stop or had no frame."""
            has_failed = self.worker.has_failed or self.detector.store.error
            is_complete = bool(report.stage_counts) and not (has_failed or is_shutdown_forced())
            with self._outputs:
                report.write(self._outputs.stage_file(path), is_partial=not is_complete)
                if is_complete:
                    self._outputs.commit()

        self._exit_stack.callback(write_report)

    def _on_odometry(self, message: Any) -> None:
        self._views.odometry_frame = message.header.frame_id
        if self._motion.add_odometry(message) and self._localization:
            self._localization.add_odometry(message)
        for camera in self._cameras:
            camera.add_auxiliary_message("odometry", message)

    def _check_health(self) -> None:
        self._frame_queue.update_limit(get_available_memory_bytes())
        for subscription in self._camera_subscriptions:
            subscription.refresh_subscription()
        if self._odometry:
            self._odometry.refresh_subscription()
        if self._grid:
            self._grid.publish_when_ready()
        if self._motion.tf:
            self._motion.tf.refresh_subscriptions(len(self._cameras))
        if self.worker.lock.acquire(blocking=False):  # A busy worker updates them itself.
            try:
                self._motion_outputs.update_problems()
            finally:
                self.worker.lock.release()
        # Lost odometry messages are not counted: at its rate, they do no harm.
        lost_counts = Counter(
            {
                each.topic: each.lost_count
                for camera in self._cameras
                for each in camera.pixel_subscriptions
            }
        )
        problems = self._watchdog.check_inputs() + self._motion_outputs.problem_log.problems
        health = self._health.get_status(problems, lost_counts)
        retracted = {"loops_retracted": self._loop_publisher.retracted_count}
        health = health._replace(values={**health.values, **retracted})
        statuses = {
            "detector": self._localization.extend_status(health) if self._localization else health
        }
        self._diagnostics.publish_statuses(
            statuses | ({"fleet": self._fleet.get_status()} if self._fleet else {})
        )
        if self.worker.has_failed:
            raise DenseLoopError(
                f"{self.worker.failure_count} frames in a row failed: {self.worker.last_failure}"
            )

    def _apply_setting(self, name: str, value: Any) -> None:
        setattr(self.detector.settings, name, value)
        logger.info("%s is now %s.", name, value)

    def _create_trigger_service(self, name: str, action: Callable[[], str]) -> None:
        def on_request(_: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
            response.success, response.message = True, action()
            logger.info(response.message)
            return response

        self.create_service(Trigger, f"~/{name}", on_request)

    def _set_mapping(
        self, request: SetBool.Request, response: SetBool.Response
    ) -> SetBool.Response:
        response.success = self.detector.store.writable or not request.data
        if response.success:
            with self.worker.lock:
                self.detector.mapping = request.data
            response.message = f"Mapping is {'on' if request.data else 'off'}."
        else:
            response.message = "'map' is never written: start with 'save_map' to extend it."
        logger.info(response.message)
        return response

    def _pause_detection(self) -> str:
        self._frame_queue.set_paused(True)
        return "Paused."

    def _resume_detection(self) -> str:
        self._frame_queue.set_paused(False)
        return "Resumed."

    def _reset_session(self) -> str:
        self._frame_queue.drop_all("reset")
        self._optimize_map()
        self.worker.reset_detector()
        if self._localization:
            self._localization.discard_pose()
        for camera in self._cameras:
            camera.restart_session()
        return f"Reset: session {self.detector.store.session} begins."


def main() -> None:
    run_node(DetectorNode)
