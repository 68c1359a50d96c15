"""The messages between the main process and a worker.

A message is a header and a payload. A batch of requests is a sequence of rows of bytes. Each row has the fields of
`ROW_HEADER`, and then the episode's joint actions, zero-padded to the horizon. The reply has a record for each row.
"""

import contextlib
import dataclasses
import enum
import functools
import math
import socket
import struct
from typing import NamedTuple

import numpy as np

_MESSAGE_HEADER = struct.Struct("=BQ")
ROW_HEADER = struct.Struct("=4I")
"""An `Operation`, the episode's seed, its number of joint actions, and the seed of the episode that replaces it."""
NO_SEED = 2**31
"""Seeds are below this value, which marks a row that has no episode."""


class Kind(enum.IntEnum):
    """The kind of a message. The payloads of `START`, `PROBE`, `SPEC` and `RENDER`, and their results, are pickles."""

    START = enum.auto()
    PROBE = enum.auto()
    SPEC = enum.auto()
    BATCH = enum.auto()
    RENDER = enum.auto()
    RESULT = enum.auto()
    HEARTBEAT = enum.auto()
    ERROR = enum.auto()


class Operation(enum.IntEnum):
    """What a row requests. `STEP` applies the last of the row's joint actions, and `SKIP` gets a record of zeros.

    `STEP_WITHOUT_TRUNCATION` is a `STEP` that fails if it reaches a time limit below the horizon.
    """

    SKIP = 0
    RESET = 1
    STEP = 2
    STEP_WITHOUT_TRUNCATION = 3


class EpisodeSummary(NamedTuple):
    """An episode's seed, the bytes of its joint actions and of its flags, and a checksum of its last record."""

    seed: int
    actions: bytes
    trace: bytes
    checksum: int


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """What a probe finds out about an environment and its labelling function.

    Attributes:
        agents, atoms, num_actions, horizon, max_episode_steps: As in `Env`.
        action_bounds: The bounds of continuous actions, shape [2, agents, dimensions], or None.
        action_dtype, action_shape: Those of a stored joint action.
        observation_dtype, observation_shape: Those of one agent's stored observation.
        uses_global_rng: Whether it draws from the module-level generator of `random` or `numpy.random`.
        reuses_envs: If false, each episode gets a new environment, because `reset` leaves some state.
        can_render: Whether its `render_mode` is "rgb_array".
        sample: One episode, which every worker must reproduce.
    """

    agents: tuple[str, ...]
    atoms: tuple[str, ...]
    num_actions: tuple[int, ...]
    horizon: int
    max_episode_steps: int
    action_bounds: np.ndarray | None
    action_dtype: np.dtype
    action_shape: tuple[int, ...]
    observation_dtype: np.dtype
    observation_shape: tuple[int, ...]
    uses_global_rng: bool
    reuses_envs: bool
    can_render: bool
    sample: EpisodeSummary

    @functools.cached_property
    def action_bytes(self) -> int:
        """The size of a stored joint action."""
        return math.prod(self.action_shape) * self.action_dtype.itemsize

    @functools.cached_property
    def record_dtype(self) -> np.dtype:
        """The layout of a record. `flags` has the value of each atom, and then whether the episode has ended."""
        agent_count = len(self.agents)
        return np.dtype(
            [
                ("observations", self.observation_dtype, (agent_count, *self.observation_shape)),
                ("action_masks", bool, (agent_count, max(self.num_actions))),
                ("rewards", np.float32, (agent_count,)),
                ("flags", bool, (len(self.atoms) + 1,)),
            ]
        )


class Channel:
    """One end of a socket pair, which sends and receives whole messages."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._reader = connection, connection.makefile("rb", buffering=2**16)

    def send(self, kind: Kind, payload: bytes = b"") -> None:
        """Send one message."""
        self.connection.sendall(_MESSAGE_HEADER.pack(kind, len(payload)) + payload)

    def receive(self) -> tuple[int, bytes]:
        """Return the `Kind` and the payload of the next message, or raise `EOFError` if the other end is closed."""
        kind, size = _MESSAGE_HEADER.unpack(self._read_exactly(_MESSAGE_HEADER.size))
        return kind, self._read_exactly(size)

    def _read_exactly(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise EOFError
        return data

    def close(self) -> None:
        """Close this end. A thread that is blocked on it gets `EOFError`."""
        with contextlib.suppress(OSError):  # On macOS, if the other end is closed already.
            self.connection.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self.connection.close()
