import numpy as np
import pytest

from denseloop_ros.io.messages.monotonic import split_monotonic_segments
from denseloop_ros.io.messages.timestamps import FrameIdAssigner

SECOND_NS, STEP_NS = 10**9, 10**8


def count_sessions(stamps):
    id_assigner = FrameIdAssigner()
    for stamp in stamps:
        id_assigner.add_frame(stamp)
    return id_assigner.session + 1


@pytest.mark.parametrize("start", [100 * SECOND_NS, 1_700_000_000 * SECOND_NS])
@pytest.mark.parametrize(
    "fault",
    [
        lambda n, stamp: stamp + SECOND_NS * (n % 10 >= 5),  # Seconds rounded, not floored.
        lambda n, stamp: 0 if n in (20, 55) else stamp,
        lambda n, stamp: stamp - 4 * SECOND_NS * (n == 55),
        lambda n, stamp: stamp + 3600 * SECOND_NS * (n == 30),
        lambda n, stamp: stamp - 2 * SECOND_NS * (n >= 60),  # The clock is corrected.
    ],
)
def test_timestamp_fault_starts_no_session(start, fault):
    assert count_sessions(fault(n, start + n * STEP_NS) for n in range(100)) == 1


@pytest.mark.parametrize(
    "frames",
    [
        [*range(50, 80), *range(50, 80)],  # A bag loops,
        [*range(50, 120), *range(55, 120)],  # and its first frames are lost.
        [*range(50, 80), *range(30)],  # A simulator is reset.
        [*range(1, 900), *range(400, 500)],  # Someone seeks back.
    ],
)
def test_source_restart_starts_one_session(frames):
    assert count_sessions(n * STEP_NS for n in frames) == 2


@pytest.mark.parametrize("seed", range(20))
def test_filtered_stamps_increase_and_regular_stamps_are_kept(seed):
    random = np.random.RandomState(seed)
    regular = (
        100 * SECOND_NS + random.choice([STEP_NS // 10, STEP_NS, 3 * SECOND_NS], 200).cumsum()
    ).tolist()
    assert split_monotonic_segments(regular * 2) == [
        dict(enumerate(regular, start)) for start in (0, 200)
    ]
    faults = random.choice(
        [0, -4 * SECOND_NS, SECOND_NS, 3600 * SECOND_NS], 200, p=[0.85, 0.05, 0.05, 0.05]
    )
    for rows in split_monotonic_segments((regular + faults).tolist()):
        assert (np.diff(list(rows.values())) > 0).all() and list(rows) == sorted(rows)
