"""Times the stages of one frame."""

import time


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.perf_counter()

    def record_stage(self, stage: str) -> None:
        """Add the time since the previous call, or since construction, to `stage`."""
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - self._last
        self._last = now

    def get_seconds_per_frame(self, frame_count: int) -> dict[str, float]:
        return {stage: seconds / frame_count for stage, seconds in self.seconds.items()}
