"""NashConv of a game with teams: each team's gain is that of its best joint deviation, and counts once.

The members agree on a plan, but each then reads only its own history. An upper bound may let them read anything. A
lower bound needs policies that every member can play.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
from jax import Array

from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.merged_game import TeamReduction
from jaxltl.game.policy import Policy
from jaxltl.game.profile import Profile
from jaxltl.learners.neural import NeuralSettings
from jaxltl.verify.checks import Checks, derive_verification_key
from jaxltl.verify.episodes import evaluate_profiles
from jaxltl.verify.exact.bellman import get_rounding_allowance
from jaxltl.verify.exact.values import try_compute_exact_values
from jaxltl.verify.intervals import compute_gain_lower_bound, compute_lower_bound
from jaxltl.verify.nash_conv_request import NashConvRequest
from jaxltl.verify.playability import explain_unplayable
from jaxltl.verify.responder import ResponderOptions
from jaxltl.verify.teams.bounds import set_entries, set_team_deviation, sum_player_gains, take_entries
from jaxltl.verify.teams.exact import compute_team_response, has_tractable_joint_actions
from jaxltl.verify.teams.search import score_team, search_team_deviation
from jaxltl.verify.upper_bounds import UpperBound

if TYPE_CHECKING:
    from jaxltl.verify.nash_conv import NashConv

MAX_TEAM_JOINT_ACTIONS = 4096
_TIGHT_INTERVAL_WIDTH = 1e-3
"""No search runs for a team whose gain is known to within this width."""

type _Measure = Callable[[NashConvRequest], list[NashConv]]


@dataclasses.dataclass(frozen=True)
class _Bounds:
    """Sound bounds for one profile. `unplayable_teams` lack a joint deviation that their members can play."""

    result: NashConv
    unplayable_teams: tuple[str, ...]


def _can_merge_teams(game: BoolRewardWrapper) -> bool:
    return not (game.is_continuous or game.is_on_host)


def check_team_sizes(game: BoolRewardWrapper) -> None:
    """Raise a `UsageError` if a team has more than `MAX_TEAM_JOINT_ACTIONS` discrete joint actions."""
    for team in game.teams if _can_merge_teams(game) else ():
        count = math.prod(game.action_counts[member] for member in game.players[team])
        if count > MAX_TEAM_JOINT_ACTIONS:
            raise UsageError(
                f"team {team} has {count:,} joint actions, and the equilibrium check allows at most "
                f"{MAX_TEAM_JOINT_ACTIONS:,}; declare smaller teams, or set nash_method=none"
            )


def extend_to_teams(measure: _Measure) -> _Measure:
    """Extend `measure`, which lets agents deviate one at a time, to games with teams."""

    @functools.wraps(measure)
    def measure_with_teams(request: NashConvRequest) -> list[NashConv]:
        game, profiles, keys, checks = request.game, request.profiles, request.keys, request.checks
        if not game.teams:
            return measure(request)
        check_team_sizes(game)
        # Half of delta is for `measure`, and the rest for three one-sided bounds for each team.
        delta = checks.delta / (6 * len(game.teams))
        checks = dataclasses.replace(checks, delta=max(checks.delta / 2, 1e-12))
        request = request._replace(checks=checks)
        if request.has_model and profiles[0].is_memoryless(game) and has_tractable_joint_actions(game):
            bounds = [_bound_exactly(game, *pair) for pair in zip(profiles, measure(request), strict=True)]
        elif not _can_merge_teams(game):
            entries = zip(profiles, measure(request), keys, strict=True)
            bounds = [_bound_by_failure_rate(game, *entry, checks, delta) for entry in entries]
        else:
            bounds = _bound_in_merged_game(measure, request)
        return [
            _search_teams(game, *entry, checks, delta, request.responder_options)
            for entry in zip(profiles, bounds, keys, strict=True)
        ]

    return measure_with_teams


def _can_play(game: BoolRewardWrapper, profile: Profile, members: Sequence[int], policies: Sequence[Policy]) -> bool:
    for member, policy in zip(members, policies, strict=True):
        profile = profile.replace(member, policy)
    return not explain_unplayable(game, profile, members)


def _keep_best_unilateral_deviation(
    game: BoolRewardWrapper, profile: Profile, result: NashConv, members: Sequence[int], high: UpperBound
) -> NashConv:
    """Give a team the upper bound `high`, and the best of its members' deviations in `result` as its own."""
    deviator = max(members, key=lambda member: (result.gain_low[member], result.gains[member]))
    deviated = profile.replace(deviator, result.deviations[deviator]).get_ordered_policies(game)
    policies, gain, low = [deviated[member] for member in members], result.gains[deviator], result.gain_low[deviator]
    result = set_entries(result, members, gain_high=high.value, gain_high_sources=high.source)
    return set_team_deviation(result, members, policies, gain, low, result.gain_low_sources[deviator])


