"""Makes maps of any size from a few hundred real frames, without running the network on each.

Each synthetic keyframe is a collage: the left, middle and right thirds of three real keyframes,
with the hash that such a mixture would have. The three advance along their own routes together, so
neighbors resemble each other as on a real drive, and then three others are drawn.

    with LoopDetector() as detector:
        parents = extract_keyframes(detector, images)  # Not of the site that is to be timed.
    write_map(path, detector.fingerprint, generate_collages(parents, 100_000))
"""

from itertools import count, islice

import numpy as np

from denseloop_ros.common.view import HALF_SIZE
from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe, Keypoints
from denseloop_ros.store import KeyframeStore

SEGMENT_LENGTH = 25  # Keyframes until three new parents are drawn.
TRACK = Track("", 0, "")


def extract_keyframes(detector, images):
    return [result.keyframe for result in detector.run(images) if result.keyframe]


def generate_collages(parents, keyframe_count):
    """Yield `keyframe_count` keyframes of one long track."""
    thirds = [[_crop_third(parent, third_index) for third_index in range(3)] for parent in parents]
    for frame_id, parent_indices in enumerate(
        islice(_generate_parent_indices(len(parents)), keyframe_count)
    ):
        a, b, c = (parents[index].hash for index in parent_indices)
        # A hash bit is the sign of a projection, so that of a sum follows the majority.
        hash = a & b | a & c | b & c
        parts = (thirds[index][third_index] for third_index, index in enumerate(parent_indices))
        cells, positions, descriptors = zip(*parts, strict=True)
        yield Keyframe(
            Origin(TRACK, frame_id),
            float(frame_id),
            hash,
            cells=np.hstack(cells),
            points=Keypoints(np.vstack(positions), np.vstack(descriptors)),
            thumbnail=parents[parent_indices[0]].thumbnail,
        )


def write_map(path, fingerprint, keyframes):
    with KeyframeStore(fingerprint, path) as store:
        for keyframe in keyframes:
            store.add_keyframe(keyframe)
    if store.error:
        raise OSError(store.error)


def _generate_parent_indices(parent_count):
    for draw in count():
        starts = np.random.default_rng(draw).choice(parent_count, 3, replace=False)
        yield from ((starts + np.arange(SEGMENT_LENGTH)[:, None]) % parent_count).tolist()


def _crop_third(keyframe, third_index):
    inside = keyframe.points.positions[:, 0].astype(int) * 3 // HALF_SIZE[0] == third_index
    cells = np.array_split(keyframe.cells, 3, axis=1)[third_index]
    return cells, keyframe.points.positions[inside], keyframe.points.descriptors[inside]
