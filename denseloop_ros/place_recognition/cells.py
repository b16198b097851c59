"""Compares keyframes cell by cell, and counts only similarity that distractors do not explain.

A cell is evidence only to the extent that it matches the candidate better than it matches the
distractors: recently passed keyframes, and other candidates from the map. This discounts perceptual
aliasing from repeated windows, distant skylines, the recent trajectory and static image regions.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.keyframe import MAX_CELLS, Keyframe
from denseloop_ros.place_recognition.distractors import find_distractors, is_within_steps
from denseloop_ros.tuning import Tuning

# A cell pair is packed into one integer: the distance, the query's cell index, then the other
# frame's. So `min`, which is much faster than `argmin`, also identifies the pair.
_DISTANCE_SHIFT = (MAX_CELLS**2 - 1).bit_length()
_INVALID_SHIFT = 10_000  # A shift that is consistent with no neighbor's.


class CellMatch(NamedTuple):
    match: Keyframe
    distinctness: float  # From 0 (no better than the distractors) to about 1 (the same image).
    distances: np.ndarray  # Hamming distances in bits: query cells × match cells.
    min_distances: np.ndarray  # The minimum of each row of `distances`.
    # Query cells with a mutual match that shifts like their neighbors'.
    consistent_mask: np.ndarray
    shifts: np.ndarray  # From each query cell to its best match, in cells.
    similarity: float  # The mean over those best matches: 0 is chance, 1 is identical descriptors.
    distractors: list[Keyframe]  # Sorted by decreasing similarity to the query.
    distractor_similarity: float  # The mean of the first few. High under perceptual aliasing.
    # The map may hold the match's location twice, and the copy is then the most similar distractor.
    # These three leave out the distractors at that one's location.
    deduplicated_distractors: list[Keyframe]
    deduplicated_similarity: float
    deduplicated_distinctness: float
    recent_distinctness: float  # Against the recent distractors alone.
    other_distinctness: float  # The highest of any candidate at another location.
    column_slope: float  # Of the best matches' columns over the query's columns.


class CellComparison:
    """Scores each of `candidates` against the other candidates and `recent_distractors`.

    Its arrays have a row for each query cell, and a column for each frame.
    """

    def __init__(
        self,
        query: Keyframe,
        candidates: Mapping[int, Keyframe],
        recent_distractors: Sequence[Keyframe],
        tuning: Tuning,
    ) -> None:
        self.candidates = [*candidates.values()]
        self.distinctness: list[float] = []
        if not candidates:
            return
        assert query.cells is not None
        rows, columns, descriptor_bytes = query.cells.shape
        cell_count = rows * columns
        chance_bits = 4 * descriptor_bytes
        candidate_count = len(candidates)
        self._frames, self._tuning = [*self.candidates, *recent_distractors], tuning
        self._pairs = pairs = _pack_cell_pairs(query, self._frames)

        best_pairs = pairs.min(axis=0).T
        self._min_distances = best_pairs >> _DISTANCE_SHIFT
        nearest_cells = best_pairs[:, :candidate_count] % MAX_CELLS
        self._rows, self._columns = rows, columns
        is_mutual = (
            pairs[:, :candidate_count].min(axis=2)[nearest_cells, np.arange(candidate_count)]
            == best_pairs[:, :candidate_count]
        )
        grid = get_cell_grid(rows, columns).T
        self._shifts = grid.take(nearest_cells, axis=1) - grid[..., None]
        self._consistent_mask = _find_consistent_cells(
            is_mutual, self._shifts, rows, columns, tuning
        )

        self._distractor_mask = find_distractors(candidates, recent_distractors, tuning)
        self._cell_similarity = np.maximum(
            chance_bits - self._min_distances.T, 0, dtype=np.int16, order="C"
        )
        self._cell_weights = self._consistent_mask.T / (cell_count * chance_bits)
        self.distinctness = self._compute_distinctness(
            slice(candidate_count), self._distractor_mask
        )
        self.similarities = (
            self._cell_similarity.sum(axis=1) / (cell_count * chance_bits)
        ).tolist()

    def __iter__(self) -> Iterator[CellMatch]:
        return map(self.get_match, range(len(self.candidates)))

    def get_match(self, index: int) -> CellMatch:
        frames, candidate_count = self._frames, len(self.candidates)
        separation_steps = self._tuning.distractor_separation_steps
        distractors = self._distractor_mask[index].nonzero()[0].tolist()
        distractors.sort(key=self.similarities.__getitem__, reverse=True)
        mapped = [other for other in distractors if other < candidate_count]
        duplicates = {
            other
            for other in mapped
            if is_within_steps(frames[other], frames[mapped[0]], separation_steps)
        }
        deduplicated = [other for other in distractors if other not in duplicates]
        masks = np.zeros((2, len(frames)), bool)
        masks[0, deduplicated] = True
        masks[1, candidate_count:] = self._distractor_mask[index, candidate_count:]
        deduplicated_distinctness, recent_distinctness = self._compute_distinctness(
            slice(index, index + 1), masks
        )
        other_distinctness = [
            distinctness
            for distinctness, other in zip(self.distinctness, self.candidates, strict=True)
            if not is_within_steps(other, frames[index], separation_steps)
        ]
        return CellMatch(
            frames[index],
            self.distinctness[index],
            (self._pairs[:, index] >> _DISTANCE_SHIFT).T,
            self._min_distances[:, index],
            self._consistent_mask[:, index],
            self._shifts[..., index].T,
            self.similarities[index],
            [frames[other] for other in distractors],
            self._average_top_similarities(distractors or [index]),
            [frames[other] for other in deduplicated],
            self._average_top_similarities(deduplicated or [index]),
            deduplicated_distinctness,
            recent_distinctness,
            max(other_distinctness, default=0.0),
            self._measure_slope(0, self._shifts[0, :, index]),
        )

    def measure_row_slope(self) -> float:
        """Return the slope of the best matches' rows over the query's rows, for all candidates."""
        return self._measure_slope(1, self._shifts[1].sum(axis=1) / len(self.candidates))

    def _measure_slope(self, axis: int, shifts: np.ndarray) -> float:
        return 1 + float(_get_slope_weights(self._rows, self._columns)[axis].dot(shifts))

    def _compute_distinctness(self, candidates: slice, distractor_masks: np.ndarray) -> list[float]:
        """Return a value for each row of `distractor_masks`, which has a column for each frame."""
        similarity, weights = self._cell_similarity[candidates], self._cell_weights[candidates]
        explained = (self._cell_similarity[:, None] * distractor_masks.T[..., None]).max(axis=0)
        gain = (np.maximum(similarity - explained, 0) * weights).sum(axis=1)
        # Among many close matches, a few beat the distractors by chance. So the gain is weighted by
        # its ratio to the total similarity of the consistent cells.
        return list((gain * np.sqrt(gain / ((similarity * weights).sum(axis=1) + 0.03))).tolist())

    def _average_top_similarities(self, sorted_indices: list[int]) -> float:
        indices = sorted_indices[: self._tuning.similarity_distractor_count]
        return float(sum(self.similarities[index] for index in indices) / len(indices))


@cache
def get_cell_grid(rows: int, columns: int) -> np.ndarray:
    """Return the x and y of each cell, in row-major order."""
    return np.indices((rows, columns), np.int16)[::-1].reshape(2, -1).T


@cache
def _get_slope_weights(rows: int, columns: int) -> np.ndarray:
    """Return the weights that give the least-squares slope of cell values along x, and along y."""
    centered = get_cell_grid(rows, columns).T - (np.array([[columns], [rows]]) - 1) / 2
    return np.asarray(centered / np.maximum((centered**2).sum(axis=1, keepdims=True), 1))


def _pack_cell_pairs(query: Keyframe, frames: Sequence[Keyframe]) -> np.ndarray:
    """Return the packed pairs, indexed by a frame's cell, the frame, and the query's cell."""
    query_descriptors = _get_cell_descriptors(query)
    frame_descriptors = np.concatenate(
        [_get_cell_descriptors(frame) for frame in frames], axis=1
    ).reshape(-1, query_descriptors.shape[1])
    pairs = compute_hamming_distances(frame_descriptors, query_descriptors).reshape(
        len(query_descriptors), len(frames), len(query_descriptors)
    )
    pairs <<= _DISTANCE_SHIFT
    pairs |= _pack_cell_indices(len(query_descriptors))
    return pairs


def _get_cell_descriptors(keyframe: Keyframe) -> np.ndarray:
    assert keyframe.cells is not None
    return keyframe.cells.reshape(-1, keyframe.cells.shape[2])


@cache
def _pack_cell_indices(cell_count: int) -> np.ndarray:
    indices = np.arange(cell_count, dtype=np.int32)
    return indices * MAX_CELLS + indices[:, None, None]


def _find_consistent_cells(
    is_mutual: np.ndarray, shifts: np.ndarray, rows: int, columns: int, tuning: Tuning
) -> np.ndarray:
    # The extra row represents every cell outside the image.
    mutual_shifts = np.full((2, len(is_mutual) + 1, is_mutual.shape[1]), _INVALID_SHIFT, np.int16)
    np.copyto(mutual_shifts[:, :-1], shifts, where=is_mutual)
    differences = mutual_shifts.take(
        _get_neighbor_indices(rows, columns, tuning.neighborhood_radius_cells), axis=1
    )
    differences -= shifts[:, None]
    along_x, along_y = abs(differences) <= 1
    return is_mutual & (
        (along_x & along_y).view(np.uint8).sum(0, np.uint8) >= tuning.min_consistent_neighbors
    )


@cache
def _get_neighbor_indices(rows: int, columns: int, radius: int) -> np.ndarray:
    """Return a column for each cell, with the indices of the cells within `radius` of it."""
    offsets = range(-radius, radius + 1)
    neighbors = get_cell_grid(rows, columns)[:, None] + [
        (x, y) for x in offsets for y in offsets if x or y
    ]
    is_inside = ((neighbors >= 0) & (neighbors < (columns, rows))).all(axis=2)
    return np.where(is_inside, neighbors @ (1, columns), rows * columns).T.copy()
