"""Checking that a plan can resume a stored run, and preparing the run directory for it."""

import shutil
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from jaxltl.errors import UsageError
from jaxltl.experiments import manifest
from jaxltl.experiments.plan import Plan
from jaxltl.storage.migrations import add_missing_settings
from jaxltl.storage.records import Manifest
from jaxltl.storage.run_directory import MANIFEST, RESULTS, RunDirectory, get_seed_filename
from jaxltl.storage.seed_files import check_profile
from jaxltl.utils.files import PARTIAL_PREFIX

IMPORT_RECORD = "import.json"
"""The file that lists the source of each profile, in a run that `jaxltl import` wrote."""

_BACKUP_PREFIX = "before-extension-"
_IGNORED_KEY_PATHS = {("task_file", "folder"), ("task_file", "content", "settings", "steps")}


def prepare_run_directory(run_directory: RunDirectory, plan: Plan) -> None:
    """Write the manifest of a new run, or check a resumed run and remove the files that must be redone."""
    if run_directory.has_file(MANIFEST):
        extended_labels = check_resumable(run_directory, plan)
        _discard_invalid_profiles(run_directory, plan)
        if not extended_labels:
            return
        _back_up_run(run_directory)
        (run_directory.path / RESULTS).unlink(missing_ok=True)
        for label in extended_labels:
            for seed in plan.seeds:
                (run_directory.path / get_seed_filename("verdicts", label, seed)).unlink(missing_ok=True)
                (run_directory.path / get_seed_filename("profiles", label, seed)).unlink(missing_ok=True)
    run_directory.write_json(MANIFEST, manifest.serialize_plan(plan))


def check_resumable(run_directory: RunDirectory, plan: Plan) -> list[str]:
    """Raise `UsageError` if the game or a setting has changed, and return the labels whose `steps` increased."""
    recorded, current = run_directory.read_record(MANIFEST, Manifest), manifest.serialize_plan(plan)
    if recorded.is_synthesized or run_directory.has_file(IMPORT_RECORD):
        command = "synthesize" if recorded.is_synthesized else "import"
        raise UsageError(f"cannot resume {run_directory.path}: `jaxltl {command}` wrote it; use a new output directory")
    if game_difference := recorded.identity.find_difference(current.identity):
        raise UsageError(
            f"cannot resume {run_directory.path}: {game_difference}; undo that, or use a new output directory"
        )
    for label in recorded.configs.keys() & current.configs.keys():
        # A setting of a user-defined class that the run lacks has no entry among the migrations, and is not compared.
        settings = current.configs[label].settings
        recorded.configs[label].settings = settings | add_missing_settings(
            "learner", recorded.configs[label].settings, settings
        )
    extended_labels, conflicts = [], []
    for path, old_value, new_value in _iter_differences(_get_options(recorded), _get_options(current)):
        name = " ".join(part for part in path if part not in ("arms", "settings")) or "algorithms"
        difference = f"{name} was {_abbreviate_value(old_value)} and is now {_abbreviate_value(new_value)}"
        if path[0] == "arms" and path[2:] == ("settings", "steps") and new_value > old_value:
            extended_labels.append(path[1])
            if schedules := plan.configs[path[1]].learner.settings.schedules():
                conflicts.append(f"{difference}, and the schedule of {' and '.join(schedules)} depends on it")
        else:
            conflicts.append(difference)
    if conflicts:
        raise UsageError(
            f"cannot resume {run_directory.path}: {'; '.join(conflicts[:5])}; "
            "repeat its options, or use a new output directory"
        )
    return extended_labels


def _get_options(record: Manifest) -> dict[str, Any]:
    """Return what must be unchanged for a run to resume, apart from the identity of its game."""
    stored = msgspec.to_builtins(record)
    options = {key: stored[key] for key in ("task", "task_file", "preset", "seeds", "arms", "checks")}
    if record.task_file:
        options["task_file"] = record.task_file | {"content": {"settings": {}} | record.task_file["content"]}
    goals = {
        agent: {"threshold": goal.threshold, "strict": goal.strict, "is_upper_bound": goal.is_upper_bound}
        for agent, goal in record.goals.items()
    }
    return msgspec.to_builtins(options | {"goals": goals})


def _discard_invalid_profiles(run_directory: RunDirectory, plan: Plan) -> None:
    """Rename each damaged or replaced profile, and remove each verdict without a profile, so that both are redone."""
    for label in plan.labels:
        for seed in plan.seeds:
            path = run_directory.path / get_seed_filename("profiles", label, seed)
            if path.exists():
                try:
                    check_profile(run_directory, label, seed)
                    continue
                except UsageError as error:
                    renamed_path = path.replace(path.with_name(f"{path.name}.invalid"))
                    warnings.warn(f"{error}; renamed it to {renamed_path.name} to redo seed {seed}", stacklevel=2)
            (run_directory.path / get_seed_filename("verdicts", label, seed)).unlink(missing_ok=True)


def _iter_differences(
    old_value: Any, new_value: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Yield the key path and both values of each difference between two JSON values."""
    if old_value == new_value or path in _IGNORED_KEY_PATHS:
        return
    if not (isinstance(old_value, Mapping) and isinstance(new_value, Mapping)):
        yield path, old_value, new_value
    elif path == ("arms",) and set(old_value) != set(new_value):
        yield path, list(old_value), list(new_value)
    else:
        for key in {**old_value, **new_value}:
            yield from _iter_differences(old_value.get(key), new_value.get(key), (*path, key))


def _abbreviate_value(value: Any) -> str:
    return text if len(text := repr(value)) <= 60 else f"{text[:40]} ... {text[-15:]}"


def _back_up_run(run_directory: RunDirectory) -> None:
    """Copy the run to a numbered subdirectory, since extending its training will replace its profiles."""
    if any(run_directory.path.glob("profiles/*.safetensors")):
        suffixes = [path.name.removeprefix(_BACKUP_PREFIX) for path in run_directory.path.glob(_BACKUP_PREFIX + "*")]
        name = f"{_BACKUP_PREFIX}{max([0, *map(int, filter(str.isdigit, suffixes))]) + 1}"
        partial_path = run_directory.path / (PARTIAL_PREFIX + name)
        ignored = shutil.ignore_patterns(".*", "checkpoints", "tensorboard", "wandb", _BACKUP_PREFIX + "*")
        shutil.copytree(run_directory.path, partial_path, ignore=ignored, dirs_exist_ok=True)
        partial_path.rename(run_directory.path / name)
