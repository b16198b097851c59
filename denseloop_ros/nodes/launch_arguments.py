"""Separates the arguments that a launch file's include passes from those it only inherits.

`launch` keeps the arguments of all files in one table, in which Nav2's `map` looks like this
package's. Only the include action records which names it passed. The command line is an include
too.
"""

from collections.abc import Iterator
from typing import Any

from launch.actions import IncludeLaunchDescription
from launch.launch_context import LaunchContext
from launch.launch_description import LaunchDescription
from launch.utilities import normalize_to_list_of_substitutions, perform_substitutions


def find_passed_names(context: LaunchContext, description: LaunchDescription) -> set[str] | None:
    """Return the argument names of the include that loaded `description`.

    Returns None if that include is not part of the description being launched, because a function
    or an event handler created it.
    """
    event = context.get_locals_as_dict().get("event")
    root = getattr(event, "launch_description", None) or getattr(event, "timer_action", None)
    includes = list(_find_includes(root, description)) if root else []
    if not includes:
        return None
    return {
        perform_substitutions(context, normalize_to_list_of_substitutions(name))
        for include in includes
        for name, _ in include.launch_arguments
    }


def find_bringup_names(context: LaunchContext) -> set[str]:
    """Return the names whose values show that they are a parent's, for an unknown include.

    These are an occupancy grid's YAML file as `map`, and a `namespace` that is already pushed.
    """
    values = context.launch_configurations
    namespace = "/" + values.get("namespace", "").strip("/")
    is_parents = {
        "map": values.get("map", "").endswith(".yaml"),
        "namespace": values.get("ros_namespace", "").endswith(namespace),
    }
    return {name for name in is_parents if is_parents[name]}


def _find_includes(entity: Any, description: LaunchDescription) -> Iterator[Any]:
    children = list(entity.describe_sub_entities())
    for _, conditional_children in entity.describe_conditional_sub_entities():
        children += conditional_children
    for child in children:
        if child is description and isinstance(entity, IncludeLaunchDescription):
            yield entity
        else:
            yield from _find_includes(child, description)
