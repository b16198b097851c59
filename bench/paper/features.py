"""Each network runs once on each stream; the experiments read the cache."""

from pathlib import Path

import cv2
import numpy as np

from bench.paper.encodings import make_single_thread_session
from bench.paper.networks import NETWORKS

INPUT_SIZE = (224, 224)


def list_frame_files(stream: Path) -> list[Path]:
    return sorted((stream / "frames").iterdir())


def save_atomically(file: Path, array: np.ndarray) -> None:
    """An interrupted run leaves no half-written file in the cache."""
    file.parent.mkdir(parents=True, exist_ok=True)
    np.save(partial := file.with_name("partial.npy"), array)
    partial.replace(file)


def load_features(stream: Path, title: str, cache: Path) -> dict[str, np.ndarray]:
    """For each of the network's layers, frames×C×h×w in float16."""
    name, *layers = NETWORKS[title].split()
    directory = cache / stream.name / name
    files = {layer: directory / f"{layer}.npy" for layer in layers}
    if not all(file.exists() for file in files.values()):
        for file, grids in zip(files.values(), extract_features(stream, name, layers), strict=True):
            save_atomically(file, grids)
    return {layer: np.load(file, mmap_mode="r") for layer, file in files.items()}


def extract_features(stream: Path, name: str, layers: list[str]) -> list[np.ndarray]:
    # Imported here, so that a full cache needs no torch.
    from denseloop_ros.training.export import export_layers
    from denseloop_ros.training.networks import load_network

    outputs = {f"grid{index}": layer for index, layer in enumerate(layers)}
    model = export_layers(load_network(name), outputs, INPUT_SIZE)
    session = make_single_thread_session(model.SerializeToString())
    frames = []
    for path in list_frame_files(stream):
        image = cv2.dnn.blobFromImage(cv2.imread(str(path)), 1 / 255, INPUT_SIZE, swapRB=True)
        frames.append([grid.astype(np.float16) for grid in session.run(None, {"image": image})])
    return [np.concatenate(grids) for grids in zip(*frames, strict=True)]
