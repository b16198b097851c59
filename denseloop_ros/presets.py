"""Presets for features and decision: the trained network, the ImageNet one, or the paper's."""

from dataclasses import dataclass
from pathlib import Path

from denseloop_ros.decision_model import FILE_SUFFIX, read_decision_model
from denseloop_ros.tuning import Tuning

DATA_DIRECTORY = Path(__file__).parent / "data"


@dataclass(frozen=True)
class Preset:
    name: str
    stored_name: str  # Its name in maps and codebooks, which never changes.
    tuning: Tuning
    input_size: tuple[int, int] = (192, 144)  # Width and height of the network's input.
    block_count: int = 3
    center_count: int = 32
    # The network gives cell and keypoint descriptors. Otherwise PCA and ORB do.
    is_trained: bool = False
    # Otherwise grayscale with normalized exposure, for invariance to lighting.
    uses_color: bool = False
    int8: bool = True  # Whether inference on a CPU is quantized.
    verifies_candidates: bool = True  # Otherwise the Hamming distance alone decides.


_PLACES_MODEL = read_decision_model(DATA_DIRECTORY / f"places{FILE_SUFFIX}")
_IMAGENET_MODEL = read_decision_model(DATA_DIRECTORY / f"imagenet{FILE_SUFFIX}")

DEFAULT = Preset("default", "places", Tuning(_PLACES_MODEL), is_trained=True)
# Its travel comes from `KeyframeSelector`, as in its saved maps. At night, ORB matches no keypoint.
IMAGENET = Preset(
    "imagenet", "default", Tuning(_IMAGENET_MODEL, exclusion_steps=12, min_overlap_matches=0)
)
PAPER = Preset(
    "paper",
    "paper",
    Tuning(_IMAGENET_MODEL, exclusion_steps=17, min_cooldown_keyframes=10),  # It ignores the model.
    (224, 224),
    4,
    512,
    uses_color=True,
    int8=False,
    verifies_candidates=False,
)
PRESETS = {preset.name: preset for preset in (DEFAULT, IMAGENET, PAPER)}
