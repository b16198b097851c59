"""One stream, with everything costly cached: each method is a matrix of frame similarities."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from bench.paper import encodings
from bench.paper.features import list_frame_files, load_features, save_atomically
from bench.paper.networks import DENSENET, PAPER_LAYER
from denseloop_ros.evaluate.truth import read_truth
from denseloop_ros.features.lsh import HASH_BITS, draw_random_signs

HASH_LENGTHS = (256, 512, 1024, 2048, 4096, 8192)


class Stream:
    def __init__(self, directory: Path, cache: Path) -> None:
        self.directory, self.cache, self.name = directory, cache, directory.name
        self.truth = read_truth(directory)

    def load_matrix(self, name: str, compute_matrix: Callable[[], np.ndarray]) -> np.ndarray:
        file = self.cache / self.name / "matrices" / f"{name}.npy"
        if not file.exists():
            save_atomically(file, compute_matrix())
        return np.load(file)

    def compute_layer_products(self, network: str) -> dict[str, np.ndarray]:
        return {
            layer: self.load_matrix(
                f"{network} {layer}", lambda grids=grids: encodings.compute_dot_products(grids)
            )
            for layer, grids in load_features(self.directory, network, self.cache).items()
        }

    @property
    def cells(self) -> np.ndarray:
        return encodings.flatten_cells(
            load_features(self.directory, DENSENET, self.cache)[PAPER_LAYER]
        )

    @cached_property
    def pooled(self) -> np.ndarray:
        return encodings.pool_channels(self.cells)

    @cached_property
    def keypoints(self) -> dict[str, list[np.ndarray]]:
        images = [
            cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in list_frame_files(self.directory)
        ]
        return {
            kind: [encodings.extract_keypoint_descriptors(kind, image) for image in images]
            for kind in ("ORB", "SIFT")
        }

    def compute_reduced_products(self, method: str) -> np.ndarray:
        frames = {
            "No reduction": lambda: self.cells,
            "4-max-pooling": lambda: self.pooled,
            "PCA-256": lambda: encodings.project_pca(self.cells, 256),
        }[method]
        return self.load_matrix(method, lambda: encodings.compute_dot_products(frames()))

    def compute_encoded_products(self, features: str, encoding: str, seed: int) -> np.ndarray:
        frames = {
            "DenseNet": lambda: self.pooled,
            "DenseNet DBC": lambda: self.pooled.transpose(0, 2, 1),
        }.get(features, lambda: self.keypoints[features])
        encode = {"VLAD": encodings.encode_vlad, "BoW": encodings.encode_bag_of_words}[encoding]
        rng = np.random.default_rng(seed)
        name = f"{features} {encoding} {seed}"
        return self.load_matrix(name, lambda: encodings.compute_dot_products(encode(frames(), rng)))

    def compute_wvlad_matrices(self, seed: int) -> dict[str, np.ndarray]:
        """Return the similarities of the exact WVLAD vectors, then those of each hash of them."""

        def compute_matrix() -> np.ndarray:
            rng = np.random.default_rng(seed)
            vectors = encodings.encode_vlad(encodings.weight_cells(self.pooled), rng)
            exact, signs = (
                encodings.compute_dot_products(vectors),
                draw_random_signs(vectors.shape[1], rng),
            )
            hashes = [
                encodings.map_frames(encodings.compile_hasher(signs, bits), vectors)
                for bits in HASH_LENGTHS
            ]
            hashes.append(encodings.compute_gaussian_hashes(exact, HASH_BITS, rng))
            return np.stack([exact, *map(encodings.compute_hamming_similarity, hashes)])

        names = ["Exact", *(f"{bits} bits" for bits in HASH_LENGTHS), f"{HASH_BITS} bits, Gaussian"]
        return dict(zip(names, self.load_matrix(f"WVLAD {seed}", compute_matrix), strict=True))
