"""Maps that lack half of the first visits.

Sequences run off such a map, and revisits of the missing half match only distractors. Each function
takes a stream's `keyframes` and `revisit_ids`, and divides the stream into segments of
`segment_frames` ids. The segments whose number modulo 2 is `kept_parity` stay in the map.
"""

from collections.abc import Callable
from dataclasses import replace

from denseloop_ros.keyframe import Keyframe

PartialStream = tuple[list[Keyframe], set[int]]  # The keyframes to play, and the ids not to store.


def _is_removed(keyframe: Keyframe, segment_frames: float, kept_parity: int) -> bool:
    return keyframe.origin.id // segment_frames % 2 != kept_parity


def cut_segments(
    keyframes: list[Keyframe], revisit_ids: set[int], segment_frames: float, kept_parity: int
) -> PartialStream:
    """Omit the removed segments of the first visits, as if they were never driven."""
    return [
        keyframe
        for keyframe in keyframes
        if keyframe.origin.id in revisit_ids
        or not _is_removed(keyframe, segment_frames, kept_parity)
    ], set()


def mark_segments_unstored(
    keyframes: list[Keyframe], revisit_ids: set[int], segment_frames: float, kept_parity: int
) -> PartialStream:
    """Play the removed segments, but do not store them."""
    return keyframes, {
        keyframe.origin.id
        for keyframe in keyframes
        if _is_removed(keyframe, segment_frames, kept_parity)
    }


def cut_and_join_segments(
    keyframes: list[Keyframe], revisit_ids: set[int], segment_frames: float, kept_parity: int
) -> PartialStream:
    """Cut the revisits too, and close the gaps in travel, so the camera jumps within one site."""
    played, travel = [], 0.0
    previous_travels = [0.0, *(keyframe.travel for keyframe in keyframes)]
    for previous_travel, keyframe in zip(previous_travels, keyframes, strict=False):
        length = 0.4 * segment_frames if keyframe.origin.id in revisit_ids else segment_frames
        if not _is_removed(keyframe, length, kept_parity):
            travel += keyframe.travel - previous_travel
            played.append(replace(keyframe, travel=travel))
    return played, set()


BUILDERS: dict[str, Callable[..., PartialStream]] = {  # By row name.
    "cut": cut_segments,
    "unmapped": mark_segments_unstored,
    "spliced": cut_and_join_segments,
}
