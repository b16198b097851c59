"""The references for timings in the same run: a bare network pass, and a plain baseline."""

import cv2
import numpy as np
from safetensors.numpy import load_file

from denseloop_ros.features.backbone import Backbone
from denseloop_ros.features.codebook import DATA_DIRECTORY, read_codebook
from denseloop_ros.features.onnx_builder import FLOAT, OnnxGraphBuilder
from denseloop_ros.features.runtime import Network
from denseloop_ros.features.weights import fetch_weights
from denseloop_ros.presets import PRESETS


def make_bare_pass():
    """Return a function that runs DenseNet-121 to its last block in ONNX Runtime.

    It uses a 224×224 input, fp32 and one CPU thread.
    """
    graph, backbone = OnnxGraphBuilder(), Backbone(PRESETS["paper"])
    graph.add_output(
        "cells", FLOAT, backbone.build_blocks(graph, 1, on_cpu=True)[-1].flatten_cells(graph)
    )
    network, pixels = (
        Network(graph.model, "cpu", 1),
        np.zeros(backbone.get_input_shape(1), np.uint8),
    )
    return lambda: network.run_batch(pixels)


def make_plain_baseline(device):
    """Return a function that runs torchvision, then the paper's steps in NumPy with dense LSH."""
    import torch
    import torchvision

    torch.set_num_threads(1)
    model = torchvision.models.densenet121().eval()
    model.load_state_dict(
        {name: torch.tensor(array) for name, array in load_file(fetch_weights()).items()}
    )
    model.to(device)
    normalize = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    centers = read_codebook(DATA_DIRECTORY / "paper.codebook").centers.astype(np.float32)
    planes = np.random.default_rng(0).standard_normal((centers.size, 1024), np.float32)
    hashes = []

    def process_image(image):
        rgb = torch.from_numpy(cv2.resize(image, (224, 224))[..., ::-1].copy()).to(device)
        with torch.no_grad():
            features = model.features(normalize(rgb.permute(2, 0, 1) / 255)[None]).relu()
        cells = features.cpu().numpy().reshape(256, 4, 49).max(axis=1).T
        response, nonzero_fraction = cells.sum(axis=1), (cells > 0).mean(axis=0)
        cells = cells * np.sqrt(response / np.linalg.norm(response))[:, None]
        cells = cells * np.log(nonzero_fraction.sum() / np.maximum(nonzero_fraction, 1e-9))
        nearest = ((centers**2).sum(axis=1) - 2 * cells @ centers.T).argmin(axis=1)
        vlad = np.zeros_like(centers)
        np.add.at(vlad, nearest, cells - centers[nearest])
        hashes.append((np.sign(vlad) * np.sqrt(abs(vlad))).ravel() @ planes > 0)
        return (np.array(hashes) != hashes[-1]).sum(axis=1)[:-20].min(initial=1024)

    return process_image
