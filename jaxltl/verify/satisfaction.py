"""Each goal's satisfaction probability, and the verdict on its threshold."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import chex
import numpy as np
from jax import Array

from jaxltl.errors import UsageError
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.goals import Goal
from jaxltl.game.profile import Profile
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.settings import apply_overrides
from jaxltl.verify.checks import Checks, derive_verification_key
from jaxltl.verify.episodes import evaluate_profiles
from jaxltl.verify.exact.values import ExactValues, try_compute_exact_values
from jaxltl.verify.intervals import (
    INTERVAL_FUNCTIONS,
    IntervalMethod,
    Verdict,
    compute_clopper_pearson_interval,
    compute_hoeffding_interval,
    decide_at_least,
)
from jaxltl.verify.playability import explain_unplayable
from jaxltl.verify.result_html import format_satisfaction_html


@dataclasses.dataclass(frozen=True)
class Satisfaction:
    """The probability that each agent's formula holds, with intervals and verdicts. Arrays have shape [agents].

    Attributes:
        estimate: The exact value, or the sample mean.
        low, high: The exact value's rounding interval, or the confidence interval, by default Clopper-Pearson's.
        method: `"exact"` or `"sampled"`.
        verdicts: For each goal separately, the verdict on its threshold.
        joint_verdict: The verdict on all thresholds, with a Bonferroni correction (`delta / agents` each).
        margin: Signed distance from the threshold to the interval: positive on the required side, 0 if it is inside.
        episodes: Number of sampled episodes.
        sampled: The sample mean, with either method.
        hoeffding_low, hoeffding_high: The Hoeffding interval of the sample mean.
        joint_outcomes: For each set of agents, the number of episodes in which exactly those agents were satisfied.
        exclusive_violations: Number of episodes that satisfied two goals that are declared exclusive.
        note: Why the verdicts are withheld as `undecided`, if they are. Empty otherwise.
        agents: The agent names.
        joint_margin: The least by which an interval behind `joint_verdict` clears its threshold. It is negative if
            one does not.
    """

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray
    method: Literal["exact", "sampled"]
    verdicts: tuple[Verdict, ...]
    joint_verdict: Verdict
    margin: np.ndarray
    episodes: int
    sampled: np.ndarray
    hoeffding_low: np.ndarray
    hoeffding_high: np.ndarray
    joint_outcomes: dict[tuple[str, ...], int]
    exclusive_violations: int
    note: str = ""
    agents: tuple[str, ...] = ()
    joint_margin: float = math.nan

    def _repr_html_(self) -> str:
        return format_satisfaction_html(self)


@use_default_numerics()
def satisfaction(
    game: BoolRewardWrapper,
    profile: Profile,
    key: Array,
    *,
    episodes: int = Checks.episodes,
    delta: float = Checks.delta,
    method: Literal["auto", "exact", "sampled"] = "auto",
    interval: IntervalMethod = Checks.satisfaction_interval,
) -> Satisfaction:
    """Compute or estimate the probability that each agent's formula holds under `profile`.

    Args:
        game: The game, whose formulas are scored whatever its reward mode.
        profile: The frozen policies.
        key: Random key of the episodes.
        episodes: Number of episodes. With the exact method they are a consistency check.
        delta: Maximum probability that an interval excludes the true value.
        method: `"exact"`, `"sampled"`, or `"auto"`: exact where that applies.
        interval: The interval of a sampled estimate: `"clopper_pearson"`, or the wider `"hoeffding"`.

    Returns:
        Probabilities and intervals, each of shape [agents], and the verdicts on the goals' thresholds.
    """
    settings = {"episodes": episodes, "delta": delta, "satisfaction_method": method, "satisfaction_interval": interval}
    checks = apply_overrides(Checks(), settings)
    method, profile = checks.satisfaction_method, profile.bind(game)
    exact = None if method == "sampled" else try_compute_exact_values(game, profile, required=method == "exact").values
    result = measure_satisfaction(game, profile, key, checks, exact)
    return withhold_satisfaction_verdicts(result, explain_unplayable(game, profile, extended=checks.requires_exact))


def withhold_satisfaction_verdicts(result: Satisfaction, reason: str) -> Satisfaction:
    """Make every verdict `undecided` if there is a `reason`."""
    if not reason:
        return result
    verdicts: tuple[Verdict, ...] = tuple("undecided" for _ in result.verdicts)
    return dataclasses.replace(result, verdicts=verdicts, joint_verdict="undecided", note=reason)


def measure_satisfaction(
    game: BoolRewardWrapper, profile: Profile, key: Array, checks: Checks, exact: ExactValues | None
) -> Satisfaction:
    """Run `checks.episodes` episodes, and compute the verdicts from `exact` if it is given, or else from them."""
    return measure_satisfactions(game, [profile], [key], checks, [exact])[0]


def measure_satisfactions(
    game: BoolRewardWrapper,
    profiles: Sequence[Profile],
    keys: Sequence[Array],
    checks: Checks,
    exact_values: Sequence[ExactValues | None],
) -> list[Satisfaction]:
    """Run `measure_satisfaction` for profiles of one pytree structure, sharded over all devices."""
    keys = [derive_verification_key(key, "satisfaction") for key in keys]
    samples = zip(evaluate_profiles(game, profiles, keys, checks.episodes), exact_values, strict=True)
    return [_summarize_sample(game, satisfied, checks, exact) for satisfied, exact in samples]


def _summarize_sample(
    game: BoolRewardWrapper, satisfied: np.ndarray, checks: Checks, exact: ExactValues | None
) -> Satisfaction:
    if exact is not None:
        _check_samples_match_exact(game, exact, satisfied.sum(axis=0), len(satisfied))
    exclusive = [[game.get_agent_index(agent) for agent in group] for group in game.exclusive]
    return compute_satisfaction_from_outcomes(
        game.compiled_goals, satisfied, checks.delta, exact, exclusive, checks.satisfaction_interval
    )


def decide_jointly(goals: Sequence[Goal], low: np.ndarray, high: np.ndarray) -> tuple[Verdict, float]:
    """Return the verdict on all `goals` and the joint margin, given simultaneous intervals of shape [agents]."""
    verdicts = _decide_goals(goals, low, high)
    margin = float(_compute_slack(goals, low, high)[0].min())
    return "refuted" if "refuted" in verdicts else "undecided" if "undecided" in verdicts else "certified", margin


def _decide_goals(goals: Sequence[Goal], lows: np.ndarray, highs: np.ndarray) -> tuple[Verdict, ...]:
    claims = zip(*_compute_slack(goals, lows, highs), goals, strict=True)
    return tuple(decide_at_least(low, high, 0.0, goal.strict) for low, high, goal in claims)


def _compute_slack(goals: Sequence[Goal], low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the interval of the amount by which each probability clears its threshold, shape [2, agents]."""
    slack = np.array([low, high]) - [goal.threshold for goal in goals]
    return np.where([goal.is_upper_bound for goal in goals], -slack[::-1], slack)


