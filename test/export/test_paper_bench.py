"""The encodings of the paper's experiments, on synthetic frames with known matches."""

import numpy as np
import pytest

from bench.paper import encodings
from bench.paper.scoring import evaluate_similarities
from denseloop_ros.evaluate.rules import ScoringRules
from denseloop_ros.evaluate.truth import PairTruth
from denseloop_ros.features.lsh import draw_random_signs

LAP_FRAME_COUNT = 60
TRUTH = PairTruth(
    np.arange(LAP_FRAME_COUNT) + LAP_FRAME_COUNT,
    np.arange(LAP_FRAME_COUNT),
    ScoringRules(min_gap=20),
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def frames(rng):
    """The second lap sees the cells of the first in another order."""
    lap = rng.standard_normal((LAP_FRAME_COUNT, 49, 64), np.float32)
    return np.concatenate([lap, np.roll(lap, 1, axis=1)]).clip(0)


@pytest.mark.parametrize("encode", [encodings.encode_vlad, encodings.encode_bag_of_words])
def test_encodings_match_permuted_cells_unlike_euclidean_distance(frames, rng, encode):
    plain = evaluate_similarities(
        TRUTH, encodings.compute_euclidean_similarity(encodings.compute_dot_products(frames))
    )
    encoded = evaluate_similarities(
        TRUTH,
        encodings.compute_dot_products(
            encode(encodings.weight_cells(encodings.pool_channels(frames)), rng)
        ),
    )
    assert plain.score.average_precision < 0.1 and encoded.score.average_precision > 0.95


def test_hamming_distance_estimates_angle_between_vectors(frames, rng):
    vectors = encodings.encode_vlad(frames, rng)
    dots = encodings.compute_dot_products(vectors)
    detector_hashes = encodings.map_frames(
        encodings.compile_hasher(draw_random_signs(vectors.shape[1], rng), 1024), vectors
    )
    for hashes in (detector_hashes, encodings.compute_gaussian_hashes(dots, 1024, rng)):
        error = encodings.compute_hamming_similarity(hashes) - 2 / np.pi * np.arcsin(
            dots.clip(-1, 1)
        )
        assert np.sqrt(np.mean(error**2)) < 1.1 / np.sqrt(1024)
