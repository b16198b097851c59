"""Image streams with ground truth, and their keyframes, which are cached on disk."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from denseloop_ros.common.threads import limit_threads, map_in_order
from denseloop_ros.common.view import View
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.evaluate.truth import read_truth
from denseloop_ros.features.engines import GPU_BATCH_SIZES
from denseloop_ros.features.extractor import FeatureExtractor
from denseloop_ros.frame import Frame, Origin, Track
from denseloop_ros.io.outputs.files import write_file_atomically
from denseloop_ros.io.source import open_source
from denseloop_ros.keyframe import Keyframe
from denseloop_ros.keyframe_selection.selector import KeyframeSelector
from denseloop_ros.presets import Preset
from denseloop_ros.settings import Settings
from denseloop_ros.store import codec

TRACK = Track("", 0, "")
IndexedImages = Iterable[tuple[int, np.ndarray]]  # Frame ids with BGR images.
_Selected = tuple[Frame, View, float]  # With the selector's travel.


class Stream:
    """A directory with `frames/`, `truth.csv` and `stream.json`.

    A stream `is_ambiguous` if it has locations that no image can tell apart, or overlapping views
    that its truth omits. Some of its false loops are then unavoidable.
    """

    def __init__(self, directory: Path, is_ambiguous: bool = False) -> None:
        self.is_ambiguous = is_ambiguous
        self.directory = directory.expanduser().resolve()
        if not (self.directory / "frames").is_dir():
            raise DenseLoopError(f"{directory} has no frames/, expected it beside truth.csv")
        self.name = self.directory.name
        self.site = self.name.partition("_")[0]
        self.truth = read_truth(self.directory)
        self.revisit_ids: set[int] = set(self.truth.loop_frames.tolist())
        if not self.revisit_ids:
            raise DenseLoopError(f"{directory / 'truth.csv'} has no loop, expected at least one")

    def read_images(self) -> Iterator[tuple[int, np.ndarray]]:
        for frame in open_source(self.directory / "frames").frames():
            image, is_gray = frame.image, frame.image.ndim == 2
            assert frame.id is not None
            yield frame.id, cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if is_gray else image


class KeyframeCache:
    """Extracts keyframes with one network. Each network has its own subdirectory."""

    def __init__(self, parent_directory: Path, preset: Preset, settings: Settings) -> None:
        self.preset, self._thread_count = preset, limit_threads(settings.threads)
        self._extractor = FeatureExtractor(preset, settings, self._thread_count)
        is_int8 = preset.int8 and self._extractor.runner.device.name == "cpu"
        digest = hashlib.sha256(repr(self._extractor.fingerprint).encode()).hexdigest()[:12]
        self.directory = parent_directory / f"{digest}-{'int8' if is_int8 else 'float'}"
        self.directory.mkdir(parents=True, exist_ok=True)

    def load_keyframes(self, name: str, images: IndexedImages) -> list[Keyframe]:
        """Return the keyframes that are cached as `name`. If there are none, it reads `images`."""
        path = self.directory / f"{name}.keyframes"
        if not path.exists():
            batches = map_in_order(self._extract_batch, _select_batches(images), self._thread_count)
            _write_keyframes(path, [keyframe for batch in batches for keyframe in batch])
        try:
            return _read_keyframes(path)
        except (SafetensorError, KeyError, ValueError) as error:
            raise DenseLoopError(f"the cache file {path} is damaged: delete it") from error

    def _extract_batch(self, batch: list[_Selected]) -> list[Keyframe]:
        frames, views, travels = zip(*batch, strict=True)
        features = self._extractor.extract_features(frames, views, use_all_threads=False)
        return [
            Keyframe(
                Origin(TRACK, frame.id), travel, each.hash, cells=each.cells, points=each.points
            )
            for frame, travel, each in zip(frames, travels, features, strict=True)
        ]


def _select_batches(images: IndexedImages) -> Iterator[list[_Selected]]:
    selector = KeyframeSelector()
    selected = (
        (Frame(image, frame_id), selector.view, selector.travel)
        for frame_id, image in images
        if selector.get_rejection_stage(image) is None
    )
    while batch := list(islice(selected, GPU_BATCH_SIZES[-1])):
        yield batch


def _write_keyframes(path: Path, keyframes: list[Keyframe]) -> None:
    arrays: dict[str, np.ndarray] = {}
    for keyframe in keyframes:
        encoded = np.frombuffer(codec.encode_keyframe(keyframe), np.uint8)
        arrays |= {f"{keyframe.origin.id}": encoded, f"{keyframe.origin.id}/hash": keyframe.hash}
    travels = json.dumps([(keyframe.origin.id, keyframe.travel) for keyframe in keyframes])
    write_file_atomically(path, [safetensors.numpy.save(arrays, {"travel": travels})])


def _read_keyframes(path: Path) -> list[Keyframe]:
    with safe_open(path, "numpy") as file:
        return [
            codec.decode_keyframe(
                Origin(TRACK, frame_id),
                travel,
                file.get_tensor(f"{frame_id}/hash"),
                file.get_tensor(f"{frame_id}").tobytes(),
                None,
            )
            for frame_id, travel in json.loads(file.metadata()["travel"])
        ]
