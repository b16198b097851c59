"""`denseloop fit`: fit the constants of the loop decision to streams with ground truth."""

from pathlib import Path
from typing import Annotated

import typer

from denseloop_ros import settings_parser
from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.outputs.files import check_outputs, write_file_atomically
from denseloop_ros.settings import Settings

_STREAMS_HELP = (
    "Directories with frames/, truth.csv and stream.json. "
    "The name up to its first underscore identifies the site."
)
_AMBIGUOUS_HELP = "A stream in which some false loops are unavoidable, as on identical floors."
_OUTPUT_HELP = "The new file. By default it is beside --model, where the detector looks for it."
_RECORD_HELP = "Record the pairs again, following the sequences that the current constants choose."


def _make_setting_option(name: str) -> typer.models.OptionInfo:
    return typer.Option(help=Settings.model_fields[name].description)


def fit_decision_model(
    streams: Annotated[list[Path], typer.Argument(help=_STREAMS_HELP)],
    ambiguous: Annotated[list[Path] | None, typer.Option(help=_AMBIGUOUS_HELP)] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    cache: Annotated[Path, typer.Option(help="The directory for keyframes and pairs.")] = Path(
        "out/recall"
    ),
    record_again: Annotated[bool, typer.Option("--record-again", help=_RECORD_HELP)] = False,
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="The optimizer's steps.")] = 130,
    preset: Annotated[str, _make_setting_option("preset")] = "default",
    model: Annotated[Path | None, _make_setting_option("model")] = None,
    codebook: Annotated[Path | None, _make_setting_option("codebook")] = None,
    device: Annotated[str, _make_setting_option("device")] = "auto",
    threads: Annotated[int, _make_setting_option("threads")] = 0,
) -> None:
    """Fit the loop decision to a network, with each site left out to choose the margin."""
    from denseloop_ros.features.preset_selection import choose_preset, get_decision_model_path
    from denseloop_ros.training.decision.pairs import load_runs
    from denseloop_ros.training.decision.streams import KeyframeCache, Stream
    from denseloop_ros.training.decision.validation import fit_model, format_result

    values = dict(preset=preset, model=model, codebook=codebook, device=device, threads=threads)
    settings = settings_parser.validate_settings(Settings, values)
    chosen_preset = choose_preset(settings)
    if not chosen_preset.verifies_candidates:
        raise DenseLoopError(f"preset is {chosen_preset.name}, which has no constants to fit")
    if not (output := output or (model and get_decision_model_path(model))):
        raise DenseLoopError("--output is missing, expected it or --model")
    output = output.expanduser()
    opened = [*map(Stream, streams), *(Stream(path, is_ambiguous=True) for path in ambiguous or ())]
    names = [stream.name for stream in opened]
    if len(set(names)) < len(names):
        raise DenseLoopError(f"the streams are named {names}, expected different names")
    if len(sites := {stream.site for stream in opened if not stream.is_ambiguous}) < 2:
        raise DenseLoopError(f"the streams are from the site {sites.pop()!r}, expected two or more")
    check_outputs(
        {"--output": output}, [model, codebook, *(s.directory / "truth.csv" for s in opened)]
    )

    keyframe_cache, runs = KeyframeCache(cache.expanduser(), chosen_preset, settings), []
    for stream in opened:
        typer.echo(f"Collecting the pairs of {stream.name}.", err=True)
        runs += load_runs(stream, keyframe_cache, record_again)
    pair_count = sum(len(run.pairs.labels) for run in runs)
    typer.echo(f"Fitting to {pair_count} pairs from {len(runs)} runs.", err=True)
    result = fit_model(runs, steps)
    write_file_atomically(output, [result.model.encode_file()])
    typer.echo(format_result(result))
    typer.echo(f"Written to {output}.")
