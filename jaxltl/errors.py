"""Exception types, and name matching for error messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class UsageError(ValueError):
    """Invalid input that the caller can correct. The command line prints only the message and exits with status 2."""


class UnsupportedAlgorithmError(UsageError):
    """An algorithm does not support a game. A suite skips that combination."""


class WorkerError(UsageError):
    """A worker process of a `PettingZooEnv` raised an exception, crashed or timed out. The message names it."""


class TableOverflowError(UsageError):
    """A tabular learner found more entries in training than its table holds."""


class TrainingInterruptedError(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved. `signal` is the signal number."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


@contextlib.contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Start the message of a `UsageError` with `subject`, such as the key or the file at fault."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from error.__cause__


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the closest of `valid_names`, or all of them if none is close."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    close_matches = difflib.get_close_matches(name.lower(), names_by_lowercase, n=1)
    if close_matches:
        return f"did you mean {names_by_lowercase[close_matches[0]]!r}?"
    return f"choose from {', '.join(names_by_lowercase.values())}"


def match_name(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """Return the entry of `valid_names` that equals `name` ignoring case, or raise `UsageError` naming the `kind`."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if name.lower() not in names_by_lowercase:
        raise UsageError(f"unknown {kind} {name!r}; {format_suggestion(name, names_by_lowercase.values())}")
    return names_by_lowercase[name.lower()]