def _bound_exactly(game: BoolRewardWrapper, profile: Profile, result: NashConv) -> _Bounds:
    """Replace the members' unilateral gains in `result` by their team's, from backward induction."""
    rounding, unplayable_teams = 2 * get_rounding_allowance(game.horizon), []
    for team in game.teams:
        members = game.players[team]
        response = compute_team_response(game, profile, members)
        gain = max(response.value - result.satisfaction[members[0]], 0)
        result = _keep_best_unilateral_deviation(game, profile, result, members, UpperBound(gain + rounding, "exact"))
        if is_playable := _can_play(game, profile, members, response.policies):
            result = set_team_deviation(result, members, response.policies, gain, max(gain - rounding, 0), "exact")
        else:
            unplayable_teams.append(team)
        subgame = set_entries(
            result.subgame,
            members,
            gains=response.subgame_gain,
            low=max(response.subgame_gain - rounding, 0),
            high=response.subgame_gain + rounding,
            is_upper_bound=not is_playable,
        )
        result = dataclasses.replace(result, subgame=subgame)
    return _Bounds(result, tuple(unplayable_teams))


def _bound_by_failure_rate(
    game: BoolRewardWrapper, profile: Profile, result: NashConv, key: Array, checks: Checks, delta: float
) -> _Bounds:
    """Bound each team's gain by its probability of failure, and from below by the unilateral gains in `result`."""
    for team in game.teams:
        members = game.players[team]
        satisfied = score_team(game, profile, members[0], _derive_team_keys(key, members)[1], checks.search_episodes)
        high = 1 - float(compute_lower_bound(int(satisfied.sum()), len(satisfied), delta))
        result = _keep_best_unilateral_deviation(game, profile, result, members, UpperBound(high, "failure_rate"))
    return _Bounds(result, tuple(game.teams))


def _bound_in_merged_game(measure: _Measure, request: NashConvRequest) -> list[_Bounds]:
    """Run `measure` with each team as one agent, and discard the deviations that need the members to communicate."""
    game, profiles, exact_results = request.game, request.profiles, request.exact_results
    reduction = TeamReduction.from_game(game, keep_probabilities=request.has_model)
    merged_profiles = [reduction.merge_profile(profile) for profile in profiles]
    if request.has_model:
        is_required = request.checks.nash_method == "exact"
        exact_results = [try_compute_exact_values(reduction.merged, merged, is_required) for merged in merged_profiles]
        # `measure` requires values for all profiles or for none, and their memories may differ in size.
        if failure := next((exact for exact in exact_results if exact.values is None), None):
            exact_results = [failure] * len(profiles)
    options = _adapt_to_merged_game(request.responder_options)
    results = measure(
        request._replace(
            game=reduction.merged, profiles=merged_profiles, exact_results=exact_results, responder_options=options
        )
    )
    bounds, player_indices = [], reduction.player_indices
    for profile, result in zip(profiles, results, strict=True):
        policies = [reduction.split_policy(result.deviations[player], i) for i, player in enumerate(player_indices)]
        result = dataclasses.replace(take_entries(result, player_indices), deviations=tuple(policies))
        unplayable_teams = []
        for team in game.teams:
            members = game.players[team]
            if _can_play(game, profile, members, [policies[member] for member in members]):
                continue
            unplayable_teams.append(team)
            baseline_policies = [profile.get_ordered_policies(game)[member] for member in members]
            result = set_team_deviation(result, members, baseline_policies, 0.0, 0.0)
            if result.subgame:
                result = dataclasses.replace(result, subgame=set_entries(result.subgame, members, is_upper_bound=True))
        bounds.append(_Bounds(result, tuple(unplayable_teams)))
    return bounds


