"""Choosing among proposed profiles: screening on one set of episodes, and verification on independent ones."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array

from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.synthesis.candidates import Candidate, Choice, Proposal
from jaxltl.synthesis.specification import Specification
from jaxltl.utils.progress import Progress, ignore_progress
from jaxltl.verify.batch import Verdicts, verify_profiles
from jaxltl.verify.checks import Checks
from jaxltl.verify.episodes import evaluate_profiles
from jaxltl.verify.exact.bellman import get_rounding_allowance
from jaxltl.verify.exact.limits import NotEnumerableError
from jaxltl.verify.exact.values import NonFinitePolicyError, require_memory_product
from jaxltl.verify.intervals import compute_lower_bound, compute_upper_bound, decide_at_least
from jaxltl.verify.nash_conv import NashConv
from jaxltl.verify.responder import ResponderOptions
from jaxltl.verify.upper_bounds import split_delta

_EPISODE_MULTIPLIERS = (1, 2, 4, 8, 16)
"""The factors by which a sampled verification may increase the episode counts of `Checks`."""
_MAX_EPISODES = 10_000_000
_MAX_SAMPLED_ATTEMPTS_PER_ROUND = 2
_MAX_RETAINED_PROFILES = 3
_SCREENING_DELTA = 0.01
"""The probability that screening rejects an agent whose threshold holds."""


@dataclasses.dataclass
class _Entry:
    """A proposal's state during selection. `profile` is None once it can no longer be chosen."""

    name: str
    profile: Profile | None
    satisfaction: np.ndarray
    has_model: bool
    misses_threshold: bool
    verdicts: Verdicts | None = None
    checks: Checks | None = None


