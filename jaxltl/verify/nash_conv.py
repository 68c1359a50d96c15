"""NashConv: the sum of the agents' largest gains from unilateral deviations."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jax import Array

from jaxltl.errors import match_name
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.information import describe_difference, suggest_monitor_options
from jaxltl.game.policy import Policy
from jaxltl.game.profile import Profile
from jaxltl.learners.base import Learner
from jaxltl.utils.host_errors import unwrap_host_errors
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.settings import apply_overrides
from jaxltl.verify.best_response import (
    Deviation,
    evaluate_baseline_profiles,
    make_baseline_deviations,
    search_deviations,
)
from jaxltl.verify.checks import Checks
from jaxltl.verify.exact.model import build_observation_graphs, find_partially_observing_agents, get_exact_model
from jaxltl.verify.exact.values import ExactResult, ExactValues, try_compute_exact_values
from jaxltl.verify.intervals import Verdict, compute_gain_lower_bound, decide_at_most
from jaxltl.verify.nash_conv_request import NashConvRequest
from jaxltl.verify.playability import explain_unplayable
from jaxltl.verify.published_search import run_published_search, supports_published_search
from jaxltl.verify.responder import ResponderOptions, check_simulator_methods, select_responders
from jaxltl.verify.result_html import format_nash_conv_html
from jaxltl.verify.teams.gains import extend_to_teams
from jaxltl.verify.upper_bounds import (
    UpperBound,
    UpperBoundSource,
    bound_gains,
    is_hindsight_enabled,
    select_deviators,
    split_delta,
)

_SEARCH_SKIPPED_NOTE = "by the upper bounds no deviation could change the verdict, so none was searched for"

Method = Literal["exact", "exact+search", "search", "hindsight"]
LowerBoundSource = Literal["exact", "search", "none"]


@dataclasses.dataclass(frozen=True)
class SubgameGains:
    """Each agent's largest gain from any state and time step that some play can reach. Arrays have shape [agents].

    Attributes:
        gains: The gain of a deviator that reads the whole state. All are 0 in a subgame-perfect equilibrium.
        low, high: The interval that contains the largest gain of a deviator that reads only its agent's history.
        is_upper_bound: Whether state is hidden from the agent, so that `gains` is only an upper bound. Then `low` is
            the lower bound on its gain in the whole game.
    """

    gains: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_upper_bound: np.ndarray


@dataclasses.dataclass(frozen=True)
class NashConv:
    """Bounds on the sum of the agents' gains. Arrays have shape [agents].

    Every member of a team has the team's entries, and its own part of the joint deviation. The sum counts a team once.

    Attributes:
        low, high: The interval that contains NashConv.
        method: `"exact"`, `"search"`, or `"exact+search"` if hidden state makes the exact value only an upper bound,
            and that bound exceeds `epsilon`. Without a model it is `"search"`, unless `"hindsight"` was requested.
        verdict: On the claim `NashConv <= epsilon`. Only `high` certifies, and only `low` refutes.
        epsilon: The tolerance of that claim.
        satisfaction, best_response: Each agent's probability of success under the profile, and with its deviation.
        gains: `best_response - satisfaction`.
        gain_low, gain_high: The interval that contains each agent's largest gain.
        gain_low_sources: For each agent, what gave `gain_low`: `"exact"`, `"search"`, or `"none"` for the trivial 0.
        gain_high_sources: For each agent, what gave `gain_high`: `"exact"`, `"hindsight"` or `"failure_rate"`.
        deviations: The deviating policies, for `profile.replace(agent, policy)`.
        note: Why the interval is not a single exact value, or why no verdict is given.
        subgame: The largest gains in any subgame. `None` without an exact model, or if the verdict is withheld.
        agents: The agent names.
    """

    low: float
    high: float
    method: Method
    verdict: Verdict
    epsilon: float
    satisfaction: np.ndarray
    best_response: np.ndarray
    gains: np.ndarray
    gain_low: np.ndarray
    gain_high: np.ndarray
    gain_low_sources: tuple[LowerBoundSource, ...]
    gain_high_sources: tuple[UpperBoundSource, ...]
    deviations: tuple[Policy, ...]
    note: str
    subgame: SubgameGains | None
    agents: tuple[str, ...] = ()

    def _repr_html_(self) -> str:
        return format_nash_conv_html(self)


def nash_conv(
    game: BoolRewardWrapper,
    profile: Profile,
    key: Array,
    *,
    method: Literal["auto", "exact", "search", "hindsight"] = "auto",
    learner: Learner[Any, Any] | None = None,
    **settings: Any,
) -> NashConv:
    """Bound a profile's NashConv.

    Args:
        game: The game, whose formulas are scored whatever its reward mode.
        profile: The frozen policies.
        key: Random key of the search.
        method: `"auto"` is exact where that applies, and samples both bounds elsewhere. `"exact"` and `"hindsight"`
            train no deviator.
        learner: Trains the best responses. By default, those of `search_family="auto"`.
        settings: Fields of `Checks`, such as `epsilon`, `delta` and `search_steps`.

    Returns:
        The bounds, the verdict and each agent's deviation.
    """
    nash_method = match_name("method", method, ("auto", "exact", "search", "hindsight"))
    checks = apply_overrides(
        Checks(), {"search_family": "own" if learner else "auto", **settings, "nash_method": nash_method}
    )
    return verify_equilibrium(game, profile, key, checks, ResponderOptions(learner))


@use_default_numerics()
@unwrap_host_errors()
def verify_equilibrium(
    game: BoolRewardWrapper, profile: Profile, key: Array, checks: Checks, responder_options: ResponderOptions
) -> NashConv:
    """Run `nash_conv` with resolved settings. A `nash_method` of "none" counts as "auto"."""
    profile, method = profile.bind(game), checks.nash_method
    checks = apply_overrides(checks, {"nash_method": "auto"}) if method == "none" else checks
    is_sampled = method in ("search", "hindsight")
    exact = ExactResult() if is_sampled else try_compute_exact_values(game, profile, required=method == "exact")
    (result,) = measure_nash_conv(NashConvRequest(game, [profile], [key], checks, [exact], responder_options))
    return withhold_nash_verdict(result, explain_unplayable(game, profile, extended=method == "exact"))


def withhold_nash_verdict(result: NashConv, reason: str) -> NashConv:
    """Make the verdict `undecided`, and remove the subgame gains, if there is a `reason`."""
    return dataclasses.replace(result, verdict="undecided", note=reason, subgame=None) if reason else result


@extend_to_teams
def measure_nash_conv(request: NashConvRequest) -> list[NashConv]:
    """Bound the NashConv of each profile of `request`, without testing whether its agents can play it."""
    game, profiles, keys, checks, exact_results, responder_options = request
    check_simulator_methods(game, checks)
    if checks.search_family == "published" and not supports_published_search(game, responder_options.learner):
        checks = dataclasses.replace(checks, search_family="own")
    has_model, failure_reason = request.has_model, exact_results[0].failure_reason
    agents = find_partially_observing_agents(game) if has_model else list(range(len(game.agents)))
    note = _explain_exact_gains(game) if has_model else failure_reason and f"no exact check: {failure_reason}"
    upper_bounds: dict[int, list[UpperBound]] = {}

    def compute_bounds(index: int, deviations: Mapping[int, Deviation]) -> NashConv:
        source = exact_results[index].values or upper_bounds[index]
        return _combine_gains(game, profiles[index], checks, source, deviations, note)

    def get_inputs(indices: Sequence[int]) -> tuple[list[Profile], list[Array]]:
        return [profiles[index] for index in indices], [keys[index] for index in indices]

    results = {index: compute_bounds(index, {}) for index in range(len(profiles)) if has_model}
    if not agents or checks.nash_method == "exact":
        return list(results.values())
    pending = [index for index in range(len(profiles)) if not has_model or results[index].verdict != "certified"]
    baselines = (
        dict(zip(pending, evaluate_baseline_profiles(game, *get_inputs(pending), checks), strict=True))
        if pending
        else {}
    )
    if not has_model:
        for index, satisfied in baselines.items():
            upper_bounds[index] = bound_gains(game, profiles[index], keys[index], satisfied, checks)
            results[index] = compute_bounds(index, make_baseline_deviations(game, profiles[index], satisfied, agents))
            if checks.nash_method == "auto" and results[index].verdict == "certified":
                results[index] = dataclasses.replace(results[index], note=f"{note}; {_SEARCH_SKIPPED_NOTE}")
                pending.remove(index)
    if pending and checks.nash_method != "hindsight" and responder_options.is_search_enabled:
        deviators = {index: select_deviators(agents, results[index].gain_high, checks) for index in pending}
        searched_agents = sorted(set().union(*deviators.values()))
        satisfied_by_profile = [baselines[index] for index in pending]
        inputs, search_notes = (game, *get_inputs(pending), satisfied_by_profile), [""] * len(pending)
        if checks.search_family == "published":
            searched, search_notes = run_published_search(*inputs, responder_options, checks, searched_agents)
        else:
            learners = select_responders(game, profiles[0], checks, responder_options)
            max_values = [values.best_response for index in pending if (values := exact_results[index].values)] or None
            searched = search_deviations(*inputs, learners, checks, searched_agents, max_values)
        for index, deviations, search_note in zip(pending, searched, search_notes, strict=True):
            unchanged = make_baseline_deviations(game, profiles[index], baselines[index], agents)
            result = compute_bounds(index, unchanged | {agent: deviations[agent] for agent in deviators[index]})
            results[index] = dataclasses.replace(result, note="; ".join(filter(None, (result.note, search_note))))
    return [results[index] for index in range(len(profiles))]


def _explain_exact_gains(game: BoolRewardWrapper) -> str:
    """Describe which exact deviations read more than their agent observes, and what follows for the bounds."""
    if game.full_information:
        return ""
    states, graphs = get_exact_model(game, extended=True).states, build_observation_graphs(game)
    if agents := find_partially_observing_agents(game):
        names_by_hidden: dict[str, list[str]] = {}
        for index in agents:
            hidden = describe_difference(game, states, graphs[index].first_ambiguities, name_agents=False)
            names_by_hidden.setdefault(hidden, []).append(game.agents[index])
        causes = ", and ".join(f"{part} is hidden from {', '.join(names)}" for part, names in names_by_hidden.items())
        subject = "upper bounds on their gains" if len(agents) > 1 else "an upper bound on its gain"
        note = f"{causes}, so the exact model gives only {subject}"
        return "; ".join(filter(None, [note, suggest_monitor_options(game, causes)]))
    for agent, graph in zip(game.agents, graphs, strict=True):
        if unobserved := describe_difference(game, states, graph.aliased_states):
            return f"the best responses use memory: {agent} infers {unobserved} from its history"
    return ""


@dataclasses.dataclass(frozen=True)
class _Gain:
    """One agent's values without and with `deviation`, and the interval that contains its largest gain."""

    satisfaction: float
    best_response: float
    low: float
    high: float
    deviation: Policy
    low_source: LowerBoundSource
    high_source: UpperBoundSource = "exact"


