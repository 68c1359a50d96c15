"""The tabular policy of Nash-Q."""

import typing

import distrax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.errors import UsageError
from jaxltl.game.digests import hash_joint_observation, hash_observations
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.policy import (
    InputScope,
    LogitCategorical,
    Memory,
    Policy,
    View,
    make_deterministic_distribution,
    mask_logits,
)
from jaxltl.learners.schedules import mix_with_uniform
from jaxltl.utils.hash_table import HashTable


def compute_row_key(game: BoolRewardWrapper, state: GameState, viewer: int | None) -> Array:
    """Hash the observation of the agent `viewer`, or the joint observation if that is None. Returns `uint32[2]`."""
    return hash_joint_observation(game, state) if viewer is None else hash_observations(game, state)[viewer]


class FirstActionPolicy(Policy):
    """Takes the legal action with the lowest index."""

    @property
    def input_scope(self) -> InputScope:
        return "observation"

    def __call__(self, memory: Memory, view: View, agent: int) -> tuple[distrax.Categorical, Memory]:
        return make_deterministic_distribution(jnp.argmax(view.action_masks[agent]), view.game.num_actions), memory


class NashQPolicy(Policy):
    """Looks up one agent's mixed strategy by time step and joint observation.

    Attributes:
        rows: Maps the result of `compute_row_key` to a row index.
        strategies: Action probabilities, shape [times, rows, actions]. The time axis has size 1 if the clock is not
            observed. An unsolved row is all 0.
        fallback_policy: A memoryless policy for unknown or unsolved rows. If None, they are uniform over legal actions.
        epsilon: The probability of a uniformly random legal action, or None for no exploration.
        viewer: If set, the rows are keyed on the observation of the agent with this index instead.
    """

    rows: HashTable
    strategies: Array
    fallback_policy: Policy | None = None
    epsilon: Array | None = None
    viewer: int | None = struct.field(pytree_node=False, default=None)

    @property
    def input_scope(self) -> InputScope:
        scopes: set[InputScope] = {"joint_observation" if self.viewer is None else "observation"}
        scopes.add("observation" if self.fallback_policy is None else self.fallback_policy.input_scope)
        return max(scopes, key=typing.get_args(InputScope).index)

    def __call__(self, memory: Memory, view: View, agent: int) -> tuple[distrax.Categorical, Memory]:
        num_times, _, num_actions = self.strategies.shape
        if num_times not in (1, view.game.horizon) or num_actions != view.game.num_actions:
            raise UsageError(
                f"the Nash-Q table has {num_times} time steps and {num_actions} actions; this game has "
                f"horizon={view.game.horizon} and num_actions={view.game.num_actions}"
            )
        time_index = jnp.minimum(view.clock, num_times - 1)
        row = self.rows.find(compute_row_key(view.game, view.state, self.viewer))
        strategy = jnp.asarray(self.strategies).at[time_index, row].get(mode="fill", fill_value=0)
        action_mask = view.action_masks[agent]
        fallback = action_mask / action_mask.sum()
        if self.fallback_policy is not None:
            logits = self.fallback_policy(self.fallback_policy.initial_memory(), view, agent)[0].logits
            fallback = distrax.Categorical(mask_logits(logits, action_mask)).probs
        probabilities = jnp.where(strategy.any(), strategy, fallback)
        if self.epsilon is not None:
            probabilities = mix_with_uniform(probabilities, action_mask, self.epsilon)
        return LogitCategorical(jnp.log(probabilities)), memory
