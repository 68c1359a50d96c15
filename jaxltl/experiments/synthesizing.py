"""Running rational synthesis on a task, and storing its result as a run directory."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from msgspec import structs

from jaxltl.catalog.registry import TaskLike
from jaxltl.errors import UsageError, match_name
from jaxltl.experiments.deviations import save_refuting_deviations
from jaxltl.experiments.execution import open_run_directory
from jaxltl.experiments.loading import Run, open_run
from jaxltl.experiments.plan import Plan, make_plan
from jaxltl.experiments.results import build_results_document, build_verified_record
from jaxltl.learners.base import Learner
from jaxltl.storage.locking import OutputPath
from jaxltl.storage.profile_structure import write_profile_structure
from jaxltl.storage.records import SYNTHESIZED, Manifest, VerifiedRecord
from jaxltl.storage.run_directory import MANIFEST, RESULTS, RunDirectory, get_seed_filename
from jaxltl.storage.seed_files import write_record
from jaxltl.storage.synthesis_record import SYNTHESIS, CandidateRecord, SynthesisRecord
from jaxltl.storage.timings import Timings
from jaxltl.synthesis.learned import require_steerable_learner
from jaxltl.synthesis.specification import Specification
from jaxltl.synthesis.synthesize import Synthesis, resolve_method, run_synthesis
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.progress import Progress, ignore_progress
from jaxltl.utils.settings import get_serializable_fields
from jaxltl.verify.batch import Verdicts


@use_default_numerics()
def execute_synthesis(
    task: TaskLike,
    *,
    require: Sequence[str] | None = None,
    maximize: str = "welfare",
    concept: str = "nash",
    method: str = "auto",
    preset: str | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    out: OutputPath = None,
    progress: Progress = ignore_progress,
) -> tuple[Run, SynthesisRecord]:
    """Run `jaxltl synthesize`. The arguments are those of `synthesize_profile` and `jaxltl.run`."""
    is_exact = match_name("method", method, ("auto", "exact", "learn")) == "exact"
    plan = make_plan(task, () if is_exact else "ippo", preset, seeds=1, seed=seed, settings=settings)
    if len(plan.configs) > 1:
        raise UsageError(f"synthesize does not sweep settings; got {' and '.join(plan.configs)}")
    learner = require_steerable_learner(next((config.learner for config in plan.configs.values()), None))
    plan = dataclasses.replace(plan, configs={}, is_synthesized=True)
    game, key = plan.game, jax.random.key(plan.seeds[0])
    specification = Specification.for_game(game, require, maximize, concept)
    resolved_method = resolve_method(game, method, plan.checks)
    with open_run_directory(plan, out, resume=False) as run_directory:
        timings = Timings(run_directory)
        with timings.measure_stage(SYNTHESIZED, "training"):
            result = run_synthesis(game, specification, key, resolved_method, plan.checks, learner, progress)
        timings.save()
        if result.checks:
            plan = _record_episode_counts(run_directory, plan, result.checks.episodes, result.checks.search_episodes)
        records = _store_profile(run_directory, plan, result)
        record = _build_synthesis_record(game.agents, specification, resolved_method, learner, result)
        run_directory.write_json(SYNTHESIS, record)
        run_directory.write_json(RESULTS, structs.replace(build_results_document(plan, records), synthesis=record))
        return open_run(run_directory, plan), record


def _record_episode_counts(run_directory: RunDirectory, plan: Plan, episodes: int, search_episodes: int) -> Plan:
    """Store the episode counts that certification needed, so that `jaxltl verify` has the same statistical power."""
    counts = {"episodes": episodes, "search_episodes": search_episodes}
    manifest = run_directory.read_record(MANIFEST, Manifest)
    run_directory.write_json(MANIFEST, structs.replace(manifest, checks=manifest.checks | counts))
    return plan.with_checks(counts, thresholds={})


def _store_profile(run_directory: RunDirectory, plan: Plan, result: Synthesis) -> list[VerifiedRecord]:
    """Write the profile of `result` and its verdict file, if there is one. Return the records."""
    if result.profile is None or result.satisfaction is None:
        return []
    (seed,) = plan.seeds
    write_profile_structure(run_directory, result.profile)
    run_directory.write_arrays(get_seed_filename("profiles", SYNTHESIZED, seed), result.profile)
    record = build_verified_record(plan, SYNTHESIZED, seed, Verdicts(result.satisfaction, result.nash_conv))
    save_refuting_deviations(run_directory, plan.game, SYNTHESIZED, seed, result.profile, result.nash_conv)
    write_record(run_directory, record)
    return [record]


def _build_synthesis_record(
    agents: Sequence[str],
    specification: Specification,
    method: str,
    learner: Learner[Any, Any] | None,
    result: Synthesis,
) -> SynthesisRecord:
    maximize = specification.maximize
    return SynthesisRecord(
        verdict=result.verdict,
        reason=result.reason,
        require=[agents[agent] for agent in specification.required],
        maximize=agents[maximize] if isinstance(maximize, int) else maximize,
        concept=specification.concept,
        method=method,
        candidates=[
            CandidateRecord(
                name=candidate.name,
                satisfaction=dict(zip(agents, candidate.satisfaction.tolist(), strict=True)),
                score=candidate.score,
                deficiencies=list(candidate.deficiencies),
                nash_conv=candidate.nash_conv,
            )
            for candidate in result.candidates
        ],
        learner_settings=get_serializable_fields(learner.settings) if learner else None,
    )
