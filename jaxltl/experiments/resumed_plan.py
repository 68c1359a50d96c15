"""The plan of a resumed run: its manifest, overridden by the explicit arguments."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

from jaxltl.catalog import registry
from jaxltl.catalog.reference_config import restore_config_task
from jaxltl.catalog.task import Preset, Task
from jaxltl.catalog.task_file import list_import_paths
from jaxltl.errors import UsageError
from jaxltl.experiments.manifest import get_recorded_settings, restore_goals, restore_preset
from jaxltl.experiments.plan import Algorithms, Plan, RecordedDefaults, make_plan, to_algorithm_list
from jaxltl.learners.registry import ALGORITHMS, Algorithm, find_algorithm
from jaxltl.storage.locking import OutputPath, resolve_resumed_path
from jaxltl.storage.records import Manifest, TrainingConfigRecord
from jaxltl.storage.run_directory import MANIFEST, RunDirectory


def find_resumed_directory(out: OutputPath, name: str, index_file: str) -> RunDirectory | None:
    """Return the directory that `lock_output_directory` would resume, or None if it has no `index_file`."""
    run_directory = RunDirectory(resolve_resumed_path(out, name))
    return run_directory if run_directory.has_file(index_file) else None


def plan_run(
    task: registry.TaskLike,
    algorithms: Algorithms | None = None,
    preset: str | None = None,
    seeds: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    network: nn.Module | None = None,
    out: OutputPath = None,
    resume: bool = False,
) -> Plan:
    """Call `plan_resumed_run` if `resume` is set and `out` holds a run, and otherwise `make_plan`."""
    task = registry.task(task)
    if resume and (run_directory := find_resumed_directory(out, task.name, MANIFEST)):
        recorded = run_directory.read_record(MANIFEST, Manifest)
        if recorded.task != task.name:
            raise UsageError(f"cannot resume {run_directory.path}: task was {recorded.task!r} and is now {task.name!r}")
        return plan_resumed_run(recorded, task, algorithms, preset, seeds, seed, settings or {}, network)
    return make_plan(task, algorithms, preset, seeds, seed, settings, network)


def plan_resumed_run(
    recorded: Manifest,
    task: Task,
    algorithms: Algorithms | None,
    preset: str | None,
    seeds: int | None,
    seed: int | None,
    settings: Mapping[str, Any],
    network: nn.Module | None = None,
    on_unsupported: Callable[[str, str], None] | None = None,
) -> Plan:
    """Call `make_plan` with the manifest `recorded` as the source of every value that is None or not in `settings`.

    Returns:
        A plan that differs from the manifest only where the arguments or a user-defined task contradict it.
        `resuming.check_resumable` refuses those differences.
    """
    task = restore_config_task(task, recorded.task_file, registry.find_installed_task)
    defaults = restore_preset(recorded, task, _select_env_fields(recorded))
    records = {record.algorithm: record for record in recorded.configs.values()}
    if algorithms is None:
        selected = [find_recorded_algorithm(record, defaults) for record in records.values()]
    else:
        selected = [find_algorithm(algorithm) for algorithm in to_algorithm_list(algorithms)]
    learner_settings = {
        algorithm.name: get_recorded_settings(records[algorithm.name], algorithm)
        for algorithm in selected
        if algorithm.name in records
    }
    # The recorded hyperparameter sweep is repeated as if it had been passed again.
    implicit_settings: dict[str, Any] = {}
    for record in recorded.configs.values():
        for name, value in record.rates.items() if record.algorithm in learner_settings else ():
            if value not in (values := implicit_settings.setdefault(f"learner.{name}", [])):
                values.append(value)
    # Raising `steps` in the task file extends a run, as --steps does.
    if selected and (steps := _get_file_steps(task.file)) not in (None, _get_file_steps(recorded.task_file)):
        implicit_settings["learner.steps"] = steps
    return make_plan(
        task,
        selected,
        recorded.preset if preset is None else preset,
        seeds,
        recorded.seeds[0] if seed is None else seed,
        implicit_settings | dict(settings),
        network,
        on_unsupported,
        RecordedDefaults(
            dataclasses.replace(defaults, seeds=len(recorded.seeds)),
            learner_settings,
            functools.partial(restore_goals, recorded, restore_thresholds=not _is_user_defined(recorded)),
        ),
    )


def _get_file_steps(task_file: Mapping[str, Any] | None) -> Any:
    return task_file["content"].get("settings", {}).get("steps") if task_file else None


def _is_user_defined(recorded: Manifest) -> bool:
    """Return whether the task comes from the user's code, where an edit is explicit and not a change of a default."""
    return not recorded.task_is_installed and (
        recorded.task_file is None or bool(list_import_paths(recorded.task_file))
    )


def _select_env_fields(recorded: Manifest) -> dict[str, Any]:
    """Return the recorded fields to restore. An edit to a user's environment is kept, so that it is refused."""
    if recorded.env_overrides is None or not _is_user_defined(recorded):
        return recorded.env
    return {name: value for name, value in recorded.env.items() if name in recorded.env_overrides}


def find_recorded_algorithm(record: TrainingConfigRecord, preset: Preset) -> Algorithm:
    """Find a recorded config's algorithm without importing any code that the manifest names."""
    if preset.algorithm is not None and (algorithm := find_algorithm(preset.algorithm)).name == record.algorithm:
        return algorithm
    if record.built_in and record.algorithm in ALGORITHMS:
        return ALGORITHMS[record.algorithm]
    raise UsageError(
        f"the run used the user-defined algorithm {record.source or record.algorithm!r}; pass it again with --algorithm"
    )
