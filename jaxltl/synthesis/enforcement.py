"""Making a cooperative plan stable, by changing what the agents do in the states that only a deviation reaches.

The policies stay functions of the state and the clock, so they answer only the deviations that the state reveals.
"""

from collections.abc import Mapping

import jax
import numpy as np

from jaxltl.game.game import BoolRewardWrapper
from jaxltl.verify.exact.model import ExactModel
from jaxltl.verify.exact.supports import find_successors


def convert_to_tables(game: BoolRewardWrapper, actions: np.ndarray) -> np.ndarray:
    """Convert actions, [time, agents, states], to action probabilities, [agents, time, states, actions]."""
    return np.eye(game.num_actions, dtype=np.float32)[actions.swapaxes(0, 1)]


def find_path_states(game: BoolRewardWrapper, model: ExactModel, actions: np.ndarray) -> np.ndarray:
    """Mark the states that a plan's `actions`, [time, agents, states], reach. Returns shape [time, states]."""
    model, masks = jax.device_get(model), [np.asarray(model.start) > 0]
    for step_actions in actions[:-1]:
        supports = step_actions[:, None] == np.arange(game.num_actions)[:, None]
        masks.append(_mark_successors(model, masks[-1], supports))
    return np.stack(masks)


def add_punishments(
    game: BoolRewardWrapper,
    model: ExactModel,
    actions: np.ndarray,
    punishments: Mapping[str, Mapping[int, np.ndarray]],
) -> np.ndarray:
    """Follow a plan on its path. Elsewhere, each agent punishes another player whose deviation can lead there.

    Args:
        game: The game.
        model: Its exact model.
        actions: The plan, shape [time, agents, states].
        punishments: For each player, the strategies of the agents outside it, each of shape [time, states, actions].

    Returns:
        Action probabilities, shape [agents, time, states, actions].
    """
    model, tables = jax.device_get(model), convert_to_tables(game, actions)
    reachable = {player: np.asarray(model.start) > 0 for player in punishments}
    for clock, is_on_path in enumerate(find_path_states(game, model, actions)):
        for player, strategies in punishments.items():
            has_deviated = reachable[player] & ~is_on_path
            for agent, strategy in strategies.items():
                tables[agent, clock, has_deviated] = strategy[clock, has_deviated]
        for player, members in game.players.items():
            supports = tables[:, clock].swapaxes(1, 2) > 0
            supports[list(members)] = model.action_masks[list(members),]
            reachable[player] = _mark_successors(model, reachable[player], supports)
    return tables


def _mark_successors(model: ExactModel, source_mask: np.ndarray, supports: np.ndarray) -> np.ndarray:
    """Mark the successors of `source_mask`, [states], under the actions in `supports`, [agents, actions, states]."""
    successors = find_successors(model, np.flatnonzero(source_mask), supports[..., source_mask])
    return np.bincount(successors, minlength=model.num_states)[: model.num_states] > 0
