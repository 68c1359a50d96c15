"""Running a frozen profile for a fixed number of whole episodes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.backend.control_flow import get_max_evaluation_envs, replace_where, scan_steps
from jaxltl.backend.kernels import fuse_small_products
from jaxltl.backend.sharding import RunSharding
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.joint_policy import JointPolicy, sample_action_noise
from jaxltl.game.policy import Memory, View
from jaxltl.game.profile import Profile
from jaxltl.game.rollout import Runner, Window, is_outcome_decided, rollout
from jaxltl.utils.host_errors import unwrap_host_errors
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.tree import tree_where
from jaxltl.verify.exact.values import NonFinitePolicyError

_EVALUATION_CHUNK_LENGTH = 8
_MIN_SHARED_CAPACITY = 2**14


class EpisodeChunk(NamedTuple):
    """Consecutive steps of all environments.

    Attributes:
        window: The trajectory, with leading axes [time, environments].
        is_active: True for the steps of each environment's first episode, shape [time, environments].
        is_final: True for the last step of that episode, shape [time, environments].
    """

    window: Window
    is_active: Array
    is_final: Array


class _LoopState[T](NamedTuple):
    key: Array
    runner: Runner
    done: Array
    accumulator: T


def fold_episodes[T](
    game: BoolRewardWrapper,
    profile: JointPolicy,
    key: Array,
    init_accumulator: Callable[[GameState], T],
    update_accumulator: Callable[[T, EpisodeChunk], T],
    *,
    num_envs: int,
    chunk_length: int,
) -> T:
    """Accumulate over the first episode of each environment, running until all of them have ended.

    Collecting the first `num_envs` episodes to finish instead would bias the sample towards short episodes.

    Args:
        game: The game to play.
        profile: The frozen policies.
        key: Random key. Profiles that are given the same key and `chunk_length` get common random numbers.
        init_accumulator: Maps the initial states, with leading axis [environments], to a pytree.
        update_accumulator: Adds one chunk to the pytree.
        num_envs: Number of environments, and so of episodes.
        chunk_length: Steps between two tests of the termination condition.

    Returns:
        The final accumulator.
    """

    profile = profile.vectorize(game)

    def run_chunk(state: _LoopState[T]) -> _LoopState[T]:
        key, rollout_key = jax.random.split(state.key)
        runner, window = rollout(profile, state.runner, rollout_key, chunk_length)
        done = window.results.done
        is_active = ~state.done & (done.cumsum(axis=0) - done == 0)
        accumulator = update_accumulator(state.accumulator, EpisodeChunk(window, is_active, is_active & done))
        return _LoopState(key, runner, state.done | done.any(axis=0), accumulator)

    key, reset_key = jax.random.split(key)
    runner = Runner.start(game, profile, reset_key, num_envs)
    initial_state = _LoopState(key, runner, jnp.zeros(num_envs, bool), init_accumulator(runner.view.state))
    return lax.while_loop(lambda state: ~state.done.all(), run_chunk, initial_state).accumulator


class Outcomes(struct.PyTreeNode):
    """The results of evaluation episodes.

    Attributes:
        satisfied: Whether each agent's formula held, shape [episodes, agents].
        finite: Scalar flag. It is false if a policy returned NaN, in which case `satisfied` is invalid.
    """

    satisfied: Array
    finite: Array


class _Slots(NamedTuple):
    """The environments of an evaluation. Every leaf has the leading axis [environments].

    Attributes:
        episode_indices: The episode that each environment plays.
        is_active: False once that episode has ended, or if none was left to play.
        states, memory: The game state and the policies' memory. An inactive environment keeps its last input state.
    """

    episode_indices: Array
    is_active: Array
    states: GameState
    memory: Memory


class _Queue(NamedTuple):
    slots: _Slots
    started_count: Array
    outcomes: Outcomes


@functools.partial(jit_with_reduced_optimization, static_argnames=("game", "num_episodes"))
@use_default_numerics()
def run_evaluation_episodes(
    game: BoolRewardWrapper,
    profile: JointPolicy,
    key: Array,
    num_episodes: int,
    limit: Array | int | None = None,
    agent: Array | int | None = None,
) -> Outcomes:
    """Run independent episodes, each until it ends or every monitor is decided.

    An environment whose episode has ended takes the next one from a queue, so the cost follows the mean length of an
    episode and not the largest. Every started episode is completed, so short ones are not favoured. The random numbers
    of a step depend only on `key`, the episode's index and the time, so two profiles that share `key` are paired.

    Args:
        game: The game to play.
        profile: The frozen policies.
        key: Random key.
        num_episodes: The number of rows of the result.
        limit: If given, only the first `limit` episodes are played. It is traced, so one program serves any number.
        agent: If given, an episode ends once this agent's monitor is decided, and only its flags are valid.
    """
    profile, limit = profile.vectorize(game), num_episodes if limit is None else limit
    num_envs, chunk_length = min(num_episodes, get_max_evaluation_envs()), min(game.horizon, _EVALUATION_CHUNK_LENGTH)
    initial_memory = jax.vmap(lambda: profile.initial_memory(game), axis_size=num_envs)()

    def step_slots(slots: _Slots, noise: tuple[Array, Array]) -> tuple[_Slots, Outcomes]:
        views = View(game, slots.states, slots.states.clock == 0)
        with fuse_small_products(num_envs * len(game.agents)):
            actions, log_probs, memory = jax.vmap(profile.sample)(slots.memory, views, noise[0])
        states, results = jax.vmap(game.step_with_noise)(noise[1], slots.states, actions, slots.is_active)
        done = results.done | is_outcome_decided(game, states.monitors, agent)
        outcomes = Outcomes(
            satisfied=(slots.is_active & done)[:, None] & game.is_accepting(states.monitors),
            finite=~(slots.is_active[:, None] & jnp.isnan(log_probs)).any(),
        )
        is_active = slots.is_active & ~done
        return _Slots(slots.episode_indices, is_active, tree_where(is_active, states, slots.states), memory), outcomes

    def sample_noise(episode_index: Array, clock: Array) -> tuple[Array, tuple[Array, Array]]:
        chunk_key = jax.random.fold_in(jax.random.fold_in(key, episode_index), clock)
        reset_key, action_key, step_key = jax.random.split(chunk_key, 3)
        shape = (chunk_length,)
        return reset_key, (sample_action_noise(game, action_key, shape), game.sample_step_noise(step_key, shape))

    def run_chunk(queue: _Queue) -> _Queue:
        slots, is_free = queue.slots, ~queue.slots.is_active
        indices = jnp.where(is_free, queue.started_count + is_free.cumsum() - 1, slots.episode_indices)
        reset_keys, noise = jax.vmap(sample_noise, out_axes=(0, 1))(indices, jnp.where(is_free, 0, slots.states.clock))
        states, memory = replace_where(
            is_free,
            lambda: (jax.vmap(game.reset_if)(is_free & (indices < limit), reset_keys, slots.states), initial_memory),
            (slots.states, slots.memory),
        )
        slots, steps = scan_steps(step_slots, _Slots(indices, indices < limit, states, memory), noise)
        satisfied = queue.outcomes.satisfied.at[indices].set(steps.satisfied.any(axis=0), mode="drop")
        outcomes = Outcomes(satisfied, queue.outcomes.finite & steps.finite.all())
        return _Queue(slots, queue.started_count + is_free.sum(), outcomes)

    states = jax.tree.map(lambda leaf: jnp.zeros((num_envs, *leaf.shape), leaf.dtype), game.state_shapes)
    queue = _Queue(
        _Slots(jnp.zeros(num_envs, jnp.int32), jnp.zeros(num_envs, bool), states, initial_memory),
        jnp.int32(0),
        Outcomes(jnp.zeros((num_episodes, len(game.agents)), bool), jnp.array(True)),
    )
    return lax.while_loop(
        lambda queue: (queue.started_count < limit) | queue.slots.is_active.any(), run_chunk, queue
    ).outcomes


@unwrap_host_errors()
def evaluate_profiles(
    game: BoolRewardWrapper, profiles: Sequence[Profile], keys: Sequence[Array], num_episodes: int
) -> list[np.ndarray]:
    """Run `run_evaluation_episodes` for several profiles, sharded over all devices.

    Calls that differ only in `num_episodes` share one program, unless a number is very small or very large.

    Args:
        game: The game.
        profiles: Profiles of one pytree structure, bound to `game`.
        keys: One random key for each profile.
        num_episodes: Number of episodes for each profile.

    Returns:
        For each profile, satisfaction flags of shape [episodes, agents].
    """
    capacity = num_episodes if num_episodes < get_max_evaluation_envs() else max(num_episodes, _MIN_SHARED_CAPACITY)
    game = game.with_objective_reward
    if len(profiles) == 1:
        outcomes = jax.device_get(run_evaluation_episodes(game, profiles[0], keys[0], capacity, num_episodes))
    else:
        sharding = RunSharding(len(profiles))
        runs = [
            (profile, jax.random.key_data(key), np.int32(num_episodes))
            for profile, key in zip(profiles, keys, strict=True)
        ]
        inputs = sharding.stack_and_shard(runs, padding=(*runs[0][:2], np.int32(0)))
        outcomes = jax.device_get(sharding.jit_sharded(_make_evaluator(game, capacity))(*inputs))
    if not outcomes.finite.all():
        raise NonFinitePolicyError
    return list(outcomes.satisfied.reshape(-1, capacity, len(game.agents))[: len(profiles), :num_episodes])


@functools.lru_cache(maxsize=32)
def _make_evaluator(game: BoolRewardWrapper, capacity: int) -> Callable[[Profile, Array, Array], Outcomes]:
    """Return the function of one shard. It is cached, because `jit` caches by function identity."""

    def evaluate_profile(profile: Profile, key_data: Array, limit: Array) -> Outcomes:
        return run_evaluation_episodes(game, profile, jax.random.wrap_key_data(key_data), capacity, limit)

    return evaluate_profile
