"""The policy of one agent, and its input."""

from collections.abc import Callable
from typing import Any, Literal, Self

import distrax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxltl.errors import UsageError
from jaxltl.game.env import EnvState
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.game.observation import Observation

Memory = Any
"""A recurrent state (carry): any pytree of arrays. A policy whose memory has no leaves is memoryless."""

InputScope = Literal["observation", "joint_observation", "state"]
"""What a policy may read besides the clock. For the last two, verification tests whether the agent can infer it."""


class View(struct.PyTreeNode):
    """The input of a policy on one step of one environment.

    Observations are computed on access, so a view is cheap to store and is relabelled with `replace`.

    Attributes:
        game: The game, a static field.
        state: The game state.
        episode_start: A scalar boolean, true on the first step of an episode.
    """

    game: BoolRewardWrapper = struct.field(pytree_node=False)
    state: GameState
    episode_start: Array

    @property
    def env_state(self) -> EnvState:
        """The environment's state."""
        return self.state.env

    @property
    def monitors(self) -> Array:
        """Each agent's monitor state id, shape [agents]."""
        return self.state.monitors

    @property
    def clock(self) -> Array:
        """The number of steps taken in this episode, a scalar."""
        return self.state.clock

    @property
    def observations(self) -> Array:
        """Every agent's observation, shape [agents, observation_size]."""
        return self.game.observe(self.state)

    @property
    def action_masks(self) -> Array:
        """The legal action mask, shape [agents, num_actions]."""
        return self.game.action_masks(self.state)

    def get_network_inputs(self, with_clock: bool = False) -> Observation:
        """Return `observations` as named fields. `with_clock` includes the time even if the game hides it."""
        return self.game.get_network_inputs(self.state, with_clock)


class Policy(struct.PyTreeNode):
    """The base class of policies, which are pytrees: the fields of a subclass are its parameters."""

    @property
    def input_scope(self) -> InputScope:
        """An upper bound on what the policy reads besides the clock."""
        return "state"

    def initial_memory(self) -> Memory:
        """Return the recurrent state (carry) for the first step of every episode.

        Returns:
            Any pytree of arrays. The default, `()`, makes the policy memoryless.
        """
        return ()

    def __call__(self, memory: Memory, view: View, agent: int) -> tuple[distrax.Distribution, Memory]:
        """Compute the action distribution for one step of one environment.

        Args:
            memory: The recurrent state, from `initial_memory` or the previous step.
            view: The policy input.
            agent: The index of the acting agent.

        Returns:
            A distribution, and the next memory, with the structure of `memory`. For discrete actions it is a
            `distrax.Categorical` with logits of shape [num_actions], which the profile masks afterwards. For continuous
            actions, its samples have shape [num_actions].
        """
        raise NotImplementedError

    def check_game(self, game: BoolRewardWrapper, agent: int) -> None:
        """Raise a `UsageError` if the policy was made for another game, where its outputs would not show that."""

    def pad(self, game: BoolRewardWrapper) -> Self | None:
        """Return an equivalent policy that accepts a traced agent index, with the same shapes for every agent.

        The default, None, means that the policy cannot be stacked with those of other agents.
        """
        return None

    def unpad(self, game: BoolRewardWrapper, agent: int) -> Self:
        """Invert `pad` for the policy of `agent`."""
        return self


class LogitsPolicy(Policy):
    """Wraps a function from all observations, [agents, features], to all logits, [agents, actions]."""

    function: Callable[[Array], Array] = struct.field(pytree_node=False)

    def pad(self, game: BoolRewardWrapper) -> Self:
        return self

    def __call__(self, memory: Memory, view: View, agent: int) -> tuple[distrax.Categorical, Memory]:
        view.game.require_discrete_actions("Profile.from_logits")
        logits = jnp.asarray(self.function(view.observations), jnp.float32)
        expected = (len(view.game.agents), view.game.num_actions)
        if logits.shape != expected:
            raise UsageError(f"the logits have shape {logits.shape}; expected [agents, actions], which is {expected}")
        return distrax.Categorical(logits[agent]), memory


class GreedyPolicy(Policy):
    """Deterministically takes the legal action with the highest probability, or the mode, under another policy.

    Attributes:
        policy: The wrapped policy.
    """

    policy: Policy

    @property
    def input_scope(self) -> InputScope:
        return self.policy.input_scope if type(self) is GreedyPolicy else "state"

    def initial_memory(self) -> Memory:
        return self.policy.initial_memory()

    def check_game(self, game: BoolRewardWrapper, agent: int) -> None:
        self.policy.check_game(game, agent)

    def unpad(self, game: BoolRewardWrapper, agent: int) -> Self:
        return self.replace(policy=self.policy.unpad(game, agent))

    def __call__(self, memory: Memory, view: View, agent: int) -> tuple[distrax.Distribution, Memory]:
        distribution, memory = self.policy(memory, view, agent)
        if view.game.is_continuous:
            return distrax.Deterministic(distribution.mode()), memory
        logits = mask_logits(distribution.logits, view.action_masks[agent])
        return make_deterministic_distribution(jnp.argmax(logits), len(logits)), memory


def make_deterministic_distribution(action: Array, num_actions: int) -> distrax.Categorical:
    """Return the distribution over `num_actions` actions that gives the scalar `action` probability 1."""
    return distrax.Categorical(jnp.where(jnp.arange(num_actions) == action, 0.0, -jnp.inf))


class LogitCategorical(distrax.Categorical):
    """A categorical distribution that keeps its `raw_logits`, so that a rollout normalises them only after masking."""

    def __init__(self, logits: Array) -> None:
        super().__init__(logits)
        self.raw_logits = logits


def mask_logits(logits: Array, action_mask: Array) -> Array:
    """Give illegal actions probability 0, and the legal ones equal probabilities if none of them had any.

    Every result is finite, so entropies and their gradients are too.
    """
    return jnp.where(action_mask, jnp.maximum(logits, -1e4), -1e30)
