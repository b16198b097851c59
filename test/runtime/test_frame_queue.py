"""Which queued frame the worker gets next."""

import time
from types import SimpleNamespace as Message

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from denseloop_ros.io.messages.synchronizer import FrameSynchronizer
from denseloop_ros.runtime.frame_queue import MAX_BYTES, FrameQueue, QueuedFrame
from denseloop_ros.runtime.statistics import FrameStatistics


def make_image(stamp_s):
    return Message(header=Message(stamp=Message(sec=stamp_s, nanosec=0)), data=bytes(100_000))


def enqueue_image(frame_queue, synchronizer, stamp_s, queued_at=None):
    frame_queue.put_frame(
        QueuedFrame(
            synchronizer,
            synchronizer.receive_image(make_image(stamp_s)),
            queued_at or time.monotonic(),
        )
    )


def take_frame_ids(frame_queue):
    return [(frame.synchronizer.camera, frame.pending.id) for frame in frame_queue.take_batch()]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "b", "c", "take"]), max_size=60), st.booleans())
def test_every_frame_is_taken_in_order_or_counted_as_dropped(steps, lossless):
    statistics = FrameStatistics()
    frame_queue, synchronizers = (
        FrameQueue(statistics, lossless),
        {name: FrameSynchronizer(name) for name in "abc"},
    )
    taken = []
    for stamp_s, step in enumerate([*steps, *["take"] * len(steps)], 1):
        counts = statistics.take_snapshot()
        if step != "take":
            enqueue_image(frame_queue, synchronizers[step], stamp_s, queued_at=stamp_s)
        elif counts.received > counts.done + len(taken):
            batch = take_frame_ids(frame_queue)
            assert len(dict(batch)) == len(batch)
            if not lossless:
                assert all(id == steps[: stamp_s - 1].count(name) - 1 for name, id in batch)
            taken += batch
    counts = statistics.take_snapshot()
    assert len(taken) + counts.dropped["busy"] == counts.received
    if lossless:
        assert [name for name, _ in taken] == [step for step in steps if step != "take"]


def test_queue_waits_for_late_depth_despite_newer_images():
    frame_queue, synchronizer = (
        FrameQueue(FrameStatistics(), lossless=False),
        FrameSynchronizer(auxiliary_kinds=["depth"]),
    )
    later = time.monotonic() + 1000
    for stamp_s in range(1, 5):
        enqueue_image(frame_queue, synchronizer, stamp_s, queued_at=later + stamp_s)
    synchronizer.add_auxiliary_message("depth", make_image(2))
    (frame,) = frame_queue.take_batch()
    assert frame.pending.stamp_ns == 2 * 10**9 and "depth" in frame.pending.auxiliary_messages


def test_queue_releases_frame_after_depth_timeout():
    frame_queue, synchronizer = (
        FrameQueue(FrameStatistics(), lossless=False),
        FrameSynchronizer(auxiliary_kinds=["depth"]),
    )
    enqueue_image(frame_queue, synchronizer, 1)
    assert take_frame_ids(frame_queue) == [("", 0)]


@pytest.mark.parametrize(("max_rate", "expected"), [(10, 100), (7, 70), (20, 200), (31, 300)])
def test_max_rate_is_met_despite_jitter(max_rate, expected):
    statistics = FrameStatistics()
    frame_queue, synchronizer = FrameQueue(statistics, True, max_rate), FrameSynchronizer()
    for index in range(300):
        enqueue_image(
            frame_queue, synchronizer, index + 1, queued_at=100 + index / 30 + 0.004 * (index % 3)
        )
    assert 300 - statistics.take_snapshot().dropped["max_rate"] == pytest.approx(expected, abs=1)


def test_lossless_queue_drops_frames_above_max_bytes():
    statistics = FrameStatistics()
    frame_queue, synchronizer = (
        FrameQueue(statistics, lossless=True, max_bytes=1_100_000),
        FrameSynchronizer(),
    )
    for stamp_s in range(1, 16):
        enqueue_image(frame_queue, synchronizer, stamp_s)
    assert statistics.take_snapshot().dropped == {"overflow": 5}
    frame_queue.take_batch()
    enqueue_image(frame_queue, synchronizer, 16)
    assert statistics.take_snapshot().dropped == {"overflow": 5}


@pytest.mark.parametrize(("available_bytes", "expected"), [(10**9, 10**9 // 2), (2**40, MAX_BYTES)])
def test_queue_limit_is_half_of_available_memory_up_to_maximum(available_bytes, expected):
    frame_queue = FrameQueue(FrameStatistics(), lossless=True)
    frame_queue.update_limit(available_bytes)
    assert frame_queue.max_bytes == expected


def test_queue_limit_is_unchanged_by_memory_of_queued_frames():
    frame_queue, synchronizer = FrameQueue(FrameStatistics(), lossless=True), FrameSynchronizer()
    for stamp_s in range(1, 5):
        enqueue_image(frame_queue, synchronizer, stamp_s)
    frame_queue.update_limit(2_000_000 - frame_queue.queued_bytes)
    assert frame_queue.max_bytes == 1_000_000


def test_queue_without_available_memory_still_passes_one_frame_at_a_time():
    statistics = FrameStatistics()
    frame_queue, synchronizer = FrameQueue(statistics, lossless=True), FrameSynchronizer()
    frame_queue.update_limit(0)
    for stamp_s in (1, 2):
        enqueue_image(frame_queue, synchronizer, stamp_s)
    assert take_frame_ids(frame_queue) == [("", 0)]
    assert statistics.take_snapshot().dropped == {"overflow": 1}


def test_queue_counts_late_depth_at_its_real_size():
    frame_queue = FrameQueue(FrameStatistics(), lossless=True)
    synchronizer = FrameSynchronizer(auxiliary_kinds=["depth"])
    enqueue_image(frame_queue, synchronizer, 1)
    depth = make_image(1)
    depth.data = bytes(900_000)
    synchronizer.add_auxiliary_message("depth", depth)
    frame_queue.update_limit(10**9)
    assert frame_queue.queued_bytes == pytest.approx(1_000_000, rel=0.01)
    frame_queue.take_batch()
    assert frame_queue.queued_bytes == 0
