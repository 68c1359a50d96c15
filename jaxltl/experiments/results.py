"""Verifying a run's profiles, and the records that go into `results.json`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import msgspec
import numpy as np

from jaxltl.experiments.plan import Plan
from jaxltl.game.game import BoolRewardWrapper
from jaxltl.game.profile import Profile
from jaxltl.game.teams import get_team_by_member
from jaxltl.reporting.certification import TaskClaims
from jaxltl.storage.records import (
    AgentGain,
    AgentSatisfaction,
    AgentSubgameGain,
    DiagnosisRecord,
    FailedRecord,
    JointOutcome,
    JointRecord,
    NashConvRecord,
    Record,
    ResultsDocument,
    VerifiedRecord,
    parse_record,
)
from jaxltl.synthesis.efficiency import find_cooperative_improvement
from jaxltl.utils.settings import get_serializable_fields
from jaxltl.verify.batch import Verdicts, verify_profiles
from jaxltl.verify.diagnosis import Diagnosis, diagnose
from jaxltl.verify.exact.values import NonFinitePolicyError
from jaxltl.verify.nash_conv import NashConv, SubgameGains
from jaxltl.verify.responder import ResponderOptions
from jaxltl.verify.satisfaction import Satisfaction

_VERIFICATION_BATCH_SIZE = 32
_DIVERGED_MESSAGE = "training diverged to values that are not finite"

NashConvCallback = Callable[[int, Profile, NashConv | None], None]
"""Called as `callback(seed, profile, nash_conv)` before a seed's record is yielded. The record has no policies."""


def has_diverged(profile: Profile) -> bool:
    """Return whether any array of `profile` contains NaN or infinity."""
    return not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(profile))


def verify_config(
    plan: Plan,
    label: str,
    profiles: Mapping[int, Profile],
    seeds: Sequence[int],
    callback: NashConvCallback | None = None,
    options: ResponderOptions | None = None,
) -> Iterator[Record]:
    """Verify the profiles of `label`, and yield one record per seed. A seed that diverged gets a `FailedRecord`."""
    options = options or plan.get_responder_options(label)
    for start in range(0, len(seeds), _VERIFICATION_BATCH_SIZE):
        batch_seeds = seeds[start : start + _VERIFICATION_BATCH_SIZE]
        finite_profiles = {seed: profile for seed in batch_seeds if not has_diverged(profile := profiles[seed])}
        records = _verify_batch(plan, label, finite_profiles, callback, options)
        for seed in batch_seeds:
            yield records.get(seed) or build_failed_record(plan, label, seed, _DIVERGED_MESSAGE)


def build_failed_record(plan: Plan, label: str, seed: int, reason: str) -> FailedRecord:
    """Return the record of a seed that has no verdicts, because of `reason`."""
    return FailedRecord(**_get_common_fields(plan, label, seed), failed=reason)


def _get_common_fields(plan: Plan, label: str, seed: int) -> dict[str, Any]:
    config = plan.configs.get(label)
    return {
        "algorithm": config.algorithm.name if config else label,
        "label": label,
        "rates": dict(config.rates) if config else {},
        "seed": seed,
        "steps": config.learner.settings.num_updates * config.learner.settings.steps_per_update if config else 0,
        "full_information": plan.game.full_information,
    }


def _verify_batch(
    plan: Plan,
    label: str,
    profiles: Mapping[int, Profile],
    callback: NashConvCallback | None,
    options: ResponderOptions,
) -> dict[int, VerifiedRecord]:
    """Return the records by seed, omitting each seed whose policy outputs are not finite."""
    game, checks, keys = plan.game, plan.checks, [jax.random.key(seed) for seed in profiles]
    try:
        verdicts = verify_profiles(game, list(profiles.values()), keys, checks, options)
    except NonFinitePolicyError:
        # Finite parameters can still overflow in use. Only the seeds that do so have failed.
        retried_seeds = list(profiles) if len(profiles) > 1 else []
        retries = [_verify_batch(plan, label, {seed: profiles[seed]}, callback, options) for seed in retried_seeds]
        return {seed: record for result in retries for seed, record in result.items()}
    records = {}
    for (seed, profile), key, verification in zip(profiles.items(), keys, verdicts, strict=True):
        satisfaction = verification.satisfaction
        records[seed] = build_verified_record(plan, label, seed, verification)
        if not plan.is_synthesized and (cooperative_mean := find_cooperative_improvement(game, verification)):
            records[seed].cooperative_mean = cooperative_mean
        if np.any((satisfaction.estimate < checks.diagnose_below) & (satisfaction.margin < 0)):
            diagnosis = diagnose(game, profile, key, episodes=checks.diagnosis_episodes)
            records[seed].diagnosis = build_diagnosis_record(diagnosis)
        if callback:
            callback(seed, profile, verification.nash_conv)
    return records


