"""Satisfaction and NashConv of several profiles, computed from shared exact values."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.utils.host_errors import unwrap_host_errors
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.verify.checks import Checks
from jaxltl.verify.exact.values import ExactResult, try_compute_exact_values
from jaxltl.verify.nash_conv import NashConv, measure_nash_conv, withhold_nash_verdict
from jaxltl.verify.nash_conv_request import NashConvRequest
from jaxltl.verify.playability import explain_unplayable
from jaxltl.verify.responder import ResponderOptions
from jaxltl.verify.satisfaction import Satisfaction, measure_satisfactions, withhold_satisfaction_verdicts


@dataclasses.dataclass(frozen=True)
class Verdicts:
    """The results for one profile. `nash_conv` is `None` if `Checks.nash_method` is "none"."""

    satisfaction: Satisfaction
    nash_conv: NashConv | None


@use_default_numerics()
@unwrap_host_errors()
def verify_profiles(
    game: BoolRewardWrapper,
    profiles: Sequence[Profile],
    keys: Sequence[Array],
    checks: Checks,
    responder_options: ResponderOptions,
) -> list[Verdicts]:
    """Verify `profiles` of one pytree structure, such as the seeds of one algorithm, each with its entry of `keys`."""
    if not profiles:
        return []
    trace_digest = profiles[0].bind(game).trace_digest
    profiles = [Profile.for_game(game, profile.get_ordered_policies(game), trace_digest) for profile in profiles]
    uses_exact_satisfaction = checks.satisfaction_method != "sampled"
    uses_exact_nash = checks.nash_method in ("auto", "exact")
    exact_results = not_attempted = [ExactResult()] * len(profiles)
    if uses_exact_satisfaction or uses_exact_nash:
        exact_results = [try_compute_exact_values(game, profile, checks.requires_exact) for profile in profiles]
    exact_values = [exact.values if uses_exact_satisfaction else None for exact in exact_results]
    satisfactions = measure_satisfactions(game, profiles, keys, checks, exact_values)
    reasons = [explain_unplayable(game, profile, extended=checks.requires_exact) for profile in profiles]
    satisfactions = list(map(withhold_satisfaction_verdicts, satisfactions, reasons, strict=True))
    if checks.nash_method == "none":
        return [Verdicts(satisfaction, None) for satisfaction in satisfactions]
    exact_results = exact_results if uses_exact_nash else not_attempted
    nash_convs: dict[int, NashConv] = {}
    # The memories of one profile may be enumerable when those of another are not.
    for failure_reason in dict.fromkeys(exact.failure_reason for exact in exact_results):
        indices = [index for index, exact in enumerate(exact_results) if exact.failure_reason == failure_reason]
        group_profiles, group_keys = [profiles[index] for index in indices], [keys[index] for index in indices]
        group_results = [exact_results[index] for index in indices]
        measured = measure_nash_conv(
            NashConvRequest(game, group_profiles, group_keys, checks, group_results, responder_options)
        )
        nash_convs |= zip(indices, measured, strict=True)
    return [
        Verdicts(satisfaction, withhold_nash_verdict(nash_convs[index], reasons[index]))
        for index, satisfaction in enumerate(satisfactions)
    ]
