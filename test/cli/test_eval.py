"""`denseloop eval`."""

import json

import cv2
import numpy as np
import pytest
import typer
from scipy.io import savemat
from scipy.sparse import csc_matrix
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from denseloop_ros.cli.eval import evaluate_loops
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.evaluate.rules import ScoringRules
from denseloop_ros.evaluate.trajectory import Trajectory, TrajectoryTruth

# Two laps of 60 frames. Three loops are true, one is false and one is too recent.
LOOPS = [(60, 0, 0.9), (61, 1, 0.8), (110, 20, 0.7), (119, 59, 0.6), (70, 69, 0.95)]
EXPECTED = {"loop_frames": 60, "recall": 3 / 60, "recall_at_full_precision": 2 / 60}
EXPECTED |= {"false": [[110, 20, 0.7]], "too_recent": 1}
MATRIX = np.eye(120, k=-60, dtype=np.uint8)
PAIRS = "".join(f"{i + 60},{i}\n" for i in range(60))


def format_loop_rows(pattern):
    return "".join(pattern.format(q=q, m=m, s=s, c=str(s).replace(".", ",")) for q, m, s in LOOPS)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loops.csv").write_text(
        "query_id,match_id,score\n" + format_loop_rows("{q},{m},{s}\n")
    )
    (tmp_path / "truth.csv").write_text("query_id,match_id\n" + PAIRS)
    return tmp_path


def run_eval(arguments):
    app = typer.Typer()
    app.command()(evaluate_loops)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def read_metrics(arguments):
    result = json.loads(run_eval(arguments + " --json"))
    return {key: result[key] for key in EXPECTED}


def make_circular_trajectory(poses_per_frame=1):
    """Return stamps, positions and orientations of two laps, with a meter between frames."""
    frames = np.arange(120 * poses_per_frame) / poses_per_frame
    angles_rad = frames * 2 * np.pi / 60
    positions = (
        60 / (2 * np.pi) * np.column_stack([np.cos(angles_rad), np.sin(angles_rad), 0 * angles_rad])
    )
    return 1.4e9 + frames, positions, Rotation.from_rotvec(np.outer(angles_rad, [0, 0, 1]))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffQuery ID;Match ID;Score\r\n" + format_loop_rows("{q};{m};{c}\r\n") + ";;\r\n",
        "My run, 3 May\n\nscore\tnote\tmatch\tquery\n"
        + format_loop_rows("{s}\ta, b\t{m}\t{q}\n\n"),
        '"query_id","match_id","score"\n' + format_loop_rows('"{q}.0", "{m}", "{s}"\n') + "5,-1,\n",
        "# from another detector\n" + format_loop_rows("  {q}   {m} {s}\n"),
    ],
)
def test_eval_reads_loops_in_common_table_dialects(directory, text):
    (directory / "loops.csv").write_bytes(text.encode())
    assert read_metrics("loops.csv truth.csv") == EXPECTED


TRUTH_WRITERS = {
    "bare.txt": lambda path: path.write_text(PAIRS.replace(",", " ")),
    "swapped.csv": lambda path: np.savetxt(path, np.argwhere(MATRIX.T), delimiter=","),
    "labelled.csv": lambda path: path.write_text(
        "query,match,is_loop\n110,20,0\n" + PAIRS.replace("\n", ",1\n")
    ),
    "lower.txt": lambda path: np.savetxt(path, MATRIX),
    "banded.csv": lambda path: np.savetxt(path, MATRIX.T + np.eye(120, k=1), "%d", ","),
    "dense.mat": lambda path: savemat(path, {"truth": MATRIX + MATRIX.T, "count": 120}),
    "sparse.MAT": lambda path: savemat(path, {"gt": csc_matrix(MATRIX * 1.0)}, appendmat=False),
    "white.png": lambda path: cv2.imwrite(str(path), MATRIX * 255),
    "black.bmp": lambda path: cv2.imwrite(str(path), 255 - MATRIX * 255),
    "ones.png": lambda path: cv2.imwrite(str(path), MATRIX.astype(np.uint16)),
}


@pytest.mark.parametrize("name", TRUTH_WRITERS)
def test_eval_gives_same_score_for_every_truth_format(directory, name):
    TRUTH_WRITERS[name](directory / name)
    assert read_metrics(f"loops.csv {name}") == EXPECTED


def test_eval_reads_one_based_and_alternating_camera_truth():
    np.savetxt("matlab.txt", np.argwhere(MATRIX) + 1, "%d")
    assert read_metrics("loops.csv matlab.txt --one-based") == EXPECTED
    savemat("both.mat", {"truth": np.kron(MATRIX, [[0, 1], [0, 1]])})
    assert read_metrics("loops.csv both.mat --side right") == EXPECTED
    with pytest.raises(DenseLoopError, match="no loop"):
        run_eval("loops.csv both.mat --side left")


def test_eval_reads_tum_kitti_and_euroc_trajectories():
    stamps, positions, rotations = make_circular_trajectory()
    np.savetxt("tum.txt", np.c_[stamps, positions, rotations.as_quat()], header="t x y z")
    np.savetxt("kitti.txt", np.dstack([rotations.as_matrix(), positions]).reshape(-1, 12))
    euroc = np.c_[stamps * 1e9, positions, np.roll(rotations.as_quat(), 1, 1), np.zeros((120, 9))]
    np.savetxt("euroc.csv", euroc, delimiter=",")
    for name in ("tum.txt", "kitti.txt", "euroc.csv"):
        assert read_metrics(f"loops.csv {name} --radius 0.5 --angle 5") == EXPECTED
    with pytest.raises(DenseLoopError, match="--radius"):
        run_eval("loops.csv tum.txt")


