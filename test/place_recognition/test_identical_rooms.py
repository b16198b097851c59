from dataclasses import replace

from denseloop_ros import LoopDetector
from denseloop_ros.sim import Drive

DRIVE = Drive(twin_rooms=True)


def count_loops(frames):
    with LoopDetector(threads=1) as detector:
        results = list(detector.run(frames))
    labels = [
        DRIVE.is_true_loop(result.loop.query_id, result.loop.match_id)
        for result in results
        if result.loop
    ]
    return labels.count(False), labels.count(True), results


def test_odometry_distinguishes_identical_rooms():
    false_count, true_count, _ = count_loops(DRIVE)
    assert false_count == 0 and true_count >= 50


def test_odometry_rejects_identical_images_at_another_position():
    """Appearance alone cannot distinguish these images from a loop."""
    first = [DRIVE[index] for index in range(24)]
    repeated = [replace(DRIVE[24 + index], image=first[index].image) for index in range(6)]
    images_only = count_loops(frame.image for frame in first + repeated)[2]
    assert all(result.loop for result in images_only[-4:])
    results = count_loops(first + repeated)[2]
    assert not any(result.loop for result in results)
    assert all(result.stage == "odometry" for result in results[-4:])
    assert any("odometry puts the camera" in result.reason for result in results[-6:])
