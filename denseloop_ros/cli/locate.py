"""`denseloop locate`: where in a map each image was taken."""

import logging
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from denseloop_ros.cli.options import add_settings_options
from denseloop_ros.cli.progress import show_progress
from denseloop_ros.errors import BadFrame, DenseLoopError
from denseloop_ros.io.outputs.output_set import OutputSet
from denseloop_ros.settings import Settings

if TYPE_CHECKING:
    from denseloop_ros.detector import LoopDetector
    from denseloop_ros.frame import Calibration
    from denseloop_ros.result import Location

logger = logging.getLogger(__name__)

COLUMNS = (
    *("image", "score", "match_session", "match_id", "x", "y", "z", "qx", "qy", "qz", "qw"),
    *("covariance", "match_robot", "match_camera", "reason"),
)
_IMAGES = typer.Argument(metavar="IMAGE...", help="Image files, or directories of them.")
_OUTPUT = typer.Option("--output", "-o", metavar="FILE", help="Where the poses go.")
_CALIBRATION = typer.Option(metavar="FILE", help="A ROS camera YAML. By default, the map's.")


@add_settings_options
def locate_images(
    settings: Settings,
    config: Path | None,
    images: Annotated[list[str], _IMAGES],
    output: Annotated[Path, _OUTPUT] = Path("poses.csv"),
    calibration: Annotated[Path | None, _CALIBRATION] = None,
) -> None:
    """Say where in a saved map each image was taken. Give the map with --map."""
    from denseloop_ros.detector import LoopDetector
    from denseloop_ros.io.messages.camera_info import parse_camera_info
    from denseloop_ros.io.text.calibration import read_camera_info

    if not settings.map:
        raise DenseLoopError("locate needs a map: give it with --map")
    names, output = (
        [name for argument in images for name in _expand_image_argument(argument)],
        output.expanduser(),
    )
    calibration = calibration and calibration.expanduser()
    outputs = OutputSet({"--output": output}, [config, calibration, *map(Path, names)], settings)
    camera = parse_camera_info(read_camera_info(calibration)) if calibration else None

    counts: Counter[str] = Counter()
    reasons: list[str] = []
    with outputs:
        with LoopDetector(settings) as detector, show_progress(len(names)) as update_progress:
            writer = outputs.open_csv(output, COLUMNS)
            for completed_count, name in enumerate(names, 1):
                location = _locate_image(detector, name, camera, counts)
                writer.write_row([name, *_format_location_columns(location)])
                if location and location.reason:
                    reasons.append(location.reason)
                update_progress(completed_count, f"{counts['recognized']} recognised")
        if detector.store.error or counts["rejected"] == len(names):
            raise DenseLoopError(detector.store.error or "none of the images could be used")
        outputs.commit()
    typer.echo(
        f"{counts['recognized']} of {len(names)} images recognised, {counts['with_pose']} with a "
        f"pose. Written to {output}."
    )
    if counts["resized"]:
        logger.warning(
            "%d images differ in size from the map's, whose calibration is assumed for them. If "
            "they come from another camera, give its calibration with --calibration.",
            counts["resized"],
        )
    _report_missing_poses(reasons)


def _report_missing_poses(reasons: list[str]) -> None:
    """Warn once for each cause. What follows a colon in a reason is one image's measurement."""
    for _, group in groupby(sorted(reasons), key=lambda reason: reason.partition(":")[0]):
        alike = list(group)
        logger.warning("%d recognised images have no pose: %s.", len(alike), alike[len(alike) // 2])


def _expand_image_argument(argument: str) -> list[str]:
    """Return `argument`, or the images in it if it is a directory, spelled as it was given."""
    from denseloop_ros.io.datasets.file_names import IMAGE_SUFFIXES, list_files, sort_naturally

    if not (directory := Path(argument).expanduser()).is_dir():
        return [argument]
    if not (files := sort_naturally(list_files(directory, IMAGE_SUFFIXES))):
        raise DenseLoopError(f"{argument} holds no images")
    return [str(Path(argument, file.name)) for file in files]


def _locate_image(
    detector: "LoopDetector", name: str, camera: "Calibration | None", counts: Counter[str]
) -> "Location | None":
    from denseloop_ros.frame import Frame
    from denseloop_ros.io.images.files import read_image_file

    try:
        image = read_image_file(Path(name).expanduser())
        location = detector.locate(Frame(image, calibration=camera))
    except BadFrame as error:
        logger.warning("skipped %s: %s", name, error)
        counts["rejected"] += 1
        return None
    map_widths = {each.width for each in detector.store.calibrations.values()}
    counts["resized"] += bool(camera is None and map_widths and image.shape[1] not in map_widths)
    counts["recognized"] += location is not None
    counts["with_pose"] += location is not None and location.pose is not None
    return location


def _format_location_columns(location: "Location | None") -> list[object]:
    """Return the columns after `image`, which are empty if `location` is None."""
    from denseloop_ros.io.outputs.loops_csv import escape_formula, format_pose_columns

    if location is None:
        return [""] * (len(COLUMNS) - 1)
    track, pose = location.match.track, format_pose_columns(location.pose, location.covariance)
    names = escape_formula(track.robot), escape_formula(track.camera)
    return [
        f"{location.score:.6f}",
        track.session,
        location.match.id,
        *pose,
        *names,
        location.reason,
    ]
