"""The import guard of the commands that need the `torch` extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from denseloop_ros.errors import DenseLoopError


@contextmanager
def require_torch_extra() -> Iterator[None]:
    """Report a failed import of an optional dependency with the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DenseLoopError(
            f"this command requires {error.name}: pip install torch torchvision timm"
        ) from None
