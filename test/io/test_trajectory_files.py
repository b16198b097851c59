import numpy as np
import pytest

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.text import tables
from denseloop_ros.io.text.trajectory import read_poses
from denseloop_ros.metric.rigid import compute_quaternion, make_transform

UNIX_START_NS, SIMULATED_START_NS, PERIOD_NS = 1_700_000_000 * 10**9, 455 * 10**9, 50_000_000
# A vehicle on a circle, whose heading follows its path.
POSES = np.array(
    [
        make_transform((5 * np.sin(yaw), 5 - 5 * np.cos(yaw), 0.2), (0, 0, yaw))
        for yaw in np.linspace(0.1, 6, 30)
    ]
)
XYZ, XYZW, WXYZ = "{x},{y},{z}", "{qx},{qy},{qz},{qw}", "{qw},{qx},{qy},{qz}"


def write_trajectory(path, header, row_format, start_ns=UNIX_START_NS, poses=POSES):
    """Write `poses`, and return their stamps in nanoseconds."""
    stamps_ns, lines = [start_ns + index * PERIOD_NS for index in range(len(poses))], [header]
    for index, (stamp_ns, pose) in enumerate(zip(stamps_ns, poses, strict=True)):
        numbers = (f"{value:.5f}" for value in (*pose[:3, 3], *compute_quaternion(pose)))
        fields = dict(zip(["x", "y", "z", "qx", "qy", "qz", "qw"], numbers, strict=True))
        sec, nanosec = divmod(stamp_ns, 10**9)
        times = dict(
            s=f"{sec}.{nanosec:09}", ms=stamp_ns // 10**6, us=stamp_ns // 1000, ns=stamp_ns
        )
        lines.append(
            row_format.format(
                **fields, **times, sec=sec, nanosec=nanosec, i=index, mm=pose[:3, 3] * 1000
            )
        )
    path.write_text("\n".join(lines) + "\n")
    return stamps_ns


def use_spaces(text):
    return text.replace(",", " ")


LAYOUTS = {
    "TUM": ("", use_spaces(f"{{s}},{XYZ},{XYZW}")),
    "ORB-SLAM3": ("", use_spaces(f"{{ns}}.000000,{XYZ},{XYZW}")),
    "VINS loop": ("", f"{{ns}},{XYZ},{WXYZ},"),
    "VINS odometry": ("", f"{{ns}},{XYZ},{WXYZ},0.1,0.0,0.0,"),
    "VINS without last comma": ("", f"{{ns}},{XYZ},{WXYZ}"),
    "TUM order in nanoseconds": ("", f"{{ns}},{XYZ},{XYZW}"),
    "EuRoC": ("", f"{{ns}},{XYZ},{WXYZ}" + ",0" * 9),
    "Kimera": ("#timestamp_kf,x,y,z,qw,qx,qy,qz,vx,vy,vz", f"{{ns}},{XYZ},{WXYZ},1,0,0"),
    "OpenVINS": (
        "# format: timestamp tx ty tz qx qy qz qw Ptx Pty Ptz Prx Pry Prz",
        use_spaces(f"{{s}},{XYZ},{XYZW}" + ",0.001" * 6 + ","),
    ),
    "OpenVINS state": (
        "# timestamp(s) q p v bg ba cam_imu_dt num_cam",
        use_spaces(f"{{s}},{XYZW},{XYZ}" + ",0" * 11),
    ),
    "echo Odometry": ("", f"{{sec}},{{nanosec}},odom,base_link,{XYZ},{XYZW}" + ",0.0" * 78),
    "echo PoseStamped": ("", f"{{sec}},{{nanosec}},,{XYZ},{XYZW}"),
    "echo TransformStamped": ("", f"{{sec}},{{nanosec}},odom,base_link,{XYZ},{XYZW}"),
    "rostopic echo": (
        "%time,field.header.seq,field.header.stamp,field.header.frame_id,"
        + ",".join(f"field.pose.position.{axis}" for axis in "xyz")
        + "".join(f",field.pose.orientation.{axis}" for axis in "xyzw"),
        f"7,{{i}},{{ns}},odom,{XYZ},{XYZW}",
    ),
    "split stamp": (
        "stamp.sec,stamp.nanosec,x,y,z,qx,qy,qz,qw",
        f"{{sec}},{{nanosec}},{XYZ},{XYZW}",
    ),
    "unknown time name": ("when,x,y,z,qw,qx,qy,qz", f"{{s}},{XYZ},{WXYZ}"),
    "unknown time name and remarks": ("when,x,y,z,qw,qx,qy,qz,note", f"{{s}},{XYZ},{WXYZ},ok"),
    "microseconds": ("timestamp_us,x,y,z,qw,qx,qy,qz", f"{{us}},{XYZ},{WXYZ}"),
    "milliseconds": ("# time [ms] x y z qw qx qy qz", use_spaces(f"{{ms}},{XYZ},{WXYZ}")),
    "other prefixes": ("t,a_x,a_y,a_z,b_w,b_x,b_y,b_z", f"{{s}},{XYZ},{WXYZ}"),
    "axis first": ("t,x_pos,y_pos,z_pos,w_rot,x_rot,y_rot,z_rot", f"{{s}},{XYZ},{WXYZ}"),
    "bare w": ("t,x,y,z,w,qx,qy,qz", f"{{s}},{XYZ},{WXYZ}"),
    "repeated names": ("t,x,y,z,w,x,y,z", f"{{s}},{XYZ},{WXYZ}"),
    "millimeters": ("t,x_mm,y_mm,z_mm,qx,qy,qz,qw", f"{{s}},{{mm[0]}},{{mm[1]}},{{mm[2]}},{XYZW}"),
    "index column": (",time,x,y,z,qw,qx,qy,qz", f"{{i}},{{s}},{XYZ},{WXYZ}"),
    "empty margin": (";time;x;y;z;qw;qx;qy;qz", f",{{s}},{XYZ},{WXYZ}".replace(",", ";")),
    "row of units": ("time,x,y,z,qw,qx,qy,qz\ns,m,m,m,-,-,-,-", f"{{s}},{XYZ},{WXYZ}"),
    "other separator": ("# time, x, y, z, qw, qx, qy, qz", use_spaces(f"{{s}},{XYZ},{WXYZ}")),
    "leading words": ("# each row is time x y z qw qx qy qz", use_spaces(f"{{s}},{XYZ},{WXYZ}")),
    "order in comment": ("# time position quaternion (wxyz)", use_spaces(f"{{s}},{XYZ},{WXYZ}")),
}


