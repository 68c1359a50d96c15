"""The states of the exact model that are consistent with one agent's observations and actions so far."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper, GameState
from jaxltl.verify.exact.model import get_exact_model


class PossibleStates(NamedTuple):
    """A set of states at one time step: their `indices` in the exact model, shape [states], and the `clock`."""

    indices: np.ndarray
    clock: int

    @classmethod
    def from_start(cls, game: BoolRewardWrapper) -> Self:
        """Return the initial states of `game`. Raise `NotEnumerableError` if it has no exact model."""
        return cls(np.flatnonzero(get_exact_model(game, extended=True).start), 0)

    def get_states(self, game: BoolRewardWrapper) -> GameState:
        """Return the states on a leading axis, repeated up to a power of two, so that few programs are compiled."""
        indices = np.resize(self.indices, 1 << (len(self.indices) - 1).bit_length())
        states = jax.tree.map(lambda leaf: leaf[indices], get_exact_model(game, extended=True).states)
        return states.replace(clock=np.full(len(indices), self.clock, np.int32))

    def filter_by_observation(
        self, game: BoolRewardWrapper, agent: int, observation: Array, action_mask: Array
    ) -> PossibleStates:
        """Keep the states in which `agent` has `observation` and `action_mask`. Raise `UsageError` if none does."""
        indices = self.indices
        if len(indices):
            is_match = _match_observation(game, agent, self.get_states(game), observation, action_mask)
            indices = indices[np.asarray(is_match)[: len(indices)]]
        if not len(indices):
            raise UsageError(
                f"{game.agents[agent]} cannot have this observation and action mask at step {self.clock} of an "
                "episode; pass memory=None on its first step, then the returned memory, and take the returned actions"
            )
        return PossibleStates(indices, self.clock)

    def advance(self, game: BoolRewardWrapper, agent: int, action: int) -> PossibleStates:
        """Return the states that can follow when `agent` takes `action`, and the others take any legal actions."""
        model = get_exact_model(game, extended=True)
        successors = np.moveaxis(np.asarray(model.successors)[..., self.indices], agent, -2)
        is_own_outcome = np.asarray(model.outcomes)[agent, action][: successors.shape[-2], self.indices] > 0
        indices = np.unique(successors[..., is_own_outcome])
        is_running = (indices < model.num_states) & (self.clock + 1 < game.horizon)
        return PossibleStates(indices[is_running], self.clock + 1)


@functools.partial(jax.jit, static_argnames=("game", "agent"))
def _match_observation(
    game: BoolRewardWrapper, agent: int, states: GameState, observation: Array, action_mask: Array
) -> Array:
    def is_match(state: GameState) -> Array:
        is_same_observation = jnp.allclose(game.observe(state)[agent], observation, rtol=1e-6, atol=1e-7)
        return is_same_observation & (game.action_masks(state)[agent] == action_mask).all()

    return jax.vmap(is_match)(states)
