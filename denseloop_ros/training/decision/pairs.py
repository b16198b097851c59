"""Records the pairs that place recognition verifies in a run, with their labels and links."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import DTypeLike
from safetensors import SafetensorError

from denseloop_ros.decision_model import MatchFeatures
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.evaluate.truth import PairTruth
from denseloop_ros.frame import Track
from denseloop_ros.io.outputs.files import write_file_atomically
from denseloop_ros.place_recognition.recognizer import PlaceRecognizer
from denseloop_ros.place_recognition.sequence import (
    MAX_LINK_KEYFRAMES,
    Link,
    ScoredCandidate,
    measure_link,
)
from denseloop_ros.presets import Preset
from denseloop_ros.store import KeyframeStore
from denseloop_ros.training.decision.playback import assign_motion
from denseloop_ros.training.decision.runs import WHOLE_RUN, Run, generate_runs
from denseloop_ros.training.decision.streams import KeyframeCache, Stream

TRUE, FALSE, UNSCORED = 1, 0, -1


class RecordedPairs(NamedTuple):
    """The pairs that can be part of a sequence, in the order of their queries."""

    query_indices: np.ndarray  # Counts the run's keyframes.
    frame_ids: np.ndarray  # A row for each pair: the query's and the match's.
    labels: np.ndarray
    features: np.ndarray  # A row of `MatchFeatures` for each pair.
    link_pairs: np.ndarray  # A row for each link: the indices of the earlier and the later pair.
    links: np.ndarray  # A row of `Link` for each link.


class RecordedRun(NamedTuple):
    stream: str
    site: str
    name: str
    revisit_count: int  # The denominator of its recall.
    is_ambiguous: bool
    pairs: RecordedPairs


def load_runs(stream: Stream, cache: KeyframeCache, record_again: bool) -> list[RecordedRun]:
    """Return the pairs of each run of `stream`, and record those that `cache` lacks."""
    runs = []
    for run in generate_runs(stream, cache):
        played_ids = {keyframe.origin.id for keyframe in run.keyframes}
        revisit_ids = (
            stream.revisit_ids if run.name == WHOLE_RUN else stream.revisit_ids & played_ids
        )
        pairs = _load_pairs(stream, run, cache, record_again)
        runs.append(
            RecordedRun(
                stream.name, stream.site, run.name, len(revisit_ids), stream.is_ambiguous, pairs
            )
        )
    return runs


def _load_pairs(
    stream: Stream, run: Run, cache: KeyframeCache, record_again: bool
) -> RecordedPairs:
    path = cache.directory / f"{stream.name}.{run.name}.pairs"
    if record_again or not path.exists():
        pairs = record_pairs(run, stream.truth, cache.preset)
        write_file_atomically(path, [safetensors.numpy.save(pairs._asdict())])
    try:
        pairs = RecordedPairs(**safetensors.numpy.load_file(path))
        shapes = pairs.features.shape[1:], pairs.links.shape[1:]
        if shapes != ((len(MatchFeatures._fields),), (len(Link._fields),)):
            raise ValueError(f"the rows of its features and links have the shapes {shapes}")
    except (SafetensorError, TypeError, ValueError) as error:
        raise DenseLoopError(f"cannot use {path} ({error}): give --record-again") from error
    return pairs


def record_pairs(run: Run, truth: PairTruth, preset: Preset) -> RecordedPairs:
    """Play `run`. The model of `preset` chooses the sequences that are followed."""
    candidates: list[ScoredCandidate] = []
    query_indices: list[int] = []
    link_pairs, links = [], []
    recent_queries: dict[Track, deque[range]] = {}
    with KeyframeStore({}) as store:
        recognizer = PlaceRecognizer(store, preset)
        keyframes = assign_motion(run.keyframes, preset.is_trained, run.ids_show_drops)
        for query_index, query in enumerate(keyframes):
            recognizer.add_context_keyframe(query)
            verified = recognizer.recognize_keyframe(query).candidates
            is_new_view = recognizer.is_new_view(query, verified[0] if verified else None)
            if is_new_view and query.origin.id not in run.unstored_ids:
                store.add_keyframe(query)

            first_index = len(candidates)
            candidates += [candidate for candidate in verified if candidate.pair.is_linkable]
            indices = range(first_index, len(candidates))
            query_indices += [query_index] * len(indices)
            recent = recent_queries.setdefault(query.origin.track, deque(maxlen=MAX_LINK_KEYFRAMES))
            for earlier_index in (index for each in recent for index in each):
                earlier = candidates[earlier_index]
                for index in indices:
                    pair = candidates[index].pair
                    if link := measure_link(earlier.query, earlier.pair, query, pair):
                        link_pairs.append((earlier_index, index))
                        links.append(link)
            recent.append(indices)
    frame_ids = _make_table(
        [(c.query.origin.id, c.pair.match.origin.id) for c in candidates], 2, int
    )
    labels = _label_pairs(frame_ids, truth, run)
    labels[np.array([*(_is_stationary(each) for each in candidates)], bool)] = UNSCORED
    return RecordedPairs(
        np.array(query_indices, np.int32),
        frame_ids,
        labels,
        _make_table([each.pair.features for each in candidates], len(MatchFeatures._fields), "f4"),
        _make_table(link_pairs, 2, np.int32),
        _make_table(links, len(Link._fields), "f4"),
    )


def _make_table(rows: Sequence[tuple], column_count: int, dtype: DTypeLike) -> np.ndarray:
    return np.array(rows, dtype).reshape(-1, column_count)


def _label_pairs(frame_ids: np.ndarray, truth: PairTruth, run: Run) -> np.ndarray:
    """The rules are the scorer's, except that a too recent match is false in the whole stream."""
    queries, matches = frame_ids.T
    offsets = range(-truth.rules.tolerance, truth.rules.tolerance + 1)
    is_beside = np.any([truth.check_pairs(queries + offset, matches) for offset in offsets], axis=0)
    labels = np.select([truth.check_pairs(queries, matches), is_beside], [TRUE, UNSCORED], FALSE)
    if run.name != WHOLE_RUN:
        labels[queries - matches < truth.rules.min_gap] = UNSCORED
    is_mirrored = np.isin(frame_ids, list(run.mirrored_ids))
    labels[is_mirrored[:, 0] != is_mirrored[:, 1]] = FALSE
    return labels.astype(np.int8)


def _is_stationary(candidate: ScoredCandidate) -> bool:
    """`LoopDecider` publishes no such match."""
    query, match = candidate.query, candidate.pair.match
    is_near = match.travel >= query.motion.stationary_since_travel
    return is_near and query.origin.track == match.origin.track
