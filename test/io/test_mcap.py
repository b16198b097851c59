import pytest
from io_samples import (
    ROS1,
    ROS2,
    SECOND_NS,
    START_NS,
    assert_image_sequence,
    make_image_message,
    make_test_image,
)
from mcap.writer import CompressionType, IndexType, Writer

from denseloop_ros.io.source import open_source

LAYOUTS = {
    "zstd": {},
    "lz4": dict(compression=CompressionType.LZ4),
    "unchunked": dict(use_chunking=False),
    "no index": dict(index_types=IndexType.NONE),
    "no summary": dict(
        index_types=IndexType.NONE,
        repeat_channels=False,
        repeat_schemas=False,
        use_statistics=False,
        use_summary_offsets=False,
    ),
}


def write_mcap(path, ros1, **layout):
    """Twenty images, one logged too early if the file is unchunked, beside unknown types."""
    store, name = (ROS1, "sensor_msgs/Image") if ros1 else (ROS2, "sensor_msgs/msg/Image")
    serialize = store.serialize_ros1 if ros1 else store.serialize_cdr
    with path.open("wb") as file:
        writer = Writer(file, chunk_size=20_000, **layout)
        writer.start(profile="ros1" if ros1 else "ros2")
        schema = writer.register_schema(name, "ros1msg" if ros1 else "ros2msg", b"")
        images = writer.register_channel("/image", "ros1" if ros1 else "cdr", schema)
        unknown = writer.register_schema("their_msgs/msg/Own", "unknown", b"")
        others = [
            writer.register_channel("/own", "cdr", unknown),
            writer.register_channel("/notes", "json", 0),
        ]
        for n in range(20):
            stamp = START_NS + n * SECOND_NS
            message = make_image_message(make_test_image(n), stamp=stamp, store=store)
            logged = START_NS if n == 3 and "use_chunking" in layout else stamp
            writer.add_message(images, logged, bytes(serialize(message, message.__msgtype__)), 0)
            for channel in others:
                writer.add_message(channel, stamp, b"{}", 0)
        writer.finish()
    return path


@pytest.mark.parametrize("ros1", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_mcap_layout_is_read_complete_and_truncated(tmp_path, layout, ros1):
    path = write_mcap(tmp_path / "run.mcap", ros1, **LAYOUTS[layout])
    source = open_source(path)
    assert_image_sequence(source, 20)
    assert (source.length, source.truncation_reason) == (20, None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    source = open_source(path)
    assert_image_sequence(source, source.length)
    assert 7 <= source.length < 20 and "cut off" in source.truncation_reason
