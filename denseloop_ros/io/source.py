"""Opens a source: a directory of images, a video or a bag."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from denseloop_ros.common.text_files import escape_file_name
from denseloop_ros.common.threads import count_cores
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.frame import Calibration
from denseloop_ros.io.datasets.directory import DirectoryRecording, align_directories
from denseloop_ros.io.datasets.file_names import (
    BAG_SUFFIXES,
    IMAGE_SUFFIXES,
    list_files,
    sort_naturally,
)
from denseloop_ros.io.datasets.layouts import find_camera_directories
from denseloop_ros.io.datasets.trajectory_recording import TrajectoryFileRecording
from denseloop_ros.io.messages.camera_info import parse_camera_info
from denseloop_ros.io.recording import DamagedFrame, Recording, RigRecording
from denseloop_ros.io.text.calibration import read_camera_info
from denseloop_ros.io.video.recording import VIDEO_SUFFIXES, VideoRecording, sort_video_parts

__all__ = ["DamagedFrame", "Recording", "open_source"]

logger = logging.getLogger(__name__)


def open_source(
    paths: str | Path | Sequence[str | Path],
    topics: Sequence[str] = (),
    threads: int = 1,
    *,
    rig: bool = False,
    auxiliary_topics: Mapping[str, str] | None = None,
    odometry: str | Path | None = None,
    calibrations: Sequence[str | Path] = (),
) -> Recording:
    """Open one source, the files of one bag or video, or with `rig` one source per camera.

    `topics` selects among a bag's or a data set's cameras. `auxiliary_topics` maps "depth", "right"
    and "info" to a bag's topic, or to "none". `odometry` is a trajectory file, a bag's topic, or
    "none". `calibrations` has one file per camera. `threads` is the run's thread budget, or 0 for
    all cores.
    """
    sources = [Path(p).expanduser() for p in ([paths] if isinstance(paths, str | Path) else paths)]
    files = [Path(path).expanduser() for path in calibrations]
    camera_count = max(len(topics), 1) * (len(sources) if rig else 1)
    if files and len(files) != camera_count:
        raise DenseLoopError(
            f"give one --calibration per camera, not {len(files)} for {camera_count}"
        )
    try:
        auxiliary_topics, trajectory = dict(auxiliary_topics or {}), None
        if odometry is not None:
            trajectory = _resolve_trajectory_file(odometry, sources)
            auxiliary_topics["odometry"] = "none" if trajectory else str(odometry)
        recordings = _open_sources(sources, topics, auxiliary_topics, rig, files)
        align_directories(
            [recording for recording in recordings if isinstance(recording, DirectoryRecording)]
        )
        combined = recordings[0] if len(recordings) == 1 else RigRecording(recordings)
        combined = TrajectoryFileRecording(recordings, trajectory) if trajectory else combined
    except OSError as error:
        raise DenseLoopError(
            f"cannot read {error.filename or sources[0]}: {error.strerror}"
        ) from None
    combined.files = [*combined.files, *files]
    if combined.odometry_choices:
        choices = ", ".join(combined.odometry_choices)
        logger.warning("Several topics may be odometry. Choose with --odometry: %s.", choices)
    for recording in (combined, *recordings):
        recording.threads = threads or count_cores()
    return combined


def _resolve_trajectory_file(odometry: str | Path, sources: list[Path]) -> Path | None:
    """Return `odometry` as a path, or None if it is "none" or may be a topic of a bag."""
    path = Path(os.path.expanduser(odometry))
    if str(odometry).lower() == "none" or (not path.is_file() and any(map(_is_bag, sources))):
        return None
    return path


def _open_sources(
    sources: list[Path],
    topics: Sequence[str],
    auxiliary_topics: Mapping[str, str],
    rig: bool,
    calibration_files: list[Path],
) -> list[Recording]:
    for path in sources:
        if not path.exists():
            raise DenseLoopError(f"{path} does not exist")
    if len({path.resolve() for path in sources}) < len(sources):
        raise DenseLoopError("the same source is given twice")
    if rig:
        files_per_source = len(calibration_files) // len(sources)
        return [
            recording
            for index, (path, name) in enumerate(
                zip(sources, _derive_camera_names(sources), strict=True)
            )
            for recording in _open_recordings(
                [path],
                topics,
                auxiliary_topics,
                name,
                calibration_files[index * files_per_source :][:files_per_source],
            )
        ]
    if len(sources) == 1 or all(map(_is_bag, sources)):
        return _open_recordings(
            sort_naturally(sources), topics, auxiliary_topics, "", calibration_files
        )
    if all(map(_is_video, sources)):
        return _open_recordings(
            sort_video_parts(sources) or sources, topics, auxiliary_topics, "", calibration_files
        )
    raise DenseLoopError(
        "several sources must be bags, the files of one video, or one per camera with --rig; "
        "for images, give their directory"
    )


def _open_recordings(
    paths: list[Path],
    topics: Sequence[str],
    auxiliary_topics: Mapping[str, str],
    camera: str,
    calibration_files: list[Path],
) -> list[Recording]:
    paths = _find_video_parts(paths[0]) or paths
    path = paths[0]
    if _is_bag(path):
        from denseloop_ros.io.bags.bag import BagRecording  # Slow to import.

        return [BagRecording(paths, topics, auxiliary_topics, camera, calibration_files)]
    if any(topic.lower() != "none" for topic in auxiliary_topics.values()) or (
        topics and not path.is_dir()
    ):
        raise DenseLoopError(f"{path} is not a bag, so it has no topics")
    remaining_files = iter(calibration_files)

    def read_next_calibration(camera_path: Path) -> Calibration | None:
        file = next(remaining_files, None)
        return parse_camera_info(read_camera_info(file, camera_path.as_posix())) if file else None

    if path.is_dir():
        directories = find_camera_directories(path, topics)
        is_rig = len(directories) > 1
        return [
            DirectoryRecording(
                directory,
                camera + (escape_file_name(name) if is_rig else ""),
                read_next_calibration(directory),
                auxiliary_topics,
            )
            for name, directory in directories.items()
        ]
    if _is_video(path):
        if paths[1:]:
            names = ", ".join(part.name for part in paths)
            logger.info("Reading as one video: %s. If they are cameras, use --rig.", names)
        return [VideoRecording(paths, camera, read_next_calibration(path.with_suffix("")))]
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise DenseLoopError(f"{path} is a single image: give its directory")
    raise DenseLoopError(
        f"{path} is not a directory, a bag (.bag, .db3, .mcap) or a video (.mp4, .avi, .mkv, ...)"
    )


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()


def _find_video_parts(path: Path) -> list[Path]:
    """Return the parts of the video in directory `path`, if it holds no other kind of source."""
    if not path.is_dir() or not (videos := list_files(path, VIDEO_SUFFIXES)):
        return []
    if list_files(path, IMAGE_SUFFIXES + BAG_SUFFIXES) or any(p.is_dir() for p in path.iterdir()):
        return []
    if (parts := sort_video_parts(videos)) is None:
        names = ", ".join(video.name for video in videos[:20])
        raise DenseLoopError(f"{path} holds several videos; give one, or its files: {names}")
    return parts


def _is_bag(path: Path) -> bool:
    if not path.is_dir():
        return path.is_file() and path.name.lower().endswith(BAG_SUFFIXES)
    if not list_files(path, BAG_SUFFIXES):
        return False
    return (path / "metadata.yaml").is_file() or not list_files(path, IMAGE_SUFFIXES)


def _derive_camera_names(sources: list[Path]) -> list[str]:
    """Name each camera by the part of its path that differs: left/frames becomes 'left'."""
    if len(sources) == 1:
        return [""]
    paths = [path.resolve() for path in sources]
    common_parent = Path(os.path.commonpath([path.parent for path in paths]))
    names = [path.relative_to(common_parent) for path in paths]
    while len({name.name for name in names}) == 1 and all(name.parts[1:] for name in names):
        names = [name.parent for name in names]
    return [escape_file_name(name.as_posix()) for name in names]
