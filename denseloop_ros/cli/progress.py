"""The progress bar of a long run, and the signal handling that lets it stop with its results."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REDRAW_INTERVAL_S = 0.1


@contextmanager
def show_progress(total_count: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function of the completed count and a description. It draws only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda completed_count, description: None
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    console = Console(stderr=True)
    with progress.Progress(
        *columns, "{task.description}", console=console, auto_refresh=False, transient=True
    ) as bar:
        task, last_redraw_s = bar.add_task("", total=total_count or None), 0.0

        def update_progress(completed_count: int, description: str) -> None:
            nonlocal last_redraw_s
            if time.monotonic() - last_redraw_s > _REDRAW_INTERVAL_S:
                last_redraw_s = time.monotonic()
                bar.update(task, completed=completed_count, description=description, refresh=True)

        yield update_progress


@contextmanager
def capture_stop_signals() -> Iterator[list[int]]:
    """Yield a list that receives the first SIGINT or SIGTERM. The next one is handled normally."""
    received_signals: list[int] = []

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, _frame: object) -> None:
        received_signals.append(number)
        restore_handlers()

    previous_handlers = {
        number: signal.signal(number, record_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received_signals
    finally:
        restore_handlers()
