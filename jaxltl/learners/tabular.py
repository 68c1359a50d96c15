"""The choice of a tabular algorithm for a game that is small enough."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn

from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.information import HiddenInformationError
from jaxltl.game.statistics import estimate_game_statistics
from jaxltl.learners.base import Learner, Settings
from jaxltl.learners.nash_q.learner import NashQ
from jaxltl.learners.precedence import merge_settings
from jaxltl.learners.registry import ALGORITHMS, Algorithm, learner
from jaxltl.utils.numerics import use_default_numerics

TABULAR_ALGORITHMS = ("nashq", "nashvi")
"""The candidates of `select_tabular_algorithm`, in order of preference."""


@use_default_numerics()
def select_tabular_algorithm(
    game: BoolRewardWrapper,
    get_settings: Callable[[Algorithm], Settings] = merge_settings,
    network: nn.Module | None = None,
    on_unsuitable: Callable[[str], None] | None = None,
) -> str | None:
    """Return the name of the first of `TABULAR_ALGORITHMS` that suits `game`, or None.

    Args:
        game: The game to train on.
        get_settings: Returns the settings that an algorithm would train with. The default gives its family's defaults.
        network: The user's Flax module, which no tabular algorithm accepts.
        on_unsuitable: If none suits `game`, it is called with the reason of the last, which is the most general.
    """
    for name in TABULAR_ALGORITHMS:
        algorithm = ALGORITHMS[name]
        if not (reason := _explain_unsuitability(algorithm.family(game, get_settings(algorithm), network))):
            return name
    if on_unsuitable:
        on_unsuitable(reason)
    return None


def find_tabular_learner(game: BoolRewardWrapper) -> Learner[Any, Any] | None:
    """Return the learner of `select_tabular_algorithm` with its default settings, or None if no table suits `game`."""
    name = select_tabular_algorithm(game)
    return None if name is None else learner(name, game)


def _explain_unsuitability(candidate: Learner[Any, Any]) -> str:
    """Return why `candidate` does not suit its game, or "" if it does."""
    if isinstance(candidate, NashQ):
        # It samples each joint monitor state separately, which is too slow with more agents.
        is_suitable = (
            len(candidate.game.agents) <= 2
            and candidate.supports_backward_induction()
            and estimate_game_statistics(candidate.game).is_state_determined_by_history
        )
        return "" if is_suitable else "nashq needs at most two agents, a table that fits, and no hidden state"
    try:
        candidate.check()
    except UsageError as error:
        return error.summary if isinstance(error, HiddenInformationError) else str(error)
    return ""