def _adapt_to_merged_game(options: ResponderOptions) -> ResponderOptions:
    """Remove what refers to the original agents: their names in `share_parameters`, and a network's input layout."""

    def remove_sharing[T](settings: T) -> T:
        return settings.replace(share_parameters=False) if isinstance(settings, NeuralSettings) else settings

    learner = options.learner
    if learner is not None:
        learner = learner.replace(settings=remove_sharing(learner.settings), network=None)
    return dataclasses.replace(options, learner=learner, ppo_settings=remove_sharing(options.ppo_settings))


def _derive_team_keys(key: Array, members: Sequence[int]) -> Array:
    """Return a team's keys for its search and for scoring. `fold_in` at a small index would repeat `split`'s keys."""
    return jax.random.split(jax.random.fold_in(derive_verification_key(key, "search"), 2**30 + members[0]))


def _search_teams(
    game: BoolRewardWrapper,
    profile: Profile,
    bounds: _Bounds,
    key: Array,
    checks: Checks,
    delta: float,
    options: ResponderOptions,
) -> NashConv:
    """Raise the teams' lower bounds with `search_team_deviation`, where that is needed, and sum the gains."""
    result = sum_player_gains(game, bounds.result)
    is_searched = {"auto": result.verdict != "certified", "search": True}.get(checks.nash_method, False)
    for team in game.teams if is_searched and options.is_search_enabled else ():
        members = game.players[team]
        low, high = result.gain_low[members[0]], result.gain_high[members[0]]
        if high - low < _TIGHT_INTERVAL_WIDTH or (
            team not in bounds.unplayable_teams and result.verdict != "undecided"
        ):
            continue
        search_key, scoring_key = _derive_team_keys(key, members)
        deviated = search_team_deviation(game, profile, members, search_key, checks, options)
        count = checks.search_episodes
        # `score_team` reports a NaN as failure in every episode, which for the baseline would show as a gain.
        before = evaluate_profiles(game, [profile], [scoring_key], count)[0][:, members[0]]
        after = score_team(game, deviated, members[0], scoring_key, count)
        gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
        searched_low = compute_gain_lower_bound(gained, lost, count, delta)
        if searched_low > low:
            policies = [deviated[member] for member in members]
            result = set_team_deviation(result, members, policies, (gained - lost) / count, searched_low)
        elif low == 0:
            result = set_team_deviation(result, members, [profile[member] for member in members], 0.0, 0.0)
        result = dataclasses.replace(result, method="exact+search") if result.method == "exact" else result
    for team in bounds.unplayable_teams if result.method == "exact" else ():
        # As for an agent with hidden state, without a search the best response is that of the upper bound.
        members = game.players[team]
        gain = result.gain_high[members[0]] - 2 * get_rounding_allowance(game.horizon)
        result = set_entries(result, members, gains=gain, best_response=result.satisfaction[members[0]] + gain)
    if bounds.unplayable_teams and _can_merge_teams(game):
        note = (
            f"a joint deviation of {', '.join(bounds.unplayable_teams)} that reads more than each member's own "
            "history is left out of the lower bound"
        )
        result = dataclasses.replace(result, note="; ".join(filter(None, (result.note, note))))
    return sum_player_gains(game, result)
