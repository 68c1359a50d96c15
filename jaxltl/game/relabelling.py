"""Counterfactual relabelling: replay a trajectory's letters through a monitor from other start states."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.backend.control_flow import scan_steps
from jaxltl.game.game import compute_objective_reward
from jaxltl.game.monitor_table import MonitorTable
from jaxltl.game.rollout import Window
from jaxltl.ltlf.monitor import Monitor
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.sampling import sample_permutation


class Variants(struct.PyTreeNode):
    """Relabelled copies of a trajectory (window): the factual one at index 0, then one per counterfactual start state.

    Attributes:
        states: The monitor state id before each step, shape [variants, time].
        next_states: The id before the next step, shape [variants, time]. Where an episode ends, this is the first id
            of the next episode.
        rewards: 1 where an episode ends in an accepting state and otherwise 0, shape [variants, time].
        mask: False for a duplicate of the factual variant, which must count only once, shape [variants].
    """

    states: Array
    next_states: Array
    rewards: Array
    mask: Array


class _MonitorPath(NamedTuple):
    """One run of a monitor. Each field has shape [time], and `rewards` is boolean."""

    states: Array
    next_states: Array
    rewards: Array


def _run_monitor(
    table: MonitorTable, agent: int | Array, start: Array, letters: Array, done: Array, reset_states: Array
) -> _MonitorPath:
    """Run the monitor of `agent` from `start` over `letters`, moving to `reset_states[t]` where `done[t]`."""
    chex.assert_rank(letters, 1)
    chex.assert_equal_shape([letters, done, reset_states])

    def step_monitor(state: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, _MonitorPath]:
        letter, episode_done, reset_state = inputs
        state_before_reset = table.step(agent, state, letter)
        next_state = jnp.where(episode_done, reset_state, state_before_reset)
        reward = compute_objective_reward(episode_done, table.is_accepting(agent, state_before_reset))
        return next_state, _MonitorPath(state, next_state, reward)

    return scan_steps(step_monitor, start, (letters, done, reset_states))[1]


@use_default_numerics()
def relabel(
    monitor: Monitor,
    start: Array,
    letters: Array,
    done: Array,
    *,
    starts: Array | None = None,
    after_done: Array | None = None,
) -> Variants:
    """Replay one trajectory (window) from every state of a monitor.

    Each counterfactual variant returns to its start state when an episode ends.

    Args:
        monitor: The automaton.
        start: The factual monitor state id before the first step, a scalar.
        letters: Encoded atom valuations, shape [time].
        done: Episode-end flags, shape [time].
        starts: Distinct state ids to replay from, shape [starts]. By default, every state.
        after_done: The factual first state id of the next episode, read where `done` is true, shape [time].
            By default, the initial state.

    Returns:
        `1 + len(starts)` variants, of which the first is factual.
    """
    letters, done = jnp.asarray(letters), jnp.asarray(done, bool)
    starts = jnp.arange(monitor.num_states) if starts is None else jnp.asarray(starts)
    chex.assert_rank([done, starts], 1)
    after_done = jnp.zeros(len(done), jnp.int32) if after_done is None else after_done
    return _relabel_trajectory(MonitorTable([monitor]), 0, start, letters, done, starts, after_done)


def _relabel_trajectory(
    table: MonitorTable, agent: int | Array, start: Array, letters: Array, done: Array, starts: Array, after_done: Array
) -> Variants:
    start_states = jnp.append(jnp.asarray(start), starts).astype(jnp.int32)
    reset_states = jnp.vstack([after_done, jnp.repeat(starts[:, None], len(done), axis=1)]).astype(jnp.int32)

    def run_variant(start_state: Array, variant_reset_states: Array) -> _MonitorPath:
        return _run_monitor(table, agent, start_state, letters, done, variant_reset_states)

    states, next_states, rewards = jax.vmap(run_variant)(start_states, reset_states)
    # All variants read the same letters, so equal state sequences imply equal rewards.
    differs_from_factual = ((states != states[0]) | (next_states != next_states[0])).any(axis=1)
    return Variants(states, next_states, rewards.astype(jnp.float32), differs_from_factual.at[0].set(True))


def relabel_window(window: Window, agent: int | Array, key: Array, budget: int) -> Variants:
    """Relabel one agent's trajectory in every environment.

    Args:
        window: Trajectories with leading axes [time, environments].
        agent: The agent's index, which may be traced.
        key: The PRNG key for sampling start states.
        budget: The maximum number of counterfactual start states. If the monitor has more states, each environment
            samples this many without replacement, undecided states first. If it is 0, the result is the factual
            variant alone, with the rewards of the game's reward mode. Synthetic variants have the objective reward
            in either mode.

    Returns:
        Variants of shape [variants, time, environments], with a mask of shape [variants, environments].
        Their number is that of the game's largest monitor, and the mask excludes the padding.
    """
    table = window.views.game.monitor_table
    states, next_states = window.views.monitors[..., agent], window.next_views.monitors[..., agent]
    chex.assert_rank(states, 2)
    chex.assert_equal_shape([states, next_states, window.results.terminated])
    num_envs = states.shape[1]
    if budget == 0:
        rewards = window.results.rewards[..., agent]
        return Variants(states[None], next_states[None], rewards[None], jnp.ones((1, num_envs), bool))

    def relabel_trajectory(key: Array, start: Array, letters: Array, done: Array, after_done: Array) -> Variants:
        starts, num_states = jnp.arange(table.max_states), jnp.asarray(table.state_counts)[agent]
        if budget < table.max_states:
            starts = sample_permutation(key, table.max_states)
            priorities = jnp.where(starts < num_states, table.is_decided(agent, starts), 2)
            starts = starts[jnp.argsort(priorities)[:budget]]
        variants = _relabel_trajectory(table, agent, start, letters, done, starts * (starts < num_states), after_done)
        return variants.replace(mask=variants.mask & jnp.append(True, starts < num_states))

    keys, letters = jax.random.split(key, num_envs), window.results.letters[..., agent]
    relabel_trajectories = jax.vmap(relabel_trajectory, in_axes=-1, out_axes=-1)
    variants = relabel_trajectories(keys.T, states[0], letters, window.results.done, next_states)
    if window.views.game.reward == "objective":
        return variants
    # The variant with the factual monitor states is no duplicate if it is rewarded on other steps.
    rewards = window.results.rewards[..., agent]
    has_factual_states = ((variants.states == states) & (variants.next_states == next_states)).all(axis=1)
    is_first_duplicate = has_factual_states & (has_factual_states.cumsum(axis=0) == 2)
    has_other_rewards = ((variants.rewards > 0) != (rewards > 0)).any(axis=1)
    return variants.replace(
        rewards=variants.rewards.at[0].set(rewards), mask=variants.mask | (is_first_duplicate & has_other_rewards)
    )
