"""Parses and validates settings. Each error is one line that names the setting."""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from denseloop_ros.common.text_files import read_text_file
from denseloop_ros.errors import DenseLoopError

Model = TypeVar("Model", bound=BaseModel)

MAX_FILE_BYTES = 1_000_000
_ROS_SECTION = "ros__parameters"


def validate_settings(model_class: type[Model], values: Mapping[str, Any]) -> Model:
    """Build `model_class` from `values`, ignoring case and hyphens in keys and choices."""
    fields = model_class.model_fields
    normalized: dict[str, Any] = {}
    for key, value in values.items():
        name = normalize_key(key)
        if name not in fields:
            raise DenseLoopError(f"unknown setting {key!r}: {_suggest_setting(name, list(fields))}")
        normalized[name] = _normalize_value(name, value, fields[name].annotation)
    try:
        return model_class(**normalized)
    except ValidationError as error:
        raise DenseLoopError(format_validation_error(error)) from None


def normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


def read_settings_file(path: Path) -> dict[str, Any]:
    """Return the settings in a plain YAML file or a ROS parameter file."""
    return _extract_parameters(parse_yaml(read_text_file(path, MAX_FILE_BYTES), path), path)


def parse_yaml(text: str, path: Path) -> dict:
    """Parse `text` as a mapping, leaving numbers as strings. `path` is for error messages."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
            seen: set[str] = set()  # PyYAML silently keeps the last of duplicate keys.
            for key, _ in node.value:
                if (name := normalize_key(key.value)) in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{name} is set twice", key.start_mark)
                seen.add(name)
            return super().construct_mapping(node, deep)

    # Leave numbers as strings: YAML 1.1 reads 010 as 8 and 1:30 as 90.
    for tag in ("int", "float", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: node.value)

    # YAML accepts only plain spaces, but pasted or typed text has no-break spaces and tabs.
    text = text.replace("\xa0", " ")
    if "\n " not in text:  # A tab's width is ambiguous if spaces also indent.
        text = re.sub(r"(?m)^\t+", lambda indent: indent[0].expandtabs(), text)
    try:
        document = yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise DenseLoopError(f"{path}, line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise DenseLoopError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise DenseLoopError(
            f"{path} must hold lines of 'key: value', with a space after the colon"
        )
    return document


def _extract_parameters(document: dict, path: Path) -> dict[str, Any]:
    sections = dict(_find_ros_sections(document, "", path))
    if not sections:
        return {normalize_key(key): value for key, value in document.items()}
    if len(sections) > 1:  # One parameter file for all of a robot's nodes.
        matching_nodes = [node for node in sections if node.endswith(("/denseloop", "*"))]
        if not matching_nodes:
            raise DenseLoopError(f"{path} sets {', '.join(sections)}, and none is named denseloop")
        sections = {
            node: sections[node] for node in sorted(matching_nodes, key=lambda n: n[-1] != "*")
        }
    return {normalize_key(key): value for part in sections.values() for key, value in part.items()}


def _find_ros_sections(tree: dict, node: str, path: Path) -> Iterator[tuple[str, dict]]:
    nested = {key: value for key, value in tree.items() if isinstance(value, dict)}
    if nested and (misplaced_keys := tree.keys() - nested.keys()):
        key = min(map(str, misplaced_keys))
        raise DenseLoopError(f"{path}: {key!r} is outside {_ROS_SECTION}; check its indentation")
    if node.count("/") > 8:  # A YAML alias can make the tree cyclic.
        raise DenseLoopError(f"{path} is nested too deeply")
    if not nested and _ROS_SECTION in tree:
        if len(tree) > 1:
            raise DenseLoopError(f"{path}: the settings must be indented under {_ROS_SECTION}")
        yield node, {}
    elif node and not nested:
        raise DenseLoopError(f"{path}: {node[1:]!r} needs a {_ROS_SECTION} section (two '_')")
    for key, value in nested.items():
        if key == _ROS_SECTION:
            yield node, value
        else:
            yield from _find_ros_sections(value, f"{node}/{str(key).strip('/')}", path)


def _normalize_value(name: str, value: Any, annotation: Any) -> Any:
    if isinstance(value, bool) and annotation in (int, float):
        raise DenseLoopError(f"setting {name!r} should be a number, not {value}")
    if annotation is int and isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)  # As in 1e5.
    if annotation is str and (value is None or type(value) is int):
        return "" if value is None else str(value)
    if Path in (annotation, *get_args(annotation)) and isinstance(value, str | Path):
        return Path(value).expanduser() if str(value).strip() else None
    if get_origin(annotation) is Literal and isinstance(value, str):
        return normalize_key(value) if normalize_key(value) in get_args(annotation) else value
    return value


def _suggest_setting(name: str, names: list[str]) -> str:
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else f"the settings are {', '.join(names)}"


def format_validation_error(error: ValidationError) -> str:
    return "; ".join(map(_describe_error, error.errors()))


def _describe_error(error: Any) -> str:
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not error["loc"]:
        return message
    value = error["input"]
    value_text = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:60]
    return f"setting {error['loc'][0]!r} {message[0].lower()}{message[1:]} (it is {value_text})"
