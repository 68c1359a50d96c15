"""Tasks from the reference implementation's JSON configurations and overrides.

Such a task has a `Task.file`, so that a run records it. Its content has the task's `name`, and the validated keys
of the `config` and of the `overrides`.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxltl.catalog.reference_keys import (
    FLAGGED_ALGORITHMS,
    PUBLISHED_TASKS,
    Config,
    parse_config,
    translate_config,
)
from jaxltl.catalog.task import Task
from jaxltl.catalog.task_file import FindTask
from jaxltl.errors import UsageError, match_name, prefix_errors
from jaxltl.utils.json_files import read_json_object

PRESET = "reference"

_INVOCATION_KEYS = ("algorithms", "smoke", "platform", "probability_thresholds")
"""The further keys of the `invocation_*.json` in which the reference implementation records a run."""


def is_config_path(name: object) -> bool:
    """Return whether the task argument `name` is the path of a JSON file."""
    return not isinstance(name, Task) and str(name).lower().endswith(".json")


def is_config_file(file: Mapping[str, Any] | None) -> bool:
    """Return whether `file`, which has the format of `Task.file`, came from a JSON configuration."""
    return file is not None and "config" in file["content"]


def read_config_task(source: Path | Task, overrides_path: Path | None, find_task: FindTask) -> Task:
    """Build the task of the JSON configuration at `source`, or of the published task `source`, with overrides."""
    config: Config
    if isinstance(source, Task):
        if source.name not in PUBLISHED_TASKS or source is not find_task(source.name):
            raise UsageError(
                f"overrides do not apply to {source.name}; use --set, a JSON configuration, or one of the tasks "
                f"{', '.join(PUBLISHED_TASKS)}"
            )
        name, config = source.name, {}
    else:
        name, config = read_config_file(source, find_task)
    overrides: Config = {}
    if overrides_path:
        content = read_json_object(overrides_path)
        with prefix_errors(overrides_path):
            if "config" in content:
                raise UsageError('it has the key "config"; give a whole configuration as the task, not as overrides')
            overrides = parse_config(content)
    subject = source.name if isinstance(source, Task) else source
    with prefix_errors(f"{subject} with {overrides_path}" if overrides_path else subject):
        return build_config_task({"name": name, "config": config, "overrides": overrides}, find_task)


def read_config_file(path: Path, find_task: FindTask) -> tuple[str, Config]:
    """Return the name of the installed task and the validated keys of a configuration or an invocation record."""
    content = read_json_object(path)
    with prefix_errors(path):
        if not isinstance(content.get("task"), str) or not isinstance(content.get("config"), dict):
            raise UsageError(
                f'expected a string "task" and an object "config", but its keys are {list(content)}; '
                "give a file of overrides as --overrides"
            )
        for key in content.keys() - {"task", "config", *(_INVOCATION_KEYS if "algorithms" in content else ())}:
            raise UsageError(f'key {key!r} is outside "config"; move it there, or remove it')
        names = {task.export_path: name for name, task in PUBLISHED_TASKS.items()}
        names |= {name.rpartition("/")[2]: name for name in PUBLISHED_TASKS}
        name, config = names[match_name("task", content["task"], names)], parse_config(content["config"])
        if "algorithms" in content:
            config.pop("save_dir", None)  # It records where that run was written.
            _check_thresholds(content.get("probability_thresholds"), find_task(name))
    return name, config


def _check_thresholds(recorded: Any, task: Task) -> None:
    expected = {agent: [">=", getattr(goal, "threshold", None)] for agent, goal in task.goals.items()}
    if recorded not in (None, expected):
        raise UsageError(
            f"probability_thresholds={recorded} is not supported: {task.name} has {expected}; remove the key, and "
            "use `jaxltl verify --threshold`"
        )


def build_config_task(content: Mapping[str, Any], find_task: FindTask) -> Task:
    """Build a task from the "content" of its `Task.file`. Its `default` and `reference` presets are the same."""
    task = find_task(content["name"])
    preset = translate_config(content["config"] | content["overrides"], task.name, task.preset(PRESET))
    presets = {"default": preset, PRESET: preset}
    return dataclasses.replace(task, presets=presets, file={"content": dict(content), "folder": "."})


def restore_config_task(task: Task, recorded_file: Mapping[str, Any] | None, find_task: FindTask) -> Task:
    """Give the task of a resumed run the recorded configuration and overrides, unless it has its own."""
    if recorded_file is None or not is_config_file(recorded_file):
        return task
    if not is_config_file(task.file) and task is not find_task(task.name):
        return task
    explicit = {key: value for key, value in task.file["content"].items() if value} if task.file else {}
    return build_config_task(recorded_file["content"] | explicit, find_task)


def apply_config_defaults[A](
    task: Task, algorithms: A | None, preset: str | None, seed: int | None
) -> tuple[A | list[str] | None, str | None, int | None]:
    """Replace each argument that is None by the value from the JSON configuration of `task`, if it has one."""
    if task.file is None or not is_config_file(task.file):
        return algorithms, preset, seed
    config = task.file["content"]["config"] | task.file["content"]["overrides"]
    flagged = [name for name in FLAGGED_ALGORITHMS if config.get(f"run_{name}")]
    if algorithms is None and not flagged and "run_ippo" in config:
        raise UsageError("run_ippo is false, and no other run_* key is true; set one, or give --algorithm")
    selected = (flagged or None) if algorithms is None else algorithms
    return selected, preset or PRESET, config.get("seed") if seed is None else seed
