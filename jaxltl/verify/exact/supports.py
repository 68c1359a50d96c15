"""What can happen with positive probability. No arithmetic is involved, so no rounding allowance is needed."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxltl.verify.exact.model import ExactModel


def find_successors(
    model: ExactModel, sources: np.ndarray, supports: np.ndarray, is_last_step: bool = False
) -> np.ndarray:
    """List the possible successors of some states, terminal states included. An index may repeat.

    Args:
        model: The enumerated game, with host arrays.
        sources: State indices, shape [sources].
        supports: True for the actions that may be played, shape [agents, actions, sources].
        is_last_step: Whether the step reaches the horizon.
    """
    outcome_masks = ((model.outcomes[..., sources] > 0) & supports[:, :, None]).any(axis=1)
    is_possible = np.asarray(model.nature[..., sources] > 0)
    for agent, outcome_mask in enumerate(outcome_masks):
        other_axes = [axis for axis in range(model.num_agents + 1) if axis != agent]
        is_possible = is_possible & np.expand_dims(outcome_mask, other_axes)
    if is_last_step:
        return np.asarray(model.last_satisfied_bits)[..., sources][is_possible].astype(int) + model.num_states
    return np.asarray(model.successors)[..., sources][is_possible]


def find_certain_agents(
    model: ExactModel, horizon: int, slice_size: int, get_supports: Callable[[np.int32, np.int32], Array]
) -> np.ndarray:
    """Mark the agents whose goals hold in every episode of positive probability. Returns shape [agents].

    Args:
        model: The enumerated game.
        horizon: The number of time steps.
        slice_size: The number of states that `get_supports` evaluates.
        get_supports: Maps a clock and a state offset to the profile's supports, shape [agents, actions, slice_size].
    """
    model, num_states = jax.device_get(model), model.num_states
    is_reached = np.pad(np.asarray(model.start) > 0, (0, 2**model.num_agents))
    for clock in range(horizon):
        states = np.flatnonzero(is_reached[:num_states])
        is_reached[:num_states] = False
        offsets = np.minimum(states - states % slice_size, num_states - slice_size)
        for offset in np.unique(offsets):
            sources = states[offsets == offset]
            supports = np.asarray(get_supports(np.int32(clock), np.int32(offset)))[..., sources - offset]
            is_reached[find_successors(model, sources, supports, clock == horizon - 1)] = True
    satisfied_bits = np.flatnonzero(is_reached[num_states:])
    return (satisfied_bits[:, None] >> np.arange(model.num_agents) & 1).all(axis=0)
