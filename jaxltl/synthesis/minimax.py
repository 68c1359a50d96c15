"""Backward induction on the zero-sum game between some agents and all the others."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.merged_game import combine_action_masks
from jaxltl.normal_form import zero_sum
from jaxltl.verify.exact import bellman
from jaxltl.verify.exact.model import ExactModel


class Minimax(NamedTuple):
    """The solution of a zero-sum game. The bounds are under the initial distribution, with no rounding allowance.

    Attributes:
        low: What the maximizers' strategy achieves against a best response.
        high: What a best response achieves against the minimizers' strategy.
        punishments: Each minimizer's marginal of that strategy, shape [time, states, actions], by agent index.
    """

    low: float
    high: float
    punishments: dict[int, np.ndarray]


def compute_minimax(
    game: BoolRewardWrapper,
    model: ExactModel,
    maximizers: Sequence[int],
    payoff_agent: int,
    with_punishments: bool = False,
) -> Minimax:
    """Run backward induction in float64. Each side reads the whole state, and may correlate its members' actions.

    Each bound is the exact value of a best response to one side's strategy, so it holds whatever the stage solver's
    regret. The strategies come from the stage games of the bounds' midpoint.

    Args:
        game: The game.
        model: Its exact model.
        maximizers: The indices of the maximizing agents. All others minimize.
        payoff_agent: The index of the agent whose satisfaction is the payoff.
        with_punishments: Whether to fill `Minimax.punishments`.
    """
    minimizers = [agent for agent in range(model.num_agents) if agent not in maximizers]
    action_masks = np.asarray(model.action_masks)
    masks = zero_sum.ActionArrays(*(_compute_joint_mask(game, action_masks, side) for side in (maximizers, minimizers)))

    def compute_payoffs(next_values: np.ndarray, is_last_step: bool) -> np.ndarray:
        """Return the stage games, shape [maximizers' joint actions, minimizers' joint actions, states]."""
        with jax.enable_x64(True):
            payoffs = np.asarray(_back_up_joint_actions(model, next_values, payoff_agent, is_last_step))
        payoffs = payoffs[*map(slice, game.action_counts)].transpose(*maximizers, *minimizers, -1)
        return payoffs.reshape(len(masks.rows), len(masks.columns), model.num_states)

    table_shape = (game.horizon, model.num_states, game.num_actions)
    punishments = {agent: np.zeros(table_shape, np.float32) for agent in minimizers if with_punishments}
    low = high = np.zeros(model.num_states)
    for clock in reversed(range(game.horizon)):
        low_payoffs, high_payoffs = (compute_payoffs(values, clock == game.horizon - 1) for values in (low, high))
        strategies = zero_sum.solve_zero_sum_games((low_payoffs + high_payoffs) / 2, masks)
        low = zero_sum.compute_lower_values(low_payoffs, masks, strategies)
        high = zero_sum.compute_upper_values(high_payoffs, masks, strategies)
        joint_strategy = strategies.columns.reshape(*(game.action_counts[agent] for agent in minimizers), -1)
        for axis, (agent, table) in enumerate(punishments.items()):
            table[clock, :, : game.action_counts[agent]] = joint_strategy.sum(
                tuple(set(range(len(minimizers))) - {axis})
            ).T
    start_low, start_high = np.clip(np.average([low, high], axis=1, weights=np.asarray(model.start, float)), 0, 1)
    return Minimax(float(start_low), float(start_high), punishments)


def _compute_joint_mask(game: BoolRewardWrapper, action_masks: np.ndarray, agents: Sequence[int]) -> np.ndarray:
    """Mark the legal joint actions of `agents`, shape [joint actions, states]. An empty side has one joint action."""
    masks = [action_masks[agent, : game.action_counts[agent]] for agent in agents]
    return combine_action_masks([np.ones((1, action_masks.shape[-1]), bool), *masks])  # type: ignore[list-item, return-value]


@jit_with_reduced_optimization
def _back_up_joint_actions(model: ExactModel, next_values: Array, agent: int, is_last_step: Array) -> Array:
    """Map the satisfaction of `agent` one step later, [states], to that of each joint action, [*actions, states]."""
    model = bellman.convert_to_float64(model)
    outcome_values = bellman.compute_outcome_values(model, next_values, agent, is_last_step)
    return bellman.compute_joint_action_values(model, outcome_values)
