import numpy as np
import pytest
from io_samples import (
    SECOND_NS,
    START_NS,
    make_image_message,
    make_odometry_message,
    make_test_image,
    write_bag,
)

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.messages.odometry_checks import DuplicatePublisherDetector
from denseloop_ros.io.messages.synchronizer import FrameSynchronizer
from denseloop_ros.io.source import open_source

STEP_NS = SECOND_NS // 4
# Each gives the odometry messages of one time step, and the words of its diagnosis.
FAULTS = {
    "orientations are all zero": lambda n, ns: [make_odometry_message(n / 10, ns, (0, 0, 0, 0))],
    "NaN": lambda n, ns: [make_odometry_message(np.nan, ns)],
    "same clock": lambda n, ns: [make_odometry_message(n / 10, ns - START_NS)],
    "two publishers": lambda n, ns: [
        make_odometry_message(n / 10, ns),
        make_odometry_message(n / 10 + 0.5, ns + 1000),
    ],
    "3.0 s apart": lambda n, ns: [] if n % 12 else [make_odometry_message(n / 10, ns)],
}


def generate_messages(make_odometry, image_stride=4, steps=range(90)):
    for step in steps:
        stamp_ns = START_NS + step * STEP_NS
        yield from (("/odom", message) for message in make_odometry(step, stamp_ns))
        if step % image_stride == 0:
            yield "/image", make_image_message(make_test_image(), stamp=stamp_ns)


def monitor_stream(messages):
    """Feed a synchronizer as the node does, and return its monitor's problem."""
    synchronizer = FrameSynchronizer(auxiliary_kinds=["odometry"])
    for topic, message in messages:
        if topic == "/odom":
            synchronizer.add_auxiliary_message("odometry", message)
        else:
            synchronizer.build_frame(synchronizer.receive_image(message))
    return synchronizer.odometry_monitor.problem


@pytest.mark.parametrize("cause", FAULTS)
def test_stream_fault_is_named_once(cause, caplog):
    assert cause in monitor_stream(generate_messages(FAULTS[cause]))
    assert len(caplog.messages) == 1 and cause in caplog.text


@pytest.mark.parametrize("cause", FAULTS)
def test_recording_fault_is_named(tmp_path, cause):
    source = open_source(write_bag(tmp_path / "run", "db3", generate_messages(FAULTS[cause])))
    with pytest.raises(DenseLoopError, match=cause):
        source.read_checked_odometry()


@pytest.mark.parametrize(
    "image_stride, steps",
    [(12, range(0, 240, 12)), (1, [*range(20), *range(4000, 4020)])],
    ids=["images as sparse as poses", "long pause"],
)
def test_gaps_without_images_are_not_a_fault(tmp_path, caplog, image_stride, steps):
    messages = list(
        generate_messages(lambda n, ns: [make_odometry_message(n / 10, ns)], image_stride, steps)
    )
    assert monitor_stream(messages) == "" and not caplog.text
    assert len(
        open_source(write_bag(tmp_path / "run", "db3", messages)).read_checked_odometry()
    ) == len(steps)


def detect_two_publishers(offsets_m):
    """Drive at 1 m/s and 50 Hz, with each position displaced by a row of `offsets_m`."""
    detector = DuplicatePublisherDetector()
    for index, offset in enumerate(offsets_m):
        detector.add_position(index * SECOND_NS // 50, np.add(offset, (index / 50, 0, 0)).tolist())
    return bool(detector.problem)


@pytest.mark.parametrize("stride", [2, 3, 25])
@pytest.mark.parametrize("offset_m", [(0.2, 0, 0), (0, 0.1, 0), (30, -40, 1)])
def test_second_publisher_is_detected_at_any_rate(stride, offset_m):
    assert detect_two_publishers(np.outer(np.arange(1000) % stride == 0, offset_m))


@pytest.mark.parametrize("sigmas_m", [(0.05, 0.05, 0), (0, 0, 0.3), (1, 1, 1)])
def test_noise_and_jumps_are_not_a_second_publisher(sigmas_m):
    noise = np.random.default_rng(0).normal(size=(3000, 3)) * sigmas_m
    assert not detect_two_publishers(noise)
    assert not detect_two_publishers(np.repeat(noise[:100], 10, axis=0))
