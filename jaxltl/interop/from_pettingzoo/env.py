"""A PettingZoo environment as a pure function of a seed and the actions so far, which worker processes evaluate."""

import functools
import importlib.util
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from jaxltl.backend.host_calls import call_on_host
from jaxltl.errors import UsageError
from jaxltl.game.env import Events, HostEnv
from jaxltl.game.horizon import check_horizon
from jaxltl.interop.from_pettingzoo.pickling import get_search_path, pickle_functions
from jaxltl.interop.from_pettingzoo.pool import WorkerPool
from jaxltl.interop.from_pettingzoo.protocol import NO_SEED, EnvSpec, Operation

_MAX_DEFAULT_WORKERS = 16


class PettingZooState(struct.PyTreeNode):
    """What the agents observe, and the inputs from which a worker can rebuild the environment's state.

    Attributes:
        observations: Shape [agents, features] or [agents, height, width, channels]. Pixels are `uint8`.
        action_masks: Shape [agents, actions].
        seed: The argument of `reset`, a scalar.
        step_count: The number of steps so far, a scalar.
        actions: The joint actions so far, zero-padded to the leading axis [horizon].
    """

    observations: Array
    action_masks: Array
    seed: Array
    step_count: Array
    actions: Array


class PettingZooEnv(HostEnv):
    """A PettingZoo `ParallelEnv` as an `Env`. Worker processes step it, and they start on first use.

    An episode ends when no agent remains, or at `horizon`. The seed of `reset` and the actions must determine it.

    Args:
        make_parallel_env: A function without arguments that returns a new `ParallelEnv`.
        label: The labelling function, called after each step as
            `label(infos, rewards=, observations=, terms=, truncs=)` with those keywords that it accepts. It returns a
            boolean for each atom name. A first parameter named `env` or `self` receives the environment. None selects
            the environment's own method `label`.
        horizon: The maximum episode length.
        workers: The number of worker processes. The default is one for each core, up to 16. No result depends on it.
        timeout: The seconds that one call to an environment may take, after which its worker is killed.
        reuse_envs: If false, each episode gets a new environment. That also happens if a probe finds that `reset`
            leaves state from the previous episode.
    """

    def __init__(
        self,
        make_parallel_env: Callable[[], Any],
        label: Callable[..., Mapping[str, Any]] | None,
        horizon: int,
        *,
        workers: int | None = None,
        timeout: float = 60.0,
        reuse_envs: bool = True,
    ) -> None:
        if importlib.util.find_spec("pettingzoo") is None:
            raise UsageError("PettingZooEnv requires the package pettingzoo; run `pip install pettingzoo`")
        if not callable(make_parallel_env):
            raise UsageError(
                f"make_parallel_env is a {type(make_parallel_env).__name__}; expected a function that returns a new "
                "environment, such as `lambda: simple_spread_v4.parallel_env(N=2)`"
            )
        if not (label is None or callable(label)):
            raise UsageError(f"label is {label!r}; expected a function, or None for the environment's method label")
        workers = min(os.process_cpu_count() or 1, _MAX_DEFAULT_WORKERS) if workers is None else workers
        for name, value in {"horizon": horizon, "workers": workers}.items():
            if not isinstance(value, int | np.integer) or value < 1:
                raise UsageError(f"{name} is {value!r}; expected an integer of at least 1")
        check_horizon(horizon)
        if not (isinstance(timeout, int | float | np.number) and 0 < timeout < math.inf):
            raise UsageError(f"timeout is {timeout!r}; expected a finite number of seconds above 0")
        self.horizon = int(horizon)
        self._make_parallel_env, self._label = make_parallel_env, label
        self._workers, self._timeout, self._reuse_envs = int(workers), float(timeout), bool(reuse_envs)

    @functools.cached_property
    def _pool(self) -> WorkerPool:
        label: Any = self._label or "label"
        # A method of one environment stands for that method of each worker's own.
        if hasattr(getattr(label, "__self__", None), "possible_agents"):
            label = label.__name__
        functions = pickle_functions(self._make_parallel_env, label)
        return WorkerPool(functions, get_search_path(), self.horizon, self._reuse_envs, self._workers, self._timeout)

    @property
    def _spec(self) -> EnvSpec:
        return self._pool.spec

    @property
    def agents(self) -> tuple[str, ...]:
        """The environment's `possible_agents`. An id `i` that is not a string becomes `agent_i`."""
        return self._spec.agents

    @property
    def atoms(self) -> tuple[str, ...]:
        """The names that `label` returns, apart from `timeout` and `terminal`, which the game supplies."""
        return self._spec.atoms

    @property
    def num_actions(self) -> tuple[int, ...]:
        """The number of actions of each agent, or the number of elements of its `Box`."""
        return self._spec.num_actions

    @property
    def action_bounds(self) -> np.ndarray | None:
        """The flattened, zero-padded `Box` bounds, shape [2, agents, dimensions], or None if actions are discrete."""
        return self._spec.action_bounds

    @property
    def max_episode_steps(self) -> int:
        """The environment's own time limit, if one below `horizon` was detected, and otherwise `horizon`."""
        return self._spec.max_episode_steps

    @property
    def action_masks(self) -> Callable[[PettingZooState], Array] | None:
        """The function from a state to its legal-action masks, [agents, max(num_actions)], or None if continuous."""
        return (lambda state: state.action_masks) if self.action_bounds is None else None

    @property
    def render(self) -> Callable[[PettingZooState], np.ndarray]:
        """The function from a state to its image. It exists only if `render_mode` is "rgb_array"."""
        if not self._spec.can_render:
            raise AttributeError("render requires an environment with render_mode='rgb_array'")
        return lambda state: self._pool.render_state(
            int(state.seed), np.asarray(state.actions)[: int(state.step_count)].tobytes(), _count_batches()
        )

    def observe(self, state: PettingZooState) -> Array:
        """Return the observations of `state` as `float32`, with pixels scaled to [0, 1]."""
        observations = jnp.asarray(state.observations)
        return observations / jnp.float32(255) if observations.dtype == jnp.uint8 else observations

    def reset_if(self, condition: ArrayLike, key: Array, replaced: PettingZooState | None) -> PettingZooState:
        """Implement `HostEnv.reset_if`. Seeds are independent and uniform below 2**31, so episodes are independent."""
        spec, seed = self._spec, jax.random.bits(key, dtype=jnp.uint32) >> 1
        actions = jnp.zeros((self.horizon, *spec.action_shape), spec.action_dtype)
        episode = (np.uint32(NO_SEED), 0, actions)
        if replaced is not None:
            episode = (replaced.seed, replaced.step_count, replaced.actions)  # type: ignore[assignment]
        observations, masks, _, _ = self._send_request(condition, Operation.RESET, *episode, seed)
        return PettingZooState(observations, masks, seed, jnp.zeros((), jnp.int32), actions)

    def step_if(
        self, condition: ArrayLike, state: PettingZooState, actions: Array, allow_truncation: bool = True
    ) -> tuple[PettingZooState, Events]:
        """Implement `HostEnv.step_if`."""
        history = jnp.asarray(state.actions)
        history = history.at[state.step_count].set(jnp.asarray(actions).astype(history.dtype), mode="drop")
        step_count, is_over = state.step_count + 1, jnp.greater_equal(state.step_count, self.horizon)
        operation = Operation.STEP if allow_truncation else Operation.STEP_WITHOUT_TRUNCATION
        observations, masks, rewards, flags = self._send_request(
            ~is_over & condition, operation, state.seed, step_count, history, 0
        )
        events = Events({atom: flags[index] for index, atom in enumerate(self.atoms)}, rewards, flags[-1] | is_over)
        return PettingZooState(observations, masks, state.seed, step_count, history), events

    def _send_request(
        self,
        condition: ArrayLike,
        operation: Operation,
        seed: ArrayLike,
        step_count: ArrayLike,
        actions: Array,
        new_seed: ArrayLike,
    ) -> list[Array]:
        """Send one row of the protocol, and return the fields of its record."""
        fields = (jnp.where(condition, int(operation), int(Operation.SKIP)), seed, step_count, new_seed)
        header = jnp.stack([jnp.asarray(field, jnp.uint32) for field in fields])
        row = jnp.concatenate([lax.bitcast_convert_type(part, jnp.uint8).ravel() for part in (header, actions)])
        pool, dtype, batch_count = self._pool, self._spec.record_dtype, _count_batches()
        names = dtype.names or ()

        def process_rows(rows: np.ndarray) -> list[np.ndarray]:
            records = pool.process_batch(rows, batch_count)
            return [records[name] for name in names]

        return call_on_host(process_rows, [jax.ShapeDtypeStruct(dtype[n].shape, dtype[n].base) for n in names], row)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pool"}

    def close(self) -> None:
        """Stop the workers now, instead of when the program exits. Any later use starts new ones."""
        if "_pool" in vars(self):
            self._pool.close()


def _count_batches() -> int:
    """Each device may alternate between two batches of episodes, such as those of training and of evaluation."""
    return 2 * jax.local_device_count()
