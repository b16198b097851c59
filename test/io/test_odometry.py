import numpy as np
import pytest
from io_samples import (
    SECOND_NS,
    START_NS,
    make_image_message,
    make_pose_message,
    make_test_image,
    make_tf_message,
    select_typestore,
    write_bag,
    write_images,
    write_video,
)

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.source import open_source
from denseloop_ros.io.text.trajectory import read_poses
from denseloop_ros.metric.rigid import (
    compute_quaternion,
    make_transform,
    make_transform_from_quaternion,
)

KINDS = ("Odometry", "PoseStamped", "PoseWithCovarianceStamped", "TF")
OPTICAL_QUATERNION = (0.5, -0.5, 0.5, -0.5)
STATIC = {
    ("base_footprint", "base_link"): (0, 0, 0.1, 0, 0, 0, 1),
    ("base_link", "camera"): (0.2, 0, 0.5, 0, 0, 0, 1),
    ("/camera", "/optical"): (0, 0.03, 0, *OPTICAL_QUATERNION),
}
OTHER_FRAME_PAIRS = (("map", "odom"), ("base_link", "wheel"))


def write_drive_bag(path, sources, kind="db3"):
    """Five frames, and ten poses a frame from each topic of `sources`, which gives its type."""
    store = select_typestore(kind)
    messages = [("/tf_static", make_tf_message(STATIC, store=store))]
    for n in range(50):
        stamp = START_NS + n * SECOND_NS // 10
        for topic, name in sources.items():
            messages.append((topic, make_pose_message(name, n / 10, stamp, store=store)))
        messages += [
            ("/tf", make_pose_message("TF", 9, stamp, frame_pair, store))
            for frame_pair in OTHER_FRAME_PAIRS
        ]
        if n % 10 == 0:
            messages.append(
                ("/image", make_image_message(make_test_image(n), stamp=stamp, store=store))
            )
    return write_bag(path / "run", kind, messages)