@pytest.mark.parametrize("start_ns", [UNIX_START_NS, SIMULATED_START_NS])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_poses_and_exact_stamps(tmp_path, layout, start_ns):
    expected_stamps = write_trajectory(tmp_path / "poses", *LAYOUTS[layout], start_ns)
    stamps, poses = read_poses(tmp_path / "poses")
    assert stamps.tolist() == expected_stamps
    assert np.allclose(poses, POSES, atol=1e-4)


@pytest.mark.parametrize(
    "header, row_format, cause",
    [
        ("t,x,y,z,q0,q1,q2,q3", f"{{s}},{XYZ},{WXYZ}", "line 1: .*which quaternion column is w"),
        ("a,b,x,y,z,qw,qx,qy,qz", f"{{i}},{{s}},{XYZ},{WXYZ}", "no column is named as the time"),
        ("t,a,b,c,qw,qx,qy,qz,vx,vy,vz", f"{{s}},{XYZ},{WXYZ},0,0,0", "named as x, y, z"),
        (
            "t,x,y,z,qw,qx,qy,qz,q2w,q2x,q2y,q2z",
            f"{{s}},{XYZ},{WXYZ},{WXYZ}",
            "several quaternions",
        ),
        ("", use_spaces(f"{{s}},{XYZ},{WXYZ}"), "motion suggests that w is first"),
        ("", f"{{ns}},{XYZ},{XYZW},", "motion suggests that w is last"),
        ("", f"{{s}},{XYZ},{XYZW},1", "has 9 columns"),
    ],
)
def test_ambiguous_layout_is_rejected_with_cause(tmp_path, header, row_format, cause):
    write_trajectory(tmp_path / "poses", header, row_format)
    with pytest.raises(DenseLoopError, match=cause):
        read_poses(tmp_path / "poses")


def test_handheld_motion_leaves_quaternion_order_to_layout(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "poses"
    poses = np.array([make_transform(*random.normal(size=(2, 3))) for _ in range(30)])
    for layout in ("TUM", "VINS loop"):
        write_trajectory(path, *LAYOUTS[layout], poses=poses)
        assert np.allclose(read_poses(path)[1], poses, atol=1e-4)
    write_trajectory(path, *LAYOUTS["VINS without last comma"], poses=poses)
    with pytest.raises(DenseLoopError, match="does not state its quaternion order"):
        read_poses(path)


def test_csv_in_whole_seconds_has_tum_order(tmp_path):
    (tmp_path / "poses").write_text("1700000000,0,0,0,0,0,0,1,\n1700000001,1,0,0,0,0,0,1,\n")
    assert np.allclose(read_poses(tmp_path / "poses")[1][:, :3, :3], np.eye(3))


def test_header_without_time_gives_no_stamps(tmp_path):
    write_trajectory(tmp_path / "poses", "x,y,z,qw,qx,qy,qz", f"{XYZ},{WXYZ}")
    stamps, poses = read_poses(tmp_path / "poses")
    assert stamps is None and np.allclose(poses, POSES, atol=1e-4)


@pytest.mark.parametrize("function", ["read_text_file", "parse_float"])
def test_out_of_memory_error_names_file(tmp_path, monkeypatch, function):
    write_trajectory(tmp_path / "long.tum", *LAYOUTS["TUM"])
    monkeypatch.setattr(tables, function, lambda *_: bytes(2**60))
    with pytest.raises(DenseLoopError, match=r"not enough memory to read .*long\.tum"):
        read_poses(tmp_path / "long.tum")
