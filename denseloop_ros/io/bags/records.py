"""What the readers of all storage formats return and raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Record(NamedTuple):
    """One serialized message."""

    topic: str
    type: str
    log_time_ns: int  # When the recorder received it.
    data: bytes
    is_ros1: bool = False


class TopicCount(NamedTuple):
    topic: str
    type: str
    message_count: int


class DamagedBagError(Exception):
    """The bytes of a bag are truncated or corrupt."""


@contextmanager
def translate_parser_errors() -> Iterator[None]:
    """Raise `DamagedBagError` if a library fails on a bag's bytes. Enclose library calls only.

    The libraries do not validate their input, so corrupt bytes raise many exception types. Those
    that indicate a wrong call pass unchanged.
    """
    try:
        yield
    except (TypeError, AttributeError, NameError, ImportError):
        raise
    except Exception as error:
        raise DamagedBagError(str(error)) from error
