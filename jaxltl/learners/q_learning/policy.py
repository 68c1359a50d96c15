"""The epsilon-greedy policy of a Q-network."""

from collections.abc import Sequence
from typing import Any, Self

import distrax
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.policy import LogitCategorical, Memory, View
from jaxltl.learners.q_learning.losses import select_greedy_actions
from jaxltl.learners.schedules import mix_with_uniform
from jaxltl.networks import response_aware
from jaxltl.networks.padding import get_path_names, is_head, resize_head
from jaxltl.networks.policy import NeuralPolicy


class QPolicy(NeuralPolicy):
    """Takes the legal action of highest value, or with probability `epsilon` a uniform legal one.

    Attributes:
        is_response_aware: Whether the network has an output for each joint action.
    """

    epsilon: Array | float = 0.0
    is_response_aware: bool = struct.field(pytree_node=False, default=False)

    def pad(self, game: BoolRewardWrapper) -> Self:
        return super().pad(game)._resize_opponent_axis(game, slice(None))

    def unpad(self, game: BoolRewardWrapper, agent: int) -> Self:
        return super().unpad(game, agent)._resize_opponent_axis(game, agent)

    def _resize_opponent_axis(self, game: BoolRewardWrapper, agents: int | slice) -> Self:
        """Give a response-aware head the size that `agents` require."""
        if not self.is_response_aware:
            return self
        num_outputs = game.num_actions * int(response_aware.count_opponent_actions(game)[agents].max())

        def resize(path: Sequence[Any], leaf: Array) -> Array:
            return resize_head(leaf, game.num_actions, num_outputs) if is_head(get_path_names(path)) else leaf

        network = self.network.clone(num_outputs=num_outputs)
        return self.replace(network=network, params=jax.tree.map_with_path(resize, self.params))

    def __call__(self, memory: Memory, view: View, agent: int) -> tuple[distrax.Categorical, Memory]:
        memory, values = self.compute_outputs(memory, view, agent)
        if self.is_response_aware:
            values = response_aware.average_over_responses(view.game, agent, values)
        action_mask = view.action_masks[agent]
        greedy = jax.nn.one_hot(select_greedy_actions(values, action_mask), len(action_mask))
        log_probs = jnp.log(mix_with_uniform(greedy, action_mask, self.epsilon))
        # An argmax would turn a network that has diverged into a plausible policy.
        return LogitCategorical(jnp.where(jnp.isfinite(values).all(), log_probs, jnp.nan)), memory
