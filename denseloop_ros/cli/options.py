"""Options that commands share: the source, `--config`, and one for each setting."""

import functools
import inspect
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from denseloop_ros import settings_parser
from denseloop_ros.settings import Settings

if TYPE_CHECKING:
    from denseloop_ros.io.recording import Recording

logger = logging.getLogger(__name__)

_ROS_KEY_PREFIXES = ("use_sim_time", "qos_overrides", "start_type_description_service")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_CONFIG_OPTION = typer.Option(
    metavar="FILE", help="Settings as YAML, plain or a ROS parameter file. Options win."
)


def _make_topic_option(contents: str) -> typer.models.OptionInfo:
    return typer.Option(
        metavar="TOPIC",
        help=f"A bag's {contents}, or `none` to use none. By default it is looked for.",
    )


_ODOMETRY_OPTION = typer.Option(
    "--odometry",
    metavar="TOPIC|FILE",
    help="A bag's topic of poses, a link such as /tf:odom.base_link, a TUM or KITTI trajectory "
    "file, or `none`. By default it is looked for.",
)


@dataclass(frozen=True)
class SourceOptions:
    """The options that select the input of a command."""

    paths: Annotated[
        list[Path],
        typer.Argument(metavar="SOURCE", help="A directory of images, a video, or a ROS bag."),
    ]
    topic: Annotated[
        list[str] | None,
        typer.Option(metavar="TOPIC", help="A bag's or data set's camera. Repeat it for several."),
    ] = None
    rig: Annotated[
        bool, typer.Option("--rig", help="Each source is one camera of the same robot.")
    ] = False
    odometry: Annotated[str | None, _ODOMETRY_OPTION] = None
    calibration: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A ROS camera YAML. Repeat it for several cameras."),
    ] = None
    depth_topic: Annotated[str | None, _make_topic_option("aligned depth")] = None
    right_topic: Annotated[str | None, _make_topic_option("right image of a rectified pair")] = None
    info_topic: Annotated[str | None, _make_topic_option("CameraInfo")] = None

    @property
    def title(self) -> str:
        return ", ".join(map(str, self.paths))

    def open_recording(self, threads: int = 1) -> "Recording":
        from denseloop_ros.io.source import open_source

        auxiliary_topics = dict(
            depth=self.depth_topic, right=self.right_topic, info=self.info_topic
        )
        return open_source(
            self.paths,
            self.topic or (),
            threads,
            rig=self.rig,
            auxiliary_topics={
                kind: name for kind, name in auxiliary_topics.items() if name is not None
            },
            odometry=self.odometry,
            calibrations=self.calibration or (),
        )


def add_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the fields of `SourceOptions` as options. `command` receives them as `source`."""
    options = inspect.signature(SourceOptions).parameters

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        source = SourceOptions(**{name: arguments.pop(name) for name in options})
        command(source=source, **arguments)

    command_parameters = [
        parameter
        for name, parameter in inspect.signature(command).parameters.items()
        if name != "source"
    ]
    return _set_signature(run_command, [*command_parameters, *options.values()])


def add_settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--config` and an option for each setting. `command` gets `settings` and `config`."""

    @functools.wraps(command)
    def run_command(config: Path | None, **arguments: Any) -> None:
        option_values = {name: arguments.pop(name) for name in Settings.model_fields}
        values = _read_config_file(config) if config else {}
        values |= {name: value for name, value in option_values.items() if value is not None}
        settings = settings_parser.validate_settings(Settings, values)
        if settings.threads:  # These libraries start their threads as they are imported.
            os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(settings.threads)))
        command(settings=settings, config=config, **arguments)

    command_parameters = inspect.signature(command).parameters
    options = {"config": Annotated[Path | None, _CONFIG_OPTION]}
    # Options are strings, so that one validator reports errors in options, YAML and parameters.
    options |= {
        name: Annotated[str | None, _make_setting_option(name, field)]
        for name, field in Settings.model_fields.items()
    }
    parameters = [
        parameter
        for name, parameter in command_parameters.items()
        if name not in ("settings", "config")
    ] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in options.items()
    ]
    return _set_signature(run_command, parameters)


def _set_signature(
    wrapper: Callable[..., None], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    """Give `wrapper` the signature `parameters`, from which Typer derives its options."""
    keyword_parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters
    ]
    wrapper.__signature__ = inspect.Signature(keyword_parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _read_config_file(path: Path) -> dict[str, Any]:
    """Return the detector's settings in `path`. The node's are validated too, to catch typos."""
    from denseloop_ros.runtime.settings import NodeSettings

    values = settings_parser.read_settings_file(path.expanduser())
    project_values = {
        key: value for key, value in values.items() if not key.startswith(_ROS_KEY_PREFIXES)
    }
    node_values = {
        key: value for key, value in project_values.items() if key not in Settings.model_fields
    }
    node_settings, default_settings = (
        settings_parser.validate_settings(NodeSettings, overrides)
        for overrides in (node_values, {})
    )
    if unused_keys := [
        key for key in node_values if getattr(node_settings, key) != getattr(default_settings, key)
    ]:
        logger.info("Only the node uses these settings of %s: %s.", path, ", ".join(unused_keys))
    return {key: value for key, value in project_values.items() if key not in node_values}


def _make_setting_option(name: str, field: FieldInfo) -> Any:
    annotation = field.annotation
    if get_origin(annotation) is Literal:
        metavar = "|".join(get_args(annotation))
    else:
        metavar = (
            "FILE"
            if Path in get_args(annotation)
            else "TEXT"
            if annotation is str or get_origin(annotation) is list
            else "N"
        )
    default = "" if field.default in (None, "", []) else f"  [default: {field.default}]"
    flag = f"--{name.replace('_', '-')}"
    return typer.Option(flag, metavar=metavar, help=f"{field.description}{default}")
