"""Builds the launch descriptions. It runs in the system's Python, with only ROS's packages."""

import difflib
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml
from ament_index_python import get_package_share_directory
from launch.actions import DeclareLaunchArgument, GroupAction, LogInfo, OpaqueFunction
from launch.launch_context import LaunchContext
from launch.launch_description import LaunchDescription
from launch.substitutions import TextSubstitution
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from denseloop_ros.nodes.launch_arguments import find_bringup_names, find_passed_names

SHUTDOWN_TIMEOUT_S = 60  # After Ctrl-C, for a node to process its queue.
_CLOCK_ARGUMENT = {"use_sim_time": ["false", "Follow /clock, as when a bag plays."]}


def make_node_description(executable: str, name: str) -> LaunchDescription:
    """Describe one node. Each of its parameters is an argument, which overrides `params_file`."""
    return make_launch_description({executable: name}, {})


def make_launch_description(
    node_names: dict[str, str], defaults: dict[str, str]
) -> LaunchDescription:
    """Describe a node for each executable in `node_names`, which maps it to its default name.

    An argument goes to every node that has such a parameter. `defaults` replace the nodes' own.
    """
    path = Path(get_package_share_directory("denseloop_ros"), "launch", "arguments.yaml")
    table = yaml.safe_load(path.read_text("utf-8"))  # By executable and name: default, description.
    first_name, *other_names = node_names.values()
    parameters = {key: row for each in reversed(node_names) for key, row in table[each].items()}
    parameters |= _CLOCK_ARGUMENT
    parameters |= {key: [value, parameters[key][1]] for key, value in defaults.items()}
    arguments = {
        "params_file": ["", "A ROS parameter file."],
        "namespace": ["", "The node's namespace."],
        **({} if other_names else {"name": [first_name, "The node's name."]}),
        "log_level": ["info", "debug, info, warn, error or fatal."],
        **parameters,
    }

    def make_node(executable: str, given: dict[str, str]) -> Node:
        values = {key: given[key] for key in given if key in table[executable] | _CLOCK_ARGUMENT}
        overrides = _make_parameters(given.get("params_file"), values)
        return Node(
            package="denseloop_ros",
            executable=executable,
            namespace=given.get("namespace"),
            name=None if other_names else given.get("name"),
            ros_arguments=["--log-level", given["log_level"]] if "log_level" in given else None,
            parameters=[*filter(None, [defaults]), *overrides],
            output="screen",
            sigterm_timeout=str(SHUTDOWN_TIMEOUT_S),
        )

    def start_nodes(context: LaunchContext) -> list[Any]:
        given, notices = _read_arguments(context, description, arguments)
        _drop_foreign_parameters(context, parameters)
        logs = [LogInfo(msg=f"{first_name} {notice}") for notice in notices]
        return [*logs, *(make_node(executable, given) for executable in node_names)]

    declarations = [
        DeclareLaunchArgument(key, default_value=default, description=text)
        for key, (default, text) in arguments.items()
    ]
    # The group keeps these defaults from replacing those of later includes.
    group = GroupAction([OpaqueFunction(function=start_nodes), *declarations])
    description = LaunchDescription([group])
    return description


def _read_arguments(
    context: LaunchContext, description: LaunchDescription, own_names: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the non-empty arguments that apply to `description`, and notices for the log."""
    values = {key: value for key, value in context.launch_configurations.items() if value}
    available_names = (values.keys() & own_names) - _CLOCK_ARGUMENT.keys()
    notices = []
    if (names := find_passed_names(context, description)) is None:
        names = available_names - find_bringup_names(context)
        if names:
            notices.append(
                "cannot tell passed arguments from inherited ones here, and takes "
                f"{', '.join(sorted(names))}. Pass an empty value for any that is the parent's."
            )
    for name in sorted(names.difference(own_names)):
        for nearest in difflib.get_close_matches(name, own_names, n=1, cutoff=0.8):
            notices.append(f"ignores the argument {name!r}: did you mean {nearest!r}?")
    if ignored := ", ".join(sorted(available_names - names)):
        notices.append(f"takes only what its include passes, not the parent's {ignored}.")
    return {key: values[key] for key in values.keys() & {*names, *_CLOCK_ARGUMENT}}, notices


def _drop_foreign_parameters(context: LaunchContext, own_names: Collection[str]) -> None:
    """Drop a parent's `SetParameter` for any other name, because a node exits on an unknown one."""
    context.launch_configurations["global_params"] = [
        each
        for each in context.launch_configurations.get("global_params", [])
        if not isinstance(each, tuple) or each[0] in own_names
    ]


def _make_parameters(params_file: str | None, values: dict[str, str]) -> Iterator[Any]:
    if params_file:
        yield _write_overridden_copy(params_file, values)
    # Values stay strings: the node parses each as the type it needs, and reports an invalid one.
    for name, value in values.items():
        value_type = bool if name == "use_sim_time" else str
        yield {name: ParameterValue(TextSubstitution(text=value), value_type=value_type)}


def _write_overridden_copy(params_file: str, values: dict[str, str]) -> str:
    """Copy `params_file` with its entries replaced by `values`, and return the copy's path.

    A later override is not enough: of two values with different types, ROS keeps the number.
    """

    def replace_values(mapping: yaml.MappingNode) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        for key, value in mapping.value:
            if isinstance(value, yaml.MappingNode):
                yield key, yaml.MappingNode(value.tag, list(replace_values(value)))
            elif key.value in values and key.value != "use_sim_time":
                yield key, yaml.ScalarNode("tag:yaml.org,2002:str", values[key.value], style='"')
            else:
                yield key, value

    tree = yaml.compose(Path(params_file).expanduser().read_bytes())
    if not isinstance(tree, yaml.MappingNode):
        raise ValueError(f"params_file {params_file} holds no parameters")
    with tempfile.NamedTemporaryFile("w", prefix="launch_params_", delete=False) as copy:
        yaml.serialize(yaml.MappingNode(tree.tag, list(replace_values(tree))), copy)
    return copy.name