def compute_satisfaction_from_outcomes(
    goals: Mapping[str, Goal],
    satisfied: np.ndarray,
    delta: float,
    exact: ExactValues | None = None,
    exclusive: Sequence[Sequence[int]] = (),
    interval: IntervalMethod = Checks.satisfaction_interval,
) -> Satisfaction:
    """Compute intervals and verdicts from the outcomes of independent episodes.

    Args:
        goals: Each agent's goal, in the order of the columns of `satisfied`.
        satisfied: Whether each agent's formula held, shape [episodes, agents].
        delta: Maximum probability that an interval excludes the true value.
        exact: If given, replaces the sample means and the confidence intervals.
        exclusive: Groups of agent indices whose goals are declared mutually exclusive.
        interval: The kind of confidence interval.

    Returns:
        The estimates, intervals and verdicts.
    """
    chex.assert_shape(satisfied, (None, len(goals)))
    successes, num_episodes = satisfied.sum(axis=0), len(satisfied)

    def compute_interval(delta: float) -> tuple[np.ndarray, np.ndarray]:
        if exact is None:
            return INTERVAL_FUNCTIONS[interval](successes, num_episodes, delta)
        return exact.satisfaction_interval

    low, high = compute_interval(delta)
    joint_verdict, joint_margin = decide_jointly(list(goals.values()), *compute_interval(delta / len(goals)))
    hoeffding_low, hoeffding_high = compute_hoeffding_interval(successes, num_episodes, delta)
    patterns, counts = np.unique(satisfied, axis=0, return_counts=True)
    violations = [satisfied[:, group].sum(axis=1) > 1 for group in exclusive]
    return Satisfaction(
        estimate=successes / num_episodes if exact is None else exact.satisfaction,
        low=low,
        high=high,
        method="sampled" if exact is None else "exact",
        verdicts=_decide_goals(list(goals.values()), low, high),
        joint_verdict=joint_verdict,
        joint_margin=joint_margin,
        margin=np.clip(0.0, *_compute_slack(list(goals.values()), low, high)),
        episodes=num_episodes,
        sampled=successes / num_episodes,
        hoeffding_low=hoeffding_low,
        hoeffding_high=hoeffding_high,
        joint_outcomes={
            tuple(np.array(list(goals))[pattern].tolist()): int(count)
            for pattern, count in zip(patterns, counts, strict=True)
        },
        exclusive_violations=int(np.any(violations, axis=0).sum()),
        agents=tuple(goals),
    )


def _check_samples_match_exact(
    game: BoolRewardWrapper, exact: ExactValues, successes: np.ndarray, num_episodes: int
) -> None:
    """Raise `UsageError` if the sampled `successes` contradict `exact`. The false-positive rate is at most 1e-9."""
    low, high = compute_clopper_pearson_interval(successes, num_episodes, 1e-9 / len(successes))
    for agent in np.flatnonzero(np.abs(np.clip(exact.satisfaction, low, high) - exact.satisfaction) > exact.rounding):
        raise UsageError(
            f"the exact model gives {game.agents[agent]} a satisfaction of {exact.satisfaction[agent]:.4f}, but "
            f"{successes[agent]:,} of {num_episodes:,} episodes succeeded; check that the environment's step follows "
            "the probabilities that it declares"
        )
