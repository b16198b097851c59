"""`denseloop map`: inspect and export map files."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from denseloop_ros.mapping.options import MappingOptions

app = typer.Typer(help="Inspect and export map files.", no_args_is_help=True)


@app.command("info")
def print_map_info(
    file: Annotated[Path, typer.Argument(help="A map from --save-map.")],
    check: Annotated[
        bool,
        typer.Option("--check", help="Verify all keyframes and references, not only a sample."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Say what a map holds. The file is only read, and may be in use."""
    from denseloop_ros.presets import PRESETS
    from denseloop_ros.store.reading import format_missing_wal_message
    from denseloop_ros.store.summary import summarize_map

    summary = summarize_map(file.expanduser(), check)
    if summary.lacks_its_log:
        typer.echo(f"warning: {format_missing_wal_message(file)}", err=True)
    # The fingerprint holds a preset's stored name, which differs from its `--preset` name.
    stored_name = summary.fingerprint.get("preset")
    preset_names = {preset.stored_name: preset.name for preset in PRESETS.values()}
    preset_name = preset_names.get(stored_name or "", stored_name)
    if as_json:
        typer.echo(json.dumps({**asdict(summary), "preset": preset_name}, indent=2))
        return

    typer.echo(f"{file}: denseloop map, format {summary.format}, {summary.bytes / 1e6:.1f} MB")
    typer.echo(f"keyframes: {summary.keyframes} ({summary.checked} verified)")
    typer.echo("made with:")
    for name, value in summary.fingerprint.items():
        typer.echo(f"  {name}: {preset_name if name == 'preset' else value}")
    typer.echo(f"sessions: {len(summary.sessions)}")
    for session in summary.sessions:
        typer.echo(
            f"  session {session.session}, started {session.started or 'at an unknown time'}"
        )
        for track in session.tracks:
            names = {"robot": track.robot, "camera": track.camera}
            track_label = "".join(f", {kind} {name!r}" for kind, name in names.items() if name)
            frames = f"frames {track.first_id} to {track.last_id}"
            poses = f"{track.placed} with a pose in the map"
            unjoined = f", {track.apart} not yet joined to it" if track.apart else ""
            typer.echo(
                f"    {track.keyframes} keyframes of {frames}{track_label}; {poses}{unjoined}"
            )
        if not session.tracks:
            typer.echo("    nothing new")


_DEFAULT_OUTPUT = Path("keyframes.tum")
_OUTPUT = typer.Option(
    "--output",
    "-o",
    metavar="FILE",
    help="The TUM file, with the top view beside it as a .png. "
    f"With no other output, it is {_DEFAULT_OUTPUT}.",
)
_GRID = typer.Option(
    metavar="FILE.yaml", help="An occupancy grid for Nav2, with its image beside it as a .pgm."
)
_CLOUD = typer.Option(metavar="FILE.ply", help="A point cloud.")
_RESOLUTION = typer.Option(
    metavar="METERS", help="The side of a grid cell, and of a cloud's voxel."
)
_MIN_HEIGHT = typer.Option(metavar="METERS", help="The grid ignores what is nearer to the floor.")
_MAX_HEIGHT = typer.Option(
    metavar="METERS", help="The grid ignores what is higher above the floor."
)
_MAX_RANGE = typer.Option(
    metavar="METERS", help="Use depth up to this distance. By default it depends on the sensor."
)


@app.command("export")
def export_map(
    file: Annotated[Path, typer.Argument(help="A map from `correct --save-map`, or the node.")],
    output: Annotated[Path | None, _OUTPUT] = None,
    grid: Annotated[Path | None, _GRID] = None,
    cloud: Annotated[Path | None, _CLOUD] = None,
    session: Annotated[int | None, typer.Option(metavar="N", help="Only this session.")] = None,
    resolution: Annotated[float, _RESOLUTION] = MappingOptions.resolution_m,
    min_height: Annotated[float, _MIN_HEIGHT] = MappingOptions.min_height_m,
    max_height: Annotated[float, _MAX_HEIGHT] = MappingOptions.max_height_m,
    max_range: Annotated[float | None, _MAX_RANGE] = None,
) -> None:
    """Write the keyframes' poses and a top view, an occupancy grid, or a point cloud."""
    from denseloop_ros.cli.map_export import export_map_files

    options = MappingOptions(resolution, min_height, max_height, max_range, session)
    if not (output or grid or cloud):
        output = _DEFAULT_OUTPUT
    paths = (path and path.expanduser() for path in (output, grid, cloud))
    typer.echo("\n".join(export_map_files(file.expanduser(), options, *paths)))