def build_verified_record(plan: Plan, label: str, seed: int, verdicts: Verdicts) -> VerifiedRecord:
    """Convert one profile's `verdicts` to their stored form."""
    return VerifiedRecord(
        **_get_common_fields(plan, label, seed),
        satisfaction=_build_satisfaction_records(plan.game, verdicts.satisfaction),
        joint=_build_joint_record(verdicts.satisfaction),
        nash_conv=None if verdicts.nash_conv is None else _build_nash_conv_record(plan.game, verdicts.nash_conv),
    )


def build_diagnosis_record(diagnosis: Diagnosis) -> DiagnosisRecord:
    """Convert the result of `diagnose` to its stored form."""
    return msgspec.convert(dataclasses.asdict(diagnosis), DiagnosisRecord)


def build_results_document(plan: Plan, records: Sequence[Record | Mapping[str, Any]]) -> ResultsDocument:
    """Return the content of results.json for `records`."""
    document = ResultsDocument(
        plan.task.name, plan.preset, get_serializable_fields(plan.checks), msgspec.to_builtins(records)
    )
    for claims in collect_hoeffding_claims(plan, list(map(parse_record, document.runs))):
        document.certification = claims.certify(claims.profile_count)
    return document


def collect_hoeffding_claims(plan: Plan, records: Sequence[Record]) -> list[TaskClaims]:
    """Return a list of the claims of `plan`, which is empty unless it uses Hoeffding intervals."""
    if plan.checks.satisfaction_interval != "hoeffding":
        return []
    seed_counts = dict.fromkeys(plan.labels, len(plan.seeds))
    records_by_label = {label: [record for record in records if record.label == label] for label in plan.labels}
    return [TaskClaims(plan.task.name, plan.game.requirements, plan.checks.delta, seed_counts, records_by_label)]


def _build_satisfaction_records(game: BoolRewardWrapper, satisfaction: Satisfaction) -> dict[str, AgentSatisfaction]:
    return {
        agent: AgentSatisfaction(
            estimate=float(satisfaction.estimate[index]),
            low=float(satisfaction.low[index]),
            high=float(satisfaction.high[index]),
            verdict=satisfaction.verdicts[index],
            method=satisfaction.method,
            threshold=game.requirements[index].threshold,
            margin=float(satisfaction.margin[index]),
            sampled=float(satisfaction.sampled[index]),
            hoeffding=[float(satisfaction.hoeffding_low[index]), float(satisfaction.hoeffding_high[index])],
        )
        for index, agent in enumerate(game.agents)
    }


def _build_joint_record(satisfaction: Satisfaction) -> JointRecord:
    outcomes = [JointOutcome(list(agents), count) for agents, count in satisfaction.joint_outcomes.items()]
    return JointRecord(
        satisfaction.joint_verdict,
        satisfaction.episodes,
        outcomes,
        satisfaction.exclusive_violations,
        satisfaction.note,
        satisfaction.joint_margin,
    )


def _build_subgame_record(subgame: SubgameGains, index: int) -> AgentSubgameGain:
    return AgentSubgameGain(
        gain=float(subgame.gains[index]),
        low=float(subgame.low[index]),
        high=float(subgame.high[index]),
        is_upper_bound=bool(subgame.is_upper_bound[index]),
    )


def _build_nash_conv_record(game: BoolRewardWrapper, nash_conv: NashConv) -> NashConvRecord:
    team_by_member = get_team_by_member(game.teams)
    agents = {
        agent: AgentGain(
            best_response=float(nash_conv.best_response[index]),
            gain=float(nash_conv.gains[index]),
            low=float(nash_conv.gain_low[index]),
            high=float(nash_conv.gain_high[index]),
            low_source=nash_conv.gain_low_sources[index],
            high_source=nash_conv.gain_high_sources[index],
            subgame=_build_subgame_record(nash_conv.subgame, index) if nash_conv.subgame else msgspec.UNSET,
            team=team_by_member.get(agent, msgspec.UNSET),
        )
        for index, agent in enumerate(game.agents)
    }
    return NashConvRecord(
        float(nash_conv.low),
        float(nash_conv.high),
        nash_conv.method,
        nash_conv.verdict,
        nash_conv.epsilon,
        nash_conv.note,
        agents,
    )
