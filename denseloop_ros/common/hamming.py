"""Distances between binary descriptors."""

import math

import faiss
import numpy as np

_WIDTHS_BYTES = (8, 16, 32, 64)  # At any other width, faiss 1.8 writes outside its output.


def compute_hamming_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The number of differing bits between each row of `first` and each row of `second`."""
    if first.shape[1] != second.shape[1]:
        raise ValueError(f"first has {first.shape[1]} bytes per row, and second {second.shape[1]}")
    if first.shape[1] > (max_width := _WIDTHS_BYTES[-1]):
        head = compute_hamming_distances(first[:, :max_width], second[:, :max_width])
        return head + compute_hamming_distances(first[:, max_width:], second[:, max_width:])
    if first.shape[1] not in _WIDTHS_BYTES:
        padding = min(width for width in _WIDTHS_BYTES if width > first.shape[1]) - first.shape[1]
        first, second = (
            np.pad(descriptors, [(0, 0), (0, padding)]) for descriptors in (first, second)
        )
    first, second = np.ascontiguousarray(first), np.ascontiguousarray(second)
    distances = np.empty((len(first), len(second)), np.int32)
    if distances.size:
        a, b, out = map(faiss.swig_ptr, (first, second, distances))
        faiss.hammings(a, b, len(first), len(second), first.shape[1], out)  # type: ignore
    return distances


def estimate_cosine(first: np.ndarray, second: np.ndarray) -> float:
    """The cosine of the angle between two vectors, estimated from their LSH hashes."""
    distance = int.from_bytes((first ^ second).tobytes(), "little").bit_count()
    return math.cos(math.pi * distance / (8 * len(first)))
