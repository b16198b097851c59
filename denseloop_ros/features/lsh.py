"""Locality-sensitive hashing: the fraction of bits that differ is the angle divided by π."""

import numpy as np

from denseloop_ros.features.onnx_builder import OnnxGraphBuilder, TensorName

HASH_BITS = 1024
_ROWS = 16


def draw_random_signs(
    dimensions: int, rng: np.random.Generator | np.random.RandomState
) -> np.ndarray:
    """The only random part of the projection. It is stored in the codebook."""
    return rng.choice(np.array([-1, 1], np.int8), dimensions)


def build_lsh(
    graph: OnnxGraphBuilder, vectors: TensorName, signs: np.ndarray, bits: int = HASH_BITS
) -> TensorName:
    """Hash N×len(signs) vectors to N×bits booleans. `bits` is a power of two, from 16.

    A dense projection of the paper's 131,072 dimensions would take 512 MB. This one shuffles,
    flips signs, folds the vector down to `bits` sums, and mixes those by a Hadamard rotation.
    """
    op = graph.add_op
    order = np.argsort(signs, kind="stable")  # Otherwise a channel would only be added to itself.
    flipped = op("Mul", op("Gather", vectors, order, axis=1), signs[order].astype(np.float32))
    if padding := -len(signs) % bits:
        flipped = op("Pad", flipped, [0, 0, 0, padding])
    folded = op("ReduceSum", op("Reshape", flipped, [0, -1, _ROWS, bits // _ROWS]), [1], keepdims=0)
    rotated = op(
        "MatMul",
        _make_hadamard_matrix(_ROWS),
        op("MatMul", folded, _make_hadamard_matrix(bits // _ROWS)),
    )
    return op("Greater", op("Flatten", rotated), 0.0)


def _make_hadamard_matrix(size: int) -> np.ndarray:
    return (
        np.kron([[1.0, 1.0], [1.0, -1.0]], _make_hadamard_matrix(size // 2))
        if size > 1
        else np.ones((1, 1))
    )
