"""The runs that the fit makes from each stream: whole, partial, interrupted and degraded."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice, product
from typing import NamedTuple

import cv2

from denseloop_ros.keyframe import Keyframe
from denseloop_ros.training.decision import image_variants, partial_maps, playback
from denseloop_ros.training.decision.streams import KeyframeCache, Stream

WHOLE_RUN = "whole"
# The weight of each kind of run's recall in the objective. Other runs only give false pairs.
RECALL_WEIGHTS = {
    WHOLE_RUN: 2.0,
    "single": 0.5,
    "cold": 0.6,
    "restarts": 0.1,
    "sparse": 0.1,
    "dropped": 0.05,
    "degraded": 0.1,
    "bumper": 0.4,
}
_LONG_STREAM_KEYFRAMES = 600
_LONG_SEGMENT_FRAMES, _SHORT_SEGMENT_FRAMES = (14, 36), (5, 12, 21)
_EXTRA_CUT_FRAMES, _COLD_SEGMENT_FRAMES = 27, 24
_MAX_DEGRADED_REVISITS, _MAX_OBJECT_FRAMES = 150, 120
_OBJECT_AREA_FRACTION = 0.3


class Run(NamedTuple):
    name: str  # Its kind, then any details after a dot.
    keyframes: list[Keyframe]
    unstored_ids: Collection[int] = ()
    ids_show_drops: bool = False
    mirrored_ids: Collection[int] = ()  # These frames show no place that the others do.


def generate_runs(stream: Stream, cache: KeyframeCache) -> Iterator[Run]:
    """The first run is the whole stream."""
    keyframes, revisit_ids = (
        cache.load_keyframes(stream.name, stream.read_images()),
        stream.revisit_ids,
    )
    yield Run(WHOLE_RUN, keyframes)
    if stream.is_ambiguous:
        return
    yield from _generate_partial_maps(keyframes, revisit_ids)
    for seed in range(2):
        kept_ids = playback.list_undropped_ids(max(revisit_ids) + len(keyframes), seed)
        kept = [keyframe for keyframe in keyframes if keyframe.origin.id in kept_ids]
        yield Run(f"dropped.{seed}", kept, ids_show_drops=seed == 1)
    yield Run("sparse", keyframes[::3])
    yield Run("restarts", playback.split_into_sessions(keyframes, 50))
    yield Run("single", playback.make_cold_starts(keyframes, revisit_ids, 1), revisit_ids)
    yield Run("cold", playback.make_cold_starts(keyframes, revisit_ids, 5), revisit_ids)
    for parity, session_frames in enumerate([1, 5]):
        half, _ = partial_maps.cut_segments(keyframes, revisit_ids, _COLD_SEGMENT_FRAMES, parity)
        played = playback.make_cold_starts(half, revisit_ids, session_frames)
        yield Run(f"cut.cold.{session_frames}", played, revisit_ids)
    yield from _generate_changed_revisits(stream, cache, keyframes)
    yield from _generate_objects(stream, cache)
    if len(keyframes) <= _LONG_STREAM_KEYFRAMES:  # It needs every frame's features again.
        images = ((i, image_variants.draw_bumper(image, i)) for i, image in stream.read_images())
        yield Run("bumper", cache.load_keyframes(f"{stream.name}.bumper", images))


def _generate_partial_maps(keyframes: list[Keyframe], revisit_ids: set[int]) -> Iterator[Run]:
    is_long = len(keyframes) > _LONG_STREAM_KEYFRAMES
    lengths = _LONG_SEGMENT_FRAMES if is_long else _SHORT_SEGMENT_FRAMES
    cases = product(lengths, partial_maps.BUILDERS.items())
    for number, (length, (kind, build)) in enumerate(cases):
        for parity in [number % 2] if is_long else [0, 1]:
            yield Run(f"{kind}.{length}.{parity}", *build(keyframes, revisit_ids, length, parity))
    if is_long:  # Whether a cut joins two similar views depends on its length, so add a third.
        length = _EXTRA_CUT_FRAMES
        yield Run(f"cut.{length}.1", *partial_maps.cut_segments(keyframes, revisit_ids, length, 1))


def _generate_changed_revisits(
    stream: Stream, cache: KeyframeCache, keyframes: list[Keyframe]
) -> Iterator[Run]:
    changed_ids = set(sorted(stream.revisit_ids)[:_MAX_DEGRADED_REVISITS])
    keyframes = [keyframe for keyframe in keyframes if keyframe.origin.id <= max(changed_ids)]
    variants = {f"degraded.{name}": each for name, each in image_variants.REVISIT_VARIANTS.items()}
    for name, change in (variants | {"mirrored": image_variants.mirror_image}).items():
        images = (
            (frame_id, change(image, frame_id))
            for frame_id, image in islice(stream.read_images(), max(changed_ids) + 1)
            if frame_id in changed_ids
        )
        changed = cache.load_keyframes(f"{stream.name}.{name}", images)
        mirrored_ids = {keyframe.origin.id for keyframe in changed if name == "mirrored"}
        yield Run(name, playback.replace_keyframes(keyframes, changed), mirrored_ids=mirrored_ids)


def _generate_objects(stream: Stream, cache: KeyframeCache) -> Iterator[Run]:
    """The object is the stream's first image upside down, which matches none of its places."""
    object_image = cv2.flip(next(stream.read_images())[1], 0)
    frame_count = min(min(stream.revisit_ids), _MAX_OBJECT_FRAMES)
    for name, draw in image_variants.OBJECT_VARIANTS.items():
        draw_object = partial(draw, object_image=object_image, area_fraction=_OBJECT_AREA_FRACTION)
        images = (
            (frame_id, draw_object(image, frame_id))
            for frame_id, image in islice(stream.read_images(), frame_count)
        )
        yield Run(name, cache.load_keyframes(f"{stream.name}.{name}", images))
