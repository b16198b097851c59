"""Images, messages and bags for the tests, encoded without the code under test."""

import gzip
import struct
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

ROS1, ROS2 = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_HUMBLE)
ROS1.register(
    get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage")
)
FFMPEG_TYPE, FOXGLOVE_TYPE = (
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket",
    "foxglove_msgs/msg/CompressedVideo",
)
for name, fields in {
    FFMPEG_TYPE: "std_msgs/Header header,int32 width,int32 height,string encoding,uint64 pts,"
    "uint8 flags,bool is_bigendian,uint8[] data",
    FOXGLOVE_TYPE: "builtin_interfaces/Time timestamp,string frame_id,uint8[] data,string format",
}.items():
    ROS2.register(get_types_from_msg(fields.replace(",", "\n"), name))
SECOND_NS = 10**9
START_NS = 1_700_000_000 * SECOND_NS
BAYER_ORDERS = ("rggb", "bggr", "gbrg", "grbg")
ENCODINGS = (
    *(f"{name}{bits}" for name in ("mono", "rgb", "bgr", "rgba", "bgra") for bits in (8, 16)),
    *(f"bayer_{order}{bits}" for order in BAYER_ORDERS for bits in (8, 16)),
    *("8UC1", "8UC3", "8UC4", "yuv422", "uyvy", "yuv422_yuy2", "yuyv", "nv12", "nv21"),
)


def make_test_image(seed=0, width=64, height=48):
    """A smooth BGR image that tolerates chroma subsampling but reveals swapped channels."""
    knots = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    knots[0, 0], knots[2, 2] = (0, 0, 255), (255, 255, 0)
    return cv2.resize(knots, (width, height))


