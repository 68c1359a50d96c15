"""The probability of a formula that a coalition can guarantee against all other agents."""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from typing import Literal

from jaxltl.errors import UsageError
from jaxltl.game.conformance import check_signatures
from jaxltl.game.env import Env
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.goals import Goal
from jaxltl.ltlf.monitor import Monitor
from jaxltl.ltlf.specification import GoalSource, Specification, parse_specification
from jaxltl.normal_form import zero_sum
from jaxltl.synthesis.minimax import compute_minimax
from jaxltl.synthesis.query import resolve_query
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.verify.exact import bellman
from jaxltl.verify.exact.limits import MAX_TRANSITIONS, NotEnumerableError
from jaxltl.verify.exact.model import ExactModel, get_exact_model, require_observable_state


@dataclasses.dataclass(frozen=True)
class CoalitionValue:
    """The value of a coalition query under the initial distribution. The true value is in [low, high].

    Attributes:
        value: The midpoint of the bounds, before they are widened by the rounding allowance.
        low: What the maximizing side's strategy achieves against a best response, less the rounding allowance.
        high: What a best response achieves against the minimizing side's strategy, plus the rounding allowance.
        coalition: The members' names, in the order of the game's agents.
        opponents: The other agents' names, in the same order.
        num_states: The number of reachable states of the environment and the formula's monitor.
    """

    value: float
    low: float
    high: float
    coalition: tuple[str, ...]
    opponents: tuple[str, ...]
    num_states: int


@use_default_numerics()
def compute_coalition_value(
    env: Env | BoolRewardWrapper,
    coalition: Iterable[str | int] | None,
    formula: GoalSource | Monitor,
    objective: Literal["max", "min"] | None = None,
    full_information: bool = False,
) -> CoalitionValue:
    """Compute the probability of `formula` that `coalition` can guarantee: PRISM-games' `<<coalition>>Pmax=? [ ... ]`.

    The coalition and the other agents are the two players of a zero-sum game. Each may randomize over its members'
    joint actions. `formula` replaces every agent's goal, so an agent observes its monitor as it would its own.

    Args:
        env: An enumerable environment; or a game on one, whose `extra_atoms` and observation options then apply.
        coalition: The members' names or indices, or names of the game's teams. It may be empty, or hold every agent.
            None takes it from a property that starts with `<<...>>`.
        formula: A goal over the game's atoms without a threshold, as text, a file's path or a `Monitor`; or a PRISM
            property such as `<<robot>>Pmax=? [ F<=5 "goal" ]`.
        objective: `"max"` if the coalition maximizes the probability and the others minimize it; `"min"` for the
            reverse, which is `Pmin`. The default is the property's, or else `"max"`.
        full_information: Let both sides read the whole state, as the game's option of that name does.

    Returns:
        The value, with a lower and an upper bound.

    Raises:
        UsageError: An argument is invalid, the game cannot be enumerated, or an agent's history does not determine
            the state and neither the argument nor the game sets `full_information`.
    """
    if not isinstance(formula, str | os.PathLike | Monitor):
        raise UsageError(f"formula is {formula!r}; expected LTLf text such as 'F delivered', a path, or a Monitor")
    specification = Specification("") if isinstance(formula, Monitor) else parse_specification(formula)
    if specification.threshold is not None:
        raise UsageError(
            f"formula {formula!r} has a threshold; expected a formula such as 'F delivered', or Pmax=? [ ... ], "
            "whose value you can compare with the threshold"
        )
    coalition, objective = resolve_query(specification, coalition, objective)
    is_maximizing = objective == "max"
    game = _build_query_game(env, formula if isinstance(formula, Monitor) else specification.formula, full_information)
    members = _resolve_coalition(game, coalition)
    opponents = [agent for agent in range(len(game.agents)) if agent not in members]
    maximizers, minimizers = (members, opponents) if is_maximizing else (opponents, members)
    _check_side_sizes(game, maximizers, minimizers)
    model = _require_query_model(game)
    low, high, _ = compute_minimax(game, model, maximizers, payoff_agent=0)
    rounding = bellman.get_rounding_allowance(game.horizon)
    return CoalitionValue(
        value=(low + high) / 2,
        low=max(low - rounding, 0.0),
        high=min(high + rounding, 1.0),
        coalition=tuple(game.agents[agent] for agent in members),
        opponents=tuple(game.agents[agent] for agent in opponents),
        num_states=model.num_states,
    )


def _build_query_game(
    env: Env | BoolRewardWrapper, formula: str | Monitor, full_information: bool
) -> BoolRewardWrapper:
    """Build the game in which `formula` is every agent's goal. Equal monitors add no states to the product."""
    if not isinstance(full_information, bool):
        raise UsageError(f"full_information is {full_information!r}; expected True or False")
    if isinstance(env, BoolRewardWrapper):
        game = env
    else:
        check_signatures(env)
        game = BoolRewardWrapper(env, dict.fromkeys(env.agents, "true"))
    goal = Goal(formula)
    goal.check_atoms("the formula", game.atoms)
    return game.replace(
        goals=dict.fromkeys(game.agents, goal.compile()),
        reward="objective",
        full_information=full_information or game.full_information,
    )


def _resolve_coalition(game: BoolRewardWrapper, coalition: Iterable[str | int]) -> list[int]:
    """Return the members' indices in increasing order."""
    if isinstance(coalition, str) or not isinstance(coalition, Iterable):
        raise UsageError(f"coalition is {coalition!r}; expected a list of agents, such as [{game.agents[0]!r}]")
    members = sorted(agent for name in coalition for agent in game.get_member_indices(name))
    for agent in members:
        if members.count(agent) > 1:
            raise UsageError(f"coalition contains {game.agents[agent]!r} more than once; list each agent once")
    return members


def _count_joint_actions(game: BoolRewardWrapper, agents: Sequence[int]) -> int:
    return math.prod(game.action_counts[agent] for agent in agents)


def _check_side_sizes(game: BoolRewardWrapper, *sides: Sequence[int]) -> None:
    game.require_discrete_actions("a coalition query")
    smaller_count, larger_count = sorted(_count_joint_actions(game, side) for side in sides)
    if smaller_count > 1 and larger_count > zero_sum.MAX_ACTIONS:
        raise UsageError(
            f"the two sides have {smaller_count:,} and {larger_count:,} joint actions; the limit for each is "
            f"{zero_sum.MAX_ACTIONS:,}, so query a game with fewer agents or actions"
        )


def _require_query_model(game: BoolRewardWrapper) -> ExactModel:
    """Return the exact model, or raise a `UsageError` that says why a coalition query does not apply."""
    try:
        model = get_exact_model(game)
    except NotEnumerableError as error:
        raise UsageError(f"a coalition query requires a game that can be enumerated, but {error.reason}") from None
    num_joint_actions, limit = game.num_actions ** len(game.agents), MAX_TRANSITIONS // model.num_states
    if num_joint_actions > limit:
        raise UsageError(
            f"a stage game has {num_joint_actions:,} joint actions; the limit of a coalition query with "
            f"{model.num_states:,} states is {limit:,}, so query a game with fewer agents, actions or states"
        )
    require_observable_state(game, "the strategies of a coalition query read the whole state", suggest_learner=False)
    return model