class Selector:
    """Consumes rounds of proposals until one is certified to meet a specification.

    Screening decides only which profile is verified next. Each verification has its own episodes, and the k-th one that
    samples gets `delta / (k (k + 1))`, so all of them together are wrong with a probability of at most `delta`.
    No deviator is trained, because only an upper bound can certify.
    """

    def __init__(
        self,
        game: BoolRewardWrapper,
        specification: Specification,
        key: Array,
        checks: Checks,
        progress: Progress = ignore_progress,
    ) -> None:
        self._game, self._specification, self._checks = game, specification, checks
        self._progress = progress
        self._player_indices = game.first_member_indices
        self._screening_key, self._verification_key = jax.random.split(key)
        self._entries: list[_Entry] = []
        self._sampled_attempt_count = 0
        self._chosen: _Entry | None = None

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        """Every proposal so far, best first."""
        return tuple(map(self._describe_entry, self._rank_entries()))

    def add_round(self, proposals: Sequence[Proposal]) -> bool:
        """Screen `proposals`, verify the promising ones in order of score, and return whether one is certified."""
        entries = [entry for proposal in proposals if (entry := self._screen_proposal(proposal))]
        self._entries += entries
        attempt_limit = self._sampled_attempt_count + _MAX_SAMPLED_ATTEMPTS_PER_ROUND
        for entry in sorted(entries, key=lambda entry: -self._get_score(entry)):
            if self._chosen or entry.misses_threshold:
                continue
            if entry.has_model:
                self._verify_entry(entry)
            if not entry.has_model and self._sampled_attempt_count < attempt_limit:
                self._verify_entry(entry)
        for entry in self._rank_entries()[_MAX_RETAINED_PROFILES:]:
            entry.profile = None
        return self._chosen is not None

    def choose_profile(self) -> Choice | None:
        """Return the certified profile, or else the best one, which is verified now if it has not been."""
        while entry := next((entry for entry in self._rank_entries() if entry.profile is not None), None):
            if entry.verdicts is not None:
                assert entry.profile is not None
                assert entry.checks is not None
                self._chosen = entry
                return Choice(self._describe_entry(entry), entry.profile, entry.verdicts, entry.checks)
            self._verify_entry(entry)
        return None

    def _screen_proposal(self, proposal: Proposal) -> _Entry | None:
        """Estimate a proposal's satisfaction. Return None if its policies are not finite."""
        game, num_episodes = self._game, self._checks.episodes
        profile, satisfaction = proposal.profile.bind(game), proposal.satisfaction
        if satisfaction is None:
            try:
                successes = evaluate_profiles(game, [profile], [self._screening_key], num_episodes)[0].sum(axis=0)
            except NonFinitePolicyError:
                return None
            satisfaction, high = (
                successes / num_episodes,
                compute_upper_bound(successes, num_episodes, _SCREENING_DELTA),
            )
        else:
            high = satisfaction + get_rounding_allowance(game.horizon)
        misses_threshold = bool(self._specification.compute_shortfalls(high).any())
        return _Entry(proposal.name, profile, satisfaction, self._has_model(profile), misses_threshold)

    def _has_model(self, profile: Profile) -> bool:
        if self._checks.nash_method in ("search", "hindsight"):
            return False
        try:
            require_memory_product(self._game, [profile], extended=self._checks.requires_exact)
        except NotEnumerableError:
            if self._checks.requires_exact:
                raise
            return False
        return True

    def _get_next_delta(self) -> float:
        """Return the next attempt's `delta` for each claim: one for each required agent, and one for NashConv."""
        attempt = self._sampled_attempt_count + 1
        return max(self._checks.delta / (attempt * (attempt + 1) * (len(self._specification.required) + 1)), 1e-12)

    def _select_multiplier(self, entry: _Entry) -> int:
        """Select the least factor on the episode counts that should certify the thresholds and the failure rates.

        If no factor is enough for the failure rates, the thresholds decide. Only hindsight can then certify NashConv.
        """
        checks, num_episodes = dataclasses.replace(self._checks, delta=self._get_next_delta()), self._checks.episodes
        # A game with teams spends half of delta on other bounds.
        gain_delta = split_delta(checks, len(self._player_indices), False).upper / (2 if self._game.teams else 1)

        def certifies_thresholds(satisfaction: np.ndarray, multiplier: int) -> bool:
            count = num_episodes * multiplier
            low = compute_lower_bound(satisfaction * count, count, checks.delta / 2)
            return not self._specification.compute_shortfalls(low).any()

        def certifies_all(satisfaction: np.ndarray, multiplier: int) -> bool:
            count = checks.search_episodes * multiplier
            gains = 1 - compute_lower_bound(satisfaction[self._player_indices] * count, count, gain_delta)
            return gains.sum() <= checks.epsilon and certifies_thresholds(satisfaction, multiplier)

        pessimistic = compute_lower_bound(entry.satisfaction * num_episodes, num_episodes, 0.05)
        for certifies in (certifies_all, certifies_thresholds):
            if certifies(entry.satisfaction, largest := _EPISODE_MULTIPLIERS[-1]):
                return next((factor for factor in _EPISODE_MULTIPLIERS if certifies(pessimistic, factor)), largest)
        return 1

    def _verify_entry(self, entry: _Entry) -> None:
        """Set `entry.verdicts`, or else clear `entry.has_model` or remove an entry whose policies are not finite."""
        assert entry.profile is not None
        checks, key = self._checks, self._verification_key
        if entry.has_model:
            checks = dataclasses.replace(checks, nash_method="exact")
        elif entry.misses_threshold:
            checks = dataclasses.replace(checks, nash_method="none")
        if not entry.has_model or checks.satisfaction_method == "sampled":
            multiplier = self._select_multiplier(entry)
            checks = dataclasses.replace(
                checks,
                delta=self._get_next_delta(),
                episodes=min(checks.episodes * multiplier, _MAX_EPISODES),
                search_episodes=min(checks.search_episodes * multiplier, _MAX_EPISODES),
            )
            self._sampled_attempt_count += 1
            key = jax.random.fold_in(key, self._sampled_attempt_count)
        self._progress(f"verifying {entry.name}", 0, 1)
        try:
            options = ResponderOptions(is_search_enabled=False)
            (entry.verdicts,) = verify_profiles(self._game, [entry.profile], [key], checks, options)
        except NotEnumerableError:
            if self._checks.requires_exact or not entry.has_model:
                raise
            entry.has_model = False
            return
        except NonFinitePolicyError:
            entry.profile = None
            self._entries = [other for other in self._entries if other is not entry]
            return
        finally:
            self._progress(f"verifying {entry.name}", 1, 1)
        entry.satisfaction, entry.checks = entry.verdicts.satisfaction.estimate, checks
        if not any(self._iter_deficiencies(entry)):
            self._chosen = entry

    def _get_score(self, entry: _Entry) -> float:
        return float(self._specification.score(entry.satisfaction))

    def _rank_entries(self) -> list[_Entry]:
        """Sort by the known distance from the specification, then by score, with the chosen entry first."""

        def get_sort_key(entry: _Entry) -> tuple[bool, float, float]:
            distance = self._specification.compute_shortfalls(entry.satisfaction).sum()
            if entry.verdicts and entry.verdicts.nash_conv:
                distance += max(self._get_gain_bounds(entry.verdicts.nash_conv)[0] - self._checks.epsilon, 0)
            return entry is not self._chosen, distance, -self._get_score(entry)

        return sorted(self._entries, key=get_sort_key)

    def _get_gain_bounds(self, nash_conv: NashConv) -> tuple[float, float]:
        """Return bounds on the quantity that the specification's concept limits to `epsilon`."""
        if self._specification.concept == "nash" or nash_conv.subgame is None:
            return nash_conv.low, nash_conv.high
        subgame, players = nash_conv.subgame, self._player_indices
        return float(subgame.low[players].sum()), float(subgame.high[players].sum())

    def _describe_entry(self, entry: _Entry) -> Candidate:
        nash_conv = entry.verdicts.nash_conv if entry.verdicts else None
        bounds = (nash_conv.low, nash_conv.high) if nash_conv else None
        deficiencies = tuple(self._iter_deficiencies(entry))
        return Candidate(entry.name, entry.satisfaction, self._get_score(entry), deficiencies, bounds)

    def _iter_deficiencies(self, entry: _Entry) -> Iterator[str]:
        """Yield each reason why `entry` is not certified. This alone decides the verdict `found`."""
        specification, epsilon, verdicts = self._specification, self._checks.epsilon, entry.verdicts
        if verdicts and verdicts.satisfaction.note:
            yield verdicts.satisfaction.note
            return
        for agent in specification.required:
            name, value = self._game.agents[agent], entry.satisfaction[agent]
            threshold, strict = specification.thresholds[agent], specification.strict[agent]
            if value < threshold:
                yield f"{name} has {value:.4g}, below its threshold {threshold:g}"
            elif verdicts and decide_at_least(verdicts.satisfaction.low[agent], 1, threshold, strict) != "certified":
                relation = "above" if strict else "at least"
                yield f"{name} has {value:.4g}, which is not certified to be {relation} {threshold:g}"
        if verdicts is None or (nash_conv := verdicts.nash_conv) is None:
            yield "stability not checked"
        elif nash_conv.verdict != "certified":
            yield _describe_excess("NashConv", nash_conv.low, nash_conv.high, epsilon)
        elif specification.concept == "subgame-perfect":
            if nash_conv.subgame is None:
                yield "subgame perfection cannot be certified without an exact check"
            elif (bounds := self._get_gain_bounds(nash_conv))[1] > epsilon:
                yield _describe_excess("the sum of the largest subgame gains", *bounds, epsilon)


def _describe_excess(quantity: str, low: float, high: float, epsilon: float) -> str:
    if low > epsilon:
        return f"{quantity} is at least {low:.3f}, above epsilon={epsilon:g}"
    return f"{quantity} is in [{low:.4f}, {high:.4f}], which does not certify epsilon={epsilon:g}"
