"""The main process's side of the workers: starting them, dividing batches among them, and reporting their failures."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxltl.errors import UsageError, WorkerError
from jaxltl.interop.from_pettingzoo.protocol import Channel, EnvSpec, Kind, Operation

_WORKER_VARIABLE = "JAXLTL_PETTINGZOO_WORKER"
_START_SECONDS, _EXIT_SECONDS = 120.0, 2.0
_DEFAULT_VARIABLES = {
    "PYTHONHASHSEED": "0",  # The iteration order of a set must be the same in every worker.
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class _Worker:
    """One process. It has its own session, so a terminal's Ctrl-C reaches only the main process."""

    def __init__(self, index: int, search_path: Sequence[str]) -> None:
        connection, child_connection = socket.socketpair()
        variables = {"PYTHONPATH": os.pathsep.join(search_path), "JAX_PLATFORMS": "cpu", _WORKER_VARIABLE: "1"}
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(descriptor), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                env={**_DEFAULT_VARIABLES, **os.environ, **variables},
                pass_fds=[descriptor],
                start_new_session=True,
            )
        self.channel, self._name = Channel(connection), f"PettingZoo worker {index} (pid {self._process.pid})"

    def send(self, kind: Kind, payload: bytes) -> None:
        """Send a request."""
        try:
            self.channel.send(kind, payload)
        except OSError as error:
            raise self._make_error(error) from None

    def receive_result(self) -> bytes:
        """Wait for the result of the last request."""
        try:
            kind, payload = self.channel.receive()
            while kind == Kind.HEARTBEAT:
                kind, payload = self.channel.receive()
        except (EOFError, OSError) as error:
            raise self._make_error(error) from None
        if kind == Kind.ERROR:
            raise WorkerError(f"{self._name} {payload.decode()}")
        return payload

    def _make_error(self, error: Exception) -> WorkerError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if isinstance(error, TimeoutError) else _EXIT_SECONDS)
        if (status := self._process.returncode) is None:
            self._kill_process_group()
            seconds = self.channel.connection.gettimeout()
            return WorkerError(
                f"{self._name} did not respond for {seconds:g} s and was killed; if the environment is only slow, "
                "increase the timeout of PettingZooEnv"
            )
        cause = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        return WorkerError(f"{self._name} {cause}" + (f" ({signal.strsignal(-status)})" if status < 0 else ""))

    def _kill_process_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def wait_for_exit(self) -> None:
        """Let the worker close its environments, after `channel` is closed, and then kill whatever remains."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._kill_process_group()
        self._process.wait()


def _stop_workers(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.channel.close()
    while workers:
        workers.pop().wait_for_exit()


class WorkerPool:
    """Workers that start on demand. After a failure or `close`, the next request starts new ones.

    Args:
        pickled_functions: The environment's factory and the labelling function.
        search_path: The workers' `sys.path`.
        horizon: The maximum episode length.
        reuse_envs: Whether an environment may play several episodes.
        max_workers: The maximum number of processes.
        timeout: The seconds that one call to an environment may take.

    Attributes:
        spec: The result of the probe.
    """

    def __init__(
        self,
        pickled_functions: bytes,
        search_path: Sequence[str],
        horizon: int,
        reuse_envs: bool,
        max_workers: int,
        timeout: float,
    ) -> None:
        if os.name != "posix":
            raise UsageError("PettingZooEnv requires Linux or macOS; on Windows, use WSL")
        if _WORKER_VARIABLE in os.environ:
            raise UsageError(
                "a module that the worker imports uses a PettingZooEnv on import, which would start workers without "
                'end; move that code under `if __name__ == "__main__":`, or into another module'
            )
        self._pickled_functions, self._search_path = pickled_functions, search_path
        self._max_workers, self._timeout = max_workers, timeout
        self._workers: list[_Worker] = []
        self._configured_count, self._lock = 0, threading.Lock()
        weakref.finalize(self, _stop_workers, self._workers)
        with self._lock_workers():
            self._start_workers(1)
            self.spec: EnvSpec = self._call_workers(self._workers, Kind.PROBE, horizon, reuse_envs)[0]

    @contextlib.contextmanager
    def _lock_workers(self) -> Iterator[None]:
        """Serialize the requests of several devices. An exception leaves replies unread, so it stops the workers."""
        with self._lock:
            try:
                yield
            except BaseException:
                self._configured_count = 0
                _stop_workers(self._workers)
                raise

    def _call_workers(self, workers: Sequence[_Worker], kind: Kind, *arguments: Any) -> list[Any]:
        for worker in workers:
            worker.send(kind, pickle.dumps(arguments))
        return [pickle.loads(worker.receive_result()) for worker in workers]

    def _start_workers(self, count: int) -> None:
        first_index = len(self._workers)
        self._workers.extend(_Worker(index, self._search_path) for index in range(first_index, count))
        workers = self._workers[first_index:]
        for worker in workers:
            worker.channel.connection.settimeout(max(self._timeout, _START_SECONDS))
        self._call_workers(workers, Kind.START, self._pickled_functions, self._timeout / 20)
        for worker in workers:
            worker.channel.connection.settimeout(self._timeout)

    def _get_workers(self, count: int, batch_count: int) -> list[_Worker]:
        if self._configured_count < count:
            self._start_workers(count)
            self._call_workers(self._workers[self._configured_count :], Kind.SPEC, self.spec, batch_count)
            self._configured_count = count
        return self._workers[:count]

    def process_batch(self, rows: np.ndarray, batch_count: int) -> np.ndarray:
        """Return a record for each of `rows`, shape [batch, bytes]. A row's index selects its worker.

        Args:
            rows: The requests.
            batch_count: The number of batches whose episodes may be running at once.
        """
        (row_count, row_bytes), data = rows.shape, rows.tobytes()
        count, skip = min(self._max_workers, row_count), int(Operation.SKIP).to_bytes(4)
        blocks = [
            data[i * row_count // count * row_bytes : (i + 1) * row_count // count * row_bytes] for i in range(count)
        ]
        is_needed = [any(block[i : i + 4] != skip for i in range(0, len(block), row_bytes)) for block in blocks]
        with self._lock_workers():
            requests = list(zip(self._get_workers(count, batch_count), blocks, is_needed, strict=True))
            for worker, block, is_sent in requests:
                if is_sent:
                    worker.send(Kind.BATCH, block)
            replies = [
                worker.receive_result() if is_sent else bytes(len(block) // row_bytes * self.spec.record_dtype.itemsize)
                for worker, block, is_sent in requests
            ]
        return np.frombuffer(b"".join(replies), self.spec.record_dtype)

    def render_state(self, seed: int, actions: bytes, batch_count: int) -> np.ndarray:
        """Return the image of the state after `reset(seed)` and the joint actions in `actions`."""
        with self._lock_workers():
            return self._call_workers(self._get_workers(1, batch_count), Kind.RENDER, seed, actions)[0]

    def close(self) -> None:
        """Stop the workers."""
        with self._lock:
            self._configured_count = 0
            _stop_workers(self._workers)
