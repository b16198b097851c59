"""Extracts features from frames. It is stateless, so order and batching do not matter."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import onnx

from denseloop_ros.common.stopwatch import Stopwatch
from denseloop_ros.common.view import HALF_SIZE, View, inpaint_static_regions, normalize_exposure
from denseloop_ros.features import lsh, wvlad
from denseloop_ros.features.backbone import Backbone
from denseloop_ros.features.cell_descriptors import build_cell_descriptors
from denseloop_ros.features.codebook import load_codebook
from denseloop_ros.features.device import InferenceRunner
from denseloop_ros.features.engines import Arrays
from denseloop_ros.features.keypoints import (
    MAX_KEYPOINT_COUNT,
    compute_orb_descriptors,
    find_keypoints,
)
from denseloop_ros.features.onnx_builder import BOOL, FLOAT, Dimension, OnnxGraphBuilder
from denseloop_ros.features.point_descriptors import POINT_BITS, build_point_descriptors
from denseloop_ros.features.preset_selection import read_custom_codebook
from denseloop_ros.features.rotation import list_rotations, rotate_image, rotate_keypoints
from denseloop_ros.frame import Frame
from denseloop_ros.keyframe import Keypoints, Landmarks, RotatedView, Rotation
from denseloop_ros.metric.landmarks import extract_landmarks
from denseloop_ros.presets import Preset
from denseloop_ros.settings import Settings

THUMBNAIL_SIZE = (128, 96)
MAX_THUMBNAIL_BYTES = 2000


class ImageFeatures(NamedTuple):
    hash: np.ndarray
    cells: np.ndarray | None
    points: Keypoints | None
    landmarks: Landmarks | None
    thumbnail: bytes
    rotations: list[Rotation]
    seconds: dict[str, float]


class FeatureExtractor:
    def __init__(self, preset: Preset, settings: Settings, threads: int) -> None:
        self._preset, self._backbone = preset, Backbone(preset, settings.model)
        self.custom_codebook = read_custom_codebook(settings)
        self._codebook = load_codebook(self._backbone, self.custom_codebook)
        self.codebook_name = f"{self._codebook.digest} ({self._codebook.source})"
        keypoints = (
            "trained"
            if preset.is_trained
            else "upright ORB"
            if preset.verifies_candidates
            else "none"
        )
        self.fingerprint = self._backbone.identity | {
            "codebook": self._codebook.digest,
            "keypoints": keypoints,
        }
        self.cell_shape = None
        if preset.verifies_candidates:
            self.cell_shape = (
                *self._backbone.grid,
                math.ceil(len(self._get_cell_projection()[1]) / 8),
            )
        self.runner = InferenceRunner(self._build_graph, settings.device, threads)

    def extract_features(
        self, frames: Sequence[Frame], views: Sequence[View], use_all_threads: bool
    ) -> list[ImageFeatures]:
        """Features of `frames` and their `views`. Only a sole caller sets `use_all_threads`.

        Each step processes all frames in turn, while its code is in the CPU cache.
        """
        stopwatch, trained = Stopwatch(), self._preset.is_trained
        grays = [normalize_exposure(inpaint_static_regions(view)) for view in views]
        corners = list(map(self._find_corners, views, grays))
        pixels = list(map(self._backbone.prepare_input, (frame.image for frame in frames), grays))
        inputs = list(map(self._prepare_inputs, pixels, corners))
        stopwatch.record_stage("keypoints")
        outputs = self.runner.run_frames(inputs, use_all_threads)
        stopwatch.record_stage("network")
        descriptors = list(map(self._pack_descriptors, outputs, grays, corners))
        landmarks = [
            extract_landmarks(frame, points if trained else None)
            for frame, (*_, points) in zip(frames, descriptors, strict=True)
        ]
        thumbnails = list(map(_encode_thumbnail, grays))
        rotations = list(map(self._list_rotations, views, pixels, corners))
        stopwatch.record_stage("keypoints")
        return [
            ImageFeatures(
                *descriptors[index],
                landmarks[index],
                thumbnails[index],
                rotations[index],
                stopwatch.get_seconds_per_frame(len(frames)),
            )
            for index in range(len(frames))
        ]

    def _list_rotations(
        self, view: View, pixels: np.ndarray, corners: np.ndarray
    ) -> list[Rotation]:
        rotations = list_rotations(view.aspect_ratio) if self._preset.is_trained else []
        return [
            Rotation(angle_deg, partial(self._extract_rotated, pixels, corners, matrix))
            for angle_deg, matrix in rotations
        ]

    def _extract_rotated(
        self, pixels: np.ndarray, corners: np.ndarray, rotation: np.ndarray
    ) -> RotatedView:
        pixels = rotate_image(pixels, rotation)
        indices, corners = rotate_keypoints(corners, rotation)
        (outputs,) = self.runner.run_frames([self._prepare_inputs(pixels, corners)], False)
        return RotatedView(rotation, *self._pack_descriptors(outputs, pixels, corners), indices)

    def _find_corners(self, view: View, gray: np.ndarray) -> np.ndarray:
        if not self._preset.verifies_candidates:
            return np.empty((0, 2), np.uint8)
        return find_keypoints(gray, view.scene_mask)

    def _prepare_inputs(self, pixels: np.ndarray, corners: np.ndarray) -> Arrays:
        if not self._preset.is_trained:
            return [pixels]
        points = np.zeros((MAX_KEYPOINT_COUNT, 2), np.float32)
        points[: len(corners)] = (corners + 0.5) / HALF_SIZE
        return [pixels, points]

    def _pack_descriptors(
        self, outputs: Arrays, gray: np.ndarray, corners: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None, Keypoints | None]:
        hash, *descriptors = (np.packbits(bits, axis=-1) for bits in outputs)
        if not self.cell_shape:
            return hash, None, None
        point_descriptors = (
            descriptors[1][: len(corners)]
            if self._preset.is_trained
            else compute_orb_descriptors(gray, corners)
        )
        return hash, descriptors[0].reshape(self.cell_shape), Keypoints(corners, point_descriptors)

    def _build_graph(self, batch: Dimension, on_cpu: bool) -> onnx.ModelProto:
        graph, codebook, backbone = OnnxGraphBuilder(), self._codebook, self._backbone
        blocks = backbone.build_blocks(graph, batch, on_cpu)
        cells = blocks[-1].flatten_cells(graph)
        weighted = wvlad.build_cell_weighting(graph, wvlad.max_pool_channels(graph, cells))
        vector = wvlad.build_vlad(graph, weighted, codebook.centers.astype(np.float32))
        # TensorRT finds a cached engine by names and shapes, so a name must identify the weights.
        tag = hashlib.sha256(repr((self.fingerprint, batch)).encode()).hexdigest()[:12]
        graph.add_output(
            f"hash_{tag}",
            BOOL,
            lsh.build_lsh(graph, vector, codebook.signs),
            [batch, lsh.HASH_BITS],
        )
        if self._preset.verifies_candidates:
            axes, thresholds = self._get_cell_projection()
            descriptors = build_cell_descriptors(graph, blocks[-1], cells, axes, thresholds)
            graph.add_output(
                "cells", BOOL, descriptors, [batch, math.prod(backbone.grid), len(thresholds)]
            )
        if self._preset.is_trained:
            points = graph.add_input("points", FLOAT, [batch, MAX_KEYPOINT_COUNT, 2])
            descriptors = build_point_descriptors(
                graph, backbone.heads, blocks, points, backbone.size
            )
            graph.add_output(
                "point_codes", BOOL, descriptors, [batch, MAX_KEYPOINT_COUNT, POINT_BITS]
            )
        return graph.model

    def _get_cell_projection(self) -> tuple[np.ndarray, np.ndarray]:
        """The projection axes of the cell descriptors, and their thresholds."""
        if heads := self._backbone.heads:
            return heads["head.weight"].T, -heads["head.bias"]
        axes = self._codebook.cell_axes.astype(np.float32)
        return axes, self._codebook.cell_mean @ axes


def _encode_thumbnail(view: np.ndarray) -> bytes:
    """A JPEG at the highest quality that fits in `MAX_THUMBNAIL_BYTES`."""
    small = cv2.resize(cv2.pyrDown(view), THUMBNAIL_SIZE)
    for quality in (40, 20, 10, 3):
        options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
        jpeg = cv2.imencode(".jpg", small, options)[1].tobytes()
        if len(jpeg) <= MAX_THUMBNAIL_BYTES:
            break
    return jpeg
