"""Declares ROS parameters from a settings model."""

import logging
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import BaseModel
from rcl_interfaces.msg import (
    FloatingPointRange,
    IntegerRange,
    ParameterDescriptor,
    SetParametersResult,
)
from rclpy.parameter import Parameter

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.nodes.base import BaseNode
from denseloop_ros.nodes.executables import SETTINGS
from denseloop_ros.settings_parser import validate_settings

logger = logging.getLogger(__name__)

_RCLPY_PARAMETERS = ("use_sim_time", "start_type_description_service")

Model = TypeVar("Model", bound=BaseModel)


def declare_parameters(
    node: BaseNode,
    model: type[Model],
    runtime_names: Collection[str] = (),
    on_change: Callable[[str, Any], None] = lambda name, value: None,
) -> Model:
    """Declare a parameter for each field of `model`, and return the validated settings.

    The parameters in `runtime_names` may be set while the node runs, which calls `on_change` with
    the name and the new value. The others are read-only.
    """
    overrides = _take_overrides(node)
    # One parameter file may configure all the nodes of this package.
    all_names = {name for each in SETTINGS.values() for name in each.model_fields}
    if foreign_names := sorted(overrides.keys() & (all_names - model.model_fields.keys())):
        logger.info("Ignoring the parameters of our other nodes: %s.", ", ".join(foreign_names))
    overrides = {name: value for name, value in overrides.items() if name not in foreign_names}
    settings = validate_settings(model, overrides)
    schemas = model.model_json_schema()["properties"]
    for name, value in settings.model_dump(mode="json").items():
        descriptor = _make_descriptor(schemas[name], read_only=name not in runtime_names)
        node.declare_parameter(name, _convert_to_ros_value(value), descriptor, ignore_override=True)

    def apply_changes(parameters: list[Parameter]) -> SetParametersResult:
        changes = {each.name: each.value for each in parameters if each.name in runtime_names}
        try:
            changed = validate_settings(model, overrides | changes)
        except DenseLoopError as error:
            return SetParametersResult(successful=False, reason=str(error))
        for name in changes:
            on_change(name, getattr(changed, name))
        return SetParametersResult(successful=True)

    node.add_on_set_parameters_callback(apply_changes)
    return settings


def _take_overrides(node: BaseNode) -> dict[str, Any]:
    """Return the values that the user gave, and undeclare them so that they can get descriptors."""
    overrides = {
        name: node.get_parameter(name).value
        for name in node.get_parameters_by_prefix("")
        if name not in _RCLPY_PARAMETERS and not name.startswith("qos_overrides.")
    }
    for name in overrides:
        node.undeclare_parameter(name)
    return overrides


def _convert_to_ros_value(value: Any) -> Any:
    """Replace None and [] by "", because ROS parameters have neither."""
    return "" if value is None or value == [] else value


def _make_descriptor(schema: dict[str, Any], read_only: bool) -> ParameterDescriptor:
    # Dynamic typing lets `1` stand for `1.0`; the model checks the type.
    descriptor = ParameterDescriptor(
        description=schema.get("description", ""), read_only=read_only, dynamic_typing=True
    )
    minimum, maximum = schema.get("minimum", schema.get("exclusiveMinimum")), schema.get("maximum")
    if "enum" in schema:
        descriptor.additional_constraints = "One of: " + ", ".join(schema["enum"])
    elif minimum is not None and maximum is not None and schema["type"] == "integer":
        descriptor.integer_range = [IntegerRange(from_value=minimum, to_value=maximum)]
    elif minimum is not None and maximum is not None:
        bounds = FloatingPointRange(from_value=float(minimum), to_value=float(maximum))
        descriptor.floating_point_range = [bounds]
    return descriptor
