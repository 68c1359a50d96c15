"""Progress as plain lines on stderr, for output that is redirected to a file or a pipe."""

import contextlib
import datetime
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from jaxltl.utils.progress import Progress

INTERVAL_SECONDS = 30.0

_UNITS = {"training": "updates", "verifying": "profiles"}
"""What a stage counts, by its verb. Other stages, such as `points`, are named after their unit."""


class _Report(NamedTuple):
    seconds: float
    completed: int
    total: int


class _Stage(NamedTuple):
    """A stage's first and latest reports, and `baseline`, the first that shows work, after which its rate is steady."""

    first: _Report
    baseline: _Report | None
    latest: _Report

    @property
    def is_finished(self) -> bool:
        return self.latest.completed >= self.latest.total


@contextlib.contextmanager
def print_progress_lines(print_finished: bool = True) -> Iterator[Progress]:
    """Yield a progress callback, and print a line for each unfinished stage every `INTERVAL_SECONDS`.

    Args:
        print_finished: Whether a line is also printed when a stage completes.
    """
    stages: dict[str, _Stage] = {}
    is_stopped = threading.Event()

    def update_stage(name: str, completed: int, total: int) -> None:
        report = _Report(time.monotonic(), completed, total)
        if (previous := stages.get(name)) is None:
            stages[name] = _Stage(report, None, report)
        else:
            # The first interval includes compilation and any restored updates, so it is not part of the rate.
            baseline = previous.baseline or (report if completed > previous.first.completed else None)
            stages[name] = _Stage(previous.first, baseline, report)
        if print_finished and stages[name].is_finished and not (previous and previous.is_finished):
            _print_stage(name, stages[name])

    def print_periodically() -> None:
        # A thread keeps the interval during a long compilation or check, which makes no report.
        while not is_stopped.wait(INTERVAL_SECONDS):
            for name, stage in stages.copy().items():
                if not stage.is_finished:
                    _print_stage(name, stage)

    thread = threading.Thread(target=print_periodically, daemon=True)
    thread.start()
    try:
        yield update_stage
    finally:
        is_stopped.set()
        thread.join()


def is_compiling(name: str, has_advanced: bool) -> bool:
    """Return whether the stage `name` is training that has reported no update since it started."""
    return _get_verb(name) == "training" and not has_advanced


def _get_verb(name: str) -> str:
    """Return the first word of a stage's name, after any prefix such as `slip=0.1: `."""
    return name.rpartition(": ")[2].partition(" ")[0]


def _print_stage(name: str, stage: _Stage) -> None:
    first, baseline, latest = stage
    now = time.monotonic()
    percentage = 100 * latest.completed // latest.total if latest.total else 100
    count = f"{latest.completed:,} of {latest.total:,} {_UNITS.get(_get_verb(name), '')}".rstrip()
    status = "compiling" if is_compiling(name, baseline is not None or stage.is_finished) else f"{percentage}%"
    line = f"{name}: {status} ({count}), {_format_duration(now - first.seconds)} elapsed"
    if baseline and baseline.completed < latest.completed < latest.total:
        seconds_per_item = (latest.seconds - baseline.seconds) / (latest.completed - baseline.completed)
        end_seconds = latest.seconds + seconds_per_item * (latest.total - latest.completed)
        if end_seconds > now:
            line += f", about {_format_duration(end_seconds - now)} left"
    with contextlib.suppress(OSError):  # A closed pipe or a full disk on stderr must not stop training.
        print(f"{line}\n", end="", file=sys.stderr, flush=True)


def _format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
