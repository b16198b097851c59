"""Ways to turn each frame's local descriptors into one vector, and to compare those vectors."""

from collections.abc import Callable, Sequence

import cv2
import faiss
import numpy as np
import onnxruntime

from denseloop_ros.features import wvlad
from denseloop_ros.features.lsh import build_lsh
from denseloop_ros.features.onnx_builder import BOOL, FLOAT, OnnxGraphBuilder, TensorName

CENTER_COUNT = 512
BRANCHING_FACTOR = 100  # Two levels of them make the paper's 10,000 words.
MAX_SAMPLES = 100_000
MAX_KEYPOINTS = 500

Frames = Sequence[np.ndarray] | np.ndarray  # Of descriptors, one a row.
Step = Callable[[np.ndarray], np.ndarray]


def make_single_thread_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def compile_step(
    build: Callable[[OnnxGraphBuilder, TensorName], TensorName], rank: int, kind: int = FLOAT
) -> Step:
    """One of the detector's own graph builders, as a function of one frame's array."""
    graph = OnnxGraphBuilder()
    graph.add_output("out", kind, build(graph, graph.add_input("in", FLOAT, [1, *"ab"[:rank]])))
    session = make_single_thread_session(graph.model.SerializeToString())
    return lambda frame: session.run(None, {"in": frame[None].astype(np.float32, copy=False)})[0][0]


def map_frames(step: Step, frames: Frames) -> np.ndarray:
    return np.stack([step(frame) for frame in frames])


def flatten_cells(grids: np.ndarray) -> np.ndarray:
    """DBF: frames×C×h×w becomes frames×cells×C."""
    return grids.reshape(*grids.shape[:2], -1).transpose(0, 2, 1).astype(np.float32, order="C")


def pool_channels(frames: Frames) -> np.ndarray:
    return map_frames(compile_step(wvlad.max_pool_channels, 2), frames)


def weight_cells(frames: Frames) -> np.ndarray:
    return map_frames(compile_step(wvlad.build_cell_weighting, 2), frames)


def project_pca(frames: np.ndarray, dimensions: int) -> np.ndarray:
    """Project `frames` on their principal axes. Distances do not need the mean subtracted."""
    _, axes = np.linalg.eigh(np.cov(frames.reshape(-1, frames.shape[-1]).T, dtype=np.float32))
    return frames @ np.ascontiguousarray(axes[:, -dimensions:])


def sample_descriptors(frames: Frames, rng: np.random.Generator) -> np.ndarray:
    """Return a shuffled sample, so that each seed initializes k-means differently."""
    return rng.permutation(np.concatenate(frames))[:MAX_SAMPLES].astype(np.float32)


def fit_kmeans(points: np.ndarray, count: int) -> np.ndarray:
    means = faiss.Kmeans(points.shape[1], count, niter=15, min_points_per_centroid=1)
    means.train(points)
    return means.centroids


def encode_vlad(frames: Frames, rng: np.random.Generator) -> np.ndarray:
    centers = fit_kmeans(sample_descriptors(frames, rng), CENTER_COUNT)
    step = compile_step(lambda graph, points: wvlad.build_vlad(graph, points, centers), 2)
    return map_frames(
        lambda frame: step(frame) if len(frame) else np.zeros(centers.size, "f4"), frames
    )


def encode_bag_of_words(frames: Frames, rng: np.random.Generator) -> np.ndarray:
    """tf-idf over a vocabulary tree."""
    samples, points = sample_descriptors(frames, rng), np.concatenate(frames)
    root_centers = fit_kmeans(samples, BRANCHING_FACTOR)
    sample_branch = assign_centers(samples, root_centers)
    branch = np.concatenate([assign_centers(frame, root_centers) for frame in frames])
    words = branch * BRANCHING_FACTOR
    for index in np.unique(sample_branch):
        members = samples[sample_branch == index]
        leaves = (
            fit_kmeans(members, BRANCHING_FACTOR) if len(members) > BRANCHING_FACTOR else members
        )
        words[branch == index] += assign_centers(points[branch == index], leaves)
    counts = np.zeros((len(frames), BRANCHING_FACTOR**2), np.float32)
    np.add.at(counts, (np.repeat(np.arange(len(frames)), list(map(len, frames))), words), 1)
    idf = np.log(len(frames) / np.count_nonzero(counts, axis=0).clip(1), dtype=np.float32)
    return normalize_rows(counts * idf)


def assign_centers(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    return (points.astype(np.float32) @ centers.T - (centers**2).sum(axis=1) / 2).argmax(axis=1)


def extract_keypoint_descriptors(kind: str, image: np.ndarray) -> np.ndarray:
    """ORB's bits are unpacked, so that their squared distance is their Hamming distance."""
    detector = {"ORB": cv2.ORB_create, "SIFT": cv2.SIFT_create}[kind](MAX_KEYPOINTS)
    _, descriptors = detector.detectAndCompute(image, None)
    if descriptors is None:
        descriptors = np.zeros((0, detector.descriptorSize()), np.uint8)
    return np.unpackbits(descriptors, axis=1) if kind == "ORB" else descriptors.astype(np.uint8)


def compile_hasher(signs: np.ndarray, bits: int) -> Step:
    return compile_step(lambda graph, vector: build_lsh(graph, vector, signs, bits), 1, BOOL)


def compute_gaussian_hashes(dots: np.ndarray, bits: int, rng: np.random.Generator) -> np.ndarray:
    """Textbook LSH without its 512 MB matrix: the projections of a set of vectors on a Gaussian
    direction are Gaussian, with the vectors' dot products as their covariance."""
    variances, axes = np.linalg.eigh(dots)
    return (axes * np.sqrt(variances.clip(0))) @ rng.standard_normal((len(dots), bits)) > 0


def normalize_rows(frames: np.ndarray) -> np.ndarray:
    flat = frames.reshape(len(frames), -1).astype(np.float32, copy=False)
    return flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(1e-12)


def compute_dot_products(frames: np.ndarray) -> np.ndarray:
    flat = frames.reshape(len(frames), -1).astype(np.float32, copy=False)
    return flat @ flat.T


def compute_euclidean_similarity(dots: np.ndarray) -> np.ndarray:
    """Return the negated distances for the dot products `dots`, so that higher is more similar."""
    squares = np.diag(dots)
    return -np.sqrt((squares[:, None] + squares - 2 * dots).clip(0))


def compute_cosine_similarity(dots: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.diag(dots)).clip(1e-12)
    return dots / lengths[:, None] / lengths


def compute_hamming_similarity(hashes: np.ndarray) -> np.ndarray:
    return compute_dot_products(np.where(hashes, 1, -1)) / hashes.shape[1]
