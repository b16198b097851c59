"""`denseloop fit`, and the agreement of its batch scoring with the live matcher."""

import json
import shutil

import cv2
import numpy as np
import pytest

from denseloop_ros import DenseLoopError, Settings
from denseloop_ros.decision_model import SequenceConstants, read_decision_model
from denseloop_ros.features.preset_selection import choose_preset
from denseloop_ros.features.weights import TRAINED_WEIGHTS_PATH
from denseloop_ros.place_recognition.recognizer import PlaceRecognizer
from denseloop_ros.place_recognition.sequence import MAX_DELAY_KEYFRAMES
from denseloop_ros.place_recognition.verification import convert_logit_to_evidence
from denseloop_ros.presets import DEFAULT
from denseloop_ros.sim import Drive
from denseloop_ros.training.decision import pairs, runs
from denseloop_ros.training.decision.dataset import PairDataset
from denseloop_ros.training.decision.margin import choose_margin
from denseloop_ros.training.decision.objective import Objective
from denseloop_ros.training.decision.streams import KeyframeCache, Stream

MODEL = DEFAULT.tuning.model


@pytest.fixture(scope="module")
def corridor_recording(dataset_directory, tmp_path_factory):
    """The recorded pairs of a stream with twin wings, and each live `Recognition`."""
    stream, recognitions = Stream(dataset_directory / "corridor"), []
    cache = KeyframeCache(tmp_path_factory.mktemp("cache"), DEFAULT, Settings(threads=1))
    images = (each for each in stream.read_images() if each[0] < 170 and each[0] % 30 < 25)
    run = runs.Run(runs.WHOLE_RUN, cache.load_keyframes("part", images), ids_show_drops=True)
    recognize = PlaceRecognizer.recognize_keyframe

    def record_recognition(*arguments):
        recognitions.append(recognize(*arguments))
        return recognitions[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("denseloop_ros.place_recognition.sequence._MIN_REVISED_EVIDENCE", 0)
        patch.setattr(PlaceRecognizer, "recognize_keyframe", record_recognition)
        recorded = pairs.record_pairs(run, stream.truth, DEFAULT)
    recorded_run = pairs.RecordedRun(stream.name, stream.site, run.name, 50, False, recorded)
    return PairDataset([recorded_run] * 2), recognitions


def test_batch_scores_equal_the_live_matcher(corridor_recording):
    dataset, recognitions = corridor_recording
    batch = np.vectorize(convert_logit_to_evidence)(dataset.compute_logits(MODEL).values)
    live = [each for step in recognitions for each in step.candidates if each.pair.is_linkable]
    np.testing.assert_allclose(batch[0], [each.evidence for each in live] * 2, rtol=1e-3)

    final = dict(zip(map(tuple, dataset.frame_ids.tolist()), batch[1], strict=True))
    last = {each.query.origin.id: each for step in recognitions for each in step.revised}
    first_open_id = recognitions[-MAX_DELAY_KEYFRAMES].candidates[0].query.origin.id
    assert sum(query_id >= first_open_id for query_id in last) >= 5
    for query_id, candidate in last.items():
        ratio = candidate.evidence / final[query_id, candidate.pair.match.origin.id]
        assert (0.999 if query_id >= first_open_id else 0) < ratio < 1.001


def test_gradient_predicts_the_change_in_loss(corridor_recording):
    objective, rng = Objective(corridor_recording[0]), np.random.default_rng(0)
    loss, gradient = objective.compute_loss(MODEL)
    constant_count = len(MODEL.sequence)
    changes = [(0, 0.002 * row * MODEL.sequence) for row in np.eye(constant_count)]
    changes += [(6e-5 * rng.normal(size=MODEL.coefficients.shape), np.zeros(constant_count))]
    for coefficient_change, constant_change in changes:
        higher, lower = (
            objective.compute_loss(
                MODEL._replace(
                    coefficients=MODEL.coefficients + sign * coefficient_change,
                    sequence=SequenceConstants(*(MODEL.sequence + sign * constant_change).tolist()),
                )
            )[0]
            for sign in (1, -1)
        )
        predicted = (gradient.coefficients * coefficient_change).sum()
        predicted += constant_change.dot(gradient.sequence)
        # The loss has kinks where the best sequence changes, and one may lie on either side.
        assert pytest.approx(predicted, rel=0.1, abs=2e-6) in (higher - loss, loss - lower)


def test_margin_rejects_every_single_pair_and_the_sequences_of_most_sites():
    pair_logits, sequence_logits = np.array([3, -4, -10]), np.array([0, 10, 100])
    margin = choose_margin(
        lambda each: list(pair_logits + each.sequence_weight * sequence_logits - each.logits)
    )
    assert margin == pytest.approx((3.05, 0.7))


def write_stream(directory, seed):
    """Write 22 frames of a generated drive, then the first six again from its second lap."""
    drive = Drive(seed=seed, width=160)
    (directory / "frames").mkdir(parents=True)
    for frame_id, index in enumerate([*range(22), *range(drive.lap_start(1), len(drive))[:6]]):
        cv2.imwrite(str(directory / "frames" / f"{frame_id:02}.png"), drive[index].image)
    rows = "".join(f"{22 + match_id},{match_id}\n" for match_id in range(6))
    (directory / "truth.csv").write_text(f"query_id,match_id\n{rows}")
    (directory / "stream.json").write_text(json.dumps({"tolerance": 3, "min_gap": 8}))
    return directory


def test_fit_writes_constants_that_the_detector_finds_beside_the_model(
    run_cli, tmp_path, monkeypatch
):
    model = shutil.copy(TRAINED_WEIGHTS_PATH, tmp_path / "own.safetensors")
    streams = [
        write_stream(tmp_path / name, seed) for seed, name in enumerate(["north", "south"], 1)
    ]
    monkeypatch.setattr(runs, "_SHORT_SEGMENT_FRAMES", (5,))
    status, output = run_cli("fit", *streams, "--model", model, "--steps", 30, "--threads", 1)
    assert status == 0, output
    rows = [line.split() for line in output.splitlines() if line.startswith(("north", "south"))]
    assert len(rows) == 2 and all(float(row[1]) >= 50 and row[4] == "0" for row in rows)
    fitted = choose_preset(Settings(model=model)).tuning.model
    assert fitted.encode_file() == (tmp_path / "own.decision.json").read_bytes()
    assert fitted.sequence != MODEL.sequence

    monkeypatch.delattr(pairs, "record_pairs")  # The second fit must use the cached pairs.
    status, _ = run_cli("fit", *streams, "--model", model, "--steps", 30, "-o", "again.json")
    assert status == 0 and (tmp_path / "again.json").read_bytes() == fitted.encode_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["campus_day", "corridor"], "--output is missing"),
        (["campus_day", "campus_night", "-o", "out.json"], "from the site 'campus'"),
        (["corridor", "corridor", "-o", "out.json"], "expected different names"),
        (["corridor", "kitchen", "-o", "out.json"], "has no frames/"),
        (["campus_day", "corridor", "--preset", "paper"], "no constants to fit"),
    ],
)
def test_fit_rejects_invalid_arguments(run_cli, dataset_directory, arguments, message):
    streams = [dataset_directory / name for name in arguments[:2]]
    status, output = run_cli("fit", *streams, *arguments[2:])
    assert status == 1 and message in output


@pytest.mark.parametrize(
    "change", [{"bias": [0]}, {"bias": [0, 0, float("nan")]}, {"drift_cost": -1}, {"zoom": None}]
)
def test_damaged_constants_are_rejected(tmp_path, change):
    path = tmp_path / "own.decision.json"
    path.write_text(json.dumps(json.loads(MODEL.encode_file()) | change))
    with pytest.raises(DenseLoopError, match="is not a file from `denseloop fit`"):
        read_decision_model(path)
