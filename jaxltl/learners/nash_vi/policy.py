"""The tabular policies of Nash value iteration."""

import functools
import math
from collections.abc import Mapping

import distrax
import jax
import jax.numpy as jnp
from jax import Array

from jaxltl.backend.mapping import map_leading_axis
from jaxltl.errors import UsageError
from jaxltl.game.digests import hash_observations
from jaxltl.game.env import EnvState
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.policy import InputScope, Memory, Policy, View
from jaxltl.learners.nash_vi.outcomes import hash_env_state
from jaxltl.learners.schedules import mix_with_uniform
from jaxltl.utils.hash_table import HashTable
from jaxltl.utils.tree import tree_index

WEIGHT_DTYPE = jnp.uint16
"""Strategies are most of a checkpoint, and 16 bits resolve them far more finely than the counts do."""


def get_joint_monitor_shape(game: BoolRewardWrapper) -> tuple[int, ...]:
    """Return the shape whose flat indices are the joint monitor states."""
    return tuple(monitor.num_states for monitor in game.monitors)


def get_table_shape(game: BoolRewardWrapper, num_rows: int) -> tuple[int, int, int, int]:
    """Return the shape of one agent's strategies: [times, rows, joint monitor states, actions]."""
    return game.horizon, num_rows, math.prod(get_joint_monitor_shape(game)), game.num_actions


def to_weights(probabilities: Array) -> Array:
    """Round `probabilities` to proportional integers of `WEIGHT_DTYPE`."""
    return jnp.round(probabilities * jnp.iinfo(WEIGHT_DTYPE).max).astype(WEIGHT_DTYPE)


def _hash_env_observations(game: BoolRewardWrapper, env_state: EnvState) -> Array:
    return hash_observations(game, game.init_from_env_state(env_state))


def find_disabled_observations(game: BoolRewardWrapper) -> list[str]:
    """Name the options that `game` lacks for every agent to observe the clock and every monitor state."""
    names = ("observe_time", "temporally_extended", *(("observe_monitors",) if len(game.agents) > 1 else ()))
    return [name for name in names if not getattr(game, name)]


class _StrategyTablePolicy(Policy):
    """Looks up one agent's mixed strategy by time step, row and joint monitor state.

    Attributes:
        weights: Unnormalized action probabilities, with the shape that `get_table_shape` gives. They are all 0 in an
            unsolved row, where the policy is uniform over the legal actions, as it is in an unknown state.
    """

    weights: Array

    def _find_row(self, view: View, agent: int) -> Array:
        """Return the scalar row index in `weights`, which is out of bounds for an unknown state."""
        raise NotImplementedError

    def _get_probabilities(self, view: View, agent: int) -> Array:
        if self.weights.shape != (expected := get_table_shape(view.game, self.weights.shape[1])):
            raise UsageError(
                f"the nashvi table has shape {self.weights.shape}; this game expects [horizon, rows, joint monitor "
                f"states, actions], which is {expected}"
            )
        row = self._find_row(view, agent)
        joint_monitor = jnp.ravel_multi_index(tuple(view.monitors), get_joint_monitor_shape(view.game), mode="clip")
        weights = jnp.asarray(self.weights).at[view.clock, row, joint_monitor].get(mode="fill", fill_value=0)
        weights = jnp.where(weights.any(), weights, view.action_masks[agent]).astype(jnp.float32)
        return weights / weights.sum()


class NashVIPolicy(_StrategyTablePolicy):
    """Finds its row from the environment state.

    Attributes:
        rows: Maps the result of `hash_env_state` to a row of `weights`.
        epsilon: The probability of a uniformly random legal action, or None for no exploration.
    """

    rows: HashTable
    epsilon: Array | float | None = None

    @property
    def input_scope(self) -> InputScope:
        return "state"

    def _find_row(self, view: View, agent: int) -> Array:
        return self.rows.find(hash_env_state(view.env_state))

    def __call__(self, memory: Memory, view: View, agent: int) -> tuple[distrax.Categorical, Memory]:
        probabilities = self._get_probabilities(view, agent)
        if self.epsilon is not None:
            probabilities = mix_with_uniform(probabilities, view.action_masks[agent], self.epsilon)
        return distrax.Categorical(jnp.log(probabilities)), memory


class NashVIObservationPolicy(_StrategyTablePolicy):
    """Finds its row from its agent's observation of the environment.

    Attributes:
        observations: Assigns an index to each known observation.
        observation_rows: The row of `weights` for each of those indices, shape [rows].
    """

    observations: HashTable
    observation_rows: Array

    @property
    def input_scope(self) -> InputScope:
        return "observation"

    def check_game(self, game: BoolRewardWrapper, agent: int) -> None:
        for name in find_disabled_observations(game):
            raise UsageError(
                f"the nashvi policy of {game.agents[agent]} was trained with {name}=True; this game has {name}=False"
            )

    def _find_row(self, view: View, agent: int) -> Array:
        index = self.observations.find(_hash_env_observations(view.game, view.env_state)[agent])
        return jnp.asarray(self.observation_rows).at[index].get(mode="fill", fill_value=len(self.observation_rows))

    def __call__(self, memory: Memory, view: View, agent: int) -> tuple[distrax.Categorical, Memory]:
        return distrax.Categorical(jnp.log(self._get_probabilities(view, agent))), memory


def make_observation_policies(
    game: BoolRewardWrapper, weights_by_agent: Mapping[int, Array], states: EnvState, row_count: Array
) -> tuple[NashVIObservationPolicy, ...]:
    """Build policies that read only what their agents observe. States with equal observations share the first's row.

    Args:
        game: The game.
        weights_by_agent: The `weights` of each policy, by agent index.
        states: The state of each row, with the leading axis [rows].
        row_count: The number of rows in use, a scalar.
    """
    keys = jax.vmap(functools.partial(_hash_env_observations, game), out_axes=1)(states)
    capacity = keys.shape[1]

    def index_observations(agent_keys: Array) -> tuple[HashTable, Array]:
        observations, indices = HashTable.empty(capacity).insert(agent_keys, jnp.arange(capacity) < row_count)
        return observations, jnp.full(capacity, capacity).at[indices].min(jnp.arange(capacity), mode="drop")

    tables = map_leading_axis(index_observations, keys[list(weights_by_agent),])
    return tuple(
        NashVIObservationPolicy(weights, *tree_index(tables, index))
        for index, weights in enumerate(weights_by_agent.values())
    )
