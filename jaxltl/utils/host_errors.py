"""Passing an exception from a Python callback through a compiled program, which keeps only its text."""

import collections
import contextlib
import uuid
from collections.abc import Iterator

_recent_errors: collections.deque[tuple[str, BaseException]] = collections.deque(maxlen=64)


def wrap_host_error(error: BaseException) -> RuntimeError:
    """Keep `error`, and return an exception whose text has its message and an id for `unwrap_host_errors`."""
    error_id = uuid.uuid4().hex
    # The frames of the traceback refer to buffers that the program frees.
    _recent_errors.append((error_id, error.with_traceback(None)))
    return RuntimeError(f"{error} (host error {error_id})")


@contextlib.contextmanager
def unwrap_host_errors() -> Iterator[None]:
    """Raise the original exception in place of one that quotes `wrap_host_error`. It is also a decorator."""
    try:
        yield
    except Exception as report:
        for error_id, error in tuple(_recent_errors):
            if error_id in str(report):
                raise error from None
        raise
