from functools import cache

import cv2
import numpy as np
import pytest
from io_samples import (
    SECOND_NS,
    START_NS,
    compute_mean_error,
    encode_video_packets,
    make_video_message,
    write_bag,
)

from denseloop_ros.errors import BadFrame
from denseloop_ros.io.images.messages import decode_image
from denseloop_ros.io.messages.fields import get_stamp_ns
from denseloop_ros.io.source import DamagedFrame, open_source
from denseloop_ros.io.video.decoder import VideoDecoder

STEP_NS = SECOND_NS // 10
SCENE = cv2.resize(np.random.default_rng(0).integers(30, 220, (8, 40), np.uint8), (272, 48))
IMAGES = [np.dstack([SCENE[:, 5 * n :][:, :64]] * 3) + np.uint8([0, 10, 30]) for n in range(40)]
CODECS = pytest.mark.parametrize("codec", ["h264", "h265"])


@cache
def encode_packets(codec, options="bframes=0"):
    return encode_video_packets(IMAGES, codec, options)


def decode_frame_numbers(sent, codec):
    """Return the numbers of the decoded frames, asserting that each image matches its stamp."""
    decoder, decoded = VideoDecoder(), []
    for number, data in sent:
        decoded += decoder.decode_message(
            make_video_message("compressed", data, codec, START_NS + number * STEP_NS)
        )
    decoded += decoder.flush_frames()
    numbers = [(get_stamp_ns(each) - START_NS) // STEP_NS for each in decoded]
    assert sorted(numbers) == sorted(number for number, _ in sent)
    good = [(n, each) for n, each in zip(numbers, decoded, strict=True) if each.frame is not None]
    assert all(compute_mean_error(decode_image(each), IMAGES[n]) < 3 for n, each in good)
    return [n for n, _ in good]


@CODECS
@pytest.mark.parametrize("kind", ["compressed", "ffmpeg", "foxglove"])
def test_bag_starting_mid_stream_keeps_frame_ids(tmp_path, kind, codec):
    messages = [
        (
            f"/cam/image_raw/{kind}",
            make_video_message(kind, data, codec, START_NS + number * STEP_NS),
        )
        for number, data in encode_packets(codec)[7:]
    ]
    items = list(open_source(write_bag(tmp_path / "run", "mcap", messages), ["/cam/image_raw"]))
    assert [item.id for item in items] == list(range(33))
    assert all(
        isinstance(item, DamagedFrame) and "key frame" in str(item.error) for item in items[:3]
    )
    for number, frame in enumerate(items[3:], 10):
        assert (frame.stamp_ns, frame.optical_frame) == (START_NS + number * STEP_NS, "optical")
        assert compute_mean_error(frame.image, IMAGES[number]) < 3


@CODECS
@pytest.mark.parametrize(
    "lost, resumes", [([14], 20), ([10], 20), ([19], 20), ([12, 13, 14], 20), (range(14, 24), 30)]
)
def test_frames_after_lost_packet_are_skipped_until_key_frame(codec, lost, resumes):
    sent = [packet for packet in encode_packets(codec) if packet[0] not in lost]
    assert decode_frame_numbers(sent, codec) == [*range(lost[0]), *range(resumes, 40)]


@CODECS
def test_reordered_frames_get_their_own_stamps(codec):
    sent = encode_packets(codec, "bframes=3:b-adapt=0")
    assert [number for number, _ in sent] != list(range(40))
    assert decode_frame_numbers(sent, codec) == list(range(40))
    assert decode_frame_numbers(
        [(index, data) for index, (_, data) in enumerate(sent)], codec
    ) == list(range(40))
    assert decode_frame_numbers(sent[4:], codec) == list(range(10, 40))
    assert decode_frame_numbers(sent + sent, codec) == list(range(40)) * 2
    for lost in range(10, 20):
        assert set(decode_frame_numbers(sent[:lost] + sent[lost + 1 :], codec)) >= {
            *range(10),
            *range(20, 40),
        }


@pytest.mark.parametrize("options", ["cqm=jvt:keyint=40", "slices=3", "intra-refresh=1"])
def test_h264_encoder_options_are_decoded(options):
    assert decode_frame_numbers(encode_packets("h264", f"bframes=0:{options}"), "h264") == list(
        range(40)
    )


def test_parameter_sets_may_arrive_separately():
    data = encode_packets("h264")[0][1]
    index, decoder = data.index(b"\0\0\1\x65"), VideoDecoder()
    assert decoder.decode_message(make_video_message("compressed", data[:index])) == []
    (only,) = decoder.decode_message(make_video_message("compressed", data[index:]))
    assert compute_mean_error(decode_image(only), IMAGES[0]) < 3


def test_unsupported_codec_error_names_codec():
    (only,) = VideoDecoder().decode_message(make_video_message("foxglove", b"data", "vp9"))
    with pytest.raises(BadFrame, match="'vp9', and only H"):
        decode_image(only)


@CODECS
def test_decoder_recovers_from_mutated_packets(codec):
    random = np.random.default_rng(0)
    for _ in range(20):
        decoder, decoded = VideoDecoder(), []
        for number, data in encode_packets(codec):
            if number < 25 and random.random() < 0.3:
                mutated = np.frombuffer(data, np.uint8).copy()
                mutated[random.integers(0, min(len(data), 40), 2)] = random.integers(0, 256, 2)
                data = mutated[: random.integers(2 * len(data))].tobytes()
            decoded += decoder.decode_message(
                make_video_message("compressed", data, codec, START_NS + number * STEP_NS)
            )
        last = (decoded + decoder.flush_frames())[-1]
        assert (
            get_stamp_ns(last) == START_NS + 39 * STEP_NS
            and compute_mean_error(decode_image(last), IMAGES[39]) < 3
        )
