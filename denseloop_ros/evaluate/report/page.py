"""Serializes the collected records, and writes the HTML page."""

import json
from base64 import b64encode
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from denseloop_ros.evaluate.report.frame_log import FrameLog
from denseloop_ros.evaluate.report.paths import (
    Correction,
    build_corrected_paths,
    build_odometry_paths,
)
from denseloop_ros.evaluate.report.records import ImageRecord, KeyframeRecord, PairRecord
from denseloop_ros.frame import Origin, Track
from denseloop_ros.io.outputs.files import write_file_atomically

SCRIPT_NAMES = (
    *("canvas.js", "matrix.js", "charts.js", "paths.js"),
    *("frame.js", "pairs.js", "address.js", "main.js"),
)


def write_page(
    path: Path,
    summary: dict[str, Any],
    tracks: dict[Track, int],
    frame_log: FrameLog,
    keyframes: list[KeyframeRecord],
    pairs: list[PairRecord],
    image_records: list[ImageRecord],
    correction: Correction | None,
) -> None:
    def get_frame_key(origin: Origin) -> tuple[int, int]:
        return tracks[origin.track], int(origin.id)

    def get_image_index(jpeg: bytes) -> int:
        return image_indices.setdefault(jpeg, len(image_indices))

    keyframes = sorted(keyframes, key=lambda keyframe: get_frame_key(keyframe.origin))
    image_indices: dict[bytes, int] = {}
    data = {
        **summary,
        "tracks": _format_track_names(list(tracks)),
        "cameras": [track.camera for track in tracks],
        "frameLog": [[page.id_ranges, _encode_base64(page.rows)] for page in frame_log.get_pages()],
        "omittedCount": frame_log.omitted_count,
        "keyframes": [
            [*get_frame_key(keyframe.origin), keyframe.stage, keyframe.score]
            for keyframe in keyframes
        ],
        "hashes": _encode_base64(b"".join(keyframe.hash for keyframe in keyframes)),
        "pairs": [
            [
                get_frame_key(pair.query),
                get_frame_key(pair.match),
                pair.stage,
                pair.score,
                pair.inliers,
                pair.chi_squared,
            ]
            for pair in pairs
        ],
        "frameImages": {
            " ".join("{}:{}".format(*get_frame_key(origin)) for origin in record.origins): [
                get_image_index(record.query),
                get_image_index(record.match),
                _encode_base64(record.points),
            ]
            for record in image_records
        },
        "images": [_encode_base64(jpeg) for jpeg in image_indices],
        "paths": (correction and build_corrected_paths(keyframes, correction))
        or build_odometry_paths(keyframes),
    }
    assets = files(__package__)
    page = Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
        style=assets.joinpath("page.css").read_text("utf-8"),
        script="\n".join(assets.joinpath(name).read_text("utf-8") for name in SCRIPT_NAMES),
        # With no "<" in it, no user-supplied name can close the enclosing script element.
        data=json.dumps(data, separators=(",", ":"), default=float).replace("<", "\\u003c"),
    )
    write_file_atomically(path, [page.encode()])


def _format_track_names(tracks: list[Track]) -> list[str]:
    """Name each track by only those of robot, session and camera that differ between tracks."""
    track_fields = [(track.robot, f"session {track.session}", track.camera) for track in tracks]
    differs = [len(set(column)) > 1 for column in zip(*track_fields, strict=True)]
    return [
        " ".join(
            text for text, is_distinct in zip(fields, differs, strict=True) if text and is_distinct
        )
        for fields in track_fields
    ]


def _encode_base64(data: bytes) -> str:
    return b64encode(data).decode()
