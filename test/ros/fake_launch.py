"""A stand-in for `ros2 launch`, for environments without `launch` and `launch_ros`.

It implements only the classes that this package's launch files and their tests use, and starts the
nodes as real processes. Unlike the real command, it exits with status 1 if a node does.
"""

import argparse
import runpy
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import yaml
from ament_index_python import get_package_prefix, get_package_share_directory

MODULE_NAMES = (
    *("launch", "launch.actions", "launch.launch_context", "launch.launch_description"),
    *("launch.launch_description_sources", "launch.substitutions", "launch.utilities"),
    *("launch_ros", "launch_ros.actions", "launch_ros.parameter_descriptions"),
)


class LaunchContext:
    def __init__(self, root):
        self.launch_configurations = {}
        self.processes = []
        self._locals = {"event": SimpleNamespace(launch_description=root)}

    def get_locals_as_dict(self):
        return self._locals


@dataclass
class TextSubstitution:
    text: str


@dataclass
class LaunchConfiguration:
    name: str


@dataclass
class ParameterValue:
    value: TextSubstitution
    value_type: type


def normalize_to_list_of_substitutions(value):
    return value if isinstance(value, list) else [value]


def perform_substitutions(context, value):
    return "".join(
        context.launch_configurations[part.name]
        if isinstance(part, LaunchConfiguration)
        else getattr(part, "text", part)
        for part in normalize_to_list_of_substitutions(value)
    )


class Entity:
    children = ()

    def describe_sub_entities(self):
        return list(self.children)

    def describe_conditional_sub_entities(self):
        return []

    def execute_in(self, context):
        for child in self.children:
            child.execute_in(context)


class LaunchDescription(Entity):
    def __init__(self, entities):
        self.children = entities


def AnyLaunchDescriptionSource(path):
    return runpy.run_path(str(path))["generate_launch_description"]()


class IncludeLaunchDescription(Entity):
    def __init__(self, source, *, launch_arguments=()):
        self.children, self.launch_arguments = [source], tuple(launch_arguments)

    def execute_in(self, context):
        for name, value in self.launch_arguments:
            context.launch_configurations[name] = perform_substitutions(context, value)
        super().execute_in(context)


class GroupAction(LaunchDescription):
    def execute_in(self, context):
        outer_configurations = dict(context.launch_configurations)
        super().execute_in(context)
        context.launch_configurations = outer_configurations


@dataclass
class OpaqueFunction(Entity):
    function: object

    def execute_in(self, context):
        LaunchDescription(self.function(context) or []).execute_in(context)


@dataclass
class DeclareLaunchArgument(Entity):
    name: str
    default_value: str
    description: str = ""

    def execute_in(self, context):
        context.launch_configurations.setdefault(self.name, self.default_value)


@dataclass
class LogInfo(Entity):
    msg: object

    def execute_in(self, context):
        print(perform_substitutions(context, self.msg), flush=True)


@dataclass
class PushRosNamespace(Entity):
    namespace: object

    def execute_in(self, context):
        namespace = resolve_namespace(context, perform_substitutions(context, self.namespace))
        context.launch_configurations["ros_namespace"] = namespace


@dataclass
class SetParameter(Entity):
    name: str
    value: object

    def execute_in(self, context):
        parameters = context.launch_configurations.setdefault("global_params", [])
        parameters.append((self.name, self.value))


@dataclass
class Node(Entity):
    package: str
    executable: str
    namespace: str | None
    name: str | None
    ros_arguments: list | None
    parameters: list
    output: str
    sigterm_timeout: str

    def execute_in(self, context):
        command = [Path(get_package_prefix(self.package), "lib", self.package, self.executable)]
        command += ["--ros-args", *(self.ros_arguments or [])]
        command += ["-r", f"__ns:={resolve_namespace(context, self.namespace or '')}"]
        command += ["-r", f"__node:={self.name}"] if self.name else []
        for name, value in context.launch_configurations.get("global_params", []):
            command += ["-p", f"{name}:={value}"]
        for entry in self.parameters:
            path = write_params_file(entry) if isinstance(entry, dict) else entry
            command += ["--params-file", path]
        context.processes.append(subprocess.Popen(command))


def resolve_namespace(context, namespace):
    return str(Path(context.launch_configurations.get("ros_namespace", "/"), namespace))


def write_params_file(parameters):
    def evaluate_value(value):
        if not isinstance(value, ParameterValue):
            return value
        return value.value.text if value.value_type is str else yaml.safe_load(value.value.text)

    values = {name: evaluate_value(value) for name, value in parameters.items()}
    with tempfile.NamedTemporaryFile("w", prefix="launch_params_", delete=False) as file:
        yaml.safe_dump({"/**": {"ros__parameters": values}}, file)
    return file.name


def print_arguments(entity):
    if isinstance(entity, DeclareLaunchArgument):
        print(f"{entity.name!r}: {entity.description} (default: {entity.default_value!r})")
    for child in entity.describe_sub_entities():
        print_arguments(child)


def run_description(description, arguments):
    root = LaunchDescription([IncludeLaunchDescription(description, launch_arguments=arguments)])
    context = LaunchContext(root)

    def forward_signal(signal_number, _):
        for process in context.processes:
            process.send_signal(signal_number)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, forward_signal)
    root.execute_in(context)
    exit_statuses = [process.wait() for process in context.processes]
    return int(any(exit_statuses))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--noninteractive", action="store_true")
    parser.add_argument("--show-args", action="store_true")
    parser.add_argument("words", nargs="+", help="PATH, or PACKAGE FILE, then NAME:=VALUE...")
    options = parser.parse_args()
    *package, path = (word for word in options.words if ":=" not in word)
    if package:
        path = Path(get_package_share_directory(*package), "launch", path)
    sys.modules.update(dict.fromkeys(MODULE_NAMES, sys.modules[__name__]))
    description = AnyLaunchDescriptionSource(path)
    if options.show_args:
        return print_arguments(description)
    arguments = [word.split(":=", 1) for word in options.words if ":=" in word]
    return run_description(description, arguments)


if __name__ == "__main__":
    sys.exit(main())
