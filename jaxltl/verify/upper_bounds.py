"""Upper bounds on the agents' gains without an exact model, and the division of `delta` among all sampled bounds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.verify.checks import Checks, derive_verification_key
from jaxltl.verify.hindsight.bound import BoundRequest, bound_gain_by_hindsight
from jaxltl.verify.hindsight.histories import UnplayablePolicyError
from jaxltl.verify.hindsight.simulator import Simulator
from jaxltl.verify.intervals import compute_lower_bound

UpperBoundSource = Literal["exact", "hindsight", "failure_rate"]

_NEGLIGIBLE_EPSILON_FRACTION = 0.25


class UpperBound(NamedTuple):
    """An upper bound on one agent's largest gain, the method that gave it, and a note if hindsight was rejected."""

    value: float
    source: UpperBoundSource
    note: str = ""


class DeltaShares(NamedTuple):
    """The probabilities with which one agent's bounds may fail. They depend on no sample.

    Attributes:
        upper: For the failure rate, and again for the hindsight bound where that applies.
        lower: For the two one-sided bounds behind the search's lower bound, each.
    """

    upper: float
    lower: float


def split_delta(checks: Checks, agent_count: int, uses_hindsight: bool) -> DeltaShares:
    """Divide `checks.delta` among the sampled bounds of `agent_count` agents."""
    third = checks.delta / (3 * agent_count)
    return DeltaShares(upper=third, lower=third / 2 if uses_hindsight else third)


def is_hindsight_enabled(game: BoolRewardWrapper, checks: Checks) -> bool:
    """Return whether a profile without an exact model may get a hindsight bound."""
    is_searchable = not (game.is_continuous or game.is_on_host)
    return checks.nash_method in ("auto", "hindsight") and checks.hindsight_steps > 0 and is_searchable


def select_deviators(agents: Sequence[int], gain_high: np.ndarray, checks: Checks) -> list[int]:
    """Return those of `agents` that need a trained deviator, given the upper bounds `gain_high`, shape [agents]."""
    negligible_gain = _get_negligible_gain(len(gain_high), checks)
    return [agent for agent in agents if checks.nash_method != "auto" or gain_high[agent] > negligible_gain]


def _get_negligible_gain(agent_count: int, checks: Checks) -> float:
    """Return the upper bound at or below which `auto` spends nothing more on an agent."""
    return _NEGLIGIBLE_EPSILON_FRACTION * checks.epsilon / agent_count


def bound_gains(
    game: BoolRewardWrapper, profile: Profile, key: Array, baseline: np.ndarray, checks: Checks
) -> list[UpperBound]:
    """Bound each agent's largest gain by the lesser of its failure rate and its hindsight bound.

    Args:
        game: The game.
        profile: The frozen policies.
        key: The profile's random key.
        baseline: The profile's satisfaction flags on the scoring episodes, shape [episodes, agents].
        checks: The verification settings.

    Returns:
        One bound for each agent.
    """
    is_automatic, uses_hindsight = checks.nash_method == "auto", is_hindsight_enabled(game, checks)
    if checks.nash_method == "hindsight":
        game.require_discrete_actions("nash_method='hindsight'")
    delta = split_delta(checks, len(game.agents), uses_hindsight).upper
    failure_bounds = 1 - compute_lower_bound(baseline.sum(axis=0), len(baseline), delta)
    bounds = [UpperBound(float(value), "failure_rate") for value in failure_bounds]
    if not uses_hindsight:
        return bounds

    simulator = Simulator(game.with_objective_reward, jax.device_put(profile))
    entropy = np.asarray(jax.random.key_data(derive_verification_key(key, "hindsight"))).tolist()
    negligible_gain, settled_total = _get_negligible_gain(len(game.agents), checks), 0.0
    # The agent that fails most has the cheapest probe, and is the likeliest to rule out a certificate.
    for agent in np.argsort(-failure_bounds, kind="stable").tolist():
        if is_automatic and sum(bound.value for bound in bounds) <= checks.epsilon:
            break
        if not baseline[:, agent].all() and (bounds[agent].value > negligible_gain or not is_automatic):
            request = BoundRequest(
                agent=agent,
                failure_rate=float(1 - baseline[:, agent].mean()),
                known_bound=bounds[agent].value,
                negligible_gain=negligible_gain,
                is_certifiable=settled_total < checks.epsilon,
                delta=delta,
            )
            try:
                value = bound_gain_by_hindsight(simulator, request, np.random.default_rng([*entropy, agent]), checks)
            except UnplayablePolicyError as error:
                note = (
                    f"the hindsight bound is not used, because the policy of {error.agent_name} reads state "
                    f"that is hidden from it after a deviation of {game.agents[agent]}"
                )
                return [UpperBound(float(bound), "failure_rate", note) for bound in failure_bounds]
            if value is not None and value < bounds[agent].value:
                bounds[agent] = UpperBound(value, "hindsight")
        settled_total += bounds[agent].value
    return bounds
