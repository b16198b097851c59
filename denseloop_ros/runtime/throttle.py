"""Limits log messages to one per cause and period, for faults that repeat with every frame."""

import time

PERIOD_S = 30.0


class LogThrottle:
    def __init__(self) -> None:
        self._next_log_at: dict[str, float] = {}

    def should_log(self, cause: str) -> bool:
        now = time.monotonic()
        if now < self._next_log_at.get(cause, 0.0):
            return False
        self._next_log_at[cause] = now + PERIOD_S
        return True
