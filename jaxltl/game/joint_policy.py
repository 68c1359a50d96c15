"""Policies of all agents together, in the forms that a rollout can play."""

from collections.abc import Callable
from typing import Any

import distrax
import flax.errors
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.backend.kernels import use_full_precision
from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.policy import LogitCategorical, Memory, Policy, View, mask_logits
from jaxltl.utils.sampling import sample_categorical
from jaxltl.utils.tree import tree_index, tree_where

DistributionReader = Callable[[distrax.Distribution, Any], Any]
"""Maps one agent's action distribution and that agent's extra input to a pytree of arrays."""


class JointPolicy:
    """The interface through which all agents act. `Profile` is its general form."""

    def initial_memory(self, game: BoolRewardWrapper) -> Memory:
        """Return the memory of all agents at the start of an episode."""
        raise NotImplementedError

    def read_distributions(
        self, read: DistributionReader, memory: Memory, view: View, inputs: Any
    ) -> tuple[Any, Memory]:
        """Apply `read` to each agent's distribution and its row of `inputs`.

        Returns:
            The results, stacked on a leading axis of agents, and the next memory.
        """
        raise NotImplementedError

    def vectorize(self, game: BoolRewardWrapper) -> JointPolicy:
        """Return an equivalent joint policy whose program does not grow with the agents, or else this one."""
        return self

    def act(self, memory: Memory, view: View) -> tuple[Array, Memory]:
        """Return the masked log-probabilities of discrete actions, shape [agents, actions], and the next memory."""
        view.game.require_discrete_actions("evaluating every action's probability")
        logits, memory = self._read_masked_logits(memory, view)
        return jax.nn.log_softmax(logits), memory

    def _read_masked_logits(self, memory: Memory, view: View) -> tuple[Array, Memory]:
        # At reduced precision, a greedy policy would not be the one that was verified.
        with use_full_precision():
            logits, memory = self.read_distributions(_get_logits, memory, view, None)
        return mask_logits(logits, view.action_masks), memory

    def sample(self, memory: Memory, view: View, noise: Array) -> tuple[Array, Array, Memory]:
        """Sample a joint action.

        Args:
            memory: The memory of all agents.
            view: One step of one environment.
            noise: One row of `sample_action_noise`, shape [agents].

        Returns:
            Actions, shape [agents] or [agents, dimensions]; their log-probabilities, shape [agents], which are NaN
            for a policy that has diverged; and the next memory.
        """
        if view.game.is_continuous:
            with use_full_precision():
                (actions, log_probs), memory = self.read_distributions(_sample_vector, memory, view, noise)
            return actions, log_probs, memory
        logits, memory = self._read_masked_logits(memory, view)
        weights = jnp.exp(logits - logits.max(axis=1, keepdims=True))
        actions = sample_categorical(weights, noise)
        sampled_weights = jnp.where(jnp.arange(weights.shape[1]) == actions[:, None], weights, 0).sum(axis=1)
        return actions, jnp.log(sampled_weights / weights.sum(axis=1)), memory


def sample_action_noise(game: BoolRewardWrapper, key: Array, shape: tuple[int, ...]) -> Array:
    """Draw the randomness of `JointPolicy.sample` for many steps at once, shape [*shape, agents]."""
    shape = (*shape, len(game.agents))
    return jax.random.split(key, shape) if game.is_continuous else jax.random.uniform(key, shape)


def _get_logits(distribution: distrax.Categorical, _: None) -> Array:
    return distribution.raw_logits if isinstance(distribution, LogitCategorical) else distribution.logits


def _sample_vector(distribution: distrax.Distribution, key: Array) -> tuple[Array, Array]:
    action, log_prob = distribution.sample_and_log_prob(seed=key)
    return jnp.asarray(action, jnp.float32), jnp.where(jnp.isfinite(action).all(), jnp.sum(log_prob), jnp.nan)


