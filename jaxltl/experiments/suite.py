"""Suites: every applicable algorithm on every task, in one output directory with one report."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxltl.catalog import registry
from jaxltl.catalog.reference_config import apply_config_defaults
from jaxltl.catalog.task import Task
from jaxltl.errors import UsageError, match_name
from jaxltl.experiments import execution, manifest, resuming
from jaxltl.experiments.checkpoints import Resources
from jaxltl.experiments.plan import Algorithms, Plan, make_plan, to_algorithm_list
from jaxltl.experiments.results import collect_hoeffding_claims
from jaxltl.experiments.resumed_plan import find_resumed_directory, plan_resumed_run
from jaxltl.learners.registry import ALGORITHMS, AlgorithmLike, find_algorithm
from jaxltl.reporting.certification import TaskClaims
from jaxltl.reporting.page import report
from jaxltl.storage.certificate_records import CERTIFICATION, SuiteCertification
from jaxltl.storage.locking import OutputPath, slugify
from jaxltl.storage.records import FailedRecord, Manifest, SuiteEntry, SuiteIndex
from jaxltl.storage.run_directory import MANIFEST, SUITE, RunDirectory
from jaxltl.storage.seed_files import read_records
from jaxltl.training import distributed
from jaxltl.training.callbacks import Callbacks
from jaxltl.utils.files import WriteError
from jaxltl.utils.numerics import use_default_numerics
from jaxltl.utils.settings import validate_settings
from jaxltl.utils.text_table import TextTable, format_html


@dataclasses.dataclass(frozen=True)
class Suite:
    """The result of `suite`.

    Attributes:
        path: The output directory, which has a run directory for each task.
        cells: An entry for each task and algorithm, with its status.
        report: The path of the HTML report.
    """

    path: Path
    cells: list[SuiteEntry]
    report: Path

    def _repr_html_(self) -> str:
        rows = [(entry.task, entry.algorithm, entry.status, entry.reason) for entry in self.cells]
        table = TextTable(("Task", "Algorithm", "Status", "Reason"), rows, label_column_count=4)
        return format_html(f"Suite in {self.path}", table, f"The results are in {self.report}.")


@use_default_numerics()
def suite(
    tasks: Sequence[registry.TaskLike] | None = None,
    algorithms: Algorithms | None = None,
    *,
    preset: str | None = None,
    seeds: int | None = None,
    seed: int | None = None,
    out: OutputPath = None,
    resume: bool = False,
    checkpoint_seconds: float = Resources.checkpoint_seconds,
    memory: float | None = None,
    progress: execution.Progress = execution.ignore_progress,
    callbacks: Callbacks = (),
    nash_conv_points: int = 0,
    **settings: Any,
) -> Suite:
    """Train and verify each algorithm on each task and write a report, like `jaxltl suite`.

    Args:
        tasks: The tasks, each as in `jaxltl.run`. The default is all installed tasks.
        algorithms: One algorithm or several. The default is all of `ALGORITHMS`.
        preset: The name of the preset. The default is "default".
        seeds: The number of seeds. The default is the preset's.
        seed: The first seed. The default is 0.
        out: The suite's directory, which must be new or empty. The default is `runs/suite`, numbered if that exists.
        resume: Continue the work stored in `out`. Every omitted argument then has its recorded value.
        checkpoint_seconds: The interval between checkpoints.
        memory: The memory limit for training, in GB.
        progress: Progress callback, called as `progress(stage, completed, total)`.
        callbacks, nash_conv_points: As in `jaxltl.run`.
        **settings: The settings of `--set`, such as `steps` and `nash_method`. A sequence for a rate is a sweep.

    Returns:
        The finished suite. An algorithm that fails or does not apply is recorded in its `cells`.
    """
    plans, skipped = plan_suite(tasks, algorithms, preset, seeds, seed, settings, out, resume)
    resources = Resources(checkpoint_seconds, memory, nash_conv_points, callbacks)
    return execute_suite(plans, skipped, out, resume, resources, progress)


def plan_suite(
    tasks: Sequence[registry.TaskLike] | None,
    algorithms: Algorithms | None,
    preset: str | None,
    seeds: int | None,
    seed: int | None,
    settings: Mapping[str, Any],
    out: OutputPath = None,
    resume: bool = False,
) -> tuple[list[Plan], list[SuiteEntry]]:
    """Return a plan for each task that has an applicable algorithm, and the skipped entries."""
    selected_tasks = [registry.task(task) for task in ([tasks] if isinstance(tasks, str) else tasks or ())]
    if resume and (root := find_resumed_directory(out, "suite", SUITE)):
        return _plan_resumed_suite(root, selected_tasks, algorithms, preset, seeds, seed, settings)
    selected_tasks = selected_tasks or list(registry.tasks().values())
    explicit_algorithms = [find_algorithm(algorithm) for algorithm in to_algorithm_list(algorithms or [])]
    preset = preset and match_name("preset", preset, [name for task in selected_tasks for name in task.all_presets])
    if len({slugify(task.name).lower() for task in selected_tasks}) < len(selected_tasks):
        raise UsageError(
            f"two of the tasks {[task.name for task in selected_tasks]} would share a directory; use distinct names"
        )
    plans, skipped = [], []

    def record_skipped(task: str, algorithm: str, reason: str) -> None:
        skipped.append(SuiteEntry(task, algorithm, "skipped", reason))

    for task in selected_tasks:
        task_algorithms, task_preset, _ = apply_config_defaults(task, explicit_algorithms or None, preset, seed)
        selected_algorithms = [find_algorithm(algorithm) for algorithm in task_algorithms or ALGORITHMS]
        if (task_preset := task_preset or "default") in task.all_presets:
            try:
                plans.append(
                    make_plan(
                        task,
                        selected_algorithms,
                        task_preset,
                        seeds,
                        seed,
                        settings,
                        on_unsupported=functools.partial(record_skipped, task.name),
                    )
                )
            except UsageError as error:
                raise UsageError(f"{task.name}: {error}") from None
        else:
            for algorithm in selected_algorithms:
                record_skipped(task.name, algorithm.name, f"the task has no preset {preset}")
    if not any(plan.configs for plan in plans):
        raise UsageError(f"no algorithm applies to any of the tasks: {skipped[0].reason}")
    return [plan for plan in plans if plan.configs], skipped


def _plan_resumed_suite(
    root: RunDirectory,
    explicit_tasks: Sequence[Task],
    algorithms: Algorithms | None,
    preset: str | None,
    seeds: int | None,
    seed: int | None,
    settings: Mapping[str, Any],
) -> tuple[list[Plan], list[SuiteEntry]]:
    """Plan the recorded entries of a suite. Skipped entries stay skipped."""
    index, tasks = root.read_record(SUITE, SuiteIndex), {task.name: task for task in explicit_tasks}
    recorded_names = list(dict.fromkeys(entry.task for entry in index.cells))
    if tasks and set(tasks) != set(recorded_names):
        raise UsageError(f"cannot resume {root.path}: its tasks were {recorded_names} and are now {list(tasks)}")
    skipped = [entry for entry in index.cells if entry.status == "skipped"]
    manifests = {
        name: root.read_record(f"{slugify(name)}/{MANIFEST}", Manifest)
        for name in recorded_names
        if root.has_file(f"{slugify(name)}/{MANIFEST}")
    }
    plans = []
    for name in dict.fromkeys(entry.task for entry in index.cells if entry.status != "skipped"):
        recorded = manifests.get(name)
        task = tasks.get(name) or registry.get_installed_task(name)
        if task is None:
            raise UsageError(f"cannot resume {root.path}: its task {name!r} is not installed; pass its tasks again")
        algorithm_names = [entry.algorithm for entry in index.cells if entry.task == name]
        skipped_names = [entry.algorithm for entry in skipped if entry.task == name]
        # An explicit setting may belong only to an algorithm that is skipped, so those are planned too.
        default_algorithms: list[AlgorithmLike] = [
            algorithm for algorithm in algorithm_names if algorithm in ALGORITHMS or algorithm not in skipped_names
        ]
        if not algorithms and (
            custom_names := [algorithm for algorithm in default_algorithms if algorithm not in ALGORITHMS]
        ):
            raise UsageError(f"cannot resume {root.path}: {custom_names} are not built in; pass its algorithms again")
        selected_algorithms = algorithms or default_algorithms
        if recorded:
            plan = plan_resumed_run(
                recorded, task, selected_algorithms, preset, seeds, seed, settings, on_unsupported=lambda *_: None
            )
        else:  # The suite stopped before this task's manifest was written. Its tasks share a preset and a first seed.
            sibling = next(iter(manifests.values()), None)
            task_preset = preset or (sibling.preset if sibling else None)
            first_seed = sibling.seeds[0] if sibling and seed is None else seed
            plan = make_plan(
                task, selected_algorithms, task_preset, seeds, first_seed, settings, on_unsupported=lambda *_: None
            )
        configs = {
            label: config for label, config in plan.configs.items() if config.algorithm.name not in skipped_names
        }
        plans.append(dataclasses.replace(plan, configs=configs))
    return plans, skipped


def execute_suite(
    plans: Sequence[Plan],
    skipped: Sequence[SuiteEntry],
    out: OutputPath,
    resume: bool,
    resources: Resources,
    progress: execution.Progress,
) -> Suite:
    """Execute `plans`, updating suite.json after each algorithm, and write the report."""
    resources, directory_names = validate_settings(resources), [slugify(plan.task.name) for plan in plans]
    entries = {
        (plan.task.name, name): SuiteEntry(plan.task.name, name, "waiting")
        for plan in plans
        for name in plan.configs_by_algorithm
    }

    def write_index(directory: RunDirectory) -> None:
        if distributed.is_leader():
            directory.write_json(SUITE, SuiteIndex(directory_names, [*entries.values(), *skipped]))

    def prepare_directory(directory: RunDirectory) -> None:
        if (
            directory.has_file(SUITE)
            and (recorded_names := directory.read_record(SUITE, SuiteIndex).run_directories) != directory_names
        ):
            raise UsageError(
                f"cannot resume {directory.path}: its tasks were {recorded_names} and are now {directory_names}"
            )
        for plan, name in zip(plans, directory_names, strict=True):
            if directory.has_file(f"{name}/{MANIFEST}"):
                resuming.check_resumable(RunDirectory(directory.path / name), plan)
        write_index(directory)
        # Record the settings of every task now, so that those not yet started also resume with them.
        for plan, name in zip(plans, directory_names, strict=True):
            if not directory.has_file(f"{name}/{MANIFEST}"):
                directory.write_json(f"{name}/{MANIFEST}", manifest.serialize_plan(plan))

    with execution.lock_shared_directory(out, "suite", SUITE if resume else None, prepare_directory) as root:
        for plan, name in zip(plans, directory_names, strict=True):
            with execution.open_run_directory(plan, root.path / name, resume=True) as directory:
                for algorithm in plan.configs_by_algorithm:
                    progress("cells", list(entries).index((plan.task.name, algorithm)), len(entries))
                    entries[plan.task.name, algorithm] = _execute_entry(directory, plan, algorithm, resources, progress)
                    write_index(root)
                execution.finalize_run(directory, plan)
            jax.clear_caches()  # Each task's programs take hundreds of MB, and no other task can use them.
        progress("cells", len(entries), len(entries))
        with distributed.synchronize_processes():
            if distributed.is_leader() and (tasks := read_suite_claims(root.path, plans)):
                profile_count = sum(task.profile_count for task in tasks)
                certificates = {task.title: task.certify(profile_count) for task in tasks}
                root.write_json(CERTIFICATION, SuiteCertification(certificates))
            report_path = report(root.path) if distributed.is_leader() else root.path / "report.html"
    return Suite(root.path, [*entries.values(), *skipped], report_path)


def read_suite_claims(path: Path, plans: Sequence[Plan]) -> list[TaskClaims]:
    """Read the claims of those `plans` of the suite in `path` that use Hoeffding intervals."""
    return [
        claims
        for plan in plans
        for claims in collect_hoeffding_claims(
            plan, read_records(RunDirectory(path / slugify(plan.task.name)), plan.labels, plan.seeds)
        )
    ]


def _execute_entry(
    directory: RunDirectory, plan: Plan, algorithm: str, resources: Resources, progress: execution.Progress
) -> SuiteEntry:
    """Train and verify one algorithm of `plan`. Any error except `WriteError` is returned as a failed entry."""

    def report_task_progress(stage: str, completed: int, total: int) -> None:
        progress(f"{plan.task.name}: {stage}", completed, total)

    try:
        execution.train_and_verify(
            directory, plan, plan.configs_by_algorithm[algorithm], resources, report_task_progress
        )
    except WriteError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        return SuiteEntry(plan.task.name, algorithm, "failed", reason)
    records = read_records(directory, [config.label for config in plan.configs_by_algorithm[algorithm]], plan.seeds)
    failures = [f"seed {record.seed}: {record.failed}" for record in records if isinstance(record, FailedRecord)]
    return SuiteEntry(plan.task.name, algorithm, "failed" if failures else "done", "; ".join(failures[:3]))
