"""Finding a task: among the installed ones, or in a task file."""

import difflib
import functools
import importlib.metadata
import os
from collections.abc import Mapping
from pathlib import Path

from jaxltl.catalog.reference_config import is_config_path, read_config_task
from jaxltl.catalog.task import Task
from jaxltl.catalog.task_family import TaskFamily, build_family_task, get_family_task
from jaxltl.catalog.task_file import read_task_file
from jaxltl.errors import UsageError, format_suggestion

TaskLike = str | os.PathLike[str] | Task


@functools.cache
def _load_entry_points() -> tuple[dict[str, Task], dict[str, TaskFamily]]:
    """Return the listed tasks by name, and the task families by name."""
    tasks_by_name: dict[str, Task] = {}
    families_by_name: dict[str, TaskFamily] = {}

    def register_entry[T: (Task, TaskFamily)](entries: dict[str, T], entry: T, source: str) -> None:
        if entries.setdefault(entry.name, entry) is not entry:
            raise UsageError(f"{source} and another entry point both name a task {entry.name!r}; rename one")

    for entry_point in importlib.metadata.entry_points(group="jaxltl.tasks"):
        loaded = entry_point.load()
        for candidate in loaded if isinstance(loaded, tuple | list) else [loaded]:
            if isinstance(candidate, Task):
                register_entry(tasks_by_name, candidate, entry_point.value)
            elif isinstance(candidate, TaskFamily):
                register_entry(families_by_name, candidate, entry_point.value)
                for size in candidate.listed_sizes:
                    register_entry(tasks_by_name, build_family_task(candidate, size), entry_point.value)
            else:
                raise UsageError(
                    f"the entry point {entry_point.value} gives a {type(candidate).__name__}; expected a jaxltl.Task "
                    "or a jaxltl.TaskFamily"
                )
    return tasks_by_name, families_by_name


def tasks() -> Mapping[str, Task]:
    """List the installed tasks. An entry point in the group `jaxltl.tasks` names a `Task`, a `TaskFamily` or several.

    Returns:
        The tasks, by name. A family contributes only its `listed_sizes`.
    """
    return _load_entry_points()[0]


def get_task_families() -> list[TaskFamily]:
    """Return the installed task families."""
    return list(_load_entry_points()[1].values())


def get_installed_task(name: str) -> Task | None:
    """Return the installed task with the full name `name`, listed or not, or None if there is none."""
    family_tasks = (get_family_task(family, name) for family in get_task_families())
    return tasks().get(name) or next(filter(None, family_tasks), None)


def task(name: TaskLike, overrides: str | os.PathLike[str] | None = None) -> Task:
    """Find an installed task, or read a task file.

    Args:
        name: The name of an installed task, the path of a `.toml` task file or of a `.json` configuration of the
            reference implementation, or a `Task`, which is returned unchanged.
        overrides: The path of a JSON file of the reference implementation's overrides. They apply to a configuration,
            or to the `reference` preset of one of its tasks.

    Returns:
        The task.
    """
    if overrides is not None or is_config_path(name):
        source = Path(str(name)) if is_config_path(name) else task(name)
        return read_config_task(source, None if overrides is None else Path(overrides), find_installed_task)
    if isinstance(name, Task):
        return name
    if isinstance(name, str) and not name.lower().endswith(".toml"):
        return find_installed_task(name)
    return read_task_file(Path(name), find_installed_task)


def find_installed_task(name: str) -> Task:
    """Find a task by its full name or by a unique suffix such as `classic_2`, ignoring letter case."""
    query, installed = name.strip().lower(), tasks()
    exact_matches = [full_name for full_name in installed if full_name.lower() == query]
    matches = exact_matches or [full_name for full_name in installed if full_name.lower().endswith(f"/{query}")]
    if len(matches) > 1:
        raise UsageError(f"task {name!r} is ambiguous; choose from {', '.join(matches)}")
    if not matches:
        if family_task := get_installed_task(query):
            return family_task
        for family in get_task_families():
            if family.name.lower() in (query, query.rpartition("/")[0]):
                raise UsageError(f"unknown task {name!r}; expected {family.name_pattern}")
        names_by_suffix = {full_name.rpartition("/")[2]: full_name for full_name in installed}
        close_suffixes = difflib.get_close_matches(query, names_by_suffix, n=1)
        closest_name = names_by_suffix[close_suffixes[0]] if close_suffixes else query
        raise UsageError(f"unknown task {name!r}; {format_suggestion(closest_name, installed)}")
    return installed[matches[0]]
