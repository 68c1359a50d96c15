"""The backward pass of the exact check: over many time steps at once on a small model, and in slices on a large one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.utils.contraction import find_maxima
from jaxltl.verify.exact import bellman
from jaxltl.verify.exact.action_tables import ActionTables
from jaxltl.verify.exact.model import ExactModel
from jaxltl.verify.exact.reachability import ReachableStates

_MAX_ELEMENTS_PER_SLICE = 2**19
"""Limit on the transitions and outcome probabilities of the states that are backed up together."""


class _Backup(NamedTuple):
    """The result of one time step.

    Attributes:
        values: Under the profile and under best responses, shape [agents, 2, states].
        best_actions: Shape [agents, states].
        gains: The largest difference between the two values in a reachable state, shape [agents].
    """

    values: Array
    best_actions: Array
    gains: Array


class BackwardInduction:
    """The results so far of a pass that the caller advances from the horizon to time 0.

    Attributes:
        slice_size: The number of states that are backed up together.
        values: Under the profile and under best responses, at the last time step that was backed up, shape
            [agents, 2, states]. They are arbitrary in the states that no play reaches at that time.
        best_actions: The best responses.
        subgame_gains: The largest difference between the two values in a reachable state, shape [agents].
    """

    def __init__(self, model: ExactModel, reachable_states: ReachableStates, horizon: int) -> None:
        self._model, self._reachable_states, self._horizon = model, reachable_states, horizon
        self.slice_size = _select_slice_size(model)
        self.values = np.zeros((model.num_agents, 2, model.num_states))
        self.best_actions = ActionTables((model.num_agents, horizon, model.num_states), _get_action_dtype(model))
        self.subgame_gains = np.zeros(model.num_agents)

    def back_up_time_steps(self, clocks: np.ndarray, action_probabilities: Array) -> None:
        """Back up all states over one chunk of `iter_action_probabilities`."""
        is_reachable, is_valid = self._reachable_states.get_masks(np.maximum(clocks, 0)), clocks >= 0
        with jax.enable_x64(True):
            self.values, (best_actions, gains) = jax.device_get(
                _back_up_time_steps(self._model, self.values, clocks, action_probabilities, is_reachable, self._horizon)
            )
        self.best_actions.write_time_steps(int(clocks[is_valid][0]), best_actions[is_valid].swapaxes(0, 1))
        self.subgame_gains = np.maximum(self.subgame_gains, gains[is_valid].max(axis=0))

    def back_up_slices(self, clock: int, evaluate_slice: Callable[[np.int32, int], Array]) -> None:
        """Back up one time step, and skip the slices without a reachable state.

        Args:
            clock: The time step.
            evaluate_slice: Maps an offset and a size to those states' action probabilities, [agents, actions, size].
        """
        model, size, is_last_step = self._model, self.slice_size, clock == self._horizon - 1
        (is_reachable,) = self._reachable_states.get_masks(np.array([clock]))
        best_actions = np.zeros((model.num_agents, 1, model.num_states), _get_action_dtype(model))
        with jax.enable_x64(True):
            # The copy must be complete before `values` is overwritten.
            successor_values = jax.block_until_ready(_append_terminal_payoffs(self.values))
        # The last slice overlaps its predecessor, so that one compiled program serves all.
        for offset in np.minimum(np.arange(0, model.num_states, size), model.num_states - size).astype(np.int32):
            rows = slice(offset, offset + size)
            if not is_reachable[rows].any():
                continue
            probabilities = evaluate_slice(offset, size)
            with jax.enable_x64(True):
                self.values[..., rows], best_actions[:, 0, rows], gains = jax.device_get(
                    _back_up_slice(model, offset, successor_values, probabilities, is_reachable[rows], is_last_step)
                )
            self.subgame_gains = np.maximum(self.subgame_gains, gains)
        self.best_actions.write_time_steps(clock, best_actions)


def _select_slice_size(model: ExactModel) -> int:
    num_slices = -(-(model.successors.size + model.outcomes.size) // _MAX_ELEMENTS_PER_SLICE)
    size = -(-model.num_states // num_slices)
    # Rows whose length is a multiple of a large power of 2 share cache sets, which triples the time.
    return min(size if size < 16 else size + (8 - size) % 16, model.num_states)


def _get_action_dtype(model: ExactModel) -> np.dtype:
    return np.min_scalar_type(model.action_masks.shape[1])


@jit_with_reduced_optimization
def _append_terminal_payoffs(values: Array) -> list[list[Array]]:
    """Apply `bellman.append_terminal_payoffs` to each row of `values`, shape [agents, 2, states]."""
    return [
        [bellman.append_terminal_payoffs(table, agent, len(values)) for table in agent_values]
        for agent, agent_values in enumerate(values)
    ]


def _back_up_states(
    model: ExactModel,
    successor_values: Sequence[Sequence[Array]],
    action_probabilities: Array,
    is_reachable: Array,
    is_last_step: Array,
) -> _Backup:
    """Back up the float64 `model`, which may be a slice, from the result of `_append_terminal_payoffs`."""
    chex.assert_shape(is_reachable, (model.num_states,))
    outcome_probabilities = bellman.compute_outcome_probabilities(
        model, bellman.normalize_in_float64(action_probabilities, 1)
    )
    values, best_actions = [], []
    for agent, tables in enumerate(successor_values):
        on_policy, optimal = (bellman.gather_outcome_values(model, table, is_last_step) for table in tables)
        action_values = bellman.compute_action_values(model, optimal, outcome_probabilities, agent)
        best_values, actions = find_maxima(jnp.where(model.action_masks[agent], action_values, -jnp.inf))
        values.append([bellman.compute_state_values(on_policy, outcome_probabilities), best_values])
        best_actions.append(actions.astype(_get_action_dtype(model)))
    state_values = jnp.array(values)
    gains = jnp.max(state_values[:, 1] - state_values[:, 0], axis=-1, where=is_reachable, initial=0)
    return _Backup(state_values, jnp.stack(best_actions), gains)


@jit_with_reduced_optimization
def _back_up_time_steps(
    model: ExactModel, values: Array, clocks: Array, action_probabilities: Array, is_reachable: Array, horizon: int
) -> tuple[Array, tuple[Array, Array]]:
    """Return the values at the first of `clocks`, and the best actions and gains with a leading axis of time."""
    model = bellman.convert_to_float64(model)

    def back_up_time_step(next_values: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        clock, probabilities, state_mask = inputs
        successor_values = _append_terminal_payoffs(next_values)
        backup = _back_up_states(model, successor_values, probabilities, state_mask, clock == horizon - 1)
        return jnp.where(clock >= 0, backup.values, next_values), (backup.best_actions, backup.gains)

    return lax.scan(back_up_time_step, values, (clocks, action_probabilities, is_reachable), reverse=True)


@jit_with_reduced_optimization
def _back_up_slice(
    model: ExactModel,
    offset: Array,
    successor_values: Sequence[Sequence[Array]],
    action_probabilities: Array,
    is_reachable: Array,
    is_last_step: Array,
) -> _Backup:
    model_slice = bellman.convert_to_float64(model.slice_states(offset, len(is_reachable)))
    return _back_up_states(model_slice, successor_values, action_probabilities, is_reachable, is_last_step)
