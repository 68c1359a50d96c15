"""A worker process, run as `python -m` with the descriptor of its socket and the id of its parent."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback

from jaxltl.errors import UsageError
from jaxltl.interop.from_pettingzoo.episode_cache import EpisodeCache
from jaxltl.interop.from_pettingzoo.instance import InstanceFactory
from jaxltl.interop.from_pettingzoo.probe import probe_env
from jaxltl.interop.from_pettingzoo.protocol import Channel, Kind

_PARENT_POLL_SECONDS = 0.5


class _Server:
    """Answers each request with one `RESULT`, or with an `ERROR` after which the process exits."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._heartbeat_time, self._heartbeat_seconds = channel, 0.0, 1.0
        self._seed: int | None = None
        self._step = 0
        self._factory = InstanceFactory(b"", self._report_progress)

    def serve_requests(self) -> None:
        """Return when the main process has closed the channel, or a request has failed."""
        while True:
            kind, payload = self._channel.receive()
            self._heartbeat_time = time.monotonic()
            try:
                result = self._process_request(kind, payload)
            except Exception as error:
                self._channel.send(Kind.ERROR, self._describe_error(error).encode(errors="backslashreplace"))
                return
            self._channel.send(Kind.RESULT, result)

    def close_envs(self) -> None:
        """Close every environment."""
        for instance in self._factory.instances:
            with contextlib.suppress(Exception):
                instance.env.close()

    def _process_request(self, kind: int, payload: bytes) -> bytes:
        if kind == Kind.BATCH:
            return self._cache.process_batch(payload)
        arguments = pickle.loads(payload)
        if kind == Kind.START:
            pickled_functions, self._heartbeat_seconds = arguments
            pickle.loads(pickled_functions)  # Its imports count towards the longer timeout of the start.
            self._factory = InstanceFactory(pickled_functions, self._report_progress)
        elif kind == Kind.SPEC:
            self._cache: EpisodeCache = EpisodeCache(self._factory, *arguments)
        elif kind == Kind.PROBE:
            return pickle.dumps(probe_env(self._factory, *arguments))
        else:
            return pickle.dumps(self._cache.render_state(*arguments))
        return pickle.dumps(None)

    def _report_progress(self, seed: int | None, step: int) -> None:
        """Send heartbeats, so that the timeout applies to one call to an environment and not to a whole batch."""
        self._seed, self._step = seed, step
        if (now := time.monotonic()) - self._heartbeat_time > self._heartbeat_seconds:
            self._heartbeat_time = now
            self._channel.send(Kind.HEARTBEAT)

    def _describe_error(self, error: Exception) -> str:
        call = f"on step {self._step} after" if self._step else "in"
        location = "" if self._seed is None else f" {call} reset(seed={self._seed})"
        if isinstance(error, UsageError):
            return f"failed{location}: {error}"
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if os.path.dirname(frame.filename) != os.path.dirname(__file__)]
        stack = "".join(traceback.format_list(user_frames or frames[-1:])).rstrip()
        return f"failed{location}: {type(error).__name__}: {error}\n{stack}"


def _exit_with_parent(parent_id: int) -> None:
    """Kill this process group once the parent has died, even if an environment never returns."""
    while os.getppid() == parent_id:
        time.sleep(_PARENT_POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    """Serve the main process until it closes the channel or dies."""
    descriptor, parent_id = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(descriptor, False)
    # A scheduler signals every process of a job, and the main process needs its workers to reach a checkpoint.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, args=(parent_id,), daemon=True).start()
    server = _Server(Channel(socket.socket(fileno=descriptor)))
    with contextlib.suppress(EOFError, ConnectionError):
        server.serve_requests()
    server.close_envs()
    sys.stdout.flush()
    os.killpg(os.getpid(), signal.SIGKILL)  # This also ends the threads and the subprocesses of the environments.


if __name__ == "__main__":
    main()
