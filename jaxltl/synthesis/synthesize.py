"""Rational synthesis: an equilibrium that meets the required thresholds, or a proof that there is none."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, cast, get_args

import jax
from jax import Array

from jaxltl.errors import UsageError, match_name
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.learners.base import Learner
from jaxltl.learners.ppo.learner import PPO
from jaxltl.synthesis.candidates import Candidate
from jaxltl.synthesis.exact import ExactSearch
from jaxltl.synthesis.learned import iter_learned_candidates, require_steerable_learner
from jaxltl.synthesis.selection import Selector
from jaxltl.synthesis.specification import Concept, Specification
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.progress import Progress, ignore_progress
from jaxltl.utils.settings import apply_overrides
from jaxltl.utils.text_table import TextTable, format_html
from jaxltl.verify.checks import Checks
from jaxltl.verify.exact.limits import NotEnumerableError
from jaxltl.verify.exact.model import find_partially_observing_agents, get_exact_model
from jaxltl.verify.exact.solve import require_stage_games
from jaxltl.verify.nash_conv import NashConv
from jaxltl.verify.satisfaction import Satisfaction

Method = Literal["auto", "exact", "learn"]
SynthesisVerdict = Literal["found", "impossible", "undecided"]
_MAX_DISPLAYED_CANDIDATES = 5


@dataclasses.dataclass(frozen=True)
class Synthesis:
    """The result of `synthesize_profile`.

    Attributes:
        verdict: `"found"` if `profile` is certified, `"impossible"` if no profile can be, and otherwise `"undecided"`.
        reason: What is certified, the proof of impossibility, or why there is neither.
        candidates: Every profile that was evaluated, with what it lacks. The first describes `profile`.
        profile: The certified profile, or else the best candidate. None if there was no candidate.
        satisfaction: The verification of its thresholds, or None if there is no profile.
        nash_conv: Its equilibrium check. None if there is no profile, or if it misses a threshold and has no exact
            check. No deviator is trained, so without an exact check the lower bound is 0.
        checks: The settings of that verification: its share of `delta`, and possibly more episodes than were given.
    """

    verdict: SynthesisVerdict
    reason: str
    candidates: tuple[Candidate, ...] = ()
    profile: Profile | None = None
    satisfaction: Satisfaction | None = None
    nash_conv: NashConv | None = None
    checks: Checks | None = None

    def _repr_html_(self) -> str:
        rows = [
            (candidate.name, "; ".join(candidate.deficiencies) or "certified", f"{candidate.score:.3f}")
            for candidate in self.candidates[:_MAX_DISPLAYED_CANDIDATES]
        ]
        footnote = f"{len(rows)} of {len(self.candidates)} candidates. The first is the returned profile."
        table = TextTable(("Candidate", "Status", "Score"), rows, 2, [footnote])
        summary = format_html(f"Synthesis: {self.verdict}", f"Reason: {self.reason}.", table if rows else "")
        return "\n".join([summary, *(result._repr_html_() for result in (self.satisfaction, self.nash_conv) if result)])


def synthesize_profile(
    game: BoolRewardWrapper,
    key: Array,
    *,
    require: Iterable[str | int] | None = None,
    maximize: str | int = "welfare",
    concept: Concept = "nash",
    method: Method = "auto",
    learner: Learner[Any, Any] | None = None,
    progress: Progress = ignore_progress,
    **settings: Any,
) -> Synthesis:
    """Search for an equilibrium in which the required agents meet their thresholds, or prove that there is none.

    Args:
        game: The game, whose formulas are scored whatever its reward mode.
        key: Random key of training and of the episodes.
        require: The agents or teams whose thresholds must hold. The default is all of them.
        maximize: What ranks the candidates: `"welfare"` (the sum of the satisfaction probabilities), `"fairness"`
            (their minimum), or one agent or team.
        concept: `"nash"` or `"subgame-perfect"`.
        method: `"exact"` computes candidates and proofs on the exact model. `"learn"` trains candidates on samples.
            `"auto"` is exact where the model fits, and learns if that decides nothing.
        learner: The PPO learner whose settings and network the learned candidates use.
        progress: Progress callback, called as `progress(stage, completed, total)`.
        settings: Fields of `Checks`, such as `epsilon` and `delta`.

    Returns:
        The verdict, with the certified or best profile and every candidate.

    Raises:
        UsageError: An argument is invalid, or `method` is `"exact"` and the game cannot be enumerated.
    """
    specification = Specification.for_game(game, require, maximize, concept)
    learner = require_steerable_learner(learner)
    checks = apply_overrides(Checks(), settings)
    return run_synthesis(game, specification, key, resolve_method(game, method, checks), checks, learner, progress)


def resolve_method(game: BoolRewardWrapper, method: str, checks: Checks) -> Method:
    """Validate `method` and `checks` for `game`. Return `"learn"` for `"auto"` if the exact model does not fit."""
    method = match_name("method", str(method), get_args(Method))
    if checks.nash_method == "none":
        raise UsageError("nash_method is 'none', but synthesis must certify an equilibrium; use the default, auto")
    if checks.requires_exact:
        get_exact_model(game, extended=True)
    if method != "learn":
        try:
            require_stage_games(game)
        except NotEnumerableError as error:
            if method == "exact":
                raise UsageError(f"method 'exact' does not apply: {error.reason}; use method 'learn'") from None
            return "learn"
    return cast(Method, method)


@use_default_numerics()
def run_synthesis(
    game: BoolRewardWrapper,
    specification: Specification,
    key: Array,
    method: Method,
    checks: Checks,
    learner: PPO | None,
    progress: Progress,
) -> Synthesis:
    """Run `synthesize_profile` with validated arguments, and a `method` from `resolve_method`."""
    if specification.concept == "subgame-perfect" and (reason := _explain_missing_exact_check(game, checks)):
        return Synthesis("undecided", f"subgame perfection cannot be certified without an exact check, and {reason}")
    training_key, selection_key = jax.random.split(key)
    selector = Selector(game, specification, selection_key, checks, progress)
    is_found, proof = False, ""
    if method != "learn":
        search = ExactSearch(game, specification, checks.epsilon, progress)
        is_found, proof = any(map(selector.add_round, search.iter_rounds())), search.proof
    if method != "exact" and not (is_found or proof):
        for proposals in iter_learned_candidates(game, specification, training_key, learner, progress):
            if selector.add_round(proposals):
                break

    choice = selector.choose_profile()
    if choice and not choice.candidate.deficiencies:
        result = Synthesis("found", _describe_certificate(game, specification, checks.epsilon))
    elif proof:
        result = Synthesis("impossible", proof)
    else:
        result = Synthesis("undecided", _explain_undecided(game, method))
    if choice is None:
        return result
    return dataclasses.replace(
        result,
        candidates=selector.candidates,
        profile=choice.profile,
        satisfaction=choice.verdicts.satisfaction,
        nash_conv=choice.verdicts.nash_conv,
        checks=choice.checks,
    )


def _explain_missing_exact_check(game: BoolRewardWrapper, checks: Checks) -> str:
    if checks.nash_method in ("search", "hindsight"):
        return f"nash_method is {checks.nash_method!r}"
    try:
        get_exact_model(game, extended=checks.requires_exact)
    except NotEnumerableError as error:
        return error.reason
    return ""


def _describe_certificate(game: BoolRewardWrapper, specification: Specification, epsilon: float) -> str:
    concept = "Nash" if specification.concept == "nash" else "subgame-perfect"
    required = ", ".join(game.agents[agent] for agent in specification.required)
    thresholds = f" that meets the threshold{'s' * (len(specification.required) > 1)} of {required}" if required else ""
    return f"a {concept} equilibrium within epsilon={epsilon:g}{thresholds}"


def _explain_undecided(game: BoolRewardWrapper, method: Method) -> str:
    if method == "learn":
        return "no candidate was certified, and only the exact method can prove that there is none"
    if method == "exact" and (agents := find_partially_observing_agents(game)):
        return (
            f"no proof of impossibility was found, and exact candidates would read state that is hidden from "
            f"{game.agents[agents[0]]}; use method 'learn', or set full_information=true"
        )
    return "no candidate was certified, and no proof of impossibility was found"
