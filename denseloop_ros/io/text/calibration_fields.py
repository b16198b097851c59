"""Typed access to the keys of a calibration file in YAML, JSON or OpenCV's XML."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from denseloop_ros.errors import DenseLoopError
from denseloop_ros.io.text.numbers import parse_float
from denseloop_ros.settings_parser import normalize_key, parse_yaml


class CalibrationFields:
    """A mapping from the file at `path`, whose keys are matched in any letter case."""

    def __init__(self, path: Path, values: dict) -> None:
        self.path = path
        self._values = {normalize_key(key): value for key, value in values.items()}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def find_keys(self, pattern: str) -> list[str]:
        return [key for key in self._values if re.fullmatch(pattern, key)]

    def get_section(self, *names: str) -> "CalibrationFields":
        """Merge what is nested under `names`, or has them as a prefix, as in `Camera.fx`."""
        values: dict[str, Any] = {}
        for name in names:
            if isinstance(nested := self._values.get(name), dict):
                values |= nested
            values |= {
                key[len(name) + 1 :]: self._values[key] for key in self.find_keys(rf"{name}\..+")
            }
        return CalibrationFields(self.path, values)

    def get_text(self, key: str) -> str:
        value = self._values.get(key)
        return str(value).strip() if isinstance(value, str | bool) else ""

    def get_scalars(self, keys: str, default: float | None = None) -> list[float]:
        """Return the number under each of the space-separated `keys`."""
        return [
            float(self.get_numbers(key, 1)[0]) if default is None or key in self else default
            for key in keys.split()
        ]

    def get_numbers(self, key: str, count: int | None = None) -> np.ndarray:
        """Read a number, a list, a list of rows, or a matrix with `rows`, `cols` and `data`."""
        if key not in self:
            raise self.make_error(f"it has no {key}")
        value = self._values[key]
        if isinstance(value, dict):
            matrix = self.get_section(key)
            value = matrix._values.get("data")
            if count is None and "rows" in matrix and "cols" in matrix:
                count = int(np.prod(np.clip(matrix.get_scalars("rows cols"), 0, 1e6)))
        rows = value if isinstance(value, list) else [value]
        rows = rows[:100]  # A YAML alias can repeat a long row many times.
        items = [item for row in rows for item in (row[:100] if isinstance(row, list) else [row])]
        numbers = [parse_float(item) if isinstance(item, str) else None for item in items]
        if None in numbers or count not in (None, len(numbers)):
            expected = "a number" if count == 1 else f"a list of {count or 'some'} numbers"
            raise self.make_error(f"{key} must be {expected}")
        return np.array(numbers, float)

    def make_error(self, cause: str) -> DenseLoopError:
        return DenseLoopError(f"{self.path}: {cause}")


def parse_calibration_fields(text: str, path: Path) -> CalibrationFields:
    if text.lstrip().startswith("<"):
        try:
            values = _convert_xml(ElementTree.fromstring(text.lstrip()))
        except (ElementTree.ParseError, ValueError, RecursionError) as error:
            raise DenseLoopError(f"{path} is not valid XML: {error}") from None
        return CalibrationFields(path, values if isinstance(values, dict) else {})
    if re.search(r"(?m)^%YAML", text):
        # OpenCV's dialect has its own directive, and needs no space after a colon.
        text = re.sub(r"(?m)^%YAML.*", "", text)
        text = re.sub(r"(?m)^([ \t]*[\w.]+:)(?=\S)", r"\1 ", text)
    text = re.sub(r"!!opencv-[\w-]+", "", text)
    # `ros2 topic echo` ends each message with a document marker. The first message is used.
    if first_message := re.match(r"(?s)\s*header:.*?\n---", text):
        text = first_message[0].removesuffix("---")
    return CalibrationFields(path, parse_yaml(text, path))


def _convert_xml(element: ElementTree.Element) -> Any:
    if len(element):
        return {child.tag: _convert_xml(child) for child in element}
    words = (element.text or "").split()
    return words[0].strip('"') if len(words) == 1 else words
