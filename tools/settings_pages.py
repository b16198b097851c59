"""Rewrites config/denseloop.yaml, the launch arguments and the manual's tables from the models."""

import json
import re
import textwrap
from pathlib import Path

from denseloop_ros.nodes.executables import SETTINGS
from denseloop_ros.runtime.settings import RUNTIME_PARAMETERS, NodeSettings
from denseloop_ros.settings import Settings

ROOT = Path(__file__).resolve().parents[1]


def list_parameters(model=NodeSettings):
    """Yield the name, default, range and description of each field of `model`."""
    defaults = model().model_dump(mode="json")
    for name, schema in model.model_json_schema()["properties"].items():
        default = defaults[name]
        default = ", ".join(default) if isinstance(default, list) else default
        if "enum" in schema:
            limits = ", ".join(schema["enum"])
        elif "maximum" in schema:
            minimum = schema.get("minimum", f"over {schema.get('exclusiveMinimum')}")
            limits = f"{minimum} to {schema['maximum']:,}"
        else:
            limits = ""
        is_changeable = name in RUNTIME_PARAMETERS and model is not Settings
        runtime_note = " May be set while the node runs." if is_changeable else ""
        default = json.dumps("" if default is None else default)
        yield name, default, limits, schema["description"] + runtime_note


def format_plain_description(description, limits):
    return description.replace("`", "") + (f" ({limits})" if limits else "")


def render_launch_arguments():
    lines = ["# The default and the description of each argument. From tools/settings_pages.py."]
    for executable, model in SETTINGS.items():
        lines.append(f"{executable}:")
        for name, default, limits, description in list_parameters(model):
            row = [default.strip('"'), format_plain_description(description, limits)]
            lines.append(f"  {name}: {json.dumps(row)}")
    return "\n".join(lines) + "\n"


def render_config():
    lines = [
        "# Every parameter of the detector node, at its default. Copy it, keep what you change,",
        "# and pass it as params_file:= to the launch file, or as --config to `denseloop detect`.",
        "# For several cameras, a topic becomes a list: image: [/front/image_raw, /rear/image_raw]",
        "/**:",
        "  ros__parameters:",
    ]
    for name, default, limits, description in list_parameters():
        text = format_plain_description(description, limits)
        lines += textwrap.wrap(text, 100, initial_indent="    # ", subsequent_indent="    # ")
        lines += [f"    {name}: {default}", ""]
    return "\n".join(lines)


def replace_table(page, parameters):
    """Return the text of `page`, with `parameters` as the rows of its table of parameters."""
    rows = "".join(
        f"| `{name}` | `{default}`{f' ({limits})' if limits else ''} | {description} |\n"
        for name, default, limits, description in parameters
    )
    table = "| Parameter | Default (range) | Meaning |\n|---|---|---|\n" + rows
    return re.sub(r"(?m)^\| Parameter \|.*\n(\|.*\n)*", lambda _: table, page.read_text())


def render_pages():
    """Return the expected text of each generated file, by path."""
    python_page, node_page = ROOT / "docs" / "python.md", ROOT / "docs" / "node.md"
    node_only = [row for row in list_parameters() if row[0] not in Settings.model_fields]
    return {
        ROOT / "config" / "denseloop.yaml": render_config(),
        ROOT / "launch" / "arguments.yaml": render_launch_arguments(),
        python_page: replace_table(python_page, list_parameters(Settings)),
        node_page: replace_table(node_page, node_only),
    }


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text)