def _estimate_gain(deviation: Deviation, baseline_policy: Policy, num_episodes: int, delta: float) -> _Gain:
    """Bound the gain from below by two one-sided bounds, each of which fails with a probability of at most `delta`."""
    low = compute_gain_lower_bound(deviation.gained_count, deviation.lost_count, num_episodes, delta)
    value, gain = (
        deviation.baseline_success_count / num_episodes,
        (deviation.gained_count - deviation.lost_count) / num_episodes,
    )
    policy = deviation.policy if gain > 0 else baseline_policy
    return _Gain(value, value + max(gain, 0), max(low, 0), 1.0, policy, "search" if low > 0 else "none")


def _apply_upper_bound(gain: _Gain, bound: UpperBound) -> _Gain:
    """If the sampled bounds cross, one has failed. Raising the upper one keeps it valid and certifies nothing new."""
    high = max(bound.value, gain.low)
    best_response = min(gain.best_response, gain.satisfaction + high)
    return dataclasses.replace(gain, best_response=best_response, high=high, high_source=bound.source)


def _get_exact_gain(
    exact: ExactValues, agent: int, baseline_policy: Policy, is_playable: bool, searched: _Gain | None
) -> _Gain:
    """Take the upper bound from `exact`, and the lower one too if the agent can play the exact deviation."""
    value, best_value = exact.satisfaction[agent], max(exact.best_response[agent], exact.satisfaction[agent])
    rounding = 2 * exact.rounding  # A gain is the difference of two values.
    high = best_value - value + rounding
    if is_playable:
        return _Gain(value, best_value, max(best_value - value - rounding, 0), high, exact.deviations[agent], "exact")
    if searched is None:
        return _Gain(value, best_value, 0.0, high, baseline_policy, "none")
    best_value = min(value + searched.best_response - searched.satisfaction, best_value)
    return _Gain(value, best_value, min(searched.low, high), high, searched.deviation, searched.low_source)