@pytest.mark.parametrize("kind", ["bag", "mcap"])
@pytest.mark.parametrize("name", KINDS)
def test_each_odometry_type_is_found_with_extrinsics(tmp_path, kind, name):
    source = open_source(
        write_drive_bag(tmp_path, {"/tf" if name == "TF" else "/pose": name}, kind)
    )
    assert [frame.odometry[0, 3] for frame in source] == [0, 1, 2, 3, 4]
    assert [(stamp, pose[0, 3]) for stamp, pose in source.read_checked_odometry()] == [
        (START_NS + n * SECOND_NS // 10, n / 10) for n in range(50)
    ]
    assert np.allclose(
        source.read_extrinsics()[""],
        make_transform_from_quaternion((0.2, 0.03, 0.5), OPTICAL_QUATERNION),
    )
    assert source.read_extrinsics("base_footprint")[""][2, 3] == pytest.approx(0.6)
    assert source.read_extrinsics("elsewhere") == {}


@pytest.mark.parametrize("moves", [False, True])
def test_extrinsics_on_tf_are_used_only_if_constant(tmp_path, moves):
    messages = [("/image", make_image_message(make_test_image()))]
    for n in range(3):
        messages.append(("/tf", make_pose_message("TF", n)))
        messages.append(
            ("/tf", make_pose_message("TF", 7 + n * moves, frame_pair=("base_link", "optical")))
        )
    extrinsics = open_source(write_bag(tmp_path / "run", "db3", messages)).read_extrinsics()
    assert [pose[0, 3] for pose in extrinsics.values()] == ([] if moves else [7])


def test_ambiguous_odometry_lists_candidates(tmp_path, caplog):
    bag = write_drive_bag(
        tmp_path, {"/wheels": "Odometry", "/lidar": "Odometry", "/vio": "PoseStamped"}
    )
    source = open_source(bag)
    assert "--odometry: /lidar, /vio, /wheels" in caplog.text
    assert next(iter(source)).odometry is None
    with pytest.raises(DenseLoopError, match="--odometry: /lidar, /vio, /wheels"):
        source.read_checked_odometry()
    assert len(open_source(bag, odometry="vio").read_checked_odometry()) == 50
    assert open_source(bag, odometry="/tf:map.odom").read_checked_odometry().base_frame == "odom"
    with pytest.raises(DenseLoopError, match=r"neither a file nor a topic.*/lidar"):
        open_source(bag, odometry="poses.txt")
    with pytest.raises(DenseLoopError, match=r"no transform a\.b.*/tf:map\.odom"):
        open_source(bag, odometry="/tf:a.b")


def test_duplicate_tf_and_goal_topic_are_not_candidates(tmp_path):
    bag = write_drive_bag(tmp_path, {"/odom": "Odometry", "/tf": "TF", "/goal_pose": "PoseStamped"})
    assert open_source(bag).read_checked_odometry().base_frame == "base_link"


def write_tum(path, stamps):
    path.write_text("".join(f"{stamp} {n} 0 0 0 0 0 1\n" for n, stamp in enumerate(stamps)))
    return path


def write_kitti(path, count):
    path.write_text("".join(f"1 0 0 {n} 0 1 0 0 0 0 1 0\n" for n in range(count)))
    return path


def test_trajectory_file_overrides_bag_odometry(tmp_path):
    bag = write_drive_bag(tmp_path, {"/odom": "Odometry"})
    file = write_tum(tmp_path / "a.tum", [f"{START_NS // SECOND_NS + n - 1}.75" for n in range(5)])
    source = open_source(bag, odometry=file)
    *covered, last = source
    assert [frame.odometry[0, 3] for frame in covered] == pytest.approx([0.25, 1.25, 2.25, 3.25])
    assert last.odometry is None and file in source.files
    assert source.read_extrinsics()[""][2, 3] == pytest.approx(0.5)
    source = open_source(bag, odometry=write_kitti(tmp_path / "b.txt", 5))
    assert source.read_odometry().stamps_ns.tolist() == [frame.stamp_ns for frame in source]
    with pytest.raises(DenseLoopError, match="same clock"):
        open_source(bag, odometry=write_tum(tmp_path / "c.tum", range(5)))


def test_trajectory_tolerates_shuffled_rows_and_timestamp_faults(tmp_path):
    bag, stamps = write_drive_bag(tmp_path, {}), START_NS // SECOND_NS - 2 + np.arange(80) / 10

    def read_positions(file):
        return [frame.odometry[0, 3] for frame in open_source(bag, odometry=file)]

    rows = write_tum(file := tmp_path / "a.tum", stamps).read_text().splitlines(keepends=True)
    file.write_text("".join(np.random.RandomState(0).permutation(rows)))
    assert read_positions(file) == pytest.approx([20, 30, 40, 50, 60], abs=0.01)
    for fault in np.arange(80) % 10 >= 5, -2.05 * (np.arange(80) == 60):
        odometry = open_source(bag, odometry=write_tum(file, stamps + fault)).read_odometry()
        seconds = (odometry.stamps_ns - odometry.stamps_ns[0]) / SECOND_NS
        assert odometry.poses[:35, 0, 3] == pytest.approx(10 * seconds[:35], abs=0.01)
        assert (np.diff(odometry.poses[:, 0, 3]) > 0).all()
    with pytest.raises(DenseLoopError, match="jumps back at pose 81"):
        read_positions(write_tum(file, [*stamps, *stamps + 0.05]))


@pytest.mark.parametrize("video", [False, True])
def test_rows_pair_with_frames_without_clock(tmp_path, video):
    path = write_images(tmp_path / "frames", [f"{n}.png" for n in range(4)])
    if video:
        path = write_video(tmp_path / "a.avi", "MJPG", [make_test_image(n) for n in range(4)])
    for file in write_tum(tmp_path / "a.tum", [50, 51, 53, 59]), write_kitti(tmp_path / "b.txt", 4):
        source = open_source(path, odometry=file)
        assert [frame.odometry[0, 3] for frame in source] == [0, 1, 2, 3]
        stamps = [frame.stamp_ns for frame in source]
        assert source.read_odometry().stamps_ns.tolist() == stamps == sorted(set(stamps))
    with pytest.raises(DenseLoopError, match="5 poses for 4 frames"):
        open_source(path, odometry=write_kitti(tmp_path / "c.txt", 5))


def test_each_trajectory_format_round_trips(tmp_path):
    random = np.random.default_rng(0)
    poses = [make_transform(*random.normal(0, 2, (2, 3))) for _ in range(20)]
    stamps = (START_NS + random.integers(0, 10**12, 20)).tolist()
    rows = {"tum": [], "euroc": [], "kitti": []}
    for stamp, pose in zip(stamps, poses, strict=True):
        seconds = f"{stamp // SECOND_NS}.{stamp % SECOND_NS:09}"
        rows["tum"].append([seconds, *pose[:3, 3], *compute_quaternion(pose)])
        rows["euroc"].append([stamp, *pose[:3, 3], *np.roll(compute_quaternion(pose), 1), *[0] * 9])
        rows["kitti"].append(pose[:3].ravel())
    for name, table in rows.items():
        (tmp_path / name).write_text("\n".join(" ".join(map(str, row)) for row in table))
        read_stamps, read = read_poses(tmp_path / name)
        assert np.allclose(read, poses)
        assert read_stamps is None if name == "kitti" else read_stamps.tolist() == stamps


@pytest.mark.parametrize(
    "text",
    [
        "# My run\n# timestamp tx ty tz qw qx qy qz\n\n1.5 1 2 3 0.8 0.6 0 0\n",
        "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],"
        "q_RS_z []\n1.5,1,2,3,0.8,0.6,0,0\n",
        "My run\nQW;QX;QY;QZ;X;Y;Z;Time (s);Remarks\n0,8;0,6;0;0;1;2;3;1,5;\n",
        "time [s] x [m] y [m] z [m] qx qy qz qw\n1.5 1 2 3 0.6 0 0 0.8\n",
        '"1.5 1 2 3 0.6 0 0 0.8",checked\n',
    ],
)
def test_header_defines_column_order(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    stamps, (pose,) = read_poses(tmp_path / "a.csv")
    assert stamps.tolist() == [1_500_000_000]
    assert np.allclose(pose, make_transform_from_quaternion((1, 2, 3), (0.6, 0, 0, 0.8)))


@pytest.mark.parametrize(
    "row, cause",
    [
        ("2 0 0 0 0 0 0 0", "line 2: the orientation"),
        ("1e30 0 0 0 0 0 0 1", "line 2: '1e30' is not a time"),
        ("2 1e300 0 0 0 0 0 1", "line 2: the position"),
        ("2 0 0 0 0 0 1", "line 2: 7 columns"),
    ],
)
def test_invalid_trajectory_row_error_names_line(tmp_path, row, cause):
    (tmp_path / "a.tum").write_text(f"1 0 0 0 0 0 0 1\n{row}\n")
    with pytest.raises(DenseLoopError, match=cause):
        read_poses(tmp_path / "a.tum")
