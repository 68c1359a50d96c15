"""A policy's input built from one agent's observation array, without the game's state."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jaxltl.errors import UsageError
from jaxltl.game.features import Features
from jaxltl.game.game import CLOCK_SCALES, BoolRewardWrapper
from jaxltl.game.observation import Observation


class UnobservedInputError(UsageError):
    """A policy read something that its agent's observation does not contain. The message names it."""


@dataclasses.dataclass(frozen=True)
class _AgentRow:
    """Stands for an array with a leading axis of agents, of which only the row of `agent` is known."""

    row: Array
    agent: int
    description: str

    def __getitem__(self, index: Any) -> Array:
        agent, *inner_indices = index if isinstance(index, tuple) else (index,)
        if not isinstance(agent, int) or agent != self.agent:
            raise UnobservedInputError(self.description)
        return self.row[tuple(inner_indices)]


@dataclasses.dataclass(frozen=True)
class ObservedView:
    """Has the members of `View`, which raise `UnobservedInputError` unless `observation` determines them.

    Attributes:
        game: The game.
        agent: The index of the agent.
        observation: Its row of `game.observe`, shape [observation_size].
        action_mask: Its row of `game.action_masks`, shape [num_actions].
    """

    game: BoolRewardWrapper
    agent: int
    observation: Array
    action_mask: Array

    @property
    def state(self) -> NoReturn:
        raise UnobservedInputError("the game's state")

    @property
    def env_state(self) -> NoReturn:
        raise UnobservedInputError("the environment's state")

    @property
    def monitors(self) -> _AgentRow:
        if not self.game.temporally_extended:
            raise UnobservedInputError("a monitor state, which temporally_extended=False hides")
        return _AgentRow(self.observation[-1].astype(jnp.int32), self.agent, "another agent's monitor state")

    @property
    def clock(self) -> Array:
        if not self.game.observe_time:
            raise UnobservedInputError("the clock, which observe_time=False hides")
        remaining_fraction = self.observation[-1 - len(CLOCK_SCALES) - self.game.temporally_extended]
        return self.game.horizon - jnp.round(remaining_fraction * self.game.horizon).astype(jnp.int32)

    @property
    def episode_start(self) -> Array:
        return self.clock == 0

    @property
    def observations(self) -> _AgentRow:
        return _AgentRow(self.observation, self.agent, "another agent's observation")

    @property
    def action_masks(self) -> _AgentRow:
        return _AgentRow(self.action_mask, self.agent, "another agent's action mask")

    def get_network_inputs(self, with_clock: bool = False) -> Observation:
        game = self.game
        if with_clock and not game.observe_time:
            raise UnobservedInputError("the clock, which observe_time=False hides")
        features = Features.from_array(self.observation[: game.observation_size - game.temporally_extended])
        monitor = self.monitors[self.agent] if game.temporally_extended else None
        return jax.tree.map(
            lambda leaf: _AgentRow(leaf, self.agent, "another agent's observation"),
            Observation(features, monitor, game.monitor_table.max_states),
        )