def test_eval_warns_when_camera_stays_within_radius(caplog):
    stamps, positions, rotations = make_circular_trajectory()
    np.savetxt("tum.txt", np.c_[stamps, positions, rotations.as_quat()])
    run_eval("loops.csv tum.txt --radius 5")
    assert not caplog.text
    run_eval("loops.csv tum.txt --radius 5 --min-gap 3")
    assert "raise --min-gap" in caplog.text


def test_eval_pairs_poses_at_other_rate_by_stamp(directory):
    stamps, positions, rotations = make_circular_trajectory(poses_per_frame=7)
    poses = np.c_[stamps, positions, rotations.as_quat()]
    np.savetxt("tum.txt", poses)
    (directory / "rgb.txt").write_text("".join(f"{t + 0.01} rgb/{t}.png\n" for t in stamps[::7]))
    (directory / "loops.csv").write_text(
        "query_id,match_id,score,query_stamp_ns\n"
        + format_loop_rows("{q},{m},{s},1400000{q:03}000000000\n")
    )
    with pytest.raises(DenseLoopError, match="--frames"):
        run_eval("loops.csv tum.txt --radius 0.5")
    assert read_metrics("loops.csv tum.txt --radius 0.5 --frames rgb.txt") == EXPECTED

    np.savetxt("tum.txt", poses[np.abs(stamps - 1.4e9 - 20) > 0.5])  # Frame 20 has no pose.
    assert read_metrics("loops.csv tum.txt --radius 0.5 --frames rgb.txt")["false"] == []


@pytest.mark.parametrize("seed", range(4))
def test_trajectory_truth_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    positions = np.cumsum(rng.normal(size=(250, 3)) * [0.3, 0.3, 0], axis=0)
    headings = np.cumsum(rng.normal(size=250) * 0.4)
    rotations = Rotation.from_rotvec(np.outer(headings, [0, 0, 1])).as_quat()
    truth = TrajectoryTruth(Trajectory(positions, rotations), 1.0, 40, ScoringRules(min_gap=20))
    near = np.linalg.norm(positions[:, None] - positions, axis=2) <= 1
    aligned = np.cos(headings[:, None] - headings) >= np.cos(np.radians(40))
    expected = np.flatnonzero(np.tril(near & aligned, -20).any(axis=1))
    assert 0 < len(expected) < 200
    assert truth.loop_frames.tolist() == expected.tolist()


def test_eval_scores_loops_between_two_sessions(directory):
    header = "query_id,match_id,score,query_session,match_session\n"
    (directory / "loops.csv").write_text(header + "1,3,0.9,1,0\n2,0,0.8,1,0\n")
    np.savetxt("cross.txt", np.eye(4, 6, k=2))
    with pytest.raises(DenseLoopError, match="--two-runs"):
        run_eval("loops.csv cross.txt")
    result = read_metrics("loops.csv cross.txt --two-runs")
    assert (result["recall"], result["false"]) == (1 / 4, [[2, 0, 0.8]])
    (directory / "loops.csv").write_text(header + "1,3,0.9,1,0\n92,0,0.8,1,1\n")
    with pytest.raises(DenseLoopError, match="ids overlap"):
        run_eval("loops.csv cross.txt --two-runs")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("loops.csv", "query_id,match_id,distance\n60,0,3\n", "no `score` column"),
        ("loops.csv", "a,b,distance\n60,0,3\n", "needs the columns"),
        ("loops.csv", "query_id,match_id,score\n60,0,nan\n", "line 2: column 3 holds 'nan'"),
        ("loops.csv", "query_id;match_id;score\n\n1.060;0;1\n", "line 3: '1.060' is not a frame"),
        ("loops.csv", "query_id,match_id,score\n60,0\n", "line 2: column 3"),
        ("loops.csv", "query_id,match_id,score\n60,0,0,9\n", "line 2: 4 columns"),
        ("loops.csv", "query_id,match_id,score\n#REF!,0,1\n", "line 2: column 1"),
        ("loops.csv", "q\0u\0", "not UTF-8"),
        ("truth.csv", "", "no row of numbers"),
        ("truth.csv", "0 n/a 0\n1 0 0\n", "line 1: column 2 holds 'n/a'"),
        ("truth.csv", "0 1 0\n1 0\n", "line 2: 2 columns"),
        ("truth.csv", "0 1 0\n1 0 0\n", "2×3 matrix"),
        ("truth.mat", "invalid", "not a readable MATLAB"),
        ("truth.png", "invalid", "not a readable image"),
        ("stream.json", "{", "not a JSON object"),
    ],
)
def test_eval_rejects_invalid_file_with_cause(directory, name, content, message):
    (directory / name).write_text(content)
    with pytest.raises(DenseLoopError, match=message):
        run_eval(f"loops.csv {name if name.startswith('truth') else 'truth.csv'}")


def test_eval_prints_table_and_plot_with_directory_rules(directory):
    (directory / "stream.json").write_text('{"tolerance": 30, "min_gap": 20}')
    table = run_eval("loops.csv . --min-gap 40 --plot curve.png")
    assert "6.7% of 60 loop frames" in table
    assert "Rules                     tolerance 30, min gap 40" in table
    assert cv2.imread("curve.png").std() > 0
    assert "33.3% of 6 loops" in run_eval("loops.csv . --protocol paper")


def test_eval_warns_about_partial_loops(directory, caplog):
    (directory / "loops.csv").rename("loops.partial.csv")
    (directory / "loops.csv").symlink_to("loops.partial.csv")
    assert "5.0% of 60 loop frames" in run_eval("loops.csv truth.csv")
    assert "loops.csv is the partial result" in caplog.text
