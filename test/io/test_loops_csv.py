import csv

import numpy as np
import pytest

from denseloop_ros.frame import Origin, Track
from denseloop_ros.io.outputs.loops_csv import COLUMNS, LoopsWriter
from denseloop_ros.io.outputs.output_set import OutputSet
from denseloop_ros.metric.rigid import make_transform
from denseloop_ros.result import Loop, RelativePose


def test_loops_writer_makes_each_row_readable_immediately(tmp_path):
    query = Origin(Track("=1+1", 2, 'front, "é"'), 50, 1_700_000_000_123_456_789)
    match = Origin(Track("b", 1, "/rear"), 7, 5)
    pose = RelativePose(
        make_transform((1, 2, 3), (0, 0, 1.0)), np.arange(36).reshape(6, 6) / 1e6, 30
    )
    path = tmp_path / "new/loops.csv"
    with OutputSet({"--output": path}) as outputs:
        writer = LoopsWriter(outputs, path)
        writer.write_loop(Loop(query, match, 0.75, 40, pose))
        writer.write_loop(Loop(query, match, 0.5))
        header, row_with_pose, row_without_pose = csv.reader(path.read_text("utf-8").splitlines())
    assert tuple(header) == COLUMNS
    assert row_with_pose[:5] == ["50", "7", "0.750000", "2", "1"]
    assert row_with_pose[5:9] == ['front, "é"', "/rear", "'=1+1", "b"]
    assert row_with_pose[9:12] == ["1700000000123456789", "5", "40"]
    assert list(map(float, row_with_pose[12:19])) == pytest.approx(
        [1, 2, 3, 0, 0, 0.479426, 0.877583]
    )
    upper = [6 * row + column for row in range(6) for column in range(row, 6)]
    assert [float(each) * 1e6 for each in row_with_pose[19].split(" ")] == pytest.approx(upper)
    assert row_without_pose[12:] == [""] * 8
