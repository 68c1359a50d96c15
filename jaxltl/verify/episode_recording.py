"""Recording one episode on the host, step by step."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.joint_policy import JointPolicy
from jaxltl.game.profile import Profile
from jaxltl.game.rollout import Runner, rollout
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.tree import is_key_array, tree_index
from jaxltl.verify.exact.values import NonFinitePolicyError

CHUNK_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class Episode:
    """One episode, as host arrays. Step `k`, counted from 1, plays `actions[k - 1]` and reaches `states[k]`.

    Attributes:
        states: The game states, with the leading axis [steps + 1].
        actions: The joint actions, shape [steps, agents]. Continuous ones are clipped, and have an axis of dimensions.
        atoms: The value of every atom after each step, each of shape [steps].
        satisfied: Whether each agent's formula held, by agent name.
        is_complete: False if the recording stops before the episode's end, because every monitor is decided.
    """

    states: GameState
    actions: np.ndarray
    atoms: dict[str, np.ndarray]
    satisfied: dict[str, bool]
    is_complete: bool

    @property
    def num_steps(self) -> int:
        """The number of recorded steps."""
        return len(self.actions)


class StepChunk(NamedTuple):
    """`CHUNK_LENGTH` consecutive steps of parallel environments, each of which resets when its episode ends.

    Attributes:
        actions: The clipped joint actions, with leading axes [time, environments, agents].
        is_accepting, is_decided: The status of the monitors after each step, shape [time, environments, agents].
        done: Episode-end flags, shape [time, environments].
        finite: Scalar flag, false if a policy returned NaN.
        states: For one environment, the state before the chunk and after each step, with the leading axis [time + 1].
        atoms: For that environment, the value of every atom, each of shape [time].
    """

    actions: np.ndarray
    is_accepting: np.ndarray
    is_decided: np.ndarray
    done: np.ndarray
    finite: np.ndarray
    states: GameState
    atoms: dict[str, np.ndarray]


@use_default_numerics()
def record_episode(game: BoolRewardWrapper, profile: Profile, key: Array) -> Episode:
    """Run one complete episode of `profile` with the random `key`."""
    return record_batch_episode(game, profile.bind(game), key, num_envs=1, env_index=0, stop_when_decided=False)


def record_batch_episode(
    game: BoolRewardWrapper, policy: JointPolicy, key: Array, num_envs: int, env_index: int, stop_when_decided: bool
) -> Episode:
    """Record the first episode of environment `env_index` in `iter_step_chunks(game, policy, key, num_envs)`."""
    states: list[GameState] = []
    steps = []
    for chunk in iter_step_chunks(game, policy, key, num_envs, env_index):
        is_final = chunk.done[:, env_index] | (stop_when_decided & chunk.is_decided[:, env_index].all(axis=-1))
        num_steps = int(is_final.argmax()) + 1 if is_final.any() else CHUNK_LENGTH
        states.append(tree_index(chunk.states, slice(1 if states else 0, num_steps + 1)))
        steps.append(tree_index((chunk.actions[:, env_index], chunk.atoms), slice(num_steps)))
        if is_final.any():
            break
    actions, atoms = _concatenate_trees(steps)
    return Episode(
        states=_concatenate_trees(states),
        actions=actions,
        atoms={atom: atoms[atom] for atom in game.atoms},
        satisfied=dict(zip(game.agents, chunk.is_accepting[num_steps - 1, env_index].tolist(), strict=True)),
        is_complete=bool(chunk.done[num_steps - 1, env_index]),
    )


def iter_step_chunks(
    game: BoolRewardWrapper, policy: JointPolicy, key: Array, num_envs: int, env_index: int = 0
) -> Iterator[StepChunk]:
    """Yield chunks of steps without end. Policies that get the same `key` and `num_envs` get common random numbers.

    The loop is on the host, so that one program serves episodes of any length in bounded device memory.
    """
    key, runner = _start_envs(game, policy, key, num_envs)
    while True:
        key, runner, chunk = _run_chunk(policy, key, runner, env_index)
        chunk = jax.device_get(chunk)
        if not chunk.finite:
            raise NonFinitePolicyError
        yield chunk


@functools.partial(jit_with_reduced_optimization, static_argnames=("game", "num_envs"), level=0)
def _start_envs(game: BoolRewardWrapper, policy: JointPolicy, key: Array, num_envs: int) -> tuple[Array, Runner]:
    key, reset_key = jax.random.split(key)
    runner = Runner.start(game, policy.vectorize(game), reset_key, num_envs)
    # With a weakly typed leaf, `_run_chunk` would be compiled again for its own output.
    return key, jax.tree.map(lambda leaf: leaf if is_key_array(leaf) else jnp.asarray(leaf, leaf.dtype), runner)


@jit_with_reduced_optimization
def _run_chunk(policy: JointPolicy, key: Array, runner: Runner, env_index: int) -> tuple[Array, Runner, StepChunk]:
    game, (key, rollout_key) = runner.view.game, jax.random.split(key)
    first_state = tree_index(runner.view.state, (None, env_index))
    runner, window = rollout(policy.vectorize(game), runner, rollout_key, CHUNK_LENGTH)
    reached, atoms = tree_index((window.reached, window.results.info["ltlf_true_props"]), np.s_[:, env_index])
    chunk: Any = (
        window.actions if game.action_bounds is None else jnp.clip(window.actions, *game.action_bounds),
        game.is_accepting(window.reached.monitors),
        game.is_decided(window.reached.monitors),
        window.results.done,
        ~jnp.isnan(window.log_probs).any(),
        _concatenate_trees([first_state, reached]),
        atoms,
    )
    return key, runner, StepChunk(*chunk)


def _concatenate_trees(trees: list[Any]) -> Any:
    """Concatenate pytrees on their leading axis. Host arrays stay on the host."""
    return jax.tree.map(lambda *leaves: (np if isinstance(leaves[0], np.ndarray) else jnp).concatenate(leaves), *trees)
