"""Policies that act on a network's outputs."""

from typing import Self

import distrax
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.observation import Observation
from jaxltl.game.policy import InputScope, LogitCategorical, Memory, Policy, View
from jaxltl.networks.action_heads import make_action_distribution
from jaxltl.networks.network import Network, Params
from jaxltl.networks.padding import get_path_names, is_monitor_embedding, resize_embeddings
from jaxltl.utils.tree import tree_index


class InputSpec(struct.PyTreeNode):
    """What a network reads besides the game's observation.

    Attributes:
        with_clock: Whether it reads the time features even if the game hides them, as a best response does.
        with_agent_id: Whether it reads a one-hot agent index, as a user's network does when agents share it.
    """

    with_clock: bool = struct.field(pytree_node=False, default=False)
    with_agent_id: bool = struct.field(pytree_node=False, default=False)

    def observe(self, view: View) -> Observation:
        """Return the observations of all agents, with a leading axis of agents."""
        observations = view.get_network_inputs(self.with_clock)
        return observations.replace(agent_id=jnp.eye(len(view.game.agents))) if self.with_agent_id else observations


class NeuralPolicy(Policy):
    """Samples from the distribution that a network gives for the agent's own observation.

    The agent index may be traced.
    """

    network: Network = struct.field(pytree_node=False)
    params: Params
    input_spec: InputSpec = InputSpec()

    @property
    def input_scope(self) -> InputScope:
        return "observation"

    def initial_memory(self) -> Memory:
        return self.network.initial_memory()

    def check_game(self, game: BoolRewardWrapper, agent: int) -> None:
        num_states = game.monitors[agent].num_states
        for path, leaf in jax.tree.leaves_with_path(self.params):
            if is_monitor_embedding(get_path_names(path)) and leaf.shape[0] != num_states:
                raise UsageError(
                    f"the policy of {game.agents[agent]} was trained on a goal with {leaf.shape[0]} monitor states; "
                    f"its goal in this game has {num_states}"
                )

    def pad(self, game: BoolRewardWrapper) -> Self:
        return self.replace(params=resize_embeddings(self.params, game.monitor_table.max_states))

    def unpad(self, game: BoolRewardWrapper, agent: int) -> Self:
        return self.replace(params=resize_embeddings(self.params, game.monitors[agent].num_states))

    def compute_outputs(self, memory: Memory, view: View, agent: int | Array) -> tuple[Memory, Array]:
        """Return the next memory and the network's outputs."""
        return self.network.apply(self.params, memory, tree_index(self.input_spec.observe(view), agent))  # type: ignore[return-value]

    def __call__(self, memory: Memory, view: View, agent: int) -> tuple[distrax.Distribution, Memory]:
        memory, outputs = self.compute_outputs(memory, view, agent)
        if view.game.is_continuous:
            return make_action_distribution(view.game, agent, outputs, view.action_masks[agent]), memory
        return LogitCategorical(outputs), memory
