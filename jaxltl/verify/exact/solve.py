"""An equilibrium of an enumerable game, by backward induction on its exact model."""

import functools
from collections.abc import Iterable

import chex
import jax.numpy as jnp
from jax import Array, lax

from jaxltl.backend.compilation import jit_with_reduced_optimization
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.normal_form.stage_games import Selection, get_max_joint_actions, solve_stage_games
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.verify.exact import bellman
from jaxltl.verify.exact.limits import MAX_TRANSITIONS, NotEnumerableError
from jaxltl.verify.exact.model import ExactModel, get_exact_model, require_observable_state
from jaxltl.verify.exact.state_index import TablePolicy


def require_stage_games(game: BoolRewardWrapper) -> ExactModel:
    """Return the exact model. Raise `NotEnumerableError` if there is none, or if its stage games are too large."""
    model = get_exact_model(game)
    num_joint_actions = game.num_actions ** len(game.agents)
    limit = min(get_max_joint_actions(len(game.agents)), MAX_TRANSITIONS // model.num_states)
    if num_joint_actions > limit:
        raise NotEnumerableError(
            f"a stage game has {num_joint_actions:,} joint actions; the limit with "
            f"{model.num_states:,} states is {limit:,}"
        )
    return model


def require_solvable_model(game: BoolRewardWrapper) -> ExactModel:
    """Return the exact model, or raise a `UsageError` that says why `solve` does not apply."""
    model = require_stage_games(game)
    require_observable_state(game, "the policies of solve read the whole state")
    return model


@use_default_numerics()
def solve(game: BoolRewardWrapper, selection: Selection = "payoff_dominant") -> Profile:
    """Compute a profile that plays an equilibrium of the stage game at every state and time, on the objective reward.

    With more than two agents each stage game is solved approximately, so measure the result with `nash_conv`.

    Args:
        game: An enumerable game in which each agent's history determines the state, or one with `full_information`.
        selection: Which equilibrium of a stage game to play: `"payoff_dominant"` or `"first"`.

    Returns:
        A profile whose policies read the whole state and the clock.
    """
    model = require_solvable_model(game)
    return make_table_profile(game, model, compute_stage_equilibria(model, game.horizon, selection)[1])


def make_table_profile(game: BoolRewardWrapper, model: ExactModel, tables: Iterable[Array]) -> Profile:
    """Build a profile from each agent's action probabilities, shape [time, states, actions]."""
    return Profile.for_game(game, (TablePolicy(model.index, table) for table in tables))


@functools.partial(jit_with_reduced_optimization, static_argnames=("horizon", "selection"))
def compute_stage_equilibria(
    model: ExactModel,
    horizon: int,
    selection: Selection = "payoff_dominant",
    preference: Array | None = None,
    forced_actions: Array | None = None,
) -> tuple[Array, tuple[Array, ...]]:
    """Solve the stage games from the horizon backwards.

    Args:
        model: The enumerated game.
        horizon: The number of time steps.
        selection, preference: As in `solve_stage_games`.
        forced_actions: The action that an agent must take, or -1 where it is free, shape [time, agents, states].

    Returns:
        The values of the initial distribution, shape [agents]; and each agent's strategies, [time, states, actions].
    """
    chex.assert_shape(model.action_masks, (model.num_agents, None, model.num_states))

    def solve_time_step(next_values: Array, clock: Array) -> tuple[Array, tuple[Array, ...]]:
        outcome_values = (
            bellman.compute_outcome_values(model, agent_values, agent, clock == horizon - 1)
            for agent, agent_values in enumerate(next_values)
        )
        payoffs = jnp.stack([bellman.compute_joint_action_values(model, table) for table in outcome_values])
        action_masks = model.action_masks
        if forced_actions is not None:
            forced = forced_actions[clock][:, None]
            action_masks &= (forced < 0) | (forced == jnp.arange(action_masks.shape[1])[:, None])
        equilibria = solve_stage_games(payoffs, action_masks, selection, preference)
        return equilibria.values, tuple(strategy.T for strategy in equilibria.strategies)

    final_values = jnp.zeros((model.num_agents, model.num_states))
    values, tables = lax.scan(solve_time_step, final_values, jnp.arange(horizon), reverse=True)
    return (values * model.start).sum(axis=1), tables
