"""One robot's visit to the generated drive: some of its frames, with odometry from zero."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from denseloop_ros.frame import Frame
from denseloop_ros.metric.rigid import compute_relative_transform
from denseloop_ros.sim.drive import Drive


@dataclass(frozen=True)
class Visit:
    """A jump in `indices` is a kidnap: the odometry reports no motion for it."""

    drive: Drive
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Frame]:
        for frame_id, index in enumerate(self.indices):
            stamp_ns, odometry = self.drive.stamp_ns(frame_id), self.odometry[frame_id]
            yield replace(self.drive[index], id=frame_id, stamp_ns=stamp_ns, odometry=odometry)

    @cached_property
    def odometry(self) -> list[np.ndarray]:
        poses = [np.eye(4)]
        for previous_index, index in pairwise(self.indices):
            step = compute_relative_transform(
                self.drive.odometry(previous_index), self.drive.odometry(index)
            )
            poses.append(poses[-1] @ step if index == previous_index + 1 else poses[-1])
        return poses
