"""Errors whose message is one line for the user, naming the cause."""


class DenseLoopError(Exception):
    """A problem that the user can fix. Commands and nodes print it without a traceback."""


class BadFrame(DenseLoopError):
    """One frame cannot be used. The run continues without it."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause  # A short key, under which rejected frames are counted.


class InferenceError(DenseLoopError):
    """The network failed on a frame. The detector is unchanged, and can take the next one."""
