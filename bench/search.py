"""Measures the search of a large map: python bench/search.py DATA [--others].

No real map has a million keyframes, so the hashes are drawn from a model of real ones. It is fitted
to the keyframes of the real streams, and of their mirror images. It keeps each bit's bias, the
correlation of every two bits, and how fast each part of that decays along a route. The first laps
of four streams are added as they are. The queries are their second laps, and the frames of a fifth
stream that the map lacks. `--others` also tries faiss's other indexes on 300,000.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from scipy.special import ndtri

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from baselines import make_bare_pass
from maps import SECOND_LAP_START, list_frame_files, measure_cpu_time, read_images

from denseloop_ros import LoopDetector
from denseloop_ros.frame import Track
from denseloop_ros.store.index import HashIndex

BARE_PASSES_PER_FRAME = 0.28
CANDIDATE_COUNT = 10
ROUTE_KEYFRAME_COUNT = 2000
SECOND_LAP_STARTS = {
    "city_centre_left": SECOND_LAP_START,
    "new_college_left": 500,
    "campus_night": 100,
    "corridor": 111,
}
UNMAPPED_STREAM = "new_college_right"


def compute_hashes(frames):
    """Return the hashes of the keyframes, their ids, and whether each was stored."""
    with LoopDetector(threads=1, device="cpu") as detector:
        rows = [
            (result.keyframe.hash, result.origin.id, result.stored)
            for result in detector.run(frames)
            if result.keyframe
        ]
    return tuple(map(np.array, zip(*rows, strict=True)))


def collect_real_hashes(data):
    """Return the hashes to fit the model to, those of the first laps, and the queries by kind."""
    fitted, laps, revisits = [], [], []
    for name in (*SECOND_LAP_STARTS, UNMAPPED_STREAM):
        files = list_frame_files(data / name)
        hashes, ids, stored = compute_hashes(read_images(files))
        mirrored, *_ = compute_hashes(
            image[:, ::-1] for image in read_images(files[n] for n in ids[stored])
        )
        fitted += [hashes[stored], mirrored]
        if name in SECOND_LAP_STARTS:
            laps.append(hashes[stored & (ids < SECOND_LAP_STARTS[name])])
            revisits.append(hashes[ids >= SECOND_LAP_STARTS[name]])
    queries = {"revisits": np.vstack(revisits)[::2].copy(), "new places": hashes[::3].copy()}
    return np.vstack(fitted), laps, queries


def generate_hashes(real, route_count):
    """Return routes of hashes: signs of Gaussians, with a decay rate per principal axis."""
    bits = np.unpackbits(real, axis=1).astype(np.float32)
    scaled, thresholds = (bits - bits.mean(0)) / bits.std(0), ndtri(1 - bits.mean(0))

    def compute_correlation(lag):
        """Return the correlation of the Gaussians at `lag` keyframes, by the arcsine law."""
        return np.sin(np.pi / 2 * scaled[lag:].T @ scaled[: len(bits) - lag] / (len(bits) - lag))

    variances, axes = np.linalg.eigh(compute_correlation(0))
    variances, axes = variances[variances > 0.01], axes[:, variances > 0.01]
    near, far = (
        ((compute_correlation(n) @ axes) * axes).sum(0).clip(1e-3) / variances for n in (1, 4)
    )
    decay = ((far / near) ** (1 / 3)).clip(0.05, 0.98)
    correlated_fraction = (near / decay).clip(0, 1)
    mixing = axes * np.sqrt(variances)
    mixing /= np.linalg.norm(mixing, axis=1, keepdims=True)

    noise = partial(np.random.default_rng(0).standard_normal, (route_count, len(decay)), np.float32)
    state, hashes = noise(), np.empty((route_count, ROUTE_KEYFRAME_COUNT, real.shape[1]), np.uint8)
    for step in range(ROUTE_KEYFRAME_COUNT):
        state = decay * state + np.sqrt(1 - decay**2) * noise()
        values = (
            np.sqrt(correlated_fraction) * state + np.sqrt(1 - correlated_fraction) * noise()
        ) @ mixing.T
        hashes[:, step] = np.packbits(values > thresholds, axis=1)
    return hashes


def compare_statistics(real, synthetic, queries):
    for name, hashes in ("real", real), ("modeled", synthetic[: len(real)]):
        lag_distances = (
            np.unpackbits(hashes[n:] ^ hashes[:-n], axis=1).sum(1).mean() for n in (1, 2, 4, 8)
        )
        distances = faiss.knn_hamming(queries[::10].copy(), hashes, len(hashes))[0]
        print(
            f"{len(hashes)} {name} hashes: "
            f"{', '.join(f'{distance:.0f}' for distance in lag_distances)} bits from "
            f"the 1st, 2nd, 4th and 8th after; {distances.mean():.0f} ± {distances.std():.0f} from "
            "a query"
        )


def measure_search(name, search, hashes, queries, bare_pass):
    """A search is timed after a bare pass, which empties the caches, and after another search."""
    recalls, costs = [], []
    for kind, query_hashes in queries.items():
        max_distances = faiss.knn_hamming(query_hashes, hashes, CANDIDATE_COUNT)[0][:, -1]
        found_counts = [
            np.sum(search(hash) <= max_distance)
            for hash, max_distance in zip(query_hashes, max_distances, strict=True)
        ]
        recalls.append(
            f"{np.mean(found_counts) / CANDIDATE_COUNT:.1%} for {len(query_hashes)} {kind}"
        )
        for pair in zip(query_hashes[::16], query_hashes[8::16], strict=False):
            frame_s = BARE_PASSES_PER_FRAME * measure_cpu_time(bare_pass)
            costs.append([measure_cpu_time(search, hash) / frame_s for hash in pair])
    cold, warm = np.median(costs, axis=0)
    print(f"{name}: {cold:.1%} of a frame, or {warm:.1%} warm; finds {' and '.join(recalls)}")


def measure_hash_index(routes, queries, bare_pass):
    index, hashes = HashIndex(), np.vstack(routes)

    def add_route(route, session):
        keys = range(index.next_key, index.next_key + len(route))
        index.add_keyframes(Track("", session, ""), keys, keys, route.tobytes())

    def search_hash(hash):
        return np.array([distance for _, distance in index.find_nearest(hash, CANDIDATE_COUNT)])

    for session, route in enumerate(routes):
        add_route(route, session)
    first = measure_cpu_time(search_hash, hashes[0])
    measure_search(f"{len(index):,} keyframes", search_hash, hashes, queries, bare_pass)

    def replace_keyframe(key):
        add_route(hashes[key : key + 1], 0)
        index.remove_key(key)
        search_hash(hashes[key])

    longest = max(
        measure_cpu_time(replace_keyframe, key) for key in range(max(600, len(index) // 240))
    )
    first, longest = np.divide(
        [first, longest], BARE_PASSES_PER_FRAME * measure_cpu_time(bare_pass)
    )
    print(f"  in frames, the first search takes {first:.1f}; culling stalls for {longest:.1f}")


def measure_faiss_indexes(hashes, queries, bare_pass):
    def build_index(index, name):
        start = time.process_time()
        index.train(hashes[::7].copy())
        index.add(hashes)
        frames = (time.process_time() - start) / BARE_PASSES_PER_FRAME / measure_cpu_time(bare_pass)
        print(f"{name} takes {frames:,.0f} frames to build")
        return index

    def measure_index(name, index):
        measure_search(
            name,
            lambda hash: index.search(hash[None], CANDIDATE_COUNT)[0][0],
            hashes,
            queries,
            bare_pass,
        )

    measure_index("  exact", build_index(faiss.IndexBinaryFlat(1024), "IndexBinaryFlat"))
    index = build_index(
        faiss.IndexBinaryIVF(faiss.IndexBinaryFlat(1024), 1024, 1024), "IndexBinaryIVF"
    )
    for index.nprobe in (64, 256, 512):
        measure_index(f"  {index.nprobe} of 1,024 lists", index)
    index = build_index(faiss.IndexBinaryMultiHash(1024, 32, 16), "IndexBinaryMultiHash")
    for index.nflip in (0, 1):
        measure_index(f"  32 tables of 16 bits, {index.nflip} flipped", index)
    index = build_index(faiss.IndexBinaryHNSW(1024, 16), "IndexBinaryHNSW")
    for index.hnsw.efSearch in (256, 1024, 4096):
        measure_index(f"  efSearch {index.hnsw.efSearch}", index)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--others", action="store_true")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    real, laps, queries = collect_real_hashes(options.data)
    synthetic, bare_pass = (
        generate_hashes(real, 1_000_000 // ROUTE_KEYFRAME_COUNT),
        make_bare_pass(),
    )
    compare_statistics(real, np.vstack(synthetic[:10]), queries["revisits"])
    for size in (100_000, 300_000, 1_000_000):
        measure_hash_index([*laps, *synthetic[: size // ROUTE_KEYFRAME_COUNT]], queries, bare_pass)
    if options.others:
        measure_faiss_indexes(
            np.vstack([*laps, *synthetic[: 300_000 // ROUTE_KEYFRAME_COUNT]]), queries, bare_pass
        )
