"""Executing a plan: training or solving, verification, and writing the results."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from jaxltl.catalog.registry import TaskLike
from jaxltl.errors import TrainingInterruptedError, UsageError
from jaxltl.experiments import resuming
from jaxltl.experiments.checkpoints import Resources, train_with_checkpoints
from jaxltl.experiments.deviations import save_refuting_deviations
from jaxltl.experiments.loading import Run, find_read_errors, open_profiles, open_run
from jaxltl.experiments.nash_conv_tracking import check_nash_conv_tracking
from jaxltl.experiments.plan import Algorithms, Plan, TrainingConfig
from jaxltl.experiments.results import build_results_document, verify_config
from jaxltl.experiments.resumed_plan import find_resumed_directory, plan_run
from jaxltl.experiments.trained_states import get_stored_responder_options
from jaxltl.reporting.comparison_groups import read_comparison_groups
from jaxltl.reporting.figures import draw_curves
from jaxltl.reporting.training_figures import NASH_CONV, draw_training_overview
from jaxltl.storage.locking import OutputPath, lock_output_directory
from jaxltl.storage.records import SOLVED, ResultsDocument
from jaxltl.storage.run_directory import MANIFEST, RESULTS, RunDirectory, get_seed_filename
from jaxltl.storage.seed_files import read_records, write_record
from jaxltl.storage.timings import Timings
from jaxltl.training import distributed
from jaxltl.training.callbacks import Callbacks
from jaxltl.training.trainer import TrainingJob
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.progress import Progress, ignore_progress
from jaxltl.utils.settings import validate_settings
from jaxltl.verify.exact.solve import require_solvable_model, solve
from jaxltl.verify.exact.values import require_model
from jaxltl.verify.responder import check_simulator_methods
from jaxltl.verify.teams.gains import check_team_sizes

_INTERRUPTED_FIGURE, _NASH_CONV_FIGURE = "interrupted.png", "nash_conv.png"


@use_default_numerics()
def run(
    task: TaskLike,
    algorithms: Algorithms | None = None,
    *,
    preset: str | None = None,
    seeds: int | None = None,
    seed: int | None = None,
    network: nn.Module | None = None,
    out: OutputPath = None,
    resume: bool = False,
    checkpoint_seconds: float = Resources.checkpoint_seconds,
    memory: float | None = None,
    progress: Progress = ignore_progress,
    callbacks: Callbacks = (),
    nash_conv_points: int = 0,
    **settings: Any,
) -> Run:
    """Train on a task, verify the profiles and store the results, like `jaxltl run`.

    Args:
        task: The name of an installed task, the path of a task file, or a `Task`.
        algorithms: One algorithm or several, each as in `jaxltl.learner`. The default is the preset's.
        preset: The name of the preset. The default is "default".
        seeds: The number of seeds. The default is the preset's.
        seed: The first seed. The default is 0.
        network: A Flax module that replaces each algorithm's default network.
        out: The run directory, which must be new or empty. The default is `runs/TASK`, numbered if that exists.
        resume: Continue the work stored in `out`. Every omitted argument then has its recorded value.
        checkpoint_seconds: The interval between checkpoints.
        memory: The memory limit for training, in GB.
        progress: Progress callback, called as `progress(stage, completed, total)`.
        callbacks: Functions or `Callback`s, which receive each seed's metrics as `TrainingChunk`s during training.
        nash_conv_points: Record the exact NashConv before training and after this many equal intervals of it.
        **settings: The settings of `--set`, such as `steps` and `nash_method`. A sequence for a rate is a sweep.

    Returns:
        The finished run.
    """
    plan = plan_run(task, algorithms, preset, seeds, seed, settings, network, out, resume)
    return execute_plan(plan, out, resume, Resources(checkpoint_seconds, memory, nash_conv_points, callbacks), progress)


def execute_plan(
    plan: Plan, out: OutputPath, resume: bool, resources: Resources, progress: Progress = ignore_progress
) -> Run:
    """Train and verify every config of `plan` in `out`. A resumed plan without configs goes to `execute_solve`."""
    if not plan.configs:
        if resume and find_resumed_directory(out, plan.task.name, MANIFEST):
            return execute_solve(plan, out, progress, resume)
        raise UsageError("algorithms is empty; name at least one, or omit it to use the preset's")
    resources = validate_settings(resources)
    check_plan_executable(plan, resources.nash_conv_points)
    with open_run_directory(plan, out, resume) as run_directory:
        for configs in plan.configs_by_algorithm.values():
            train_and_verify(run_directory, plan, configs, resources, progress)
        _write_results(run_directory, plan, plan.labels)
        return finalize_run(run_directory, plan)


def check_plan_executable(plan: Plan, nash_conv_points: int = 0) -> None:
    """Raise the `UsageError` that solving or verifying `plan` would raise, before any training or output."""
    if not plan.configs:
        require_solvable_model(plan.game)
        return
    if plan.checks.nash_method != "none":
        check_simulator_methods(plan.game, plan.checks)
        check_team_sizes(plan.game)
    if plan.checks.requires_exact:
        for config in plan.configs.values():
            require_model(plan.game, config.learner.profile_shapes(), extended=True)
    for config in plan.configs.values() if nash_conv_points else ():
        check_nash_conv_tracking(plan, config)


@contextlib.contextmanager
def lock_shared_directory(
    out: OutputPath, name: str, index_file: str | None, prepare: Callable[[RunDirectory], None]
) -> Iterator[RunDirectory]:
    """Multi-process `lock_output_directory`. The leader holds the lock and calls `prepare` while the others wait."""
    if out is None and jax.distributed.is_initialized():
        raise UsageError("several processes need --out, a directory that all their hosts share")
    with contextlib.ExitStack() as stack:
        with distributed.synchronize_processes():
            if distributed.is_leader():
                run_directory = stack.enter_context(lock_output_directory(out, name, index_file))
                prepare(run_directory)
            else:
                run_directory = RunDirectory(Path(out or "").expanduser())
        with distributed.synchronize_processes():
            if not any(run_directory.path.glob("*.json")):
                raise UsageError(f"{out} is not the directory that process 0 writes; set --out to a shared directory")
        yield run_directory


def open_run_directory(plan: Plan, out: OutputPath, resume: bool) -> contextlib.AbstractContextManager[RunDirectory]:
    """Lock the run directory of `plan`, and write or check its manifest."""
    return lock_shared_directory(
        out, plan.task.name, MANIFEST if resume else None, functools.partial(resuming.prepare_run_directory, plan=plan)
    )


def train_and_verify(
    run_directory: RunDirectory, plan: Plan, configs: Sequence[TrainingConfig], resources: Resources, progress: Progress
) -> None:
    """Train and verify the unfinished jobs of `configs`, which all have the same algorithm."""
    name = configs[0].algorithm.name
    jobs = distributed.get_local_shard(
        [TrainingJob(config.learner, seed, config.label) for config in configs for seed in plan.seeds]
    )
    with _draw_curves_if_interrupted(run_directory), distributed.synchronize_processes():
        timings, training_progress = Timings(run_directory), functools.partial(progress, f"training {name}")
        train_with_checkpoints(run_directory, plan, jobs, resources, timings, training_progress)
        for config in configs:
            seeds = [job.seed for job in jobs if job.config_label == config.label]
            _verify_seeds(run_directory, plan, config.label, seeds, timings, progress)
    _write_results(run_directory, plan, [config.label for config in configs])


@contextlib.contextmanager
def _draw_curves_if_interrupted(run_directory: RunDirectory) -> Iterator[None]:
    try:
        yield
    except TrainingInterruptedError as interruption:
        if distributed.is_leader() and (figure := draw_training_overview(run_directory, is_interrupted=True)):
            run_directory.write(_INTERRUPTED_FIGURE, figure.savefig)
            message = f"{interruption}. The curves so far are in {_INTERRUPTED_FIGURE}"
            raise TrainingInterruptedError(message, interruption.signal) from None
        raise


def _verify_seeds(
    run_directory: RunDirectory, plan: Plan, label: str, seeds: Sequence[int], timings: Timings, progress: Progress
) -> None:
    """Write a verdict file for each of `seeds` that has none."""
    verified_seeds = {record.seed for record in read_records(run_directory, [label], seeds)}
    seeds = [seed for seed in seeds if seed not in verified_seeds]
    if not seeds:
        return
    progress(f"verifying {label}", 0, len(seeds))
    profiles = open_profiles(run_directory, dataclasses.replace(plan, seeds=tuple(seeds)), label)
    errors = find_read_errors(profiles)
    with timings.measure_stage(plan.configs[label].algorithm.name if plan.configs else label, "verifying"):
        save_deviations = functools.partial(save_refuting_deviations, run_directory, plan.game, label)
        options = get_stored_responder_options(run_directory, plan, label)
        records = verify_config(
            plan, label, profiles, [seed for seed in profiles if seed not in errors], save_deviations, options
        )
        for completed, record in enumerate(records, start=1):
            write_record(run_directory, record)
            progress(f"verifying {label}", completed, len(seeds))
    timings.save()
    if errors:
        raise UsageError(f"{'; '.join(errors.values())}; restore that file, or remove it to redo its seed")


def _write_results(run_directory: RunDirectory, plan: Plan, completed_labels: Collection[str]) -> None:
    """Gather the verdicts into results.json, which must have a record for every seed of `completed_labels`."""
    with distributed.synchronize_processes():
        if not distributed.is_leader():
            return
        records = read_records(run_directory, plan.labels, plan.seeds)
        expected = {(label, seed) for label in completed_labels for seed in plan.seeds}
        if missing := sorted(expected - {(record.label, record.seed) for record in records}):
            raise UsageError(
                f"cannot write {run_directory.path / RESULTS}: {len(missing)} of {len(expected)} verdict files "
                f"are missing or damaged, such as {get_seed_filename('verdicts', *missing[0])}; check that "
                "every host writes to this directory, and repeat the command with --resume"
            )
        document = build_results_document(plan, records)
        stored = run_directory.try_read_record(RESULTS, ResultsDocument)
        if stored is None or stored.runs != document.runs:
            for name in ("curves.png", _NASH_CONV_FIGURE, _INTERRUPTED_FIGURE):
                (run_directory.path / name).unlink(missing_ok=True)
            run_directory.write_json(RESULTS, document)


def finalize_run(run_directory: RunDirectory, plan: Plan) -> Run:
    """Draw the figures that are missing, and open the run."""
    with distributed.synchronize_processes():
        if distributed.is_leader() and not run_directory.has_file("curves.png"):
            (group,) = read_comparison_groups([run_directory.path])
            run_directory.write("curves.png", draw_curves(group).savefig)
        is_missing = run_directory.list_files(NASH_CONV) and not run_directory.has_file(_NASH_CONV_FIGURE)
        if distributed.is_leader() and is_missing and (figure := draw_training_overview(run_directory, "column")):
            run_directory.write(_NASH_CONV_FIGURE, figure.savefig)
    return open_run(run_directory, plan)


def execute_solve(plan: Plan, out: OutputPath, progress: Progress = ignore_progress, resume: bool = False) -> Run:
    """Compute an equilibrium from the exact model, then store and verify it like a trained profile."""
    if not (resume and find_resumed_directory(out, plan.task.name, MANIFEST)):
        check_plan_executable(plan)
    with open_run_directory(plan, out, resume) as run_directory:
        timings, (seed,) = Timings(run_directory), plan.seeds
        if not run_directory.has_file(profile_file := get_seed_filename("profiles", SOLVED, seed)):
            progress("solving", 0, 1)
            with timings.measure_stage(SOLVED, "training"):
                run_directory.write_arrays(profile_file, solve(plan.game))
            progress("solving", 1, 1)
        _verify_seeds(run_directory, plan, SOLVED, [seed], timings, progress)
        _write_results(run_directory, plan, [SOLVED])
        return open_run(run_directory, plan)
