"""A component's health, with the fields of `diagnostic_msgs/DiagnosticStatus`."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple


class Level(IntEnum):
    OK = 0
    WARN = 1
    ERROR = 2


class Status(NamedTuple):
    level: Level
    message: str
    values: Mapping[str, object]
    hardware_id: str = ""