def apply_policy(policy: Policy, memory: Memory, view: View, agent: int | Array) -> tuple[distrax.Distribution, Memory]:
    """Call `policy`, and raise a `UsageError` if its results do not fit the game or `memory`."""
    game = view.game
    subject = f"the policy of {game.agents[agent]}" if isinstance(agent, int) else "a policy"
    try:
        distribution, next_memory = policy(memory, view, agent)  # type: ignore[arg-type]
    except flax.errors.ScopeParamShapeError as error:
        raise UsageError(f"{subject} was trained on a game with other observations than this one") from error
    if hasattr(distribution, "logits") == game.is_continuous:
        expected = "a distribution over vectors" if game.is_continuous else "a distrax.Categorical"
        raise UsageError(f"{subject} gives a {type(distribution).__name__}; this game's actions require {expected}")
    shape = (*distribution.batch_shape, *distribution.event_shape) if game.is_continuous else distribution.logits.shape
    if shape != (game.num_actions,):
        kind = "actions" if game.is_continuous else "logits"
        raise UsageError(f"{subject} gives {kind} of shape {shape}; this game expects ({game.num_actions},)")
    if jax.tree.structure(next_memory) != jax.tree.structure(memory):  # type: ignore[operator]
        raise UsageError(
            f"{subject} returns the memory {jax.tree.structure(next_memory)}, but its initial_memory() is "
            f"{jax.tree.structure(memory)}; return arrays of the same structure from both"
        )
    return distribution, next_memory


class StackedProfile(JointPolicy, struct.PyTreeNode):
    """Policies of one structure, which act under `vmap`. Their memory has a leading axis of agents.

    Attributes:
        policy: A policy that accepts a traced agent index.
        has_agent_axis: For each of its leaves, whether it has a leading axis of agents or is shared by all.
    """

    policy: Policy
    has_agent_axis: tuple[bool, ...] = struct.field(pytree_node=False)

    def get_policy(self, agent: int | Array) -> Policy:
        """Return the policy of one agent."""
        leaves, structure = jax.tree.flatten(self.policy)
        pairs = zip(leaves, self.has_agent_axis, strict=True)
        return jax.tree.unflatten(structure, [leaf[agent] if is_stacked else leaf for leaf, is_stacked in pairs])

    def initial_memory(self, game: BoolRewardWrapper) -> Memory:
        return jax.vmap(self.get_policy(0).initial_memory, axis_size=len(game.agents))()

    def read_distributions(
        self, read: DistributionReader, memory: Memory, view: View, inputs: Any
    ) -> tuple[Any, Memory]:
        leaves, structure = jax.tree.flatten(self.policy)

        def read_agent(leaves: list[Array], memory: Memory, agent: Array, agent_inputs: Any) -> tuple[Any, Memory]:
            distribution, memory = apply_policy(jax.tree.unflatten(structure, leaves), memory, view, agent)
            return read(distribution, agent_inputs), memory

        axes = [0 if is_stacked else None for is_stacked in self.has_agent_axis]
        return jax.vmap(read_agent, (axes, 0, 0, 0))(leaves, memory, jnp.arange(len(view.game.agents)), inputs)


class UnilateralDeviation(JointPolicy, struct.PyTreeNode):
    """A joint policy in which one agent follows another policy. The agent may be traced, so one program serves all.

    Its memory is a pair: that of `baseline`, and that of `policy`.
    """

    baseline: JointPolicy
    policy: Policy
    agent: int | Array

    def initial_memory(self, game: BoolRewardWrapper) -> Memory:
        return self.baseline.initial_memory(game), self.policy.initial_memory()

    def read_distributions(
        self, read: DistributionReader, memory: Memory, view: View, inputs: Any
    ) -> tuple[Any, Memory]:
        results, baseline_memory = self.baseline.read_distributions(read, memory[0], view, inputs)
        distribution, policy_memory = apply_policy(self.policy, memory[1], view, self.agent)
        is_deviator = jnp.arange(len(view.game.agents)) == self.agent
        results = tree_where(is_deviator, read(distribution, tree_index(inputs, self.agent)), results)
        return results, (baseline_memory, policy_memory)