def _bound_subgame_gains(game: BoolRewardWrapper, exact: ExactValues, gain_low: np.ndarray) -> SubgameGains:
    """Add intervals to the exact subgame gains. `gain_low`, [agents], bounds the gains in the whole game from below."""
    gains, rounding = exact.subgame_gains, 2 * exact.rounding
    is_upper_bound = np.isin(np.arange(len(gains)), find_partially_observing_agents(game))
    low = np.where(is_upper_bound, gain_low, np.maximum(gains - rounding, 0))
    return SubgameGains(gains, low, gains + rounding, is_upper_bound)


def _combine_gains(
    game: BoolRewardWrapper,
    profile: Profile,
    checks: Checks,
    upper_bounds: ExactValues | list[UpperBound],
    deviations: Mapping[int, Deviation],
    note: str,
) -> NashConv:
    baseline_policies = profile.get_ordered_policies(game)
    uses_hindsight = isinstance(upper_bounds, list) and is_hindsight_enabled(game, checks)
    delta = split_delta(checks, max(len(deviations), 1), uses_hindsight).lower
    searched = {
        agent: _estimate_gain(deviation, baseline_policies[agent], checks.search_episodes, delta)
        for agent, deviation in deviations.items()
    }
    method: Method
    if isinstance(upper_bounds, list):
        exact, method = None, "hindsight" if checks.nash_method == "hindsight" else "search"
        gains = [_apply_upper_bound(searched[agent], bound) for agent, bound in enumerate(upper_bounds)]
        note = "; ".join(filter(None, (note, upper_bounds[0].note)))
    else:
        exact = upper_bounds
        method, partially_observing = "exact+search" if searched else "exact", find_partially_observing_agents(game)
        gains = [
            _get_exact_gain(exact, agent, baseline_policy, agent not in partially_observing, searched.get(agent))
            for agent, baseline_policy in enumerate(baseline_policies)
        ]
    values, best_values, lows, highs = np.array(
        [(gain.satisfaction, gain.best_response, gain.low, gain.high) for gain in gains]
    ).T
    low, high = float(lows.sum()), float(highs.sum())
    return NashConv(
        low=low,
        high=high,
        method=method,
        verdict=decide_at_most(low, high, checks.epsilon),
        epsilon=checks.epsilon,
        satisfaction=values,
        best_response=best_values,
        gains=best_values - values,
        gain_low=lows,
        gain_high=highs,
        gain_low_sources=tuple(gain.low_source for gain in gains),
        gain_high_sources=tuple(gain.high_source for gain in gains),
        deviations=tuple(gain.deviation for gain in gains),
        note=note,
        subgame=None if exact is None else _bound_subgame_gains(game, exact, lows),
        agents=game.agents,
    )