def convert_to_gray(image):
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def compute_mean_error(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


def encode_pixels(image, encoding):
    """Convert a BGR `image` to the pixel rows of `encoding`."""
    if encoding.endswith("16"):
        return encode_pixels(image, encoding[:-2] + "8").astype(np.uint16) * 257
    if encoding in ("mono8", "8UC1"):
        return convert_to_gray(image)
    if encoding.startswith("bayer"):
        mosaic = np.empty(image.shape[:2], np.uint8)
        for index, color in enumerate(encoding[6:10]):
            cells = np.s_[index // 2 :: 2, index % 2 :: 2]
            mosaic[cells] = image[cells][..., "bgr".index(color)]
        return mosaic
    if encoding.startswith(("rgb", "bgr", "8UC")):
        order = {"8UC3": "bgr", "8UC4": "bgra"}.get(encoding, encoding[:-1])
        return cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)[..., ["bgra".index(c) for c in order]]
    bt601 = np.array([[0.098, 0.504, 0.257], [0.439, -0.291, -0.148], [-0.071, -0.368, 0.439]])
    y, u, v = np.rint(image @ bt601.T + (16, 128, 128)).astype(np.uint8).transpose(2, 0, 1)
    if encoding.startswith("nv"):
        color = np.dstack((u, v) if encoding == "nv12" else (v, u))[::2, ::2]
        return np.vstack([y, color.reshape(len(y) // 2, -1)])
    color = np.dstack((u, v))[:, ::2].reshape(y.shape)
    return np.dstack((color, y) if encoding in ("yuv422", "uyvy") else (y, color))


def make_message_header(stamp=START_NS, frame="optical", store=ROS2):
    time = store.types["builtin_interfaces/msg/Time"](*divmod(stamp, SECOND_NS))
    return store.types["std_msgs/msg/Header"](*[0] * (store is ROS1), time, frame)


def make_raw_message(
    array, encoding, stamp=START_NS, padding=0, big_endian=False, frame="optical", store=ROS2
):
    ordered = np.ascontiguousarray(array, array.dtype.newbyteorder(">" if big_endian else "<"))
    rows = ordered.view(np.uint8).reshape(len(array), -1)
    padding_bytes = np.random.default_rng(0).integers(0, 256, (len(rows), padding), np.uint8)
    data = np.hstack([rows, padding_bytes])
    height = len(array) * 2 // 3 if encoding.startswith("nv") else len(array)
    fields = (height, array.shape[1], encoding, int(big_endian), data.shape[1], data.ravel())
    return store.types["sensor_msgs/msg/Image"](make_message_header(stamp, frame, store), *fields)


def make_image_message(image, encoding="bgr8", stamp=START_NS, **options):
    return make_raw_message(encode_pixels(image, encoding), encoding, stamp, **options)


def encode_image_file(image, suffix):
    return cv2.imencode(suffix, image)[1].tobytes()


def make_compressed_message(data, label="jpeg", stamp=START_NS):
    kind = ROS2.types["sensor_msgs/msg/CompressedImage"]
    return kind(make_message_header(stamp), label, np.frombuffer(data, np.uint8))


def make_zstd_message(raw, compress=gzip.compress):
    sizes = (raw.height, raw.width, raw.is_bigendian, raw.step, len(raw.encoding))
    data = struct.pack("<IIBII", *sizes) + raw.encoding.encode() + compress(bytes(raw.data))
    kind = ROS2.types["sensor_msgs/msg/CompressedImage"]
    return kind(raw.header, "zstd", np.frombuffer(data, np.uint8))


def encode_video_packets(images, codec="h264", options="bframes=0"):
    """Each packet's frame number and bytes, with a key frame every ten."""
    import av

    name = {"h264": "x264", "h265": "x265"}[codec]
    encoder = av.CodecContext.create(f"lib{name}", "w")
    encoder.height, encoder.width = images[0].shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = "yuv420p", Fraction(1, 10), 1
    quiet = ":log-level=none:pools=none" if codec == "h265" else ""
    settings = f"keyint=10:scenecut=0:repeat-headers=1:open-gop=0:qp=15:{options}{quiet}"
    encoder.options = {"preset": "veryfast", f"{name}-params": settings}
    packets = []
    for number, image in enumerate(images):
        frame = av.VideoFrame.from_ndarray(image, "bgr24").reformat(format="yuv420p")
        frame.pts = number
        packets += encoder.encode(frame)
    return [(packet.pts, bytes(packet)) for packet in packets + encoder.encode(None)]


def make_video_message(kind, data, codec="h264", stamp=START_NS):
    array = np.frombuffer(data, np.uint8)
    if kind == "ffmpeg":
        encoder = {"h264": "libx264", "h265": "hevc_nvenc"}.get(codec, codec)
        return ROS2.types[FFMPEG_TYPE](
            make_message_header(stamp), 64, 48, encoder, 0, 0, False, array
        )
    if kind == "foxglove":
        return ROS2.types[FOXGLOVE_TYPE](make_message_header(stamp).stamp, "optical", array, codec)
    return make_compressed_message(data, codec, stamp)


def make_depth_message(depth_mm, stamp=START_NS, **options):
    return make_raw_message(np.full((48, 64), depth_mm, np.uint16), "16UC1", stamp, **options)


def make_info_message(baseline=0.0, distortion=(0.1, 0, 0, 0, 0), stamp=START_NS, store=ROS2):
    """The raw image has a focal length of 50, and the rectified one of 40."""
    k = np.array([50.0, 0, 32, 0, 50, 24, 0, 0, 1])
    p = np.array([40.0, 0, 31, -40 * baseline, 0, 40, 23, 0, 0, 0, 1, 0])
    roi = store.types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    fields = (48, 64, "plumb_bob", np.array(distortion, float), k, np.eye(3).ravel(), p, 0, 0, roi)
    return store.types["sensor_msgs/msg/CameraInfo"](
        make_message_header(stamp, store=store), *fields
    )


def make_odometry_message(x, stamp=START_NS, quaternion=(0, 0, 0, 1), store=ROS2):
    def make_geometry(name, *fields):
        return store.types[f"geometry_msgs/msg/{name}"](*fields)

    pose = make_geometry(
        "Pose", make_geometry("Point", x, 0, 0), make_geometry("Quaternion", *quaternion)
    )
    twist = make_geometry(
        "Twist", make_geometry("Vector3", 0, 0, 0), make_geometry("Vector3", 0, 0, 0)
    )
    return store.types["nav_msgs/msg/Odometry"](
        make_message_header(stamp, "odom", store),
        "base_link",
        make_geometry("PoseWithCovariance", pose, np.zeros(36)),
        make_geometry("TwistWithCovariance", twist, np.zeros(36)),
    )


def make_pose_message(kind, x, stamp=START_NS, frame_pair=("odom", "base_link"), store=ROS2):
    """A pose at `x`, as an Odometry, PoseStamped, PoseWithCovarianceStamped or TF."""
    odometry = make_odometry_message(x, stamp, store=store)
    if kind == "TF":
        return make_tf_message({frame_pair: (x, 0, 0, 0, 0, 0, 1)}, stamp, store)
    if kind == "Odometry":
        return odometry
    pose = odometry.pose.pose if kind == "PoseStamped" else odometry.pose
    return store.types[f"geometry_msgs/msg/{kind}"](odometry.header, pose)


def make_tf_message(poses_by_frames, stamp=START_NS, store=ROS2):
    """`poses_by_frames` maps (parent, child) to x y z qx qy qz qw."""

    def make_geometry(name, *fields):
        return store.types[f"geometry_msgs/msg/{name}"](*fields)

    transforms = [
        make_geometry(
            "TransformStamped",
            make_message_header(stamp, parent, store),
            child,
            make_geometry(
                "Transform",
                make_geometry("Vector3", *pose[:3]),
                make_geometry("Quaternion", *pose[3:]),
            ),
        )
        for (parent, child), pose in poses_by_frames.items()
    ]
    return store.types["tf2_msgs/msg/TFMessage"](transforms)


def select_typestore(kind):
    return ROS1 if kind.startswith("bag") else ROS2


def write_bag(path, kind, messages):
    """`kind` is bag, db3 or mcap, with "-" and a compression if any. `messages` have topics."""
    storage, _, compression = kind.partition("-")
    if storage == "bag":
        path = Path(f"{path}.bag")
        writer, serialize = rosbag1.Writer(path), ROS1.serialize_ros1
        if compression:
            writer.set_compression(writer.CompressionFormat[compression.upper()])
    else:
        plugin = rosbag2.StoragePlugin["MCAP" if storage == "mcap" else "SQLITE3"]
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        serialize = ROS2.serialize_cdr
        if compression:
            mode = rosbag2.CompressionMode[compression.upper()]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for index, (topic, message) in enumerate(messages):
            if topic not in connections:
                connections[topic] = writer.add_connection(
                    topic, message.__msgtype__, typestore=select_typestore(kind)
                )
            is_bytes = isinstance(message, bytes)
            data = message if is_bytes else serialize(message, message.__msgtype__)
            writer.write(connections[topic], START_NS + index, data)
    return path


def write_images(directory, names, images=None):
    directory.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        image = make_test_image(index) if images is None else images[index]
        (directory / name).write_bytes(encode_image_file(image, Path(name).suffix.lower()))
    return directory


def write_video(path, codec, images):
    size = images[0].shape[1::-1]
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), 10, size)
    for image in images:
        writer.write(image)
    writer.release()
    return path


def assert_image_sequence(frames, count, tolerance=0):
    """Assert that the frames have ids 0 to `count` - 1, and the test image seeded with each id."""
    frames = list(frames)
    assert [frame.id for frame in frames] == list(range(count))
    for frame in frames:
        assert (
            compute_mean_error(frame.image, make_test_image(frame.id, *frame.image.shape[1::-1]))
            <= tolerance
        )
