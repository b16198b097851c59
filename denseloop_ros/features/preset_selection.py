"""Chooses the preset and the codebook that made the map, or the preset of a codebook or model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from denseloop_ros.decision_model import FILE_SUFFIX, read_decision_model
from denseloop_ros.features.codebook import Codebook, decode_codebook, read_codebook
from denseloop_ros.presets import DEFAULT, IMAGENET, PRESETS, Preset
from denseloop_ros.settings import Settings
from denseloop_ros.store.reader import read_map
from denseloop_ros.store.reading import read_codebook_content, read_fingerprint


def choose_preset(settings: Settings) -> Preset:
    """A file from `denseloop fit` beside `settings.model` replaces the preset's decision model."""
    preset = _find_shipped_preset(settings)
    if settings.model and (path := get_decision_model_path(settings.model)).is_file():
        return replace(preset, tuning=replace(preset.tuning, model=read_decision_model(path)))
    return preset


def get_decision_model_path(model: Path) -> Path:
    return model.expanduser().parent / (model.stem + FILE_SUFFIX)


def _find_shipped_preset(settings: Settings) -> Preset:
    if settings.preset != DEFAULT.name:
        return PRESETS[settings.preset]
    map_path = _find_existing_map(settings)
    fingerprint = read_map(map_path, read_fingerprint) if map_path else {}
    if not fingerprint and settings.codebook:
        fingerprint = read_codebook(settings.codebook).backbone_identity
    for preset in PRESETS.values():
        if preset.stored_name == fingerprint.get("preset"):
            return preset
    untrained = settings.model and not _is_trained(settings.model)
    return IMAGENET if untrained else PRESETS[settings.preset]


def read_custom_codebook(settings: Settings) -> Codebook | None:
    """The file `settings.codebook`, or else the codebook that the map holds, if there is one."""
    if settings.codebook:
        return read_codebook(settings.codebook)
    map_path = _find_existing_map(settings)
    content = read_map(map_path, read_codebook_content) if map_path else None
    return decode_codebook(content, f"the codebook in {map_path}") if content else None


def _find_existing_map(settings: Settings) -> Path | None:
    path = settings.map or settings.save_map
    path = path and path.expanduser()
    return path if path and path.is_file() and path.stat().st_size else None


def _is_trained(model: Path) -> bool:
    with suppress(SafetensorError, OSError), safe_open(model.expanduser(), "numpy") as file:
        return "centres" in file.keys()  # noqa: SIM118
    return model.suffix.lower() != ".onnx"  # An invalid file is then reported without a download.
