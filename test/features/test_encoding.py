import math

import numpy as np
import pytest

from denseloop_ros.common.hamming import compute_hamming_distances
from denseloop_ros.features import lsh, wvlad
from denseloop_ros.features.densenet import FloatFeatures
from denseloop_ros.features.onnx_builder import BOOL, FLOAT, OnnxGraphBuilder
from denseloop_ros.features.runtime import BoundNetwork, Network


def build_model(build, shape, kind):
    graph = OnnxGraphBuilder()
    graph.add_output("out", kind, build(graph, graph.add_input("pixels", FLOAT, shape)))
    return graph.model


def encode_wvlad(features, centers):
    def build_encoding(graph, x):
        cells = wvlad.max_pool_channels(
            graph, FloatFeatures(x, features.shape[1]).flatten_cells(graph)
        )
        return wvlad.build_vlad(graph, wvlad.build_cell_weighting(graph, cells), centers)

    return Network(build_model(build_encoding, features.shape, FLOAT), "cpu", 1).run_batch(
        features
    )[0]


def compute_reference_wvlad(features, centers):
    F = np.array([features[c : c + 4].max(axis=0) for c in range(0, len(features), 4)], float)
    C, H, W = F.shape
    S = sum(F[c] for c in range(C))  # 1
    FW = np.sqrt(S / math.sqrt((S**2).sum()))  # 2, 3
    T = [(F[c] > 0).sum() / (H * W) for c in range(C)]  # 4
    CW = [math.log(sum(T) / T[c]) if T[c] > 0 else 0 for c in range(C)]  # 5
    weighted = np.array([F[c] * FW * CW[c] for c in range(C)])  # 6, 7
    V = np.zeros(centers.shape)
    for L in weighted.reshape(C, -1).T:
        i = np.linalg.norm(L - centers, axis=1).argmin()
        V[i] += L - centers[i]  # 8
    V = np.sign(V) * np.sqrt(abs(V))
    return V.ravel() / np.linalg.norm(V)


@pytest.mark.parametrize("seed", range(5))
def test_wvlad_matches_the_papers_equations(seed):
    rng = np.random.default_rng(seed)
    features = np.maximum(rng.normal(-1, 1, (3, 64, 5, 7)), 0).astype(np.float32)
    features[:, 8:12] = 0  # A channel that never fires.
    centers = rng.uniform(0, 1, (6, 16)).astype(np.float32)
    expected = [compute_reference_wvlad(each, centers) for each in features]
    np.testing.assert_allclose(encode_wvlad(features, centers), expected, atol=1e-4)


def test_wvlad_of_an_empty_feature_map_is_finite():
    centers = np.random.default_rng(0).uniform(0, 1, (6, 16)).astype(np.float32)
    assert np.isfinite(encode_wvlad(np.zeros((1, 64, 5, 7), np.float32), centers)).all()


@pytest.mark.parametrize(("centers", "used_count"), [(32, 32), (512, 20), (5, 5)])
@pytest.mark.parametrize("degrees", [10, 45, 90, 140])
def test_hamming_distance_estimates_the_angle(centers, used_count, degrees):
    rng = np.random.default_rng(degrees)
    # Like a VLAD vector, they are zero except for the centers that were used.
    pairs = np.zeros((2, 30, centers, 256))
    pairs[:, :, rng.choice(centers, used_count, replace=False)] = rng.normal(
        size=(2, 30, used_count, 256)
    )
    first, other = pairs.reshape(2, 30, -1)
    angle = math.radians(degrees)
    vectors = np.float32([*first, *(math.cos(angle) * first + math.sin(angle) * other)])
    signs = lsh.draw_random_signs(vectors.shape[1], rng)
    model = build_model(lambda graph, x: lsh.build_lsh(graph, x, signs), vectors.shape, BOOL)
    hashes = np.packbits(Network(model, "cpu", 1).run_batch(vectors)[0], axis=1)
    estimates = 180 * np.diag(compute_hamming_distances(hashes[:30], hashes[30:])) / lsh.HASH_BITS
    assert abs(estimates.mean() - degrees) < 2
    assert estimates.std() < 4.5


@pytest.mark.parametrize("width", [1, 8, 13, 24, 32, 128])
def test_hamming_distance_counts_differing_bits(width):
    first, second = np.random.default_rng(width).integers(0, 256, (2, 9, width), np.uint8)
    expected = np.unpackbits(first[:, None] ^ second[None, :4], axis=2).sum(axis=2)
    np.testing.assert_array_equal(compute_hamming_distances(first, second[:4]), expected)
    assert compute_hamming_distances(first, second[:0]).shape == (9, 0)


def test_bound_network_reads_each_new_input():
    """The GPU's binding code, with its buffers in ordinary memory."""
    graph = OnnxGraphBuilder()
    graph.add_output(
        "out", BOOL, graph.add_op("Greater", graph.add_input("x", FLOAT, [1, 50]), 0.0), [1, 50]
    )
    network = BoundNetwork(graph.model, "cpu")
    inputs = np.random.default_rng(0).normal(size=(3, 1, 50)).astype(np.float32)
    np.testing.assert_array_equal([network.run_batch(x)[0] for x in inputs], inputs > 0)
